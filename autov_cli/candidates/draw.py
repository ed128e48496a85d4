"""Marks on an image. All sizes are fractions of it, so a mark looks the same at any resolution."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageStat

from autov_cli.candidates.relevance import Map, pixel_box
from autov_cli.types import Box

_BLUR_CANVAS = 128  # a wide blur is computed at this size and scaled up


def heatmap(image: Image.Image, mask: Map, grey: int) -> Image.Image:
    """Fade the image to `grey` where `mask`, in 0..1, is low."""
    alpha = Image.fromarray((mask * 255).round().astype(np.uint8))
    alpha = alpha.resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, Image.new("RGB", image.size, (grey,) * 3), alpha)


def circle(image: Image.Image, box: Box) -> Image.Image:
    """The red ellipse inscribed in `box`."""
    marked = image.copy()
    width = max(2, round(0.01 * min(image.size)))
    ImageDraw.Draw(marked).ellipse(pixel_box(box, image.size), outline=(255, 0, 0), width=width)
    return marked


def blur_outside(image: Image.Image, keep: Image.Image, sigma: float = 1 / 40) -> Image.Image:
    """Blur all but the white part of `keep`, a mask of any size over the whole image."""
    small = shrink(image, _BLUR_CANVAS).filter(ImageFilter.GaussianBlur(_BLUR_CANVAS * sigma))
    blurred = small.resize(image.size, Image.Resampling.BILINEAR)
    return Image.composite(image, blurred, keep.resize(image.size, Image.Resampling.BILINEAR))


def box_mask(size: tuple[int, int], box: Box) -> Image.Image:
    mask = Image.new("L", size)
    mask.paste(255, pixel_box(box, size))
    return mask


def crop(image: Image.Image, box: Box) -> Image.Image:
    return image.crop(pixel_box(box, image.size))


def stacked(images: Sequence[Image.Image]) -> Image.Image:
    """One above the other, each enlarged as far as the first one's size allows."""
    width, height = images[0].size
    gap = height // 40 + 1
    sheet = Image.new("RGB", (width, len(images) * (height + gap) - gap), "white")
    for index, image in enumerate(images):
        scale = min(width / image.width, height / image.height)
        fitted = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
        sheet.paste(fitted, (0, index * (height + gap)))
    return sheet


def shrink(image: Image.Image, long_side: int) -> Image.Image:
    """The image with its long side at most `long_side`; itself if it already fits."""
    scale = long_side / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=1.5)


def rescaled(values: Map) -> Map:
    """Min-max scaling. A flat map becomes all ones, which leaves an image unmarked."""
    low, high = values.min(), values.max()
    return (values - low) / (high - low) if high > low else np.ones_like(values)


def contrast(values: Map, gain: float) -> Map:
    """The logistic function of `gain` times the z-score."""
    spread = values.std(ddof=1) if values.size > 1 else 0
    scores = (values - values.mean()) / spread if spread > 0 else np.zeros_like(values)
    return np.asarray(0.5 + 0.5 * np.tanh(gain * scores / 2), np.float32)


def smoothed(values: Map, width: int = 3) -> Map:
    """The mean over a square of odd `width`, with edges repeated."""
    padded = np.pad(values, width // 2, mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (width, width))
    return np.asarray(windows.mean((-2, -1)), np.float32)


def levelled(image: Image.Image, slope: float) -> Image.Image:
    """A model reads straight across, and so takes a tilted row's value from the next row."""
    paper = tuple(ImageStat.Stat(image).median)
    return image.rotate(math.degrees(math.atan(slope)), Image.Resampling.BICUBIC, fillcolor=paper)
