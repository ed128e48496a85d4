"""Find the lines of print in a grey picture."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from autov_cli.reader.strips import Line

type Network = Callable[[NDArray[np.float32]], NDArray[np.float32]]

_DOWN, _ACROSS = 2, 4  # pixels for each of the network's outputs
_PIECE, _MARGIN = 768, 32  # the network sees a piece at a time, so its memory is flat
_FLAT = 16  # grey levels; a piece with less contrast has no print
_COARSER, _TALLEST = 4, 36  # taller capitals than this are found in a copy that much smaller
_STEEPEST = 0.4


def find_lines(page: Image, network: Network) -> list[Line]:
    lines = [each for each in _lines(*_maps(page, network)) if each.height < _TALLEST]
    coarse = (
        Line(_COARSER * left, _COARSER * right, _COARSER * y, slope, _COARSER * height)
        for left, right, y, slope, height in _lines(*_maps(page.reduce(_COARSER), network))
    )
    return lines + [each for each in coarse if each.height > 0.9 * _TALLEST]


def _maps(page: Image, network: Network) -> NDArray[np.float32]:
    """The log-odds of a line's middle, and the log of its height."""
    pixels = np.pad(
        np.asarray(page), [(_MARGIN, _MARGIN + -side % 16) for side in page.size[::-1]], "edge"
    )
    height, width = (side - 2 * _MARGIN for side in pixels.shape)
    maps = np.full((2, height // _DOWN, width // _ACROSS), -9, np.float32)
    down, across, span = _MARGIN // _DOWN, _MARGIN // _ACROSS, _PIECE + 2 * _MARGIN
    for top, left in product(range(0, height, _PIECE), range(0, width, _PIECE)):
        if np.ptp(piece := pixels[top : top + span, left : left + span]) >= _FLAT:
            found = network(piece[None, None].astype(np.float32))[0, :, down:-down, across:-across]
            _, rows, columns = found.shape
            maps[:, top // _DOWN :, left // _ACROSS :][:, :rows, :columns] = found
    return maps


def _lines(odds: NDArray[np.float32], heights: NDArray[np.float32]) -> Iterator[Line]:
    """A straight line through each connected patch of the map."""
    from scipy import ndimage  # its import takes a tenth of a second

    patches, _ = ndimage.label(odds > 0)
    for number, place in enumerate(ndimage.find_objects(patches), 1):
        assert place
        down, across = place
        rows, columns = np.nonzero(patches[down, across] == number)
        height = 12 * float(np.exp(heights[down, across][rows, columns].mean()))
        left, right = across.start * _ACROSS, across.stop * _ACROSS
        if right - left < 0.8 * height or odds[down, across][rows, columns].max() < 1:
            continue
        xs, ys = (columns + 0.5) * _ACROSS + left, (rows + down.start + 0.5) * _DOWN
        x, y = float(xs.mean()), float(ys.mean())
        # A short word's patch says little about its slope, so it is drawn towards level.
        slope = float((xs - x) @ (ys - y) / ((xs - x) @ (xs - x) + len(xs) * height**2 / 4))
        if abs(slope) < _STEEPEST:
            yield Line(left, right, y + slope * (left - x), slope, height)
