"""Lines of print, and the straightened strips in which they are spelled."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ALPHABET = "_ abcdefghijklmnopqrstuvwxyz0123456789.,:/-#%$()&@"  # the first is CTC's blank
HEIGHT = 24  # of a strip, in pixels; a capital fills half of it
STEP = 4  # pixels of a strip for each letter that the network gives
_STRETCH = 1.25  # so that narrow letters get a step each
_MARGIN = 0.7  # of a capital's height, at each end


class Line(NamedTuple):
    """The middle of a line's capitals, in pixels."""

    left: float
    right: float
    y: float  # at its left end
    slope: float
    height: float  # of a capital

    def y_at(self, x: float) -> float:
        return self.y + self.slope * (x - self.left)

    def x_at(self, column: float) -> float:
        """Where a column of the line's strip lies on the page."""
        return self.left + self.height * (column * 2 / HEIGHT / _STRETCH - _MARGIN)


def strip(page: Image.Image, line: Line) -> NDArray[np.float32]:
    """(HEIGHT, whole steps) from a grey page, with the ink positive and the contrast evened."""
    pixel = line.x_at(1) - line.x_at(0)
    width = STEP * math.ceil((line.right + _MARGIN * line.height - line.x_at(0)) / pixel / STEP)
    down = pixel * _STRETCH
    left, top = line.x_at(0) + line.slope * line.height, line.y_at(line.x_at(0)) - line.height
    finer = max(1, round(down))  # sampling alone would skip the strokes of large print
    across, down = pixel / finer, down / finer
    cut = page.transform(
        (width * finer, HEIGHT * finer),
        Image.Transform.AFFINE,
        (across, -line.slope * down, left, line.slope * across, down, top),
        Image.Resampling.BILINEAR,
        fillcolor=_ground(page, line),
    )
    pixels = np.asarray(cut.reduce(finer), np.float32)
    pixels -= pixels.mean()
    is_light_on_dark = (pixels * pixels * pixels).sum() > 0
    return np.asarray(pixels / (pixels.std() + 2) * (1 if is_light_on_dark else -1), np.float32)


def _ground(page: Image.Image, line: Line) -> int:
    x, y = line.left - line.height / 3, line.y - line.height * 0.75
    at = round(min(max(x, 0), page.width - 1)), round(min(max(y, 0), page.height - 1))
    return int(np.asarray(page.getpixel(at)))
