"""The candidates that are drawn from the model's own relevance map."""

from collections.abc import Callable

import numpy as np
from PIL.Image import Image

from autov_cli.candidates import draw
from autov_cli.candidates.subject import Maker, Subject
from autov_cli.types import Box


def _at_window(
    mark: Callable[[Image, Box], Image], scale: float, aspect: float, beside: bool = False
) -> Maker:
    def window(subject: Subject) -> Box:
        return subject.relevance.window(scale, aspect)

    return Maker(lambda image, subject: mark(image, window(subject)), beside, window)


def _heatmap(gain: float, grey: int) -> Maker:
    def paint(image: Image, subject: Subject) -> Image:
        # The root tames the peak, which would otherwise leave one token's place alone lit.
        spread = draw.smoothed(np.sqrt(subject.relevance.values), 7)
        return draw.heatmap(image, draw.rescaled(draw.contrast(spread, gain)), grey)

    return Maker(paint)


def _blur(image: Image, box: Box) -> Image:
    return draw.blur_outside(image, draw.box_mask(image.size, box))


original = Maker(lambda image, _: image, attends=False)
heatmap = _heatmap(gain=2, grey=0)
heatmap_soft = _heatmap(gain=5, grey=200)
circle = _at_window(draw.circle, 0.4, aspect=1.6)
blur = _at_window(_blur, 0.6, aspect=1.6)
# Text runs across, so a wide window holds a whole answer more often than a square of its area.
zoom_tight = _at_window(draw.crop, 0.42, aspect=2, beside=True)
zoom_wide = _at_window(draw.crop, 0.6, aspect=1.6, beside=True)
