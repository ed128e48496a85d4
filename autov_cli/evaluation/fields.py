"""Rows that name a `field` are scored as `extract` is used: by the exact value, or its absence."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from autov_cli import metrics
from autov_cli.data.schema import Field, parse_fields
from autov_cli.data.values import convert
from autov_cli.types import Example

_EITHER_LOCALE = "en_US"  # two readings are equal under one locale if they are under all


def field_of(example: Example) -> Field:
    """Asked in the row's own words."""
    name, kind = example.field or ("value", "")
    return replace(parse_fields([f"value:{kind}={example.prompt}"])[0], name=name)


def is_exact(example: Example, reply: str | None) -> bool:
    """None says that the document lacks the field."""
    if reply is None or not example.gold:
        return reply is None and not example.gold
    if (field := field_of(example)).kind != "text":
        said, *wanted = (
            convert(n, field, _EITHER_LOCALE).value for n in (reply, *example.gold.answers)
        )
        if known := {*wanted} - {None}:
            return said in known
    return metrics.score(reply, example.gold) == 1


def flag_table(
    chances: Sequence[float], scores: Sequence[float], levels: Sequence[float]
) -> list[dict[str, Any]]:
    """For each least chance, the share of replies that reach it and how many are wholly right."""
    table = []
    for level in levels:
        if right := [
            score == 1 for chance, score in zip(chances, scores, strict=True) if chance >= level
        ]:
            line = {
                "chance": level,
                "n": len(right),
                "share": round(100 * len(right) / len(scores), 1),
            }
            table.append(line | {"right": round(100 * fmean(right), 1), "interval": _wilson(right)})
    return table


def _wilson(right: Sequence[bool]) -> list[float]:
    """A 95% interval that keeps its width when every reply is right."""
    n, share, z = len(right), fmean(right), 1.96
    half = z * np.sqrt(share * (1 - share) / n + (z / n / 2) ** 2)
    return [
        round(float(100 * (share + z * z / n / 2 + sign * half) / (1 + z * z / n)), 1)
        for sign in (-1, 1)
    ]
