"""What ranking and answering return."""

from collections.abc import Mapping
from dataclasses import dataclass

from PIL.Image import Image

from autov_cli.types import Detail


@dataclass(frozen=True)
class Ranking:
    best: str
    scores: Mapping[str, float]  # empty when there was nothing to choose
    images: tuple[Image, ...]  # the winner's, in the order to show them


@dataclass(frozen=True)
class Answer(Ranking):
    answer: str
    truncated: bool
    confidence: float | None  # the model's probability of the whole answer
    detail: Detail
    image_tokens: int  # all that were encoded on this machine, the losers' too
    usage: Mapping[str, int] | None = None  # an endpoint's token counts
