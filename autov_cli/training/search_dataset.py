"""A question's labelled looks, and what each of them teaches the search's network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from autov_cli.candidates.windows import area, coverage, shared, within
from autov_cli.jobs.job import Row
from autov_cli.ranker.net import reward_loss
from autov_cli.ranker.sight import CELLS, LookInputs
from autov_cli.training.search_label import LOWER_LOSS, WHOLE_PAGE_SHARE
from autov_cli.types import WHOLE, Box

EXACT = 0.99  # a grade
_UNKNOWN = -1
_UNBOXED_WEIGHT = 0.3  # of a map that the model's loss taught


class Targets(NamedTuple):
    """For each look. What the labels do not tell is negative, or a map of zeros."""

    maps: Tensor  # (looks, CELLS²)
    verdicts: Tensor  # (looks, 4): holds, score, gain and points, as in `Sight`
    turns: Tensor  # (looks,)


@dataclass(frozen=True, eq=False)
class SearchQuestion:
    image: str  # a digest of its content
    path: Path  # of its looks' inputs
    looks: Sequence[Row]
    absent: bool
    targets: Targets
    costs: Tensor  # (looks,)

    @classmethod
    def of(cls, row: Row, image: str, path: Path) -> Self:
        looks = row["looks"]
        maps = np.array([_map(row, look).flatten() for look in looks], np.float32)
        verdicts = torch.tensor([_verdicts(row, look) for look in looks], dtype=torch.float32)
        turns = torch.tensor([_turn(row, look) for look in looks])
        # A right reply in other words has a high loss, so a grade outweighs it.
        costs = [0.0 if n["loss"] is None else -math.exp(-n["loss"]) - n["grade"] for n in looks]
        targets = Targets(torch.from_numpy(maps), verdicts, turns)
        return cls(image, path, looks, row["absent"], targets, torch.tensor(costs))

    def inputs(self) -> LookInputs:
        return LookInputs(**safetensors.torch.load(self.path.read_bytes()))


class SearchStep(NamedTuple):
    """A batch of questions: their looks in one row, and the table that they fill."""

    inputs: LookInputs
    targets: Targets
    costs: Tensor  # (questions, most looks)
    real: Tensor  # False on padding


class SearchObjective:
    def collate(self, questions: Sequence[SearchQuestion]) -> SearchStep:
        return SearchStep(
            LookInputs(*map(torch.cat, zip(*(each.inputs() for each in questions), strict=True))),
            Targets(*map(torch.cat, zip(*(each.targets for each in questions), strict=True))),
            pad_sequence([each.costs for each in questions], True),
            pad_sequence(
                [torch.ones(len(each.costs), dtype=torch.bool) for each in questions], True
            ),
        )

    def judge(self, outputs: tuple[Tensor, ...], step: SearchStep) -> tuple[Tensor, Tensor]:
        (maps, verdicts, turns), wanted = outputs, step.targets
        placing = -(maps * wanted.maps).sum() / wanted.maps.sum().clamp(min=1)
        known = wanted.verdicts >= 0
        errors = F.binary_cross_entropy_with_logits(verdicts, wanted.verdicts, reduction="none")
        judging = ((errors * known).sum(0) / known.sum(0).clamp(min=1)) @ errors.new_tensor(
            [2, 2, 0.3, 0.3]
        )
        turning = F.nll_loss(turns, wanted.turns, ignore_index=_UNKNOWN, reduction="sum")
        turning = turning / (wanted.turns >= 0).sum().clamp(min=1)
        scores = torch.zeros_like(step.costs).masked_scatter(step.real, verdicts[:, 1])
        ranking = reward_loss(scores, step.costs, step.real, weighted=True)
        return placing + judging + turning + ranking, verdicts


def _is_on_sheet(row: Row, look: Row) -> bool:
    return bool((look["page"], look["turn"]) == (row["page"], row["turn"]))


def _share_shown(box: Box, look: Row) -> float:
    return shared(box, look["box"] or WHOLE) / area(box)


def _map(row: Row, look: Row) -> np.ndarray:
    box, weight = row["box"], 1.0
    if not box and not look["box"] and look["loss"] is not None:
        closer = [n for n in row["looks"] if n["box"] and _is_on_sheet(row, n)]
        best = min(closer, key=lambda each: each["loss"], default=look)
        box, weight = best["loss"] < look["loss"] - LOWER_LOSS and best["box"], _UNBOXED_WEIGHT
    if (
        not (box and _is_on_sheet(row, look))
        or area(box) >= WHOLE_PAGE_SHARE
        or _share_shown(box, look) < 0.5
    ):
        return np.zeros((CELLS, CELLS))
    cells = coverage(within(box, look["box"] or WHOLE), CELLS)
    return np.asarray(weight * cells / cells.sum())


def _verdicts(row: Row, look: Row) -> list[float]:
    box, is_overview = row["box"], not look["box"]
    if box and area(box) >= WHOLE_PAGE_SHARE:
        return [_UNKNOWN, _UNKNOWN, _UNKNOWN, 0]
    score = _UNKNOWN if look["grade"] is None else look["grade"] >= EXACT
    holds = gain = _UNKNOWN
    if row["absent"] or look["page"] != row["page"]:
        holds = 0
    elif _is_on_sheet(row, look) and (is_overview or (box and _share_shown(box, look) > 0.9)):
        holds = 1
    elif _is_on_sheet(row, look) and box and _share_shown(box, look) < 0.5 and score != 1:
        holds = 0  # unless its reply is right: a page can state its answer twice
    if is_overview and _is_on_sheet(row, look) and score == 0:
        gain = any(each["grade"] >= EXACT for each in row["looks"] if each["box"])
    return [holds, score, gain, 1 if is_overview else _UNKNOWN]


def _turn(row: Row, look: Row) -> int:
    if look["box"] or look["page"] != row["page"]:
        return _UNKNOWN
    return int((row["turn"] - look["turn"]) // 90 % 4)
