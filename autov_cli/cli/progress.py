"""Show a job's progress on stderr."""

import time
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich import progress as bars
from rich.console import Console

from autov_cli.cli.output import printable
from autov_cli.jobs.job import Row, Summary

LINE_SECONDS = 30.0  # between progress lines, where there is no terminal
SHOWN_FAILURES = 20


class Progress:
    """A job's listener. Use it in a `with` block, whose end prints the closing summary."""

    def __init__(self, dry_run: bool = False, bar: bool = True) -> None:
        """Turn `bar` off while rows are printed to the same terminal."""
        self._dry_run, self._wants_bar = dry_run, bar
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar: bars.Progress | None = None
        self._plan: Summary | None = None
        self._done = self._failed = 0
        self._started = self._last_line = time.monotonic()
        self._first: tuple[float, int] | None = None  # when a row first finished, and the count

    def __enter__(self) -> Self:
        return self

    def start(self, summary: Summary) -> None:
        self._plan = summary
        self._note_set_aside(summary)
        if self._dry_run or summary.kept == summary.total:
            return
        kept = f"; {summary.kept:,} kept from an earlier run" if summary.kept else ""
        self._say(f"Running {_count(summary.total - summary.kept, 'row')}{kept}.")
        if self._wants_bar:
            text = bars.TextColumn("{task.description}", markup=False)
            self._animate(summary, bars.BarColumn(), text)

    def wait(self, summary: Summary) -> None:
        """In place of `start` for a single question, which has no count to show."""
        self._note_set_aside(summary)
        self._animate(summary, bars.SpinnerColumn(), bars.TimeElapsedColumn())

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()

    def row(self, row: Row) -> None:
        assert self._plan
        now = time.monotonic()
        if row["error"] is None:
            self._done += 1
            self._first = self._first or (now, self._done + self._failed)
        else:
            self._failed += 1
            if self._failed <= SHOWN_FAILURES:
                self._say(f"Row {row['id']} failed: {row['error']}")
            elif self._failed == SHOWN_FAILURES + 1:
                self._say("More rows failed: see the error field of each.")
        if self._bar:
            self._bar.update(bars.TaskID(0), advance=1, description=self._status(self._plan))
        elif now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            self._say(self._status(self._plan))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.clear()
        if not (plan := self._plan):
            return
        rows = _count(plan.total, "row")
        if self._dry_run:
            self._say(
                f"Dry run of {rows}: {plan.total - plan.kept - plan.failed:,} to run, "
                f"{plan.kept:,} kept, {plan.failed:,} that cannot run "
                f"({_count(plan.missing, 'image')} missing)."
            )
            return
        counts = f"{self._done:,} done, {plan.kept:,} kept, {self._failed:,} failed"
        if left := plan.total - plan.kept - self._done - self._failed:
            self._say(f"Stopped with {left:,} of {rows} left: {counts}.")
        else:
            self._say(f"{rows} in {_clock(time.monotonic() - self._started)}: {counts}.")

    def _note_set_aside(self, summary: Summary) -> None:
        if summary.set_aside:
            self._say(
                f"Moved {_count(summary.set_aside, 'finished row')} to set-aside.jsonl: "
                "a row comes back when its question and image do."
            )

    def _animate(self, plan: Summary, *columns: bars.ProgressColumn) -> None:
        if not self._console.is_interactive:
            return
        self._bar = bars.Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,  # data must stay on stdout
        )
        self._bar.add_task(self._status(plan), total=plan.total, completed=plan.kept)
        self._bar.start()

    def _status(self, plan: Summary) -> str:
        ran = self._done + self._failed
        parts = [f"{plan.kept + ran:,}/{plan.total:,} rows"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        # Timed from the first finished row, so that loading the model does not skew the rate.
        if self._first and ran > self._first[1]:
            each = max(time.monotonic() - self._first[0], 1e-6) / (ran - self._first[1])
            parts.append(f"{each:.1f} s/row" if each > 1 else f"{1 / each:,.1f} rows/s")
            parts.append(f"{_clock(each * (plan.total - plan.kept - ran))} left")
        return ", ".join(parts)

    def _say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
