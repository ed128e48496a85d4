"""The model work that a policy can ask for. Each is plain data, and says what it is answered with.

A policy is a generator: it yields a look, is sent the result, and in the end returns its own.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from autov_cli.pipeline.plan import Plan
from autov_cli.ranker.sight import LookInputs
from autov_cli.types import Candidate, Sheet

type Steps[R] = Generator[Look, Any, R]


@dataclass(frozen=True)
class Look:
    plan: Plan


@dataclass(frozen=True)
class Begin(Look):
    """Nothing: the looks that follow are for another question about the same file."""

    question: str
    label: str | None = None  # the words that its answer stands by, if they are known


@dataclass(frozen=True)
class ReadPrint(Look):
    """A sheet's `Print`: a PDF's own text, or else what the reader spells. It costs no tile."""

    sheet: Sheet


@dataclass(frozen=True)
class ListPages(Look):
    """The numbers of the pages to look at. No model runs."""


@dataclass(frozen=True)
class Measure(Look):
    """A sheet's width and height. No model runs."""

    sheet: Sheet


@dataclass(frozen=True)
class FindLabels(Look):
    """For each sheet, a list of `Label`s: where its print has the question's words."""

    sheets: tuple[Sheet, ...]


@dataclass(frozen=True)
class Propose(Look):
    """A `Candidate` for each name, placed by the model's attention."""

    names: tuple[str, ...]
    sheet: Sheet = field(default_factory=Sheet)


@dataclass(frozen=True)
class AtCandidates(Look):
    """A list, with an item for each candidate."""

    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class Draw(AtCandidates):
    """Its `VisualPrompt`, from the image's full pixels. No model runs."""


@dataclass(frozen=True)
class Crop(AtCandidates):
    """A small picture of its window, for a person to look at. No model runs."""


@dataclass(frozen=True)
class Encode(AtCandidates):
    """Nothing: the ranking model's tower runs now, so that its cost is known apart."""


@dataclass(frozen=True)
class Read(AtCandidates):
    """Nothing: the answering model reads its first image now, so that its cost is known apart."""


@dataclass(frozen=True)
class Survey(AtCandidates):
    """The search network's `Sight` of it."""


@dataclass(frozen=True)
class Inspect(AtCandidates):
    """The `LookInputs` that a survey would judge, on the host."""


@dataclass(frozen=True)
class Locate(AtCandidates):
    """Where its `inputs` point: by the search network if the plan has one, else by attention."""

    inputs: tuple[LookInputs, ...] = field(compare=False)


@dataclass(frozen=True)
class Describe(AtCandidates):
    """Its `Features`, on the host. `drawings` are ready-made, and replace the makers' own."""

    drawings: tuple[Image, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Score(AtCandidates):
    """The ranker's score."""


@dataclass(frozen=True)
class ExpectGain(AtCandidates):
    """What high detail would add to the score of a reply that is wholly in doubt."""


@dataclass(frozen=True)
class MeasureLoss(AtCandidates):
    """The model's loss on `answer`."""

    answer: str


@dataclass(frozen=True)
class Draft(AtCandidates):
    """The ranking model's short `Reply`: a long one's confidence says little."""


@dataclass(frozen=True)
class Respond(AtCandidates):
    """The `Reply` to the question as it was asked."""


@dataclass(frozen=True)
class Talk(Look):
    """The `Reply` to the question, with no image."""


@dataclass(frozen=True)
class Weigh(AtCandidates):
    """The probability of each of the plan's choices. From an endpoint, its `Reply` instead."""


@dataclass(frozen=True)
class Count(Look):
    """The `Cost` of this question's looks so far."""


@dataclass(frozen=True)
class CountTokens(Look):
    """The `Tokens` of all replies and drafts so far."""


@dataclass(frozen=True)
class Cost:
    image_tokens: int
    seconds: float
