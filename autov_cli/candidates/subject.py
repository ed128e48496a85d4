"""What a candidate maker may know, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL.Image import Image

from autov_cli.candidates.relevance import Map, Relevance
from autov_cli.lazy import lazy
from autov_cli.types import Box


@dataclass(frozen=True)
class Attention:
    """A model's attention over its token grid, which spans `extent` of the image."""

    asked: Map  # with the question
    generic: Map  # with a prompt that asks for nothing in particular
    extent: Box

    @property
    def divergence(self) -> float:
        """How far the question moves the attention, from 0 to 1 (total variation)."""
        asked, generic = (each / max(each.sum(), 1e-20) for each in (self.asked, self.generic))
        return float(np.abs(asked - generic).sum() / 2)


@dataclass(eq=False)
class Subject:
    """An image and a question. The model is consulted only if a maker asks for `relevance`."""

    image: Image
    question: str
    attend: Callable[[], Attention]
    device: str = "cpu"  # for makers that run a model of their own
    memo: dict[str, Any] = field(default_factory=dict)  # work that several makers share
    # At low detail: the attention over the image and over its wide zoom, and the zoom's extent.
    attend_again: Callable[["Subject"], tuple[Map, Map, Box]] | None = None
    encoded: dict[Any, Any] = field(default_factory=dict)  # all that a model encoded for this

    @lazy
    def attention(self) -> Attention:
        return self.attend()

    @lazy
    def relevance(self) -> Relevance:
        # Some tokens draw attention whatever is asked; the generic prompt cancels them.
        extra = np.maximum(self.attention.asked - self.attention.generic, 0)
        return Relevance.from_grid(extra, self.image.size, self.attention.extent)


@dataclass(frozen=True)
class Maker:
    """Draws one candidate. The image it gets may be a smaller copy of the subject's."""

    draw: Callable[[Image, Subject], Image]
    beside: bool = False  # the result is shown after the plain image, not in its place
    window: Callable[[Subject], Box] | None = None  # the place that it points at
    attends: bool = True  # it reads the model's attention


@dataclass(eq=False)
class Candidate:
    """A named visual prompt."""

    name: str
    maker: Maker
    subject: Subject

    @lazy
    def image(self) -> Image:
        """The marked-up copy or the crop, from the image's full pixels."""
        return self.maker.draw(self.subject.image, self.subject)

    @property
    def images(self) -> tuple[Image, ...]:
        """What a model is shown, in order."""
        return (self.subject.image, self.image) if self.maker.beside else (self.image,)

    @property
    def box(self) -> Box | None:
        return self.maker.window(self.subject) if self.maker.window else None
