"""A trial's saved rows, graded, from which any pick and its cost can be read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autov_cli.evaluation.grading import Grader
from autov_cli.jobs.run import Row, read_rows, read_run
from autov_cli.ranker import features
from autov_cli.ranker.features import Features
from autov_cli.types import ORIGINAL, Box, Example, Reply

_ONCE_AN_IMAGE = {"look", "read", "locate"}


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


@dataclass(frozen=True, eq=False)
class Trial:
    folder: Path
    row: Row
    scores: dict[str, float]
    image_seconds: Mapping[str, float]  # of the parts that only an image's first question pays

    def features(self, names: Sequence[str]) -> list[Features]:
        return features.load(self.folder / self.row["files"][0], names)

    def draft(self, name: str) -> Reply:
        return Reply(**self.row["trials"][name]["draft"])

    def forced(self, name: str) -> Pick:
        return self.pick(name, [] if name == ORIGINAL else [name])

    def pick(self, name: str, drawn: Sequence[str], drafted: Sequence[str] = ()) -> Pick:
        """Charged as the only question on its image, with `drawn` located and encoded."""
        parts, trials = self.row["parts"], self.row["trials"]
        tiles = {tile for each in drawn for tile in (each, *trials[each]["needs"])}
        needed = {"read", f"answer {name}", *(f"draw {each}" for each in tiles)}
        needed |= {f"draft {each}" for each in [*drafted] + [name] * trials[name]["is_draft"]}
        # A model that ranks for itself has read the image by looking at it.
        needed |= {"look", "locate"} if drawn else set() if parts["read"]["tokens"] else {"look"}
        charged = sorted(needed & parts.keys())
        return Pick(
            self.scores[name],
            sum(parts[each]["tokens"] for each in charged),
            sum(self.image_seconds.get(each, parts[each]["seconds"]) for each in charged),
            name,
            trials[name]["reply"],
            trials[name]["box"],
        )


class Trials:
    def __init__(self, folder: Path, examples: Sequence[Example], grade: Grader) -> None:
        self.pool: list[str] = read_run(folder)["settings"]["pool"]
        self.trials: list[Trial | None] = []  # by example; None where it failed
        rows = {row["id"]: row for row in read_rows(folder) if not row["error"]}
        by_image: dict[Path, dict[str, float]] = {}
        grade.prepare(
            (example, each["reply"])
            for example in examples
            if example.id in rows
            for each in rows[example.id]["trials"].values()
        )
        for example in examples:
            if not (row := rows.get(example.id)):
                self.trials.append(None)
                continue
            shared = by_image.setdefault(example.path, {})
            for part in _ONCE_AN_IMAGE & row["parts"].keys():
                shared[part] = max(shared.get(part, 0), row["parts"][part]["seconds"])
            scores = {name: grade(example, each["reply"]) for name, each in row["trials"].items()}
            self.trials.append(Trial(folder, row, scores, shared))

    def each(self, choose: Callable[[Trial], Pick]) -> list[Pick]:
        return [choose(trial) if trial else Pick(failed=True) for trial in self.trials]
