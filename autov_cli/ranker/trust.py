"""How far to trust each of a question's draft replies, given all that the search has read."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz import fuzz

from autov_cli.types import Reply


class Evidence(NamedTuple):
    """What a page's print says about a draft. Each is from 0 to 1."""

    has_print: float = 0
    printed: float = 0  # letter for letter
    nearly_printed: float = 0
    refuted: float = 0  # a PDF's own text does not have it
    repunctuated: float = 0  # its digits are printed, but as another kind of number
    labelled: float = 0  # the chance of the question's labels that it stands by
    exactly_labelled: float = 0  # the exactness of the best of those
    has_exact_label: float = 0  # and of the best on its page
    claimed: float = 0  # it stands by other words than those, or is itself the label
    cut_short: float = 0  # its phrase goes on
    alone: float = 0  # it is printed, and no other number is written as it is
    crowded: float = 0  # many are, and no label tells them apart
    has_label: float = 0  # the chance of all the labels in the file


SIGNS = (
    "constant",
    "score",
    "holds",
    "confidence",
    "confidence_a_token",
    "is_window",
    "support",
    "rival",
    "page_holds",
    "is_tiled",
    "is_proposed",
    "proposal_likeness",
    *Evidence._fields,
)


class Reading(NamedTuple):
    """A draft, with the network's log-odds for its look and for the overview of its page."""

    draft: Reply
    score: float
    holds: float
    page_holds: float
    is_window: bool
    is_tiled: bool = False  # the page beside the window was read in several tiles
    evidence: Evidence = Evidence()
    is_proposed: bool = False  # by the print; its confidence is the model's for a mean token


class Graded(NamedTuple):
    """A question's readings, to fit on."""

    readings: Sequence[Reading]
    are_right: Sequence[bool]
    is_present: bool


@dataclass(frozen=True)
class Trust:
    """Two logistic models over SIGNS. They are fitted on questions that the network never saw."""

    # By sign. Unfitted, they go by the network's score alone, and never call an answer absent.
    right: Mapping[str, float] = field(default_factory=lambda: {"score": 1})
    present: Mapping[str, float] = field(default_factory=lambda: {"constant": 3})

    def chances(self, readings: Sequence[Reading]) -> list[float]:
        """That each reading is exactly right."""
        return [*map(sigmoid, signs(readings) @ _vector(self.right))]

    def presence(self, readings: Sequence[Reading], weights: Sequence[float]) -> float:
        """That the document has an answer at all, judged by the best weighted reading."""
        best = np.argmax(np.multiply(self.chances(readings), np.add(weights, 1e-6)))
        return sigmoid(signs(readings)[best] @ _vector(self.present))

    def fitted(self, questions: Sequence[Graded]) -> Trust:
        """Starting from these weights, which a few questions then move little."""
        tables = [signs(each.readings) for each in questions]
        truths = np.concatenate([each.are_right for each in questions])
        right = fit_logistic(np.concatenate(tables), truths, _vector(self.right))
        present, known = _vector(self.present), np.array([each.is_present for each in questions])
        if not known.all():
            winners = np.array([table[(table @ right).argmax()] for table in tables])
            present = fit_logistic(winners, known, present)
        return Trust(*(dict(zip(SIGNS, each, strict=True)) for each in (right, present)))


def _vector(weights: Mapping[str, float]) -> list[float]:
    return [weights.get(name, 0) for name in SIGNS]


def signs(readings: Sequence[Reading]) -> NDArray[np.float64]:
    """(readings, SIGNS). Other views support a reading if they say the same, or else rival it."""
    texts = [re.sub(r"[^\w.,/-]", "", each.draft.text.casefold()).strip(".") for each in readings]
    merits = [sigmoid(each.score) * (each.draft.confidence or 0) for each in readings]
    drafts, rows = [n for n, each in enumerate(readings) if not each.is_proposed], []
    for index, each in enumerate(readings):
        others = [(texts[n] == texts[index], merits[n]) for n in drafts if n != index]
        confidence = math.log(max(each.draft.confidence or 0, 1e-4))
        row = (
            1,
            each.score,
            each.holds,
            math.log(0.02 - confidence),  # spreads out the values near certainty
            confidence / max(1, each.draft.length),
            each.is_window,
            min(1.5, sum(merit for agrees, merit in others if agrees)),
            max((merit for agrees, merit in others if not agrees), default=0),
            each.page_holds,
            each.is_tiled,
            each.is_proposed,
            each.is_proposed and max(fuzz.ratio(texts[index], texts[n]) for n in drafts) / 100,
            *each.evidence,
        )
        rows.append(row)
    return np.array(rows, np.float64)


def fit_logistic(
    rows: NDArray[np.float64], truths: NDArray[np.float64], start: Sequence[float]
) -> list[float]:
    """With a ridge, so that a few rows leave the weights near `start`."""
    weights = np.array(start, np.float64)
    # A bound on the curvature: Newton's own steps overshoot from a start that is sure and wrong.
    step = np.linalg.inv(rows.T @ rows / 4 + np.eye(len(weights)))
    for _ in range(1000):
        chances = (1 + np.tanh(rows @ weights / 2)) / 2
        weights -= step @ (rows.T @ (chances - truths) + weights - start)
    return [round(each, 4) for each in weights.tolist()]


def sigmoid(odds: float) -> float:
    return (1 + math.tanh(odds / 2)) / 2
