"""The paper's candidates: API-CLIP heatmaps (Yu et al., 2024), one for each of CLIP's layers."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from autov_cli.candidates import draw
from autov_cli.candidates.pretrained import Pretrained
from autov_cli.candidates.relevance import Map
from autov_cli.candidates.subject import Maker, Subject
from autov_cli.errors import FatalError

CLIP = Pretrained("clip", "openai/clip-vit-large-patch14-336", tokenizer=True)


def at_layer(layer: int) -> Maker:
    def paint(image: Image.Image, subject: Subject) -> Image.Image:
        if "clip" not in subject.memo:
            subject.memo["clip"] = _masks(subject)
        masks = subject.memo["clip"]
        if layer >= len(masks):
            raise FatalError(
                f"CLIP has no layer {layer}; choose from clip-0 to clip-{len(masks) - 1}."
            )
        return draw.heatmap(image, masks[layer], grey=0)

    return Maker(paint, attends=False)


def contributions(block: Any, states: Tensor) -> Tensor:
    """Each token's term in the class token's attention output, without the output bias.

    `states` is the block's input; it and the result are (tokens, width), the class token first.
    """
    attention, normed = block.self_attn, block.layer_norm1(states)
    heads = (attention.num_heads, attention.head_dim)
    query = attention.q_proj(normed[0]).view(heads)
    keys, values = (each(normed).view(-1, *heads) for each in (attention.k_proj, attention.v_proj))
    weights = ((keys * query).sum(-1, keepdim=True) * attention.scale).softmax(0)
    return torch.nn.functional.linear((weights * values).flatten(1), attention.out_proj.weight)


def fused(attended: Map, similar: Map) -> Map:
    """A soft OR of the patches that the class token draws on and those that hold detail.

    `similar` is inverted because it is blank patches whose states match the text best.
    """
    first = draw.smoothed(draw.contrast(attended, gain=1))
    second = draw.smoothed(1 - draw.rescaled(similar))
    return draw.rescaled(first + second - first * second)


@torch.inference_mode()
def _masks(subject: Subject) -> list[Map]:
    """Every layer's mask over the whole image, from one pass."""
    model, processor = CLIP.load(subject.device)
    tower, side = model.vision_model, model.config.vision_config.image_size
    # CLIP's usual centre crop would put the mask in the wrong place on a non-square image.
    square = subject.image.resize((side, side), Image.Resampling.BICUBIC)
    pixels = processor.image_processor(
        square, do_resize=False, do_center_crop=False, return_tensors="pt"
    ).pixel_values
    states = tower(pixels.to(model.device), output_hidden_states=True).hidden_states
    # The question, carried back through the projection and the last norm to the tower's states.
    text = _embedding(model, processor.tokenizer, subject.question)
    direction = text @ model.visual_projection.weight * tower.post_layernorm.weight
    cells = side // model.config.vision_config.patch_size

    def grid(tokens: Tensor) -> Map:
        values: Map = (tokens[1:] @ direction).view(cells, cells).cpu().numpy()
        return values

    return [
        fused(grid(contributions(block, states[index][0])), grid(states[index + 1][0]))
        for index, block in enumerate(tower.encoder.layers)
    ]


def _embedding(model: Any, tokenizer: Any, question: str) -> Tensor:
    # Cut by hand: asking the tokenizer to truncate changes it under the other threads.
    *tokens, end = tokenizer(question.replace("<|", "< |")).input_ids  # typed markers stay text
    tokens = [*tokens[: model.config.text_config.max_position_embeddings - 1], end]
    text = model.get_text_features(torch.tensor([tokens], device=model.device)).pooler_output[0]
    return torch.nn.functional.normalize(text, dim=0)
