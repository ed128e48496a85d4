"""Tiny seeded models of each family's real classes, saved as a checkpoint would be."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TILE = 32
_SIZE = {"height": TILE, "width": TILE}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": TILE, "patch_size": 4}


def build(family: str, folder: Path) -> Path:
    """Save a random fp32 model and its processor in `folder`, and return that."""
    hf.logging.disable_progress_bar()
    config, processor = FAMILIES[family]()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        # The usual small weights would give every image the same answer.
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "embed_tokens" not in name:
                weight.normal_(std=weight[0].numel() ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _byte_tokenizer(special: Sequence[str], eos: str, **named: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*special, eos, *named.values()])
    return hf.TokenizersBackend(
        tokenizer_object=core, eos_token=eos, pad_token=eos, extra_special_tokens=named
    )


def _chat(opening: str, image: str, closing: str, before_text: str = "") -> str:
    """A chat template for one user turn."""
    return (
        f"{{{{ {opening!r} }}}}{{% for part in messages[0]['content'] %}}"
        f"{{{{ {image!r} if part['type'] == 'image' else {before_text!r} + part['text'] }}}}"
        f"{{% endfor %}}{{{{ {closing!r} }}}}"
    )


def _decoder(kind: str, tokenizer: Any, **extra: Any) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
        **extra,
    }


def _smolvlm() -> tuple[Any, Any]:
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = ["<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>", *places]
    tokenizer = _byte_tokenizer(markers, "<end_of_utterance>")
    processor = hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(
            size={"longest_edge": 4 * TILE}, max_image_size={"longest_edge": TILE}
        ),
        tokenizer,
        image_seq_len=16,
        chat_template=_chat("<|im_start|>User:", "<image>", "<end_of_utterance>\nAssistant:"),
    )
    config = hf.Idefics3Config(
        vision_config=_TOWER,
        text_config=_decoder("llama", tokenizer),
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    return config, processor


FAMILIES = {"smolvlm": _smolvlm}
