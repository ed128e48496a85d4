"""SmolVLM's Llama decoder, for a CPU.

It differs from transformers' in what ranking needs: prompts form a tree whose shared parts run
once, branches of any length share one pass without padding, a pass can stop at any layer and
go on later, attention can be read afterwards, and a pass starts while later layers load.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from autov_cli.errors import InputError
from autov_cli.vlm.fast.checkpoint import Checkpoint
from autov_cli.vlm.fast.compiled import kept
from autov_cli.vlm.fast.int8 import Int8Linear
from autov_cli.vlm.fast.kernels import Linear, causal_attention
from autov_cli.vlm.hardware import Hardware

_PREFIX = "model.text_model."

type _Product = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Segment:
    """A run of tokens that follows `parent`, computed through its first `depth` layers."""

    hidden: Tensor  # (S, D), after `depth` layers
    parent: Segment | None = None
    start: int = 0  # the position of its first token
    watched: bool = False  # its attention can be read afterwards
    earlier: Segment | None = None  # a reply's steps so far, whose keys it takes over
    # One item per layer. Keys and values, (groups, T, d), leave out the ancestors'.
    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    queries: list[Tensor] = field(default_factory=list)  # (S, heads, d), if it is `watched`

    def then(self, embeddings: Tensor, watched: bool = False) -> Segment:
        return Segment(embeddings, self, self.start + len(self.hidden), watched)

    def extended(self, embeddings: Tensor) -> Segment:
        """The next step of a reply, so that a long one does not become a long chain."""
        if self.watched:
            return self.then(embeddings)
        return Segment(embeddings, self.parent, self.start + len(self.hidden), earlier=self)

    @property
    def depth(self) -> int:
        return len(self.keys)

    @property
    def lineage(self) -> list[Segment]:
        return [*self.parent.lineage, self] if self.parent else [self]

    def attention(self, layer: int, rows: Sequence[int] = (-1,)) -> Tensor:
        """(heads, rows, T): how some tokens, counted back from the end, attend in `layer`."""
        keys = torch.cat([each.keys[layer] for each in self.lineage], 1).float()
        groups, total, width = keys.shape
        queries = self.queries[layer][list(rows)].float().transpose(0, 1).reshape(groups, -1, width)
        scores = (queries @ keys.mT * width**-0.5).view(-1, len(rows), total)
        future = torch.arange(-total, 0) > torch.tensor(rows)[:, None]
        return torch.softmax(scores.masked_fill_(future, -torch.inf), -1)


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    mlp_norm: Tensor
    query_key_value: _Product
    attention_out: _Product
    gate: _Product
    up: _Product
    down: _Product


class Decoder:
    def __init__(self, checkpoint: Checkpoint, hardware: Hardware) -> None:
        whole, config = checkpoint.config, checkpoint.config["text_config"]
        self.depth: int = config.get("num_hidden_layers", 32)
        # A model that ties its output to its embeddings stores them once.
        tied = whole.get("tie_word_embeddings") or config.get("tie_word_embeddings")
        stored_once = tied and "lm_head.weight" not in checkpoint
        self._head = f"{_PREFIX}embed_tokens" if stored_once else "lm_head"
        needed = [f"{_PREFIX}layers.{n}.mlp.down_proj" for n in range(self.depth)]
        if any(f"{name}.weight" not in checkpoint for name in (self._head, *needed)):
            raise InputError(f"{checkpoint.folder} lacks some weights; download it again.")
        self._checkpoint, self._hardware = checkpoint, hardware
        self._embeddings = checkpoint[f"{_PREFIX}embed_tokens.weight"]
        self.width: int = self._embeddings.shape[1]
        self._heads: int = config.get("num_attention_heads", 32)
        self._head_width: int = config.get("head_dim") or self.width // self._heads
        self._epsilon: float = config.get("rms_norm_eps", 1e-6)
        theta = _rope(config).get("rope_theta", config.get("rope_theta", 10_000))
        exponents = torch.arange(0, self._head_width, 2, dtype=torch.float32) / self._head_width
        self._frequencies = 1 / theta**exponents
        self._layers: list[_Layer] = []
        self._output: tuple[Tensor, _Product] | None = None
        self._loading = threading.Lock()
        self._int8: dict[str, Tensor] = {}
        # Only a checkpoint with ranges is known to answer as well in int8.
        if checkpoint.tower_ranges and hardware.has_int8 and hardware.dtype == torch.float32:
            self._int8 = kept(
                "decoder",
                checkpoint,
                build=self._quantise,
                save=safetensors.torch.save,
                load=safetensors.torch.load_file,
            )

    @staticmethod
    def runs(config: Mapping[str, Any]) -> bool:
        """Whether a `text_config` is plain Llama. It may leave out Llama's default values."""
        rope = _rope(config)
        return (
            config.get("model_type", "llama") == "llama"
            and config.get("hidden_act", "silu") == "silu"
            and rope.get("rope_type", rope.get("type", "default")) == "default"
            and not any("partial_rotary_factor" in each for each in (rope, config))
        )

    def load_ahead(self) -> None:
        """Start loading the layers on a spare thread, while the tower loads and runs."""

        def load() -> None:
            self._hardware.start_lane()
            for index in range(self.depth):
                self._layer(index)
            self._output_layer()

        spare = ThreadPoolExecutor(1, "autov-load")
        spare.submit(load)  # an error comes up again in the first pass that needs the layer
        spare.shutdown(wait=False)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self._embeddings[torch.tensor(ids, dtype=torch.long)].to(self._hardware.dtype)

    def advance(self, segments: Sequence[Segment], depth: int | None = None) -> None:
        """Compute the segments, and first their ancestors, through `depth` layers or all."""
        depth = depth or self.depth
        behind = [segment for segment in dict.fromkeys(segments) if segment.depth < depth]
        if not behind:
            return
        # Parents get a pass of their own, so their rounding never depends on who asked first.
        self.advance([segment.parent for segment in behind if segment.parent], depth)
        for start in sorted({segment.depth for segment in behind}):
            level = [segment for segment in behind if segment.depth == start]
            try:
                self._sweep(level, depth)
            except BaseException:
                for segment in level:  # an image's opening outlives the question that failed
                    del segment.keys[start:], segment.values[start:], segment.queries[start:]
                raise

    def logits(self, hidden: Tensor) -> Tensor:
        """(S, vocabulary) in fp32, from (S, D) states of the last layer."""
        return self._output_layer()[1](self.final_states(hidden)).float()

    def final_states(self, hidden: Tensor) -> Tensor:
        return self._normalise(hidden, self._output_layer()[0])

    def _sweep(self, segments: Sequence[Segment], depth: int) -> None:
        """Run segments of equal depth together: their rows share each matrix product."""
        lengths = [len(segment.hidden) for segment in segments]
        # The residual stream is fp32, which costs little and keeps bf16's error from adding up.
        hidden = torch.cat([segment.hidden for segment in segments]).float()
        places = [torch.arange(len(each.hidden)) + each.start for each in segments]
        cos, sin = self._rotation(torch.cat(places))
        for index in range(segments[0].depth, depth):
            layer = self._layer(index)
            heads = layer.query_key_value(self._normalise(hidden, layer.attention_norm))
            heads = heads.view(len(hidden), -1, self._head_width)
            groups = (heads.shape[1] - self._heads) // 2
            turning = heads[:, :-groups]  # queries and keys
            turning.copy_(
                torch.addcmul(turning * cos, turning.roll(self._head_width // 2, -1), sin)
            )
            mixed = [
                self._attend(segment, *torch.split(rows, [self._heads, groups, groups], 1))
                for segment, rows in zip(segments, torch.split(heads, lengths), strict=True)
            ]
            hidden += layer.attention_out(torch.cat(mixed))
            normal = self._normalise(hidden, layer.mlp_norm)
            hidden += layer.down(F.silu(layer.gate(normal), inplace=True).mul_(layer.up(normal)))
        for segment, rows in zip(segments, torch.split(hidden, lengths), strict=True):
            segment.hidden, segment.earlier = rows, None

    @staticmethod
    def _attend(segment: Segment, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        index, before = segment.depth, [segment.earlier] if segment.earlier else []
        segment.keys.append(torch.cat([*(n.keys[index] for n in before), keys.transpose(0, 1)], 1))
        segment.values.append(
            torch.cat([*(n.values[index] for n in before), values.transpose(0, 1)], 1)
        )
        if segment.watched:
            segment.queries.append(queries.clone())
        lineage = segment.lineage
        keys = torch.cat([each.keys[index] for each in lineage], 1)
        return causal_attention(
            queries, keys, torch.cat([each.values[index] for each in lineage], 1)
        )

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary factors, (S, 1, d) each. The sine carries the sign of the half that it swaps."""
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def _normalise(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(hidden, (self.width,), weight, self._epsilon).to(self._hardware.dtype)

    def _layer(self, index: int) -> _Layer:
        if index >= len(self._layers):
            with self._loading:
                if index == len(self._layers):
                    self._layers.append(self._load_layer(index))
        return self._layers[index]

    def _load_layer(self, index: int) -> _Layer:
        return _Layer(
            self._norm_weight(f"{_PREFIX}layers.{index}.input_layernorm"),
            self._norm_weight(f"{_PREFIX}layers.{index}.post_attention_layernorm"),
            *(self._linear(*names) for names in _projections(index)),
        )

    def _output_layer(self) -> tuple[Tensor, _Product]:
        if not self._output:
            with self._loading:
                norm = self._norm_weight(f"{_PREFIX}norm")
                self._output = self._output or (norm, self._linear(self._head))
        return self._output

    def _norm_weight(self, name: str) -> Tensor:
        return self._checkpoint[f"{name}.weight"].float()

    def _linear(self, *names: str) -> _Product:
        """One product for several projections of the same input."""
        if f"{names[0]}.bias" in self._checkpoint:
            return Linear(self._joined(names, "weight"), self._joined(names, "bias"))
        if self._int8:
            return Int8Linear(self._int8, names[0])
        return Linear(self._joined(names, "weight"))

    def _joined(self, names: Sequence[str], kind: str) -> Tensor:
        parts = [self._checkpoint[f"{name}.{kind}"] for name in names]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(self._hardware.dtype)

    def _quantise(self) -> dict[str, Tensor]:
        layers = (names for index in range(self.depth) for names in _projections(index))
        return {
            key: tensor
            for names in ([self._head], *layers)
            for key, tensor in Int8Linear.prepare(self._joined(names, "weight"), names[0]).items()
        }


def _projections(index: int) -> list[list[str]]:
    """The weights of each product of a `_Layer`."""
    attention, mlp = (f"{_PREFIX}layers.{index}.{block}" for block in ("self_attn", "mlp"))
    return [
        [f"{attention}.{part}_proj" for part in "qkv"],
        [f"{attention}.o_proj"],
        *([f"{mlp}.{part}_proj"] for part in ("gate", "up", "down")),
    ]


def _rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}
