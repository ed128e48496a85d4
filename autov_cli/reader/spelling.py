"""Spell the lines of print in a picture, as words with their places."""

import re
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from autov_cli.ranker.runtime import Network
from autov_cli.reader.lines import find_lines
from autov_cli.reader.strips import ALPHABET, HEIGHT, STEP, Line, strip
from autov_cli.types import Box, Size, Word

_LINES_AT_ONCE = 16
_LEGIBLE = 0.6  # a word's mean probability for its letters


class Reader:
    """Two small networks. They run on the CPU, even beside a GPU."""

    def __init__(self, folder: Path) -> None:
        self._lines, self._letters = (
            Network(folder / f"{name}.onnx", torch.device("cpu")) for name in ("lines", "letters")
        )

    def __call__(self, image: Image) -> list[Word]:
        """Each line's words stand together and in order. Boxes are fractions of the picture."""
        page, words = image.convert("L"), list[Word]()
        lines = find_lines(page, lambda piece: _run(self._lines, piece))
        gap = np.zeros((HEIGHT, STEP), np.float32)
        for some in batched(lines, _LINES_AT_ONCE, strict=False):
            strips = [np.hstack([strip(page, line), gap]) for line in some]
            (logs,) = _run(self._letters, np.hstack(strips)[None, None])
            ends = np.cumsum([each.shape[1] // STEP for each in strips])
            for line, own in zip(some, np.split(logs, ends[:-1]), strict=True):
                words += [*_words(line, own, page.size)] or _unspelled(line, page.size)
        return words


def _run(network: Network, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    return network.run({"pixels": torch.from_numpy(pixels)})[0]


def _words(line: Line, logs: NDArray[np.float32], size: Size) -> Iterator[Word]:
    best = logs.argmax(-1)
    steps = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
    for spaced in np.split(steps, np.flatnonzero(best[steps] == ALPHABET.index(" "))):
        own = spaced[best[spaced] != ALPHABET.index(" ")]
        if len(own) and np.exp(logs[own, best[own]]).mean() > _LEGIBLE:
            left, right = line.x_at(STEP * (own[0] - 0.7)), line.x_at(STEP * (own[-1] + 1.7))
            if box := _box(line, left, right, size):
                yield _mended("".join(ALPHABET[n] for n in best[own])), box


def _mended(word: str) -> str:
    """An O and a zero, or an l and a one, look alike; their neighbours tell which is meant."""
    letters = re.sub(r"(?<=[a-z])[01](?=[a-z])|(?<=[a-z]{3})0\b|\b0(?=[a-z]{3})", _swapped, word)
    return re.sub(r"(?<=[\d.,])[ol](?=\d)|(?<=\d)[ol](?=[.,]\d)|(?<=\d\d)o\b", _swapped, letters)


def _swapped(found: re.Match[str]) -> str:
    return found[0].translate(str.maketrans("01ol", "ol01"))


def _unspelled(line: Line, size: Size) -> list[Word]:
    """Print in another script, or too worn, still shows that the page needs a close look."""
    box = line.right - line.left > 4 * line.height and _box(line, line.left, line.right, size)
    return [("", box)] if box else []


def _box(line: Line, left: float, right: float, size: Size) -> Box | None:
    y, half = line.y_at((left + right) / 2), line.height / 2
    x0, y0, x1, y1 = np.divide((left, y - half, right, y + half), size * 2).clip(0, 1).tolist()
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None
