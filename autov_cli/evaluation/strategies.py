"""What each strategy would have answered, and at what cost, from the trials' rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from statistics import fmean

import torch

from autov_cli.candidates import TIGHT, WIDE
from autov_cli.evaluation.grading import Grader
from autov_cli.jobs.run import Row, read_rows, read_run
from autov_cli.ranker import features
from autov_cli.ranker.card import HEAD
from autov_cli.ranker.features import Batch
from autov_cli.ranker.runtime import Head
from autov_cli.types import ORIGINAL, Box, Example
from autov_cli.zoo.rankers import Ranker


@dataclass(frozen=True, slots=True)
class Pick:
    """One strategy on one question. A question that failed scores 0 and has no reply."""

    score: float = 0.0
    image_tokens: float = 0.0
    seconds: float = 0.0
    candidate: str | None = None
    reply: str | None = None
    box: Box | None = None
    failed: bool = False


@dataclass(frozen=True)
class Strategy:
    name: str
    kind: str  # stock, plain, fixed, random, gate, autov, oracle or ablation
    detail: str
    picks: list[Pick]  # one for each example, in order


def stock_strategy(folder: Path, examples: Sequence[Example], grade: Grader) -> Strategy:
    trials = _Trials(folder, examples, grade)
    return Strategy("stock", "stock", "high", trials.each(lambda trial: trial.forced(ORIGINAL)))


def strategies_at(
    detail: str,
    folder: Path,
    examples: Sequence[Example],
    grade: Grader,
    rankers: Mapping[str, Ranker],
) -> Iterator[Strategy]:
    """`rankers` are by kind. They score stored features, so a new one needs no model run."""
    trials = _Trials(folder, examples, grade)
    pool = trials.pool

    def strategy(name: str, kind: str, choose: Callable[["_Trial"], Pick]) -> Strategy:
        return Strategy(f"{detail} {name}", kind, detail, trials.each(choose))

    for name in pool:
        yield strategy(name, "plain" if name == ORIGINAL else "fixed", methodcaller("forced", name))
    if len(pool) == 1:
        return
    yield strategy("random", "random", lambda trial: _average([trial.forced(n) for n in pool]))
    for kind, ranker in rankers.items():
        choose = trials.chooser(ranker, spares_whole_picture=kind == "autov")
        yield strategy(kind, kind, partial(choose, pool))
        for size in range(2, len(pool)) if kind == "autov" else ():
            yield strategy(f"autov, pool of {size}", "ablation", partial(choose, pool[:size]))
    yield strategy("oracle", "oracle", lambda t: t.forced(max(pool, key=t.scores.__getitem__)))


@dataclass(frozen=True, eq=False)
class _Trial:
    row: Row
    detail: str
    scores: dict[str, float]
    image_seconds: Mapping[str, float]  # of the parts that only an image's first question pays

    def forced(self, name: str) -> Pick:
        second_look = name == TIGHT and self.detail == "low" and WIDE in self.scores
        return self.pick(name, [] if name == ORIGINAL else [name] + [WIDE] * second_look)

    def pick(self, name: str, drawn: Sequence[str]) -> Pick:
        """Charged as the only question on its image, with `drawn` located and encoded."""
        parts = self.row["parts"]
        # A model that ranks for itself has read the image by looking at it.
        needs_look = drawn or not parts["read"]["tokens"]
        needed = ["read", f"answer {name}", *(f"draw {each}" for each in drawn)]
        needed += ["look"] * bool(needs_look and "look" in parts) + ["locate"] * bool(drawn)
        return Pick(
            self.scores[name],
            sum(parts[each]["tokens"] for each in needed),
            sum(self.image_seconds.get(each, parts[each]["seconds"]) for each in needed),
            name,
            self.row["trials"][name]["reply"],
            self.row["trials"][name]["box"],
        )


class _Trials:
    def __init__(self, folder: Path, examples: Sequence[Example], grade: Grader) -> None:
        self._folder = folder
        settings = read_run(folder)["settings"]
        self.pool: list[str] = settings["pool"]
        rows = {row["id"]: row for row in read_rows(folder) if not row["error"]}
        by_image: dict[Path, dict[str, float]] = {}
        self._trials: list[_Trial | None] = []
        grade.prepare(
            (example, each["reply"])
            for example in examples
            if example.id in rows
            for each in rows[example.id]["trials"].values()
        )
        for example in examples:
            if not (row := rows.get(example.id)):
                self._trials.append(None)
                continue
            shared = by_image.setdefault(example.path, {})
            for part in {"look", "read", "locate", f"answer {ORIGINAL}"} & row["parts"].keys():
                shared[part] = max(shared.get(part, 0), row["parts"][part]["seconds"])
            scores = {name: grade(example, each["reply"]) for name, each in row["trials"].items()}
            self._trials.append(_Trial(row, settings["detail"], scores, shared))

    def each(self, choose: Callable[[_Trial], Pick]) -> list[Pick]:
        return [choose(trial) if trial else Pick(failed=True) for trial in self._trials]

    def chooser(
        self, ranker: Ranker, spares_whole_picture: bool
    ) -> Callable[[Sequence[str], _Trial], Pick]:
        head, card = Head(ranker.folder / HEAD, torch.device("cpu")), ranker.card
        kinds = [card.kind(name) for name in self.pool]
        ranked = {}
        for trial in filter(None, self._trials):
            stored = features.load(self._folder / trial.row["files"][0], self.pool)
            ranked[trial] = dict(zip(self.pool, head(Batch.of(stored, kinds)), strict=True))

        def choose(pool: Sequence[str], trial: _Trial) -> Pick:
            if spares_whole_picture and trial.row["whole_picture"] and ORIGINAL in pool:
                return trial.forced(ORIGINAL)
            return trial.pick(card.winner({name: ranked[trial][name] for name in pool}), pool)

        return choose


def _average(picks: Sequence[Pick]) -> Pick:
    """A uniformly random pick, by its expectation and not by one noisy draw."""
    return Pick(
        fmean(each.score for each in picks),
        fmean(each.image_tokens for each in picks),
        fmean(each.seconds for each in picks),
    )
