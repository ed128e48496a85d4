"""The pipeline as a job's worker: each command's step from a question to a row and its files."""

import io
import logging
import pkgutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from PIL.Image import Image

from autov_cli.candidates.sheet import contact_sheet
from autov_cli.candidates.subject import shown_names
from autov_cli.data.images import load_image
from autov_cli.pipeline.engine import Engine
from autov_cli.pipeline.results import Ranking
from autov_cli.pipeline.sitting import Sitting
from autov_cli.pipeline.task import ASK_FIELDS, RANK_FIELDS, Task
from autov_cli.types import Example, Outcome

_log = logging.getLogger(__name__)


class PipelineWorker:
    def __init__(self, task: Task) -> None:
        self._engine, self._plan = Engine(task.lineup), task.plan
        self._step = partial(pkgutil.resolve_name(task.step), **task.options)
        hardware = self._engine.hardware
        self.lanes = (hardware.thread_safe and task.lanes) or hardware.lanes
        _log.info(f"Using {hardware}.")
        self._engine.prepare(task.plan, task.ranks, answers=task.answers or task.uses_gold)

    def start_lane(self) -> None:
        self._engine.hardware.start_lane()

    def open(self, path: Path) -> Callable[[Example], Outcome]:
        return partial(self._step, Sitting(self._engine, load_image(path), self._plan))


def candidates_step(sitting: Sitting, example: Example) -> Outcome:
    candidates = sitting.candidates(example.prompt)
    images = [(each.name, each.image) for each in candidates]
    boxes = {each.name: each.box and [round(edge, 4) for edge in each.box] for each in candidates}
    return Outcome({"boxes": boxes}, _files([*images, ("sheet", contact_sheet(candidates))], False))


def rank_step(sitting: Sitting, example: Example, with_files: bool) -> Outcome:
    ranking = sitting.rank(example.prompt)
    names = shown_names(ranking.best)
    images = zip(names, ranking.images, strict=True) if with_files else ()
    files = _files(images, sitting.image.info.get("lossy", False))
    return Outcome(_row(ranking, RANK_FIELDS), files)


def ask_step(sitting: Sitting, example: Example) -> Outcome:
    return Outcome(_row(sitting.ask(example.prompt), ASK_FIELDS))


def _row(result: Ranking, fields: Iterable[str]) -> dict[str, Any]:
    scores = {name: round(score, 4) for name, score in result.scores.items()}
    return {name: getattr(result, name) for name in fields} | {"scores": scores}


def _files(images: Iterable[tuple[str, Image]], lossy: bool) -> dict[str, bytes]:
    """A photo stays a JPEG: as a PNG it would take ten times the space and the time."""
    files = {}
    for name, image in images:
        buffer = io.BytesIO()
        if lossy and max(image.size) < 65_000:  # JPEG's own limit
            image.save(buffer, "JPEG", quality=95, subsampling=0)
            files[f"{name}.jpg"] = buffer.getvalue()
        else:
            image.save(buffer, "PNG", compress_level=1)
            files[f"{name}.png"] = buffer.getvalue()
    return files
