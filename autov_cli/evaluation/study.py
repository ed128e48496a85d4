"""An evaluation's folder: the trials to run in it, and the report made from them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from autov_cli.data.files import write_atomic
from autov_cli.errors import InputError
from autov_cli.evaluation.grading import Grader
from autov_cli.evaluation.judge import VERDICTS, Judge
from autov_cli.jobs.layout import RUN
from autov_cli.pipeline.plan import Lineup, Plan
from autov_cli.pipeline.task import Task
from autov_cli.types import ORIGINAL, Example
from autov_cli.zoo.rankers import find_ranker

STOCK = "stock"
PAGE, _TABLE, _SCORES = "report.html", "report.json", "scores.jsonl"


@dataclass(frozen=True)
class Design:
    """What `ask` does in each setting that is compared, and the trials that can replay them."""

    auto: Plan | None
    asked: dict[str, Plan]  # by detail
    trials: dict[str, tuple[Lineup, Plan]]  # the stock model's, then one for each detail

    @classmethod
    def of(
        cls, lineup: Lineup, details: str, pool: str | None, brief: bool, max_new_tokens: int
    ) -> Self:
        def answering(detail: str) -> Plan:
            return lineup.plan_answering(detail, pool, None, brief, max_new_tokens)

        named = {detail: answering(detail) for detail in details.lower().replace(",", " ").split()}
        pools: dict[str, list[str]] = {}
        for plan in named.values():
            for level in (each.answer_detail for each in (plan, plan.closer) if each):
                # A trial serves `rank` and `auto` too, whose pools can differ.
                tried = pools.setdefault(level, [])
                tried += [*lineup.plan_ranking(level, pool).pool, *answering(level).pool]
                tried += [*plan.pool, *[ORIGINAL] * bool(plan.closer)]  # it chooses the detail
        if lineup.endpoint and "high" in pools:
            pools.pop("medium", None)  # the same requests, paid for twice
        asked = {level: answering(level) for level in pools}
        exact = replace(lineup, exact=True)
        stock = exact.plan_answering("high", None, ORIGINAL, brief, max_new_tokens)
        trials = {
            level: (lineup, replace(plan, pool=tuple(dict.fromkeys(pools[level]))))
            for level, plan in asked.items()
        }
        return cls(named.get("auto"), asked, {STOCK: (exact, stock), **trials})


class Study:
    def __init__(
        self,
        out: Path,
        examples: Sequence[Example],
        lineup: Lineup,
        design: Design,
        gate: Path | None,
        judge: Judge | None,
    ) -> None:
        self._out, self._examples, self._lineup, self._design = out, examples, lineup, design
        self._gate = find_ranker(gate) if gate else None
        if self._gate and self._gate.card.backbone_revision != lineup.ranker.card.backbone_revision:
            raise InputError(
                f"{gate} was trained on {self._gate.card.backbone}, and the ranker on "
                f"{lineup.ranker.card.backbone}; train both on one model's labels."
            )
        self._grader = Grader(examples, judge)
        files = [out / name for name in (PAGE, _TABLE, _SCORES, VERDICTS)]
        ours = (self.folder(STOCK) / RUN).exists()
        if not ours and (taken := [file for file in files if file.exists()]):
            raise InputError(f"{taken[0]} is not from `autov eval`; choose another output folder.")

    def folder(self, trial: str) -> Path:
        return self._out / "trials" / trial

    def tasks(self, lanes: int | None) -> dict[str, Task]:
        step, fields = "autov_cli.evaluation.trial:trial_step", ("trials", "whole_picture", "parts")
        return {
            name: Task("eval", lineup, plan, step, fields, answers=True, lanes=lanes)
            for name, (lineup, plan) in self._design.trials.items()
        }

    def report(self) -> dict[str, Any]:
        """Once the tasks have run: write the report's files, and return its table."""
        from autov_cli.evaluation.page import render
        from autov_cli.evaluation.replay import Trials
        from autov_cli.evaluation.strategies import all_strategies
        from autov_cli.evaluation.summary import summarise

        examples, grader, design = self._examples, self._grader, self._design
        stock, *tried = (Trials(self.folder(name), examples, grader) for name in design.trials)
        trials = dict(zip(design.asked.values(), tried, strict=True))
        strategies = all_strategies(stock, trials, design.auto, self._lineup.ranker, self._gate)
        report = summarise(examples, strategies, grader)
        report |= {"model": str(self._lineup.model_name), "ranker": self._lineup.ranker.name}
        if grader.judge:
            report["judge"] = grader.judge.record()
        rows = (
            {"id": example.id, **{s.name: round(s.picks[index].score, 3) for s in strategies}}
            for index, example in enumerate(examples)
        )
        write_atomic(self._out / _SCORES, "".join(f"{json.dumps(row)}\n" for row in rows).encode())
        write_atomic(self._out / _TABLE, f"{json.dumps(report, indent=1)}\n".encode())
        write_atomic(self._out / PAGE, render(report, examples, strategies))
        return report
