"""The search's first looks: which pages to try, and which way up each of them is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from autov_cli.candidates.windows import area
from autov_cli.pipeline import looks
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.plan import Plan
from autov_cli.ranker.sight import Sight
from autov_cli.reader.labels import Label
from autov_cli.reader.layout import Print
from autov_cli.types import ORIGINAL, Box, Candidate, Sheet, Size

_SMALL_SIDE, _CHART_SIDE, _ORDINARY_SIDE = 768, 1100, 2560  # in pixels; tiles can read the last
_ANY_PRINT, _SOME_PRINT, _MUCH_PRINT = 20, 80, 330  # in letters
_LARGEST_PATCH = 0.3  # of a page's area
_PAGES_AT_ONCE = 8
_LABELLED_PAGES, _ENOUGH_LABELS = 4, 0.93  # that few pages, with that chance, spare the others
_TURN_EVIDENCE = 3.0  # in log-odds a look, that a page must have against being upright
_SURELY_UPRIGHT, _LEGIBLE = 100, 40  # letters that the reader can spell
_CLEARLY_MORE, _SURELY_ON_ITS_HEAD = 2, 0.9


@dataclass(frozen=True)
class Overview:
    candidate: Candidate
    sight: Sight
    size: Size
    length: float  # of its print, in letters
    blocks: Sequence[Box]  # of its print, if it is large
    labels: Sequence[Label]

    @property
    def is_ordinary(self) -> bool:
        return max(self.size) <= _ORDINARY_SIDE

    @property
    def shows_all(self) -> bool:
        """A closer look would add nothing."""
        return max(self.size) <= _SMALL_SIDE and self.length < _ANY_PRINT

    @property
    def is_filled(self) -> bool:
        return any(area(each) >= _LARGEST_PATCH for each in self.blocks)

    @property
    def patches(self) -> list[Box]:
        """Blocks of print that one window can show, such as tags and papers in a photo."""
        return [each for each in self.blocks if area(each) < _LARGEST_PATCH]

    def is_document(self, may_be_chart: bool) -> bool:
        """Whether it has print enough to be worth several tiles. A small chart has not."""
        may_be_chart &= max(self.size) <= _CHART_SIDE
        return self.length >= (_MUCH_PRINT if may_be_chart else _SOME_PRINT)

    @property
    def labelled(self) -> float:
        """The chance that the answer stands by one of this page's labels."""
        return sum(each.chance for each in self.labels)


def overviews(plan: Plan, pages: Sequence[int]) -> Steps[list[Overview]]:
    """Upright overviews of the pages that may hold the answer, in the file's order."""
    sheets, sights, own = [], dict[Sheet, Sight](), set[Sheet]()
    for page in pages:
        printed: Print = yield looks.ReadPrint(plan, Sheet(page))
        sheet = Sheet(page) if printed.is_own else (yield from _turn_by_print(plan, page, printed))
        if not sheet:
            sheet, sights[sheet] = yield from _turn_by_sight(plan, page)
        if printed.is_own:
            own.add(sheet)
        sheets.append(sheet)
    found: list[list[Label]] = yield looks.FindLabels(plan, tuple(sheets))
    labels = dict(zip(sheets, found, strict=True))
    kept = _worth_a_look(labels, own)
    for some in batched(
        (each for each in kept if each not in sights), _PAGES_AT_ONCE, strict=False
    ):
        sights.update(
            zip(some, (yield looks.Survey(plan, (*map(_whole_page, some),))), strict=True)
        )
    result = []
    for sheet in kept:
        # A PDF's own text reads the same any way up, and other scripts can pass for Latin
        # when they stand on their heads.
        turns = sights[sheet].turns
        if np.argmax(turns) if sheet in own else np.exp(turns[2]) > _SURELY_ON_ITS_HEAD:
            sheet, sights[sheet] = yield from _turn_by_sight(plan, sheet.page)
            if sheet not in labels:
                (labels[sheet],) = yield looks.FindLabels(plan, (sheet,))
        printed = yield looks.ReadPrint(plan, sheet)
        blocks = printed.blocks if max(printed.size) > _ORDINARY_SIDE else []
        facts = printed.size, printed.length, blocks, labels[sheet]
        result.append(Overview(_whole_page(sheet), sights[sheet], *facts))
    return result


def _worth_a_look(labels: dict[Sheet, list[Label]], own: set[Sheet]) -> list[Sheet]:
    chances = {sheet: sum(each.chance for each in found) for sheet, found in labels.items()}
    best = sorted(filter(chances.get, chances), key=lambda n: -chances[n])[:_LABELLED_PAGES]
    if best and chances[best[0]] > _ENOUGH_LABELS:
        return [sheet for sheet in labels if sheet in best and chances[sheet] > 0.1]
    # The reader may have missed a label in a scan, but a PDF's own text is whole.
    return [sheet for sheet in labels if not best or sheet in best or sheet not in own]


def _turn_by_print(plan: Plan, page: int, unturned: Print) -> Steps[Sheet | None]:
    """The way up in which clearly the most print can be spelled, if there is one."""
    if unturned.letters >= _SURELY_UPRIGHT and unturned.is_mostly_spelled:
        return Sheet(page)
    if max(unturned.size) > _ORDINARY_SIDE:  # three more readings would cost more than a look
        return None
    letters = {0: unturned.letters}
    for turn in (90, 180, 270):
        letters[turn] = (yield looks.ReadPrint(plan, Sheet(page, turn))).letters
    best, second, *_ = sorted(letters, key=lambda turn: -letters[turn])
    is_clear = letters[best] >= max(_LEGIBLE if best else 15, _CLEARLY_MORE * letters[second])
    return Sheet(page, best) if is_clear else None


def _turn_by_sight(plan: Plan, page: int) -> Steps[tuple[Sheet, Sight]]:
    """One look only proposes a turn. The look at the turned page must agree."""
    seen: dict[int, Sight] = {}
    best = 0
    while best not in seen:
        (seen[best],) = yield looks.Survey(plan, (_whole_page(Sheet(page, 90 * best)),))
        evidence = np.mean([np.roll(each.turns, turn) for turn, each in seen.items()], 0)
        evidence[0] += _TURN_EVIDENCE * (len(seen) > 1)
        best = int(evidence.argmax())
    return Sheet(page, 90 * best), seen[best]


def _whole_page(sheet: Sheet) -> Candidate:
    return Candidate(ORIGINAL, sheet=sheet)
