"""Train the search's network, and then fit how far its drafts can be trusted."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autov_cli.ranker.export import search_to_onnx
from autov_cli.ranker.search_net import SearchNet
from autov_cli.ranker.trust import Evidence, Graded, Reading, Trust
from autov_cli.training.loop import Trainer
from autov_cli.training.recipe import Recipe
from autov_cli.training.search_dataset import EXACT, SearchObjective, SearchQuestion
from autov_cli.types import Reply


def train_search(
    trainer: Trainer,
    train: Sequence[SearchQuestion],
    validation: Sequence[SearchQuestion],
    recipe: Recipe,
    start: dict[str, Tensor],
    trust: Trust,
) -> tuple[dict[str, Tensor], bytes, dict[str, Any]]:
    """Its weights, its ONNX file and its part of the card. It goes on from `start` if that fits."""
    sample = validation[0].inputs()
    network = {"width": sample.state.shape[-1], "heads": sample.elsewhere.shape[-1]}
    network["hidden"] = recipe.hidden
    torch.manual_seed(recipe.seed)
    net = SearchNet(**network, dropout=recipe.dropout)
    shapes = [
        {name: each.shape for name, each in state.items()} for state in (start, net.state_dict())
    ]
    if continued := shapes[0] == shapes[1]:
        net.load_state_dict(start)
    best = trainer.fit(net, SearchObjective(), recipe, train, validation)
    card = {
        "network": network,
        **_fit_trust(validation, best.outputs, trust if continued else Trust()),
        "recipe": asdict(recipe),
        "continued": continued,
        "questions": {"trained": len(train), "validated": len(validation)},
        "best_epoch": best.number,
    }
    return net.state_dict(), search_to_onnx(net, sample), card


def _fit_trust(
    questions: Sequence[SearchQuestion], outputs: Sequence[Tensor], start: Trust
) -> dict[str, Any]:
    """On the looks that a search took by itself, if any did: the others were led by the answer."""
    searched = any(look["searched"] for each in questions for look in each.looks)
    graded = []
    for question, verdicts in zip(questions, outputs, strict=True):
        pairs = list(zip(question.looks, verdicts.tolist(), strict=True))
        pages = {(n["page"], n["turn"]): holds for n, (holds, *_) in pairs if not n["box"]}
        readings, grades = [], []
        for look, (holds, score, *_) in pairs:
            signals = score, holds, pages[look["page"], look["turn"]], bool(look["box"])
            for each in look["searched"] if searched else [look] * bool(look["draft"]):
                draft, evidence = Reply(**each["draft"]), Evidence(**each.get("evidence", {}))
                readings.append(Reading(draft, *signals, each.get("is_tiled", False), evidence))
                grades.append(each["grade"] >= EXACT)
        if readings:
            graded.append(Graded(readings, grades, not question.absent))
    if not graded:  # rows with boxes alone
        return {"trust": asdict(start), "validation": {}}
    trust = start.fitted(graded)
    shares = {
        "first look": fmean(each.are_right[0] for each in graded),
        "ranker": fmean(n.are_right[int(np.argmax(trust.chances(n.readings)))] for n in graded),
        "oracle": fmean(any(each.are_right) for each in graded),
    }
    validation = {name: {"n": len(graded), "grade": round(v, 3)} for name, v in shares.items()}
    return {"trust": asdict(trust), "validation": validation}
