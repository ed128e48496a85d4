"""Answer a question from every candidate, once. A strategy is then a choice among the replies."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from autov_cli.pipeline.sitting import Sitting
from autov_cli.pipeline.wording import is_about_whole_picture
from autov_cli.ranker import features
from autov_cli.types import Example, Outcome
from autov_cli.vlm.adapter import View
from autov_cli.vlm.hardware import CORES


@torch.inference_mode()
def trial_step(sitting: Sitting, example: Example) -> Outcome:
    """Costs are kept by part, so that a strategy can be charged for the parts that it needs.

    `parts` has the image tokens and the seconds of `look` (the plain image through the ranking
    model's tower), `read` (through all of the answering model), `locate`, and for each candidate
    `draw NAME` (its own tile, for ranking), `draft NAME` and `answer NAME`.
    """
    scene, question, bill = sitting.scene, example.prompt, _Bill()
    candidates = scene.candidates(question, sitting.plan.pool)
    ranks = len(candidates) > 1
    if ranks or not sitting.plan.transferred:
        with bill.part("look") as encoded:
            encoded.append(scene.view)
    with bill.part("read") as encoded:
        encoded += sitting.read()
    with bill.part("locate"):
        if any(each.maker.attends for each in candidates):
            candidates[0].subject.relevance  # noqa: B018
    trials = {}
    for each in sorted(candidates, key=lambda each: len(each.needs)):
        with bill.part(f"draw {each.name}") as encoded:
            if ranks:
                scene.encode([each])
            encoded += each.subject.encoded.values()
        draft = None
        if ranks and not sitting.plan.transferred:
            with bill.part(f"draft {each.name}"):
                (draft,) = sitting.drafts(scene.encode([each]), question)
        with bill.part(f"answer {each.name}") as encoded:
            encoded += (views := sitting.views_to_answer(each))
            reply = sitting.reply(each, views, question, draft)
        trials[each.name] = {
            "reply": reply.text,
            "confidence": reply.confidence,
            "draft": draft and asdict(draft),
            "is_draft": reply is draft,
            "box": each.box,
            "needs": each.needs,
        }
    fields = {
        "trials": trials,
        "whole_picture": is_about_whole_picture(question),
        "parts": bill.parts,
    }
    if not ranks:
        return Outcome(fields)
    stored = dict(
        zip(sitting.plan.pool, scene.features(candidates, scene.encode(candidates)), strict=True)
    )
    return Outcome(fields, {features.FILE: features.to_bytes(stored)})


class _Bill:
    def __init__(self) -> None:
        self.parts: dict[str, Any] = {}
        self._charged: set[View] = set()

    @contextmanager
    def part(self, name: str) -> Iterator[list[View]]:
        """Times the block, and counts the tokens of the views that it lists, if they are new."""
        views: list[View] = []
        start = time.perf_counter()
        yield views
        # A lane has only its share of the cores, while the other lanes do as much again.
        seconds = (time.perf_counter() - start) * torch.get_num_threads() / CORES
        tokens = sum(len(view.tokens) for view in set(views) - self._charged)
        self._charged.update(views)
        self.parts[name] = {"tokens": tokens, "seconds": round(seconds, 4)}
