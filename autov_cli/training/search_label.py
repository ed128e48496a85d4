"""Labels for the search: looks on the way to the answer, and beside each a rival that misses it."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np
import safetensors.torch

from autov_cli import metrics
from autov_cli.candidates.relevance import Map
from autov_cli.candidates.windows import area, closer_shape, shared, windows
from autov_cli.errors import InputError
from autov_cli.pipeline import looks, policy
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.search import Search
from autov_cli.ranker import features, sight
from autov_cli.ranker.sight import LookInputs
from autov_cli.reader.layout import in_fractions
from autov_cli.types import (
    FOUND,
    ORIGINAL,
    WHOLE,
    Box,
    Candidate,
    Example,
    Outcome,
    Reply,
    Sheet,
    Size,
    turned,
)

WHOLE_PAGE_SHARE = 0.8  # a box with this share of its page marks a question about the whole
LOWER_LOSS = 0.3  # by which a window must beat its parent, to count as the answer's place


@dataclass(frozen=True)
class _Seen:
    candidate: Candidate
    inputs: LookInputs
    chances: Map
    loss: float | None


def search_row(plan: Plan, example: Example) -> Steps[Outcome]:
    """The gold answer and box choose which tiles are looked at, and never enter a look itself."""
    place, answers = example.place, example.gold.answers if example.gold else ()
    if not (answers or place.box or place.absent):
        raise InputError("The row has nothing to label with; add `answers` or a `bbox`.")
    pages = yield looks.ListPages(plan)
    sheet = Sheet(place.page_among(pages), place.turn)
    width, height = yield looks.Measure(plan, Sheet(sheet.page))
    box = place.box and turned(_fractions(place.box, width, height), place.turn)
    walk = _Walk(plan, random.Random(example.prompt + str(example.id)), answers)
    (overview,) = yield from walk.look([Candidate(ORIGINAL, sheet=sheet)])
    searched: dict[Candidate, list[dict[str, Any]]] = defaultdict(list)  # the search's drafts
    if not box or area(box) < WHOLE_PAGE_SHARE:
        is_found = False
        if plan.card:
            yield from policy.find(plan, search := Search(plan))
            yield from walk.look([each.candidate for each in search.places])
            for each in search.drafted:
                for reading in each.readings.values():
                    signs = {"is_tiled": reading.is_tiled, "evidence": reading.evidence._asdict()}
                    searched[each.candidate].append(_graded(example, reading.draft) | signs)
            is_found = place.absent or any(n["grade"] == 1 for n in chain(*searched.values()))
        if not is_found:
            yield from walk.descend(overview, box)
        others = [page for page in pages if page != sheet.page and not plan.card]
        rivals = [Sheet(page) for page in walk.random.sample(others, min(3, len(others)))]
        for rival in (yield from walk.look([Candidate(ORIGINAL, sheet=s) for s in rivals]))[:2]:
            yield from walk.stray(rival)
    if place.turn or walk.random.random() < (0.2 if plan.card else 0.5):
        turn = 0 if place.turn else walk.random.choice((90, 180, 270))
        yield from walk.look([Candidate(ORIGINAL, sheet=Sheet(sheet.page, turn))])
    rows = [_row(each) | {"searched": searched[each.candidate]} for each in walk.seen.values()]
    if example.gold or place.absent:
        for row, reply in zip(rows, (yield looks.Draft(plan, tuple(walk.seen))), strict=True):
            row |= _graded(example, reply)
    tensors = LookInputs.stack([each.inputs for each in walk.seen.values()])._asdict()
    stored = safetensors.torch.save(tensors, {"format": features.FORMAT})
    fields = {**sheet._asdict(), "box": box, "absent": place.absent, "looks": rows}
    return Outcome(fields, {sight.FILE: stored})


class _Walk:
    def __init__(self, plan: Plan, chance: random.Random, answers: Sequence[str]) -> None:
        self._plan, self.random = plan, chance
        self._answer = Counter(answers).most_common(1)[0][0] if answers else None
        self.seen: dict[Candidate, _Seen] = {}

    def look(self, candidates: Sequence[Candidate]) -> Steps[list[_Seen]]:
        if shown := tuple(each for each in dict.fromkeys(candidates) if each not in self.seen):
            inputs = yield looks.Inspect(self._plan, shown)
            maps = yield looks.Locate(self._plan, shown, tuple(inputs))
            losses = [None] * len(shown)
            if self._answer:
                losses = yield looks.MeasureLoss(self._plan, shown, self._answer)
            self.seen |= {
                n.candidate: n for n in map(_Seen, shown, inputs, maps, losses, strict=True)
            }
        return [self.seen[each] for each in candidates]

    def descend(self, parent: _Seen, box: Box | None) -> Steps[None]:
        """Down to the answer's box or, without one, to where the answer's loss is lowest."""
        sheet, region = parent.candidate.sheet, parent.candidate.box or WHOLE
        size = yield looks.Measure(self._plan, sheet)
        if not (shape := closer_shape(region, size)):
            return
        proposed = [each for each, _ in windows(parent.chances, region, size)]
        if box:
            holding = [each for each in proposed[:1] if shared(each, box) > 0.95 * area(box)]
            missing = [each for each in proposed if shared(each, box) < 0.6 * area(box)]
            # Close up, a rival is nearly always a part of the same page, so fewer will do.
            rivals = (
                1 + (len(proposed) > 8) if _is_large(region, size) else self.random.random() < 0.7
            )
            proposed = [*(holding or [self._around(box, shape)]), *missing[:rivals]]
        else:
            proposed = proposed[:2]
        seen = yield from self.look([Candidate(FOUND, each, sheet) for each in proposed])
        if box and len(seen) > 1 and _is_large(proposed[1], size):
            yield from self.stray(seen[1])
        best = seen[0] if box else min(seen, key=lambda each: each.loss or 0)
        if box or (best.loss or 0) < (parent.loss or 0) - LOWER_LOSS:
            yield from self.descend(best, box)

    def stray(self, parent: _Seen) -> Steps[None]:
        """One step further along a wrong way, where a rival may be legible."""
        sheet = parent.candidate.sheet
        size = yield looks.Measure(self._plan, sheet)
        found = windows(parent.chances, parent.candidate.box or WHOLE, size)
        yield from self.look([Candidate(FOUND, each, sheet) for each, _ in found[:1]])

    def _around(self, box: Box, shape: tuple[float, float]) -> Box:
        """A window that holds the box anywhere in it, or the network would learn its centre."""
        left, top = (
            float(np.clip(self.random.uniform(box[n + 2] - shape[n], box[n]), 0, 1 - shape[n]))
            for n in (0, 1)
        )
        return left, top, min(1, left + shape[0]), min(1, top + shape[1])


def _graded(example: Example, reply: Reply) -> dict[str, Any]:
    grade = metrics.score(reply.text, example.gold, example.choices) if example.gold else 0
    return {"grade": grade, "draft": asdict(reply)}


def _is_large(region: Box, size: Size) -> bool:
    return area(region) * math.prod(size) > 1000**2


def _fractions(box: Box, width: int, height: int) -> Box:
    left, top, right, bottom = in_fractions(box, (width, height))
    if not area(found := (max(0, left), max(0, top), min(1, right), min(1, bottom))):
        raise InputError(
            "The row's `bbox` has no pixels on its page; give left, top, right, bottom."
        )
    return found


def _row(seen: _Seen) -> dict[str, Any]:
    page, turn = seen.candidate.sheet
    return {
        "page": page,
        "turn": turn,
        "box": seen.candidate.box,
        "loss": seen.loss,
        "grade": None,
        "draft": None,
    }
