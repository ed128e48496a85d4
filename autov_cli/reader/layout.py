"""A page's words, as phrases in rows."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from autov_cli.types import Box, Size, Word

_UNSPACED = r"\u3041-\u30fa\u4e00-\u9fff"  # kana and Chinese characters, each a term of its own
NUMERAL = r"\d+(?:[.,:/-]\d+)*"
_SPACE = 1.6  # in heights of print; a wider gap ends a phrase
_SLIGHT_TILT, _STEPS_FOR_A_TILT, _TILT_REACH = 0.015, 3, 8  # a slope, and counts of words
_BLOCK_GAP, _BLOCK_CELLS, _BLOCK_LETTERS = 5, 256, 8


class Term(NamedTuple):
    """A run of letters, or a number with its separators left out. Its box is in pixels."""

    text: str
    box: Box
    phrase: int
    has_colon: bool
    word: int  # the index of the one that it is part of
    spelled: str  # with its separators


def terms_in(text: str) -> Iterator[re.Match[str]]:
    return re.finditer(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|{NUMERAL}", text)


def plain(text: str) -> str:
    """Letters and digits alone, in lower case and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def around(boxes: Sequence[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def in_fractions(box: Box, size: Size) -> Box:
    return box[0] / size[0], box[1] / size[1], box[2] / size[0], box[3] / size[1]


@dataclass(frozen=True, eq=False)
class Print:
    words: Sequence[Word]  # an empty one is print that could not be spelled
    size: Size
    is_own: bool = False  # a PDF's own text, which has no misreadings

    @cached_property
    def terms(self) -> list[Term]:
        found: list[Term] = []
        phrase, last = 0, None
        for index, (word, fractions) in enumerate(self.words):
            left, top, right, bottom = box = self.in_pixels(fractions)
            phrase += not (last and _follows(last, box))
            last, letter = box, (right - left) / max(1, len(word))
            for term in terms_in(word):
                place = left + term.start() * letter, top, left + term.end() * letter, bottom
                has_colon = ":" in word[term.end() :][:2]
                found.append(Term(plain(term[0]), place, phrase, has_colon, index, term[0]))
        return found

    @cached_property
    def numerals(self) -> list[int]:
        return [index for index, term in enumerate(self.terms) if term.text.isdigit()]

    @cached_property
    def phrases(self) -> dict[int, range]:
        """The indices of each phrase's terms."""
        found: dict[int, range] = {}
        for index, term in enumerate(self.terms):
            found[term.phrase] = range(found.get(term.phrase, [index])[0], index + 1)
        return found

    @cached_property
    def letters(self) -> int:
        """Those in words that are too long to come from noise, or from print on its head."""
        return sum(len(word) for word, _ in self.words if len(word) > 3)

    @property
    def is_mostly_spelled(self) -> bool:
        return self.letters > 0.85 * self.length

    @cached_property
    def length(self) -> float:
        """Of all its print, spelled or not, in heights of the print: roughly, in letters."""
        boxes = (self.in_pixels(box) for _, box in self.words)
        return sum((right - left) / (bottom - top) for left, top, right, bottom in boxes)

    def has(self, text: str) -> bool:
        """With the same letters and the same groups of digits, however they are spaced."""
        return _spelled_out(text) in _spelled_out(" ".join(word for word, _ in self.words))

    def tilt_near(self, box: Box) -> float:
        """The slope of the lines around a box: the median from word to word, or 0 if slight."""
        xs, ys, runs, slopes = self._steps
        if self.is_own or not len(runs):
            return 0
        reach = max(box[2] - box[0], _TILT_REACH * runs.mean())
        is_near = np.hypot(xs - (box[0] + box[2]) / 2, ys - (box[1] + box[3]) / 2) < reach
        if is_near.sum() < _STEPS_FOR_A_TILT:
            return 0
        tilt = np.quantile(slopes[is_near], 0.5, weights=runs[is_near], method="inverted_cdf")
        return round(float(tilt), 3) if abs(tilt) > _SLIGHT_TILT else 0

    def row_neighbour(self, box: Box, side: int) -> int | None:
        """The nearest term in the row of `box`: on its right if `side` is 1, or its left if -1."""
        lefts, tops, rights, bottoms = self._boxes
        height, middles = box[3] - box[1], (lefts + rights) / 2
        gaps = middles - box[2] if side > 0 else box[0] - middles
        drifts = self.tilt_near(box) * (middles - (box[0] + box[2]) / 2)
        rises = np.abs((tops + bottoms - box[1] - box[3]) / 2 - drifts)
        # A creased row drifts further, but the term that drifts least is likeliest to be in it.
        fits = (gaps > 0) & (rises < 0.7 * height + np.minimum(0.05 * gaps, height))
        return int(np.where(fits, gaps + 25 * rises, np.inf).argmin()) if fits.any() else None

    def phrase_box(self, index: int) -> Box:
        return around([self.terms[n].box for n in self.phrases[self.terms[index].phrase]])

    @cached_property
    def blocks(self) -> list[Box]:
        """The separate patches of print, such as tags and papers in a photo, as fractions."""
        from scipy import ndimage

        inked = np.zeros((_BLOCK_CELLS, _BLOCK_CELLS), bool)
        for _, (left, top, right, bottom) in self.words:
            down = _BLOCK_GAP * (bottom - top)
            across = down * self.size[1] / self.size[0]
            edges = np.multiply(
                (left - across, top - down, right + across, bottom + down), _BLOCK_CELLS
            )
            x0, y0, x1, y1 = edges.clip(0).astype(int)
            inked[y0 : y1 + 1, x0 : x1 + 1] = True
        patches, count = ndimage.label(inked)
        members: list[list[Word]] = [[] for _ in range(count)]
        for word, box in self.words:
            members[patches[int(box[1] * _BLOCK_CELLS), int(box[0] * _BLOCK_CELLS)] - 1].append(
                (word, box)
            )
        return [
            around([box for _, box in each])
            for each in members
            if sum(len(word) for word, _ in each) >= _BLOCK_LETTERS
        ]

    def in_pixels(self, box: Box) -> Box:
        width, height = self.size
        return box[0] * width, box[1] * height, box[2] * width, box[3] * height

    @cached_property
    def _steps(self) -> np.ndarray:
        """From the middle of each word to that of the next in its phrase: x, y, run and slope."""
        boxes, steps = [self.in_pixels(box) for _, box in self.words], []
        for last, box in pairwise(boxes):
            run, rise = (box[n] + box[n + 2] - last[n] - last[n + 2] for n in (0, 1))
            if run > 0 and _follows(last, box):
                steps.append((box[0], box[1], run / 2, rise / run))
        return np.array(steps).reshape(-1, 4).T

    @cached_property
    def _boxes(self) -> np.ndarray:
        return np.array([term.box for term in self.terms]).reshape(-1, 4).T


class PackedPrint(NamedTuple):
    """A `Print` without an object for each word, so that many pages can be kept."""

    text: str
    boxes: np.ndarray
    size: Size
    is_own: bool

    @classmethod
    def of(cls, words: Sequence[Word], size: Size, is_own: bool) -> PackedPrint:
        return cls(
            " ".join(word for word, _ in words), np.array([n for _, n in words]), size, is_own
        )

    def unpacked(self) -> Print:
        words = zip(self.text.split(" "), map(tuple, self.boxes.tolist()), strict=False)
        return Print([*words], self.size, self.is_own)


def _follows(last: Box, box: Box) -> bool:
    height = max(last[3] - last[1], box[3] - box[1])
    is_level = abs(last[1] + last[3] - box[1] - box[3]) < 1.6 * height
    return is_level and -height < box[0] - last[2] < _SPACE * height


def _spelled_out(text: str) -> str:
    parts = re.findall(r"\d+|[^\W\d_]", unicodedata.normalize("NFKD", text.casefold()))
    return f" {' '.join(parts)} "
