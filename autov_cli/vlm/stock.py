"""transformers' own model classes: the vision towers, and the reference behind `--exact`.

transformers takes seconds to import, so it is imported only on use.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autov_cli.vlm.hardware import Hardware


def load_model(folder: Path, hardware: Hardware, with_decoder: bool) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    if not with_decoder:
        config.text_config.num_hidden_layers = 0
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype=hardware.dtype
    )
    if not with_decoder:
        model.set_input_embeddings(None)
        model.set_output_embeddings(None)
    return model.to(hardware.device).requires_grad_(False)


def generate(model: Any, embeddings: Tensor, limit: int) -> list[tuple[int, float]]:
    """The greedy reply's tokens, with their log-probabilities."""
    output = model.generate(
        inputs_embeds=embeddings[None],
        attention_mask=torch.ones(1, len(embeddings), dtype=torch.long, device=embeddings.device),
        max_new_tokens=limit,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [
        (token, logits[0].float().log_softmax(-1)[token].item())
        for token, logits in zip(output.sequences[0].tolist(), output.logits, strict=True)
    ]
