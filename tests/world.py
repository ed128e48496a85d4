"""A made-up document and an honest network, to run policies on without a model."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from autov_cli.candidates.windows import area, coverage, shared, within
from autov_cli.pipeline import looks
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.results import VisualPrompt
from autov_cli.ranker.card import Card
from autov_cli.ranker.sight import CELLS, Sight
from autov_cli.reader.labels import find_labels
from autov_cli.reader.layout import Print
from autov_cli.types import ORIGINAL, WHOLE, Candidate, Reply, Sheet

TRUST = {"right": {"score": 1, "confidence_a_token": 3}, "present": {"holds": 1}}
CARD = Card("model", "0", [], {}, 0, {}, search={"trust": TRUST})
PLAN = Plan((), "low", "low", brief=True, whole=Plan((ORIGINAL,), "medium", "medium"), card=CARD)


def line(text, left, top, letter=0.003, height=0.004):
    """The words of a line of print, with their boxes."""
    return [
        (word[0], (left + word.start() * letter, top, left + word.end() * letter, top + height))
        for word in re.finditer(r"\S+", text)
    ]


def prose(rows=30):
    return [n for row in range(rows) for n in line("lorem ipsum dolor amet", 0.1, 0.1 + row / 100)]


@dataclass
class World:
    """The answer is legible in a window of at most 800 pixels that holds all of `target`."""

    size: tuple = (4000, 3000)
    target: tuple | None = (0.8, 0.7, 0.82, 0.71)
    decoy: tuple | None = None  # it draws the eye more than the target does
    pages: int = 1
    sheet: Sheet = field(default_factory=Sheet)  # the answer's page, upright
    seems_upright: dict = field(default_factory=dict)  # by turn, the turn that it seems to need
    points: float = 5
    words: dict = field(default_factory=dict)  # by sheet, what can be spelled on it
    is_own: bool = False  # every page has text of its own
    question: str = "What is the code?"
    answer: str = "42."
    blurred: str = "7."  # from a look that cannot read it
    plausible: tuple = ()  # replies that the model finds likely, though it does not write them
    surveyed: list = field(default_factory=list)

    def run(self, steps):
        result = None
        try:
            while True:
                result = self._result(steps.send(result))
        except StopIteration as stop:
            return stop.value

    def _result(self, look):
        match look:
            case looks.ListPages():
                return tuple(range(1, self.pages + 1))
            case looks.Measure():
                return self.size
            case looks.ReadPrint():
                return self._print(look.sheet)
            case looks.FindLabels():
                return find_labels(self.question, map(self._print, look.sheets))
            case looks.Propose():
                x, y, *_ = self.target or WHOLE
                box = (max(0, x - 0.2), max(0, y - 0.1), min(1, x + 0.2), min(1, y + 0.1))
                return [
                    Candidate(n, None if n == ORIGINAL else box, look.sheet) for n in look.names
                ]
            case looks.Weigh():
                return [Reply("Not stated.", False, None)]
            case looks.Draw():
                return [VisualPrompt(n.name, None, (), n.box, *n.sheet) for n in look.candidates]
            case looks.Survey():
                self.surveyed += look.candidates
                return [*map(self._sight, look.candidates)]
            case looks.Draft() | looks.Respond():
                said = [
                    self.answer if self._reads(each) else self.blurred for each in look.candidates
                ]
                return [
                    Reply("13" if look.plan.alphabet else text, False, 0.9, length=2)
                    for text in said
                ]
            case looks.MeasureLoss():
                return [0.2 if look.answer in self.plausible else 5]
        assert isinstance(look, looks.Begin)
        self.question = f'"{look.label}"' if look.label else self.question

    def _print(self, sheet):
        return Print(self.words.get(sheet, []), self.size, self.is_own)

    def _shows(self, candidate, box):
        region = candidate.box or WHOLE
        return (
            bool(box) and candidate.sheet == self.sheet and shared(region, box) > 0.99 * area(box)
        )

    def _reads(self, candidate):
        pixels = area(candidate.box or WHOLE) * math.prod(self.size)
        return self._shows(candidate, self.target) and pixels <= 800**2

    def _sight(self, candidate):
        chances = np.full((CELLS, CELLS), 1e-3, np.float32)
        for box, weight in ((self.target, 1), (self.decoy, 2)):
            if self._shows(candidate, box):
                cells = coverage(within(box, candidate.box or WHOLE), CELLS)
                chances += weight * cells / cells.sum()
        page, turn = candidate.sheet
        needed = self.seems_upright.get(turn, self.sheet.turn if page == self.sheet.page else 0)
        turns = [0 if (turn + 90 * n) % 360 == needed else -6 for n in range(4)]
        holds, score = (
            8 * each - 4 for each in (self._shows(candidate, self.target), self._reads(candidate))
        )
        return Sight(chances / chances.sum(), holds, score, 2, self.points, tuple(turns))
