"""SmolVLM: an image is cut into square tiles, which are followed by an overview tile.

The tiling repeats transformers' processor pixel for pixel, so that the default path need not
import transformers.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from autov_cli.errors import InputError
from autov_cli.lazy import lazy
from autov_cli.types import Detail
from autov_cli.vlm.adapter import Adapter, View, tile_grid
from autov_cli.vlm.checkpoint import Checkpoint
from autov_cli.vlm.hardware import Hardware

_BORDER = "<fake_token_around_image>"


class SmolVLM(Adapter):
    brief = "Give a very brief answer."

    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, exact: bool) -> None:
        super().__init__(checkpoint, hardware, exact)
        settings = checkpoint.settings("processor_config.json").get("image_processor")
        settings = settings or checkpoint.settings("preprocessor_config.json")
        if not settings.keys() >= {"max_image_size", "size", "image_mean", "image_std"}:
            raise InputError(
                f"{checkpoint.folder} lacks its processor's settings; save them there."
            )
        self._side: int = settings["max_image_size"]["longest_edge"]
        stock_edge: int = settings["size"]["longest_edge"]
        self._long_edges = {"medium": min(2 * self._side, stock_edge), "high": stock_edge}
        self._mean, self._std = (
            torch.tensor(settings[name], device=hardware.device).view(3, 1, 1) * 255
            for name in ("image_mean", "image_std")
        )

    def template(self, images: int, text: str) -> str:
        return f"<|im_start|>User:{'<image>' * images}{text}<end_of_utterance>\nAssistant:"

    def encode(self, images: Sequence[Image], detail: Detail) -> list[View]:
        tiles, layouts = zip(*(self.tile(image, detail) for image in images), strict=True)
        tokens = self._tower(self.normalise(torch.cat(tiles))).split([len(each) for each in tiles])  # type: ignore[no-untyped-call]
        return [self._view(each, *layout) for each, layout in zip(tokens, layouts, strict=True)]

    def normalise(self, tiles: Tensor) -> Tensor:
        pixels = self.hardware.upload(tiles).to(
            torch.float32, memory_format=torch.contiguous_format
        )
        return pixels.sub_(self._mean).div_(self._std)

    def load_tower(self) -> None:
        self._tower  # noqa: B018

    def tile(self, image: Image, detail: Detail) -> tuple[Tensor, tuple[int, int]]:
        """The uint8 tiles (T, 3, side, side), and the rows and columns before the overview."""
        side = self._side
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        if detail == "low":
            return _resize(pixels, side, side), (0, 0)
        long = self._long_edges[detail]
        height, width = _fit(image.height, image.width, long)
        pixels = _resize(pixels, height, width)
        rows, columns = math.ceil(height / side), math.ceil(width / side)
        pixels = _resize(pixels, rows * side, columns * side)
        if rows * columns == 1:
            return pixels, (0, 0)
        tiles = pixels[0].unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)
        return torch.cat([tiles.flatten(0, 1), _resize(pixels, side, side)]), (rows, columns)

    def _view(self, tokens: Tensor, rows: int, columns: int) -> View:
        """tokens: (tiles, cells², D), the overview last."""
        per_tile = "<image>" * tokens.shape[1]
        lines = [
            "".join(
                f"{_BORDER}<row_{row + 1}_col_{column + 1}>{per_tile}" for column in range(columns)
            )
            for row in range(rows)
        ]
        text = (
            "\n".join([*lines, ""])
            + "\n" * bool(lines)
            + f"{_BORDER}<global-img>{per_tile}{_BORDER}"
        )
        return View(
            ids=self.tokenizer.encode(text, add_special_tokens=False).ids,
            tokens=tokens.flatten(0, 1),
            overview=tokens[-1],
            grid=tile_grid(rows or 1, columns or 1, tokens.shape[1]),
        )

    @lazy
    def _tower(self) -> Callable[[Tensor], Tensor]:
        if self.hardware.on_cpu and not self.exact:
            from autov_cli.vlm.cpu_tower import CpuTower

            return CpuTower(self.checkpoint, self.hardware, self._side)
        model = self.stock_model.model
        return lambda tiles: self.run_tower(
            lambda batch: model.connector(model.vision_model(batch).last_hidden_state), tiles
        )


def _fit(height: int, width: int, long: int) -> tuple[int, int]:
    """The size with that long side; the processor rounds the short side up to an even number."""
    aspect = width / height
    short = int(long / aspect if width >= height else long * aspect)
    short = max(1, short + short % 2)
    return (short, long) if width >= height else (long, short)


def _resize(pixels: Tensor, height: int, width: int) -> Tensor:
    if pixels.shape[-2:] == (height, width):
        return pixels
    return F.interpolate(pixels, (height, width), mode="lanczos", antialias=True)
