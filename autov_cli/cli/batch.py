"""What the commands that take images have in common: read the rows, run the job, print."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import typer

from autov_cli.cli.output import say, show_json
from autov_cli.cli.progress import Progress
from autov_cli.data.images import check_image
from autov_cli.data.questions import read_inputs
from autov_cli.errors import InputError
from autov_cli.jobs import layout, rows
from autov_cli.jobs.run import Job, Row, Summary, run_job
from autov_cli.lazy import lazy
from autov_cli.pipeline.task import Task
from autov_cli.types import Example


@dataclass(frozen=True)
class Batch:
    """Where a command's rows come from and go."""

    images: Path
    question: str | None
    questions: str | None
    out: Path | None
    as_json: bool = False
    limit: int | None = None
    shard: str | None = None
    engine: Literal["local", "ray"] = "local"
    overwrite: bool = False
    dry_run: bool = False

    @property
    def single(self) -> bool:
        return self.question is not None and not self.images.is_dir()

    @lazy
    def examples(self) -> list[Example]:
        inputs = read_inputs(self.images, self.question, self.questions, skip=self.out)
        for notice in inputs.notices:
            say(notice)
        return inputs.examples[: self.limit]

    def require_answers(self) -> None:
        if not any(each.gold for each in self.examples):
            raise InputError(f"No row of {self.questions} has an answer; add an `answers` field.")

    def run(
        self,
        task: Task,
        show_row: Callable[[Row], None] | None = None,
        out: Path | None = None,
        examples: list[Example] | None = None,
    ) -> Summary:
        """`show_row` prints a row for people. Rows saved for a folder are printed only as JSON."""
        shard, examples = _parse_shard(self.shard), examples or self.examples
        if _any_readable(examples) and not self.dry_run:
            # Before any row, so that workers never download and a revision is on record.
            for model in task.models().values():
                model.fetch()
        job = Job(
            task.command,
            task.settings(),
            out=out or self.out,
            shard=shard,
            overwrite=self.overwrite,
            engine=self.engine,
            dry_run=self.dry_run,
            gpu=self.engine == "ray" and _wants_gpu(task.lineup.device),
            uses_gold=task.uses_gold,
            fields=task.fields,
            flat=self.single,
            inputs=(Path(self.questions or self.images),),
        )
        make_worker = (task.portable() if self.engine == "ray" else task).make_worker
        emit = partial(self._emit, show_row)
        with _Listener(self, None if self.out else emit) as listener:
            summary = run_job(examples, make_worker, job, listener)
        if self.dry_run and self.as_json:
            show_json({key: count for key, count in asdict(summary).items() if key != "error"})
        elif self.out and not self.dry_run and (self.as_json or self.single):
            for row in rows.read(
                self.out / layout.results_name(shard or layout.WHOLE), failed=True
            ):
                emit(row)
        if self.single and summary.error:
            raise summary.error
        return summary

    def _emit(self, show_row: Callable[[Row], None] | None, row: Row) -> None:
        if self.as_json:
            show_json({k: v for k, v in row.items() if k != "fingerprint"})
        elif show_row and not row["error"]:
            show_row(row)


def finish(summary: Summary) -> None:
    raise typer.Exit(1 if summary.failed else 0)


class _Listener(Progress):
    """Progress, or a spinner for a single question, and each row to `emit` if there is one."""

    def __init__(self, batch: Batch, emit: Callable[[Row], None] | None) -> None:
        super().__init__(batch.dry_run, bar=emit is None)
        self._quiet, self._emit = batch.single and not batch.dry_run, emit
        self._noted_cut = False

    def start(self, summary: Summary) -> None:
        self.wait(summary) if self._quiet else super().start(summary)

    def row(self, row: Row) -> None:
        self.clear() if self._quiet else super().row(row)
        if self._emit:
            self._emit(row)
        if row.get("truncated") and not self._noted_cut:
            self._noted_cut = True
            say("An answer was cut short; raise --max-new-tokens for the rest.")


def _any_readable(examples: list[Example]) -> bool:
    """Fails the rows before the first readable image, so that no model is loaded for them alone."""
    for index, example in enumerate(examples):
        if example.error or not os.path.isfile(example.path):  # noqa: PTH113 - Path's can raise
            continue
        try:
            check_image(example.path)
        except InputError as error:
            examples[index] = replace(example, error=str(error))
        else:
            return True
    return False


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
