"""The interface to a model. A family supplies `encode` and `template`; the rest is shared."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from tokenizers import Tokenizer
from torch import Tensor

from autov_cli.errors import InputError
from autov_cli.lazy import lazy
from autov_cli.types import Box, Detail, Reply
from autov_cli.vlm import stock
from autov_cli.vlm.checkpoint import Checkpoint
from autov_cli.vlm.decoder import Decoder, Segment
from autov_cli.vlm.hardware import Hardware

_RANKED_TOKENS = 256  # of a question; bounds the size of stored features


@dataclass(eq=False)
class View:
    """One image, as the decoder receives it."""

    ids: list[int]  # what stands for the image in a prompt: markers, and a placeholder per token
    tokens: Tensor  # (N, D), from the projector
    overview: Tensor  # (M, D): the tokens of the one tile that shows the whole image
    grid: NDArray[np.int64]  # (rows, columns): the token at each place of the finest tiling
    extent: Box = (0, 0, 1, 1)  # the part of the image that the grid spans
    opening: Segment | None = None  # the prompt up to this image's end, shared by all questions


@dataclass(eq=False)
class Prompt:
    """Images and a text in the model's chat template."""

    views: Sequence[View]
    text: str
    embeddings: Tensor  # (T, D), the whole prompt
    ending: Segment  # all that follows the first image


class Adapter(ABC):
    brief: ClassVar[str] = "Answer the question using a single word or phrase."
    """The instruction after which this family gives short answers."""

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, exact: bool) -> None:
        self.checkpoint, self.hardware, self.exact = checkpoint, hardware, exact
        self.decoder = Decoder(checkpoint, hardware)
        self.tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        config = checkpoint.config
        self.image_token: int = config.get("image_token_id", config.get("image_token_index"))

    @abstractmethod
    def encode(self, images: Sequence[Image], detail: Detail) -> list[View]:
        """Run RGB images through the tower and projector."""

    @abstractmethod
    def template(self, images: int, text: str) -> str:
        """The chat prompt, ending where the reply starts, with one image token per image."""

    def prompt(self, views: Sequence[View], text: str) -> Prompt:
        """Lay out a prompt. No layer runs until something is asked of it."""
        text = self._as_plain_text(text)
        pending = iter(views)
        pieces = [
            self._embed_view(next(pending))
            if token == self.image_token
            else self.decoder.embed([token])
            for token in self.tokenizer.encode(self.template(len(views), text)).ids
        ]
        embeddings = torch.cat(pieces)
        if len(embeddings) >= self.decoder.context:
            raise InputError(
                f"The prompt has {len(embeddings)} tokens and the model reads "
                f"{self.decoder.context}; shorten the question or lower --detail."
            )
        first, split = views[0], self._image_start + len(views[0].ids)
        first.opening = first.opening or Segment.after(None, embeddings[:split])
        return Prompt(views, text, embeddings, Segment.after(first.opening, embeddings[split:]))

    @property
    def attention_layers(self) -> range:
        """The layers whose attention finds an answer's place. Earlier ones are near chance."""
        return range(int(0.65 * self.decoder.depth), round(0.885 * self.decoder.depth))

    def attention(self, view: View, text: str) -> NDArray[np.float32]:
        """The last prompt token's attention over `view.grid`, as a mean over layers and heads."""
        ending, layers = self.prompt([view], text).ending, self.attention_layers
        self.decoder.advance([ending], layers.stop)
        places = self._image_start + np.flatnonzero(np.equal(view.ids, self.image_token))
        weights = torch.stack([ending.attention(layer) for layer in layers]).mean((0, 1))
        return weights.cpu().numpy()[places[view.grid]]

    def features(self, views: Sequence[View], question: str) -> list[tuple[Tensor, Tensor]]:
        """The first layer's states over [overview; question], split again into (M, D), (L, D)."""
        ids = self.tokenizer.encode(self._as_plain_text(question), add_special_tokens=False).ids
        words = self.decoder.embed(ids[:_RANKED_TOKENS])
        segments = [Segment.after(None, torch.cat([view.overview, words])) for view in views]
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
            losses.append(-self.decoder.log_probabilities(before_each)[range(len(ids)), ids].mean())
        return torch.stack(losses).tolist()

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[Reply]:
        """Greedy replies, decoded side by side."""
        room = self.decoder.context - max(len(prompt.embeddings) for prompt in prompts)
        limit = min(max_new_tokens, room)
        if self.exact:
            steps = [stock.generate(self.stock_model, each.embeddings, limit) for each in prompts]
        else:
            steps = self._decode([prompt.ending for prompt in prompts], limit)
        return [
            Reply(
                text=self.tokenizer.decode([token for token, _ in reply]).strip(),
                truncated=reply[-1][0] not in self._stop_tokens,
                confidence=math.exp(sum(chance for _, chance in reply)),
            )
            for reply in steps
        ]

    @lazy
    def stock_model(self) -> Any:
        """transformers' own model: whole with `exact`, otherwise only its tower and projector."""
        return stock.load_model(self.checkpoint.folder, self.hardware, with_decoder=self.exact)

    def _decode(self, endings: Sequence[Segment], limit: int) -> list[list[tuple[int, float]]]:
        """Each reply's tokens, with their log-probabilities."""
        replies: list[list[tuple[int, float]]] = [[] for _ in endings]
        live = dict(enumerate(endings))
        while live:
            self.decoder.advance(list(live.values()))
            last = torch.stack([segment.hidden[-1] for segment in live.values()])
            chances, tokens = self.decoder.log_probabilities(last).max(-1)
            for index, token, chance in zip(
                list(live), tokens.tolist(), chances.tolist(), strict=True
            ):
                replies[index].append((token, chance))
                if token in self._stop_tokens or len(replies[index]) == limit:
                    del live[index]
                else:
                    live[index] = Segment.after(live[index], self.decoder.embed([token]))
        return replies

    def _embed_view(self, view: View) -> Tensor:
        embeddings = self.decoder.embed(view.ids)
        embeddings[np.equal(view.ids, self.image_token)] = view.tokens
        return embeddings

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
        return re.compile("|".join(re.escape(token.content) for token in added if token.special))

    @lazy
    def _image_start(self) -> int:
        return int(self.tokenizer.encode(self.template(1, "")).ids.index(self.image_token))

    @lazy
    def _stop_tokens(self) -> set[int]:
        config = self.checkpoint.config
        settings = config.get("text_config", {}) | self.checkpoint.settings(
            "generation_config.json"
        )
        return set(np.atleast_1d(settings.get("eos_token_id", config.get("eos_token_id"))).tolist())
