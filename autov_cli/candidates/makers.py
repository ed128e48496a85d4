"""The candidates that are drawn from the model's own relevance map."""

from collections.abc import Callable

import numpy as np
from PIL.Image import Image

from autov_cli.candidates import draw
from autov_cli.candidates.relevance import Relevance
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


def _tight(subject: Subject) -> Box:
    """One tile is too coarse to place a small window, so the wide zoom gives a second look."""
    if not subject.attend_again:
        return subject.relevance.window(0.42, aspect=2)
    if "tight" not in subject.memo:
        assert zoom_wide.window
        first, size = subject.attention, subject.image.size
        left, top, right, bottom = zoom_wide.window(subject)
        on_image, on_zoom, (x0, y0, x1, y1) = subject.attend_again(subject)
        width, height = right - left, bottom - top
        place = (left + x0 * width, top + y0 * height, left + x1 * width, top + y1 * height)
        outer = Relevance.from_grid(np.maximum(on_image - first.generic, 0), size, first.extent)
        inner = Relevance.from_grid(on_zoom**2, size, place)
        both = outer.values * on_image.sum() + inner.values * on_zoom.sum()
        subject.memo["tight"] = Relevance(both, size).window(0.35, aspect=2)
    box: Box = subject.memo["tight"]
    return box


original = Maker(lambda image, _: image, attends=False)
heatmap = _heatmap(gain=2, grey=0)
heatmap_soft = _heatmap(gain=5, grey=200)
circle = _at_window(draw.circle, 0.4, aspect=1.6)
blur = _at_window(_blur, 0.6, aspect=1.6)
# Text runs across, so a wide window holds a whole answer more often than a square of its area.
zoom_wide = _at_window(draw.crop, 0.6, aspect=1.6, beside=True)
zoom_tight = Maker(lambda image, subject: draw.crop(image, _tight(subject)), True, _tight)
