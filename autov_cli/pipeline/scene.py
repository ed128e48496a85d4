"""One image before one model. Its tokens and generic attention serve all of its questions."""

import math
from collections.abc import Sequence

import torch
from PIL.Image import Image

from autov_cli.candidates import WIDE
from autov_cli.candidates.draw import shrink
from autov_cli.candidates.relevance import Map
from autov_cli.candidates.subject import Attention, Candidate, Subject
from autov_cli.lazy import lazy
from autov_cli.pipeline.wording import without_instruction
from autov_cli.ranker.features import CUES, Features
from autov_cli.types import ORIGINAL, Box, Detail
from autov_cli.vlm.adapter import Adapter, View

_GENERIC = "Write a general description of the image."
_LOW_DETAIL_CANVAS = 1024  # marks for one tile are drawn at this size, not on 12 megapixels


class Scene:
    def __init__(self, adapter: Adapter, image: Image, detail: Detail) -> None:
        self.adapter, self.image, self.detail = adapter, image, detail

    @lazy
    def view(self) -> View:
        return self.adapter.encode([self.image], self.detail)[0]

    @lazy
    def overview_states(self) -> torch.Tensor:
        """The plain image's visual features. They precede a question, so any one will do."""
        return self.adapter.features([self.view], _GENERIC)[0][0].bfloat16()

    def candidates(self, question: str, pool: Sequence[str]) -> list[Candidate]:
        question = without_instruction(question)

        encoded: dict[tuple[Scene, str], View] = {}

        def attend() -> Attention:
            encoded[self, ORIGINAL] = self.view
            (asked,) = self._attention([self.view], question)
            return Attention(asked, self._generic, self.view.extent)

        subject = Subject(
            self.image,
            question,
            attend,
            str(self.adapter.hardware.device),
            attend_again=self._attend_again if self.detail == "low" else None,
            encoded=encoded,
        )
        return [Candidate(name, subject) for name in pool]

    def encode(self, candidates: Sequence[Candidate]) -> list[tuple[View, ...]]:
        """What the model is shown for each candidate. The last view is the one that is its own."""
        encoded, shown = candidates[0].subject.encoded, [each.shown for each in candidates]
        new = {each.name: each for row in shown for each in row if (self, each.name) not in encoded}
        if new.pop(ORIGINAL, None):
            encoded[self, ORIGINAL] = self.view
        drawings = {name: self._drawing(each) for name, each in new.items()}
        batches: dict[Detail, list[str]] = {}
        for name, each in new.items():
            if (self, name) not in encoded:  # drawing one may have encoded another
                batches.setdefault("low" if each.maker.beside else self.detail, []).append(name)
        for detail, names in batches.items():
            views = self.adapter.encode([drawings[name] for name in names], detail)
            encoded.update({(self, name): view for name, view in zip(names, views, strict=True)})
        return [tuple(encoded[self, each.name] for each in row) for row in shown]

    def features(
        self, candidates: Sequence[Candidate], shown: Sequence[tuple[View, ...]]
    ) -> list[Features]:
        states = self.adapter.features(
            [views[-1] for views in shown], candidates[0].subject.question
        )
        attends = any(each.maker.attends for each in candidates)
        # In bf16, as they are stored: the head then scores live and stored features alike.
        return [
            Features(visual.bfloat16(), text.bfloat16(), self._cues(each, attends))
            for each, (visual, text) in zip(candidates, states, strict=True)
        ]

    def _cues(self, candidate: Candidate, attends: bool) -> torch.Tensor:
        """Facts that one tile's tokens cannot show, each scaled to about -1..1."""
        cues = {
            "tiled": float(
                self.detail != "low" and len(self.view.tokens) > len(self.view.overview)
            ),
            "resolution": max(-1, min(2, math.log2(math.prod(self.image.size)) / 2 - 9.5)),
        }
        if attends:
            subject, box = candidate.subject, candidate.box
            cues["divergence"] = 4 * (subject.attention.divergence - 0.6)
            cues["image_attention"] = 4 * float(subject.attention.asked.sum()) - 1
            cues["window_share"] = 4 * (subject.relevance.share(box) - 0.6) if box else 0
        return torch.tensor([cues.get(name, 0.0) for name in CUES], dtype=torch.bfloat16)

    def _drawing(self, candidate: Candidate) -> Image:
        if candidate.maker.beside or self.detail != "low" or self._canvas is self.image:
            return candidate.image
        return candidate.maker.draw(self._canvas, candidate.subject)

    @lazy
    def _canvas(self) -> Image:
        return shrink(self.image, _LOW_DETAIL_CANVAS)

    @lazy
    def _generic(self) -> Map:
        return self._attention([self.view], _GENERIC)[0]

    def _attend_again(self, subject: Subject) -> tuple[Map, Map, Box]:
        (views,) = self.encode([Candidate(WIDE, subject)])
        on_image, on_zoom = self._attention(views, subject.question)
        return on_image, on_zoom, views[1].extent

    def _attention(self, views: Sequence[View], question: str) -> list[Map]:
        # Asked for a short answer, the model looks at the answer; otherwise at its first word.
        return self.adapter.attention(views, f"{question}\n{self.adapter.brief}")
