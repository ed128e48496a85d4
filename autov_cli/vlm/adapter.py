"""The interface to a model. A family supplies `encode` and `template`; the rest is shared."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from tokenizers import Tokenizer
from torch import Tensor

from autov_cli.errors import AutoVError, InputError
from autov_cli.lazy import lazy
from autov_cli.types import Box, Detail, Reply
from autov_cli.vlm import stock
from autov_cli.vlm.checkpoint import Checkpoint
from autov_cli.vlm.decoder import Decoder, Segment
from autov_cli.vlm.hardware import Hardware

_RANKED_TOKENS = 256  # of a question; bounds the size of stored features
_TOWER_BATCH = 32  # tiles; not fitted to free memory, since a batch's size can change its rounding


@dataclass(eq=False)
class View:
    """One image, as the decoder receives it."""

    ids: list[int]  # what stands for the image in a prompt: markers, and a placeholder per token
    tokens: Tensor  # (N, D), from the projector
    overview: Tensor  # (M, D): the tokens of the one tile that shows the whole image
    grid: NDArray[np.int64]  # (rows, columns): the token at each place of the finest tiling
    extent: Box = (0, 0, 1, 1)  # the part of the image that the grid spans
    overview_shape: tuple[int, ...] = ()  # rows and columns, where `positions` needs them
    opening: Segment | None = None  # the prompt up to this image's end, shared by all questions


@dataclass(eq=False)
class Prompt:
    """Images and a text in the model's chat template."""

    views: Sequence[View]
    text: str
    ids: list[int]
    embeddings: Tensor  # (T, D), the whole prompt
    ending: Segment  # all that follows the first image


def tile_grid(rows: int, columns: int, per_tile: int) -> NDArray[np.int64]:
    """The token at each place, when square tiles follow each other row by row."""
    cells = math.isqrt(per_tile)
    tiles = np.arange(rows * columns * cells**2).reshape(rows, columns, cells, cells)
    return tiles.transpose(0, 2, 1, 3).reshape(rows * cells, columns * cells)


