"""What the pipeline remembers while a question is open, so that no model work is repeated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachetools import LRUCache
from PIL.Image import Image
from torch import Tensor

from autov_cli.candidates.relevance import Attention, Map
from autov_cli.candidates.subject import Subject
from autov_cli.data.pages import Document
from autov_cli.pipeline.plan import Stage
from autov_cli.ranker.features import Features
from autov_cli.reader.layout import PackedPrint, Print
from autov_cli.types import Candidate, Detail, Listener, Message, Sheet, Size, Tokens
from autov_cli.vlm.backend import Backend, Prompt

type Shot = tuple[Backend[Any], Detail, Candidate]  # a candidate's own image, for one model
type Asked[L] = Sequence[tuple[QuestionMemory, L]]


_KEPT_TOKENS = 6000  # of a document's views; bounds the memory, however many pages it has
_KEPT_WORDS = 1_000_000  # 40 MB


class Encoded(NamedTuple):
    view: Any
    tokens: int

    def weight(self) -> int:
        return min(self.tokens or _KEPT_TOKENS // 4, _KEPT_TOKENS // 2)  # uncounted ones are pixels


class Encodings:
    """What the models made of one file. It may outlive the open file, but serves one thread."""

    def __init__(self) -> None:
        self.views: LRUCache[Shot, Encoded] = LRUCache(_KEPT_TOKENS, Encoded.weight)
        self.generic: LRUCache[Stage, Map] = LRUCache(8)  # attention when nothing is asked
        self.prints: LRUCache[Sheet, Print] = LRUCache(4)
        # Packed, so that the fields of a long scan do not each read it again.
        self.packed: LRUCache[Sheet, PackedPrint] = LRUCache(_KEPT_WORDS, _weight)


def _weight(packed: PackedPrint) -> int:
    return min(10 + len(packed.boxes), _KEPT_WORDS // 2)


class DocumentMemory:
    """Shared by the questions about one file."""

    def __init__(self, document: Document, encodings: Encodings | None = None) -> None:
        self.document, encodings = document, encodings or Encodings()
        self.views, self.generic, self.prints = encodings.views, encodings.generic, encodings.prints
        self.packed = encodings.packed
        self._images: LRUCache[Sheet, Image] = LRUCache(1)
        self._sizes: dict[int, Size] = {}

    def image(self, sheet: Sheet) -> Image:
        if sheet not in self._images:
            self._images[sheet] = self.document.page(sheet.page).render(turn=sheet.turn)
        return self._images[sheet]

    def size(self, sheet: Sheet) -> Size:
        if sheet.page not in self._sizes:
            self._sizes[sheet.page] = self.document.page(sheet.page).size
        width, height = self._sizes[sheet.page]
        return (height, width) if sheet.turn % 180 else (width, height)


@dataclass(eq=False)
class QuestionMemory:
    shared: DocumentMemory
    question: str
    pages: tuple[int, ...]  # those to look at; empty for all
    seconds: float = 0.0
    history: tuple[Message, ...] = ()
    listener: Listener | None = None
    label: str | None = None
    spent: Tokens = field(default_factory=Tokens)  # on all replies and drafts
    tokens: dict[Shot, int] = field(default_factory=dict)  # of all that was encoded for it
    prompts: LRUCache[tuple[Shot, str], Prompt[Any]] = field(default_factory=lambda: LRUCache(16))
    familiarity: Tensor | None = None  # at its first look, which the later ones are compared with
    # For the candidates of a pool:
    attention: dict[Stage, Attention] = field(default_factory=dict)
    subjects: dict[Stage, Subject] = field(default_factory=dict)
    drawings: dict[tuple[Stage, str], Image] = field(default_factory=dict)
    views: dict[Shot, Encoded] = field(default_factory=dict)
    features: dict[Shot, Features] = field(default_factory=dict)

    def begin(self, question: str, label: str | None) -> None:
        """Forget all that depended on the question before."""
        self.question, self.label, self.familiarity = question, label, None
        for store in (
            self.attention,
            self.subjects,
            self.drawings,
            self.views,
            self.features,
            self.prompts,
        ):
            store.clear()
