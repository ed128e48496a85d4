"""Where a search may go next: to the question's words, to patches of print, or by the map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autov_cli.candidates.relevance import Map
from autov_cli.candidates.windows import area, coverage, overlap, shared, windows
from autov_cli.pipeline.overviews import Overview
from autov_cli.ranker.sight import CELLS, Sight
from autov_cli.reader.layout import in_fractions
from autov_cli.types import FOUND, WHOLE, Box, Candidate, Size

_UNFORESEEN = 0.15  # the share of each map that is spread evenly, so that no place is ruled out
_UNLABELLED = 0.03  # the least chance that an answer stands by none of the labels
_IN_A_PATCH = 0.7  # of that chance, where a large picture has patches of print
_SAME_PLACE = 0.55  # two windows' overlap
_SMALLEST_WINDOW = 400  # pixels


@dataclass(frozen=True)
class Lead:
    """A window that could be looked at."""

    candidate: Candidate
    promise: float  # the chance that the answer is in it
    page: Overview  # that it started from
    row: Box | None = None  # of a label, which any window in its place must show too

    def is_served_by(self, seen: Candidate) -> bool:
        """Whether that window makes this one needless."""
        wanted = self.candidate.box or WHOLE
        if not seen.box or seen.sheet != self.candidate.sheet:
            return False
        if not self.row:
            return overlap(seen.box, wanted) > _SAME_PLACE
        shows_row = shared(seen.box, self.row) > 0.98 * area(self.row)
        return shows_row and area(seen.box) < 2 * area(wanted)


def starts(overviews: Sequence[Overview]) -> list[tuple[float, list[Lead]]]:
    """For each page, the chance that it is the answer's, and leads that share that chance."""
    unlabelled = max(_UNLABELLED, 1 - sum(each.labelled for each in overviews)) / len(overviews)
    odds = [math.exp(each.sight.holds) * (each.labelled + unlabelled) for each in overviews]
    total = sum(odds)
    return [
        (n / total, _first_leads(each, unlabelled)) for n, each in zip(odds, overviews, strict=True)
    ]


def _first_leads(page: Overview, unlabelled: float) -> list[Lead]:
    size, chances = page.size, _chances(page.sight)
    found: list[tuple[Box, float, Box | None]] = []
    for label in page.labels:
        # The model's own attention tells the label that is meant from words in passing.
        weight = label.chance * _stands_out(window := label.window(size), chances) ** 0.5
        found.append((window, weight, in_fractions(label.row, size)))
    if patches := [_padded(each, size) for each in page.patches]:
        weights = [_stands_out(each, chances) ** 0.5 for each in patches]
        scale = _IN_A_PATCH * unlabelled / sum(weights)
        found += [(box, scale * n, None) for box, n in zip(patches, weights, strict=True)]
        unlabelled *= 1 - _IN_A_PATCH
    total = unlabelled + sum(weight for _, weight, _ in found)
    found += [(box, unlabelled * share, None) for box, share in windows(chances, WHOLE, size)]
    sheet = page.candidate.sheet
    return [Lead(Candidate(FOUND, box, sheet), n / total, page, row) for box, n, row in found]


def closer_leads(taken: Lead, sight: Sight) -> list[Lead]:
    """From a window. Their promises are shares of the belief in it."""
    window, page = taken.candidate, taken.page
    found = windows(_chances(sight), window.box or WHOLE, page.size)
    return [Lead(Candidate(FOUND, box, window.sheet), share, page) for box, share in found]


def _chances(sight: Sight) -> Map:
    return (1 - _UNFORESEEN) * sight.chances + _UNFORESEEN / sight.chances.size


def _stands_out(box: Box, chances: Map) -> float:
    """How much likelier the map finds a box than it would if it were flat."""
    cells = coverage(box, CELLS)
    return float((cells * chances).sum() / cells.sum() * CELLS**2)


def _padded(block: Box, size: Size) -> Box:
    left, top, right, bottom = block
    width, height = (right - left) * size[0], (bottom - top) * size[1]
    wide = max(1.1 * width, 0.4 * height, _SMALLEST_WINDOW)
    tall = max(1.1 * height, wide / 2)
    across, down = (wide - width) / size[0] / 2, (tall - height) / size[1] / 2
    return max(0, left - across), max(0, top - down), min(1, right + across), min(1, bottom + down)
