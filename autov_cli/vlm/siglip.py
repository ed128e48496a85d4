"""SmolVLM's vision tower and projector as an OpenVINO graph, about twice PyTorch's CPU speed.

The graph is assembled straight from the checkpoint in under a second, so there is no converted
model to build, cache or keep up to date.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autov_cli.vlm.checkpoint import Checkpoint
from autov_cli.vlm.hardware import CORES, Hardware

# Importing OpenVINO's converter sends a usage event. With the converter marked as missing,
# OpenVINO loads without it; the mark is lifted so that the user's own code can still import it.
_CONVERTER = "openvino.tools.ovc"
_converter = sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

if _converter is None:
    del sys.modules[_CONVERTER]

_TOWER = "model.vision_model."


class CompiledTower:
    """Maps normalised tiles (T, 3, side, side) to visual tokens (T, tokens, D)."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, side: int) -> None:
        self._dtype = hardware.dtype
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if hardware.dtype == torch.bfloat16 else "f32",
            "NUM_STREAMS": hardware.lanes,
            "INFERENCE_NUM_THREADS": CORES,
            "ENABLE_CPU_PINNING": False,  # shards on one machine would all take the same cores
        }
        self._model = ov.Core().compile_model(_Graph(checkpoint).build(side), "CPU", settings)

    def __call__(self, tiles: Tensor) -> Tensor:
        # A request per tile: streams share the work, and no tile's result depends on a batch.
        requests = [self._model.create_infer_request() for _ in tiles]
        for request, tile in zip(requests, tiles, strict=True):
            request.start_async([tile[None].numpy()])
        for request in requests:
            request.wait()
        tokens = np.concatenate([request.get_output_tensor().data for request in requests])
        return torch.from_numpy(tokens).to(self._dtype)


class _Graph:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        config = checkpoint.config["vision_config"]
        self._heads = config.get("num_attention_heads", 16)
        self._epsilon = config.get("layer_norm_eps", 1e-6)
        self._merge = checkpoint.config.get("scale_factor", 2)

    def build(self, side: int) -> Any:
        pixels = ops.parameter([1, 3, side, side], np.float32)
        patch = self._checkpoint[f"{_TOWER}embeddings.patch_embedding.weight"].shape[-1]
        cells = side // patch
        x = _rearrange(pixels, [3, cells, patch, cells, patch], [1, 3, 0, 2, 4], [1, cells**2, -1])
        x = self._linear(x, f"{_TOWER}embeddings.patch_embedding")
        x = ops.add(x, self._vector(f"{_TOWER}embeddings.position_embedding.weight"))
        depth = 0
        while f"{_TOWER}encoder.layers.{depth}.mlp.fc1.weight" in self._checkpoint:
            x = self._block(x, f"{_TOWER}encoder.layers.{depth}.", cells**2)
            depth += 1
        x = self._norm(x, f"{_TOWER}post_layernorm")
        merge, merged = self._merge, cells // self._merge
        x = _rearrange(x, [merged, merge, merged, merge, -1], [0, 2, 1, 3, 4], [1, merged**2, -1])
        return ov.Model([self._linear(x, "model.connector.modality_projection.proj")], [pixels])

    def _block(self, x: Any, name: str, tokens: int) -> Any:
        normal = self._norm(x, f"{name}layer_norm1")
        swap = [0, 2, 1, 3]
        heads = [
            _rearrange(
                self._linear(normal, f"{name}self_attn.{part}_proj"),
                [1, tokens, self._heads, -1],
                swap,
            )
            for part in "qkv"
        ]
        mixed = ops.transpose(ops.scaled_dot_product_attention(*heads), swap)
        mixed = ops.reshape(mixed, [1, tokens, -1], False)
        x = ops.add(x, self._linear(mixed, f"{name}self_attn.out_proj"))
        inner = self._linear(self._norm(x, f"{name}layer_norm2"), f"{name}mlp.fc1")
        return ops.add(x, self._linear(ops.gelu(inner, "tanh"), f"{name}mlp.fc2"))

    def _linear(self, x: Any, name: str) -> Any:
        weight = self._checkpoint[f"{name}.weight"].flatten(1)
        if weight.dtype == torch.bfloat16:  # NumPy has no bf16, so its bits travel as integers
            bits = ov.Tensor(weight.view(torch.int16).numpy(), list(weight.shape), ov.Type.bf16)
            constant = ops.convert(ov.op.Constant(bits, shared_memory=False), np.float32)
        else:
            constant = ops.constant(weight.float().numpy())
        x = ops.matmul(x, constant, False, True)
        return ops.add(x, self._vector(f"{name}.bias")) if f"{name}.bias" in self._checkpoint else x

    def _norm(self, x: Any, name: str) -> Any:
        x = ops.mvn(x, np.array([2]), True, self._epsilon, "inside_sqrt")
        return ops.add(
            ops.multiply(x, self._vector(f"{name}.weight")), self._vector(f"{name}.bias")
        )

    def _vector(self, name: str) -> Any:
        values = self._checkpoint[name].float()
        return ops.constant(values.view(1, -1, values.shape[-1]).numpy())


def _rearrange(x: Any, split: list[int], order: list[int], shape: list[int] | None = None) -> Any:
    x = ops.transpose(ops.reshape(x, split, False), order)
    return ops.reshape(x, shape, False) if shape else x
