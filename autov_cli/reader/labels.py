"""Find a question's words in a document's print. A value stands beside its label, or under it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import chain, groupby, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz, process

from autov_cli.candidates.windows import shared
from autov_cli.reader.layout import Print, around, plain, terms_in
from autov_cli.types import Box, Size

_ALIKE, _FUZZY_FROM = 0.74, 4  # a word of that many letters or more may be misread
_WIDE, _CLOSE = (
    (52, 2),
    (32, 4.5),
)  # a window's least width, in heights of the print, and its aspect
_WIDEST = 80
_LEAST_CHANCE, _KEPT_A_PAGE = 0.02, 12
# In log-odds against no label at all. No word weighs more than another for what it says.
_WEIGHTS = {
    "constant": -4.2,
    "letters": 1.3,
    "likeness": 5,
    "in_order": 0.9,
    "whole": 2.7,
    "repeats": -0.4,
    "pages": -1,
    "colon": 1,
    "number": 0.8,
    "stressed": 3.2,
}


@dataclass(frozen=True)
class Label:
    """Words of the question that stand together on a page. Boxes are in its pixels."""

    span: range  # of the page's terms
    box: Box
    row: Box  # with the rest of its phrase, and the next phrase in its row
    height: float  # of its print
    chance: float = 0  # that the answer stands by it
    exactness: float = 0  # 1 if it is all of the stressed words, and no others

    def window(self, size: Size, is_close: bool = False) -> Box:
        """In fractions of the page: its row at a legible size, with many rows around it or few."""
        (left, top, right, bottom), (width, height) = self.row, size
        least, aspect = _CLOSE if is_close else _WIDE
        wide = min(width, max(least * self.height, right - left + 8 * self.height))
        tall = min(height, max(wide / aspect, bottom - top + 2 * self.height))
        x = min(max(0, left - 0.22 * (wide - right + left)), width - wide)
        y = min(max(0, (top + bottom) / 2 - (0.36 if is_close else 0.42) * tall), height - tall)
        return x / width, y / height, min(1, (x + wide) / width), min(1, (y + tall) / height)

    def names(self, box: Box, page: Print) -> bool:
        """Whether print in `box` is where this label's value would be."""
        left, top, right, bottom = self.box
        drift = page.tilt_near(self.box) * (box[0] + box[2] - left - right)
        is_level = abs(box[1] + box[3] - top - bottom - drift) / 2 < 0.8 * self.height
        is_beside = is_level and left < box[0] < self.row[2] + 30 * self.height
        is_under = 0 < box[1] - top < 3.5 * self.height and box[0] < right and box[2] > left
        after = page.row_neighbour(page.phrase_box(self.span[0]), 1)
        return (
            is_beside or is_under or (after is not None and shared(page.terms[after].box, box) > 0)
        )


class _Match(NamedTuple):
    words: tuple[str, ...]  # of the question
    span: range
    signs: dict[str, float]

    @property
    def odds(self) -> float:
        return math.exp(sum(_WEIGHTS[name] * each for name, each in self.signs.items()))

    @property
    def exactness(self) -> float:
        return self.signs["whole"] * self.signs["stressed"] * (1 + self.signs["likeness"]) ** 2


def find_labels(question: str, pages: Iterable[Print]) -> list[list[Label]]:
    """The likely ones of each page. Their chances, over all pages, add up to less than 1."""
    pages_with, found = Counter[tuple[str, ...]](), []
    for page in pages:
        matches = [*_matches(question, page)]
        pages_with.update((repeats := Counter(each.words for each in matches)).keys())
        for match in matches:
            match.signs["repeats"] = math.log(repeats[match.words])
        best = nlargest(_KEPT_A_PAGE, matches, key=lambda each: each.odds)
        found.append([(each, placed(page, each.span)) for each in best])
    for match, _ in chain(*found):
        match.signs["pages"] = math.log(pages_with[match.words])
    total = 1 + sum(match.odds for match, _ in chain(*found))
    return [
        [
            replace(n, chance=m.odds / total, exactness=m.exactness)
            for m, n in own
            if m.odds / total > _LEAST_CHANCE
        ]
        for own in found
    ]


