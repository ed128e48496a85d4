"""What the commands that take images have in common: read the rows, run the job, print."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import typer

from autov_cli.cli.output import say, show
from autov_cli.cli.progress import Progress
from autov_cli.data.questions import read_inputs
from autov_cli.errors import AutoVError, InputError
from autov_cli.jobs import layout, rows
from autov_cli.jobs.run import Job, Row, Summary, run_job
from autov_cli.pipeline.plan import Lineup, Plan
from autov_cli.types import Example, Worker

if TYPE_CHECKING:
    from autov_cli.zoo.models import Model


@dataclass(frozen=True)
class Task:
    """What a command does to each row."""

    command: str
    lineup: Lineup
    plan: Plan
    step: str  # an import string, so that a finished job's rerun does not import torch
    fields: tuple[str, ...]
    step_options: Mapping[str, Any] = field(default_factory=dict)
    lanes: int | None = None

    def make_worker(self) -> Worker:
        from autov_cli.pipeline.worker import PipelineWorker

        step = partial(pkgutil.resolve_name(self.step), **self.step_options)
        return PipelineWorker(self.lineup, self.plan, step, self.lanes)

    def models(self) -> list["Model"]:
        needs_answerer = self.command == "ask" and not self.lineup.endpoint
        return [self.lineup.backbone(self.plan), *([self.lineup.model] if needs_answerer else [])]

    def settings(self) -> dict[str, Any]:
        ranks, answers = self.command in ("rank", "ask"), self.command == "ask"
        settings = self.lineup.settings(self.plan, ranks, answers)
        if self.command == "label":
            settings |= {"brief": self.plan.brief, **self.step_options}
        return settings


@dataclass(frozen=True)
class Batch:
    """Where a command's rows come from and go."""

    images: Path
    question: str | None
    questions: str | None
    out: Path | None
    as_json: bool
    limit: int | None
    shard: str | None
    engine: Literal["local", "ray"]
    overwrite: bool
    dry_run: bool

    @property
    def single(self) -> bool:
        return self.question is not None and not self.images.is_dir()

    def run(self, task: Task, show_row: Callable[[Row], None] | None = None) -> Summary:
        """`show_row` prints a row for people. Rows saved for a folder are printed only as JSON."""
        shard = _parse_shard(self.shard)
        examples = self._examples(task)
        if not self.dry_run:
            # Before any row, so that workers never download and a revision is on record.
            for model in task.models():
                model.fetch()
        job = Job(
            task.command,
            task.settings(),
            out=self.out,
            shard=shard,
            overwrite=self.overwrite,
            engine=self.engine,
            dry_run=self.dry_run,
            gpu=self.engine == "ray" and _wants_gpu(task.lineup.device),
            uses_gold=task.command == "label",
            fields=task.fields,
            inputs=(Path(self.questions),) if self.questions else (),
        )
        emit = partial(self._emit, show_row, examples)
        with _Listener(self, None if self.out else emit) as listener:
            summary = run_job(examples, task.make_worker, job, listener)
        if self.dry_run and self.as_json:
            show(
                rows.encode({name: getattr(summary, name) for name in summary.__slots__})
                .decode()
                .rstrip()
            )
        elif self.out and not self.dry_run and (self.as_json or self.single):
            for row in rows.read(
                self.out / layout.results_name(shard or layout.WHOLE), failed=True
            ):
                emit(row)
        return summary

    def _examples(self, task: Task) -> list[Example]:
        inputs = read_inputs(self.images, self.question, self.questions, skip=self.out)
        for notice in inputs.notices:
            say(notice)
        if task.command == "label" and not any(each.gold for each in inputs.examples):
            raise InputError(f"No row of {self.questions} has an answer; add an `answers` field.")
        return inputs.examples[: self.limit]

    def _emit(
        self, show_row: Callable[[Row], None] | None, examples: list[Example], row: Row
    ) -> None:
        if self.as_json:
            show(
                rows.encode({k: v for k, v in row.items() if k != "fingerprint"}).decode().rstrip()
            )
        elif show_row and not row["error"]:
            show_row(row)
        if self.single and row["error"]:
            from autov_cli.data.images import load_image

            load_image(examples[0].path)  # an unusable image has an exit code of its own
            raise AutoVError(row["error"])


def finish(summary: Summary) -> None:
    raise typer.Exit(1 if summary.failed else 0)


class _Listener(Progress):
    """Progress, except for a single question, and each row to `emit` if there is one."""

    def __init__(self, batch: Batch, emit: Callable[[Row], None] | None) -> None:
        super().__init__(batch.dry_run, bar=emit is None)
        self._quiet, self._emit = batch.single and not batch.dry_run, emit
        self._noted_cut = False

    def start(self, summary: Summary) -> None:
        if not self._quiet:
            super().start(summary)

    def row(self, row: Row) -> None:
        if not self._quiet:
            super().row(row)
        if self._emit:
            self._emit(row)
        if row.get("truncated") and not self._noted_cut:
            self._noted_cut = True
            say("An answer was cut short; raise --max-new-tokens for the rest.")


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
        raise InputError(f"{text!r} is not a shard; write I/N, as in 0/4.")
    return int(match[1]), int(match[2])


def _wants_gpu(device: str) -> bool:
    from autov_cli.vlm.hardware import Hardware

    # A cluster's GPUs need not be on the machine that starts the job.
    return device.lower().startswith("cuda") or Hardware.choose(device).device.type == "cuda"
