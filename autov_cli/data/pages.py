"""What every kind of document offers: numbered pages, of which any region can be drawn."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from PIL import Image

from autov_cli.errors import InputError
from autov_cli.types import WHOLE, Box, Size, Word

type Pixels = tuple[int, int, int, int]  # left, top, right, bottom

MAX_PAGES = 5_000

_CLOCKWISE = {
    0: None,
    90: Image.Transpose.ROTATE_270,
    180: Image.Transpose.ROTATE_180,
    270: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Page:
    """A handle that holds no pixels. It works for as long as its document is open."""

    document: Document
    number: int
    size: Size
    lossy: bool

    def render(self, box: Box = WHOLE, turn: int = 0, long_side: int | None = None) -> Image.Image:
        """Cut out `box`, in fractions of the page, then turn it clockwise. The RGB result is new.

        `long_side` is an upper bound for a raster page, and the size wanted of a PDF's.
        """
        transpose = _CLOCKWISE[turn]
        left, right = _span(box[0], box[2], self.size[0])
        top, bottom = _span(box[1], box[3], self.size[1])
        image = self.document.draw(self, (left, top, right, bottom), long_side)
        if transpose is not None:
            image = image.transpose(transpose)
        image.info = {"lossy": True} if self.lossy else {}
        return image

    def words(self) -> list[Word]:
        """A PDF's own text, with boxes in fractions of the page as it is displayed."""
        return self.document.words(self)


class Document(ABC):
    """An open file. Any thread may use it and its pages."""

    def __init__(self, name: str, count: int) -> None:
        if count > MAX_PAGES:
            raise InputError(f"{name} is past the limit of {MAX_PAGES:,} pages; split it up.")
        self.name = name
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def page(self, number: int) -> Page:
        """The page with this number, counted from 1."""
        if not 1 <= number <= len(self):
            raise InputError(f"{self.name} has no page {number}; its last page is {len(self)}.")
        return self._describe(number)

    @abstractmethod
    def draw(self, page: Page, region: Pixels, long_side: int | None) -> Image.Image:
        """The work behind `Page.render`."""

    def words(self, page: Page) -> list[Word]:
        return []

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _describe(self, number: int) -> Page: ...


class NoDocument(Document):
    """What a question of text alone is about."""

    def __init__(self) -> None:
        super().__init__("The question", 0)

    def draw(self, page: Page, region: Pixels, long_side: int | None) -> Image.Image:
        raise NotImplementedError

    def close(self) -> None: ...

    def _describe(self, number: int) -> Page:
        raise NotImplementedError


def parse_pages(text: str) -> tuple[int, ...]:
    """The numbers that a text such as `1-3,7` names, in order and once each."""
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\N{EN DASH}]\s*(\d{1,9})\s*)?", part)
        if not match or not 1 <= (first := int(match[1])) <= (last := int(match[2] or first)):
            raise InputError(f"{text!r} is not a list of pages; count from 1, as in 1-3,7.")
        if last > MAX_PAGES:
            raise InputError(f"Page {last} is past the limit of {MAX_PAGES:,}; name a lower one.")
        numbers.update(range(first, last + 1))
    return tuple(sorted(numbers))


def scaled(region: Pixels, long_side: int | None) -> Size:
    """The size of a region once its longer side is `long_side`."""
    width, height = region[2] - region[0], region[3] - region[1]
    scale = long_side / max(width, height) if long_side else 1
    return max(1, round(width * scale)), max(1, round(height * scale))


def _span(start: float, end: float, length: int) -> tuple[int, int]:
    """Whole pixels, at least one, and all on the page."""
    first = min(max(round(start * length), 0), length - 1)
    return first, min(max(round(end * length), first + 1), length)
