"""The labels that the AutoV paper's authors publish: ready heatmaps, with LLaVA's loss on each."""

import math
import re
from pathlib import Path

from autov_cli.data import fields
from autov_cli.data.records import Record, read_records
from autov_cli.errors import InputError
from autov_cli.types import Example, Gold

_LAYER = re.compile(r"_(\d+)/")  # ends the name of a heatmap's top folder


def read_published(path: Path, heatmaps: Path) -> list[Example]:
    """Rows are numbered, because the file's own ids repeat. `heatmaps` is `attnmap100K`."""
    examples = []
    for number, record in enumerate(read_records(str(path), [])):
        try:
            examples.append(_example(number, record, heatmaps))
        except (InputError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path}, {record.place}: not one of the paper's labels; each needs "
                "`conversations`, and an `attn_map_path` with a `llava_loss` for each layer."
            ) from error
    if (
        len({tuple(label[0] for label in each.gold.published) for each in examples if each.gold})
        != 1
    ):
        raise InputError(f"{path} needs rows that all have the same layers; check the file.")
    return examples


def _example(number: int, record: Record, heatmaps: Path) -> Example:
    row, labels = record.fields, []
    for name, loss in zip(row["attnmappath"], row["llavaloss"], strict=True):
        if not (layer := _LAYER.search(name)):
            raise ValueError(name)
        labels.append(
            (
                f"clip-{layer[1]}",
                str(heatmaps.absolute() / name),
                math.nan if loss is None else float(loss),
            )
        )
    question = fields.clean_question(fields.raw_question(row))
    error = None if all(math.isfinite(loss) for *_, loss in labels) else "A loss is missing."
    (_, first, _), *_ = labels
    gold = Gold((), published=tuple(labels))
    return Example(number, str(row["image"]), question, Path(first), gold=gold, error=error)
