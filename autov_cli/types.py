"""Plain data that passes between the layers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from autov_cli.errors import InputError

ORIGINAL = "original"
"""The name of the candidate that is the plain image."""

TIGHT, WIDE, NEXT = "zoom-tight", "zoom-wide", "zoom-next"

FOUND = "zoom"
"""The name of a window that the search found. Results number them: zoom-1, zoom-2 and so on."""

BRIEF_INSTRUCTIONS = (
    "Answer the question using a single word or phrase.",
    "Give a very brief answer.",
)
"""What most models, and what SmolVLM, were taught to answer briefly after."""

MAX_NEW_TOKENS = 256
"""Where an answer is cut, by default."""

CONCURRENCY = 4
"""Requests to an endpoint at once, by default."""

Detail = Literal["low", "medium", "high"]
"""How many image tokens the main image gets: one tile, a few, or the model's own tiling."""

type Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of an image's width and height."""

WHOLE: Box = (0, 0, 1, 1)


type Size = tuple[int, int]
type Word = tuple[str, Box]


def turned(box: Box, degrees: int) -> Box:
    """Where a box lies once its page is turned clockwise."""
    for _ in range(degrees // 90 % 4):
        box = 1 - box[3], box[0], 1 - box[1], box[2]
    return box


class Sheet(NamedTuple):
    """A page, from 1, and the degrees by which it is turned clockwise."""

    page: int = 1
    turn: int = 0


@dataclass(frozen=True, slots=True)
class Candidate:
    """A description of a visual prompt. Its pixels are cut when a model is to see them."""

    name: str
    box: Box | None = None  # the window that it points at, on the sheet as it is turned
    sheet: Sheet = field(default_factory=Sheet)
    tilt: float = 0  # the slope of the print in a search's window, which is shown level

    @property
    def box_on_page(self) -> Box | None:
        """The window before the turn."""
        return self.box and turned(self.box, -self.sheet.turn)


@dataclass(frozen=True, slots=True)
class AnswerPlace:
    """Where a row says that its answer is. Like `Gold`, it only teaches."""

    page: int | None = None
    turn: int = 0
    box: Box | None = None  # in pixels, before the turn
    absent: bool = False  # the row says that its image has no answer

    def page_among(self, pages: Sequence[int]) -> int:
        if not self.page and len(pages) > 1 and not self.absent:
            raise InputError("The file has several pages; give the row the `page` of its answer.")
        return self.page or pages[0]


@dataclass(frozen=True, slots=True)
class Gold:
    """What scores a question. It never reaches candidate making, ranking or answering."""

    answers: tuple[str, ...]
    metric: str | None = None
    source: str | None = None
    context: str | None = None  # what a judge is told about the image
    published: tuple[tuple[str, str, float], ...] = ()  # ready labels: candidate, image, loss


@dataclass(frozen=True, slots=True)
class Example:
    """One input row. `id`, `image` and `question` are as given."""

    id: str | int
    image: str
    question: str
    path: Path
    hint: str | None = None
    choices: tuple[str, ...] = ()
    gold: Gold | None = None
    error: str | None = None  # why the row cannot be run
    pages: tuple[int, ...] = ()  # those to look at; empty for all
    place: AnswerPlace = field(default_factory=AnswerPlace)
    field: tuple[str, str] | None = None  # its name and type, for a row that scores `extract`

    @property
    def prompt(self) -> str:
        """The question with its hint and lettered choices, as a model reads it."""
        options = (f"{chr(ord('A') + n)}. {choice}" for n, choice in enumerate(self.choices))
        return "\n".join(filter(None, (self.hint, self.question, *options)))


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model said."""

    text: str
    truncated: bool
    confidence: float | None  # the probability of the whole reply, where the model gives it
    usage: Mapping[str, int] | None = None  # token counts from an endpoint
    length: int = 0  # in tokens, the closing one too, where `confidence` is known
    prompt_length: int = field(default=0, compare=False)  # likewise

    @property
    def tokens(self) -> Tokens:
        if self.usage:
            return Tokens(*(self.usage.get(f"{part}_tokens", 0) for part in Tokens._fields))
        return Tokens(self.prompt_length, self.length)


class Tokens(NamedTuple):
    """How many a model read, and how many it wrote."""

    prompt: int = 0
    completion: int = 0


class Message(NamedTuple):
    """A system prompt, or an earlier turn of a conversation."""

    role: Literal["system", "user", "assistant"]
    text: str


class Listener(Protocol):
    """Someone who waits for a reply. Its methods are called on the model's thread."""

    @property
    def gone(self) -> bool:
        """Whether the reply is no longer wanted."""

    def hear(self, text: str) -> bool:
        """Take the reply so far, and say whether it should go on."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """One finished row: its result fields, and its files by name in the order to show them."""

    fields: Mapping[str, Any]
    files: Mapping[str, bytes] = field(default_factory=dict)


class RowProcessor(Protocol):
    """Turns a job's examples into outcomes."""

    @property
    def lanes(self) -> int:
        """How many threads should each work on a batch of their own."""

    @property
    def batch_size(self) -> int:
        """How many questions a batch should have."""

    @property
    def hardware(self) -> Mapping[str, str]:
        """The device and the number format, for the job's record."""

    def start_lane(self) -> None:
        """Prepare the calling thread to be one of the lanes."""

    def process(
        self, groups: Sequence[Sequence[Example]]
    ) -> Iterator[tuple[Example, Outcome | Exception, float]]:
        """Each example's outcome and seconds, as it finishes. A group is about one image."""