class Adapter(ABC):
    brief: ClassVar[str] = "Answer the question using a single word or phrase."
    """The instruction after which this family gives short answers."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, exact: bool) -> None:
        self.checkpoint, self.hardware, self.exact = checkpoint, hardware, exact
        self.config = config = self.read_config()
        self.decoder = Decoder(checkpoint, hardware, config)
        self.tokenizer = self.read_tokenizer()
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.image_token: int = config.get("image_token_id") or config["image_token_index"]

    def read_config(self) -> dict[str, Any]:
        return self.checkpoint.config

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.checkpoint.folder / "tokenizer.json"))

    @abstractmethod
    def encode(self, images: Sequence[Image], detail: Detail) -> list[View]:
        """Run RGB images through the tower and projector."""

    @abstractmethod
    def template(self, images: int, text: str) -> str:
        """The chat prompt, ending where the reply starts, with one image token per image."""

    def load_tower(self) -> None:
        """Now, and not in the middle of the first question."""
        self.stock_model  # noqa: B018

    def positions(self, ids: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> Tensor | None:
        """(3, T) rotary positions, given each image's rows and columns. None counts from 0."""
        return None

    def run_tower(self, tower: Callable[[Tensor], Tensor], tiles: Tensor) -> Tensor:
        """`tower` over batches of `tiles`, which are halved while the device runs out of memory."""
        size = min(_TOWER_BATCH, len(tiles))
        while size:
            try:
                batches = torch.split(tiles, size)
                return torch.cat([tower(each.to(self.hardware.dtype)) for each in batches])
            except torch.OutOfMemoryError:
                size //= 2  # retried outside this block, whose traceback holds the memory
        raise AutoVError(
            f"The image does not fit in the memory of {self.hardware.device}; "
            "lower --detail or use a smaller model."
        )

    def prompt(self, views: Sequence[View], text: str) -> Prompt:
        """Lay out a prompt. No layer runs until something is asked of it."""
        text = self._as_plain_text(text)
        pending = iter(views)
        ids: list[int] = []
        for token in self.tokenizer.encode(self.template(len(views), text)).ids:
            ids += next(pending).ids if token == self.image_token else [token]
        if len(ids) >= self.decoder.context:
            raise InputError(
                f"The prompt has {len(ids)} tokens and the model reads "
                f"{self.decoder.context}; shorten the question or lower --detail."
            )
        embeddings = self.decoder.embed(ids)
        embeddings[np.equal(ids, self.image_token)] = torch.cat([view.tokens for view in views])
        positions = self.positions(ids, [view.grid.shape for view in views])

        def part(parent: Segment | None, rows: slice) -> Segment:
            places = None if positions is None else positions[:, rows]
            return Segment.after(parent, embeddings[rows], places)

        first, split = views[0], self._image_start + len(views[0].ids)
        first.opening = first.opening or part(None, slice(split))
        return Prompt(views, text, ids, embeddings, part(first.opening, slice(split, None)))

    def read(self, view: View) -> None:
        """Run the opening that a view's prompts share, which otherwise falls to the first one."""
        if not self.exact:  # transformers runs each prompt whole
            self.prompt([view], "")
            assert view.opening
            self.decoder.advance([view.opening])

    @property
    def attention_layers(self) -> range:
        """The layers whose attention finds an answer's place. Earlier ones are near chance."""
        return range(int(0.65 * self.decoder.depth), round(0.885 * self.decoder.depth))

    def attention(self, views: Sequence[View], text: str) -> list[NDArray[np.float32]]:
        """The last prompt token's attention over each view's grid: a mean over layers and heads."""
        prompt, layers = self.prompt(views, text), self.attention_layers
        self.decoder.advance([prompt.ending], layers.stop)
        weights = torch.stack([prompt.ending.attention(layer) for layer in layers]).mean((0, 1))
        on_images = weights.cpu().numpy()[np.equal(prompt.ids, self.image_token)]
        starts = np.cumsum([0, *(len(view.tokens) for view in views[:-1])])
        return [on_images[start + view.grid] for start, view in zip(starts, views, strict=True)]

    def features(self, views: Sequence[View], question: str) -> list[tuple[Tensor, Tensor]]:
        """The first layer's states over [overview; question], split again into (M, D), (L, D)."""
        ids = self.tokenizer.encode(self._as_plain_text(question), add_special_tokens=False).ids
        ids = ids[:_RANKED_TOKENS]
        words = self.decoder.embed(ids)
        segments = [
            Segment.after(
                None,
                torch.cat([view.overview, words]),
                self.positions(
                    [self.image_token] * len(view.overview) + ids, [view.overview_shape]
                ),
            )
            for view in views
        ]
        self.decoder.advance(segments, 1)
        return [(each.hidden[: -len(words)], each.hidden[-len(words) :]) for each in segments]

    def losses(self, prompts: Sequence[Prompt], answer: str) -> list[float]:
        """The mean cross-entropy of `answer`'s tokens after each prompt of one text."""
        ids = self._answer_ids(prompts[0].text, answer)
        words = self.decoder.embed(ids)
        replies = [Segment.after(prompt.ending, words) for prompt in prompts]
        self.decoder.advance(replies)
        losses = []
        for prompt, reply in zip(prompts, replies, strict=True):
            before_each = torch.cat([prompt.ending.hidden[-1:], reply.hidden[:-1]])
            chances = self.decoder.logits(before_each).log_softmax(-1)
            losses.append(-chances[range(len(ids)), ids].mean())
        return torch.stack(losses).tolist()

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[Reply]:
        """Greedy replies, decoded side by side."""
        room = self.decoder.context - max(len(prompt.embeddings) for prompt in prompts)
        limit = min(max_new_tokens, room)
        steps = (self._decode_stock if self.exact else self._decode)(prompts, limit)
        return [
            Reply(
                text=self.tokenizer.decode([token for token, _ in reply]).strip(),
                truncated=reply[-1][0] not in self._stop_tokens,
                confidence=math.exp(sum(chance for _, chance in reply)),
                length=len(reply),
            )
            for reply in steps
        ]

    @lazy
    def stock_model(self) -> Any:
        """transformers' own model: whole with `exact`, otherwise only its tower and projector."""
        without = None if self.exact else self.decoder.owns
        return stock.load_model(self.checkpoint, self.hardware, without)

    def _decode_stock(self, prompts: Sequence[Prompt], limit: int) -> list[stock.Steps]:
        return [
            stock.generate(
                self.stock_model,
                each.ids,
                each.embeddings,
                self.positions(each.ids, [view.grid.shape for view in each.views]),
                max_new_tokens=limit,
                eos_token_id=sorted(self._stop_tokens),
                repetition_penalty=self._penalty,
            )
            for each in prompts
        ]

    def _decode(self, prompts: Sequence[Prompt], limit: int) -> list[stock.Steps]:
        replies: list[stock.Steps] = [[] for _ in prompts]
        live = {index: prompt.ending for index, prompt in enumerate(prompts)}
        while live:
            self.decoder.advance(list(live.values()))
            last = torch.stack([segment.hidden[-1] for segment in live.values()])
            logits = self.decoder.logits(last)
            if self._penalty != 1:
                for row, index in zip(logits, live, strict=True):
                    seen = list({*prompts[index].ids, *(token for token, _ in replies[index])})
                    scores = row[seen]
                    row[seen] = (scores * self._penalty).where(scores < 0, scores / self._penalty)
            chances, tokens = logits.log_softmax(-1).max(-1)
            for index, token, chance in zip(
                list(live), tokens.tolist(), chances.tolist(), strict=True
            ):
                replies[index].append((token, chance))
                if token in self._stop_tokens or len(replies[index]) == limit:
                    del live[index]
                else:
                    live[index] = Segment.after(live[index], self.decoder.embed([token]))
        return replies

    def _answer_ids(self, text: str, answer: str) -> list[int]:
        """Tokenised in place, since an answer's first token depends on what precedes it."""
        prompt = self.template(1, text)
        gap = "" if prompt[-1].isspace() else " "
        whole = self.tokenizer.encode(prompt + gap + self._as_plain_text(answer.strip()))
        return list(whole.ids[len(self.tokenizer.encode(prompt)) :])

    def _as_plain_text(self, text: str) -> str:
        """Split anything that looks like a control token with a zero-width space."""
        return self._control_tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    @lazy
    def _control_tokens(self) -> re.Pattern[str]:
        added = self.tokenizer.get_added_tokens_decoder().values()
        # Qwen does not mark all of them as special: `<tool_call>`, for one.
        names = [token.content for token in added if token.special or token.content[0] == "<"]
        return re.compile("|".join(map(re.escape, names)))

    @lazy
    def _image_start(self) -> int:
        return int(self.tokenizer.encode(self.template(1, "")).ids.index(self.image_token))

    @lazy
    def _penalty(self) -> float:
        """Qwen's checkpoints set one, and transformers applies it in greedy decoding too."""
        settings = self.checkpoint.settings("generation_config.json")
        return float(settings.get("repetition_penalty") or 1)

    @lazy
    def _stop_tokens(self) -> set[int]:
        settings = self.checkpoint.settings("generation_config.json")
        sources = (settings, self.config.get("text_config", {}), self.config)
        stated = (ids for each in sources if (ids := each.get("eos_token_id")) is not None)
        stops = set(np.atleast_1d(next(stated, [])).tolist())
        # A chat model built on a base model may state only the base model's end of text.
        if "<|im_end|>" in self.template(1, ""):
            stops.add(self.tokenizer.token_to_id("<|im_end|>"))
        return stops