def placed(page: Print, span: range) -> Label:
    boxes, row = [page.terms[index].box for index in span], page.phrase_box(span[0])
    height = max(5, *(bottom - top for _, top, _, bottom in boxes))
    if (beside := page.row_neighbour(row, 1)) is not None:
        row = around([row, page.phrase_box(beside)])
    left = max(row[0], boxes[0][0] - _WIDEST / 3 * height)
    return Label(
        span, around(boxes), (left, row[1], min(row[2], left + _WIDEST * height), row[3]), height
    )


def _matches(question: str, page: Print) -> Iterator[_Match]:
    asked, terms = [*terms_in(question)], page.terms
    words, stressed = [plain(each[0]) for each in asked], _stressed(question, asked)
    hits, neighbours = _hits(words, page), {*pairwise(words)}
    for _, members in groupby(hits, lambda index: terms[index].phrase):
        for run in _runs([*members]):
            span, said = range(run[0], run[-1] + 1), [w for index in run for w in hits[index][0]]
            own = tuple(dict.fromkeys(said))
            if (letters := sum(map(len, own))) < 2:
                continue
            beside = page.row_neighbour(terms[span[-1]].box, 1)
            after = terms[beside : beside + 2] if beside is not None else []
            others = sum(len(terms[n].text) for n in _label_part(page, span) if n not in run)
            signs = {
                "constant": 1,
                "letters": math.log(letters),
                "likeness": fmean(hits[index][1] for index in run) - 1,
                "in_order": min(2, len(neighbours.intersection(pairwise(said)))),
                "whole": letters / (letters + others),
                "colon": terms[span[-1]].has_colon,
                "number": any(each.text.isdigit() for each in after),
                "stressed": sum(map(len, stressed & {*own})) / max(1, sum(map(len, stressed))),
            }
            yield _Match(own, span, signs)


def _hits(words: list[str], page: Print) -> dict[int, tuple[tuple[str, ...], float]]:
    """By term, the question's words that it spells, and how alike the two are from 0 to 1."""
    parts = [*zip(words, strict=True), *pairwise(words)]  # two words may be printed as one
    wanted = ["".join(each) for each in parts]
    if not (words and page.terms):
        return {}
    alike = process.cdist([each.text for each in page.terms], wanted, scorer=fuzz.ratio) / 100
    least = [
        1 if len(text) < _FUZZY_FROM or text.isdigit() else _ALIKE + 0.1 * (len(each) > 1)
        for text, each in zip(wanted, parts, strict=True)
    ]
    alike[alike < least] = 0
    found = np.flatnonzero(alike.any(1)).tolist()
    hits = {n: (parts[alike[n].argmax()], float(alike[n].max())) for n in found}
    # And one may be printed as two.
    for index, (first, second) in enumerate(pairwise(page.terms)):
        if first.phrase == second.phrase and (word := first.text + second.text) in words:
            hits[index] = hits[index + 1] = (word,), 1
    return dict(sorted(hits.items()))


def _runs(indices: list[int]) -> Iterator[list[int]]:
    """One term that does not match may stand between two that do."""
    for each in np.split(indices, np.flatnonzero(np.diff(indices) > 2) + 1):
        yield each.tolist()


def _label_part(page: Print, span: range) -> list[int]:
    """The words of a phrase around `span`, up to a colon or a number on either side."""
    terms, whole, found = page.terms, page.phrases[page.terms[span[0]].phrase], [*span]
    for index in reversed(range(whole.start, span.start)):
        if terms[index].has_colon or terms[index].text[:1].isdigit():
            break
        found.append(index)
    for index in range(span.stop, whole.stop):
        if terms[index - 1].has_colon or terms[index].text[:1].isdigit():
            break
        found.append(index)
    return found


def _stressed(question: str, asked: list[re.Match[str]]) -> set[str]:
    """The words in quotation marks, or else those with a capital in the middle of a sentence."""
    if quoted := re.findall(r"""(?<!\w)["'“„‘«](.+?)["'”“’»](?!\w)""", question):  # noqa: RUF001
        return {plain(each[0]) for each in terms_in(" ".join(quoted))}
    capitals = (each for each in asked[1:] if each[0][0].isupper() and len(each[0]) > 1)
    return {
        plain(n[0]) for n in capitals if not question[: n.start()].rstrip(" ").endswith((*".?!\n",))
    }
