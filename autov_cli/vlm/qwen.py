"""Qwen2.5-VL: no tiles, but one grid of any shape, whose tokens know their row and column."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from autov_cli.types import Detail
from autov_cli.vlm.adapter import View
from autov_cli.vlm.processed import ProcessedAdapter

_TILE = 256  # tokens: 448 px square, which stands in for the other families' one tile


class Qwen(ProcessedAdapter):
    def view(self, image: Image, detail: Detail) -> View:
        settings = self.processor.image_processor
        fewest, most = settings.size.shortest_edge, settings.size.longest_edge
        tile = min(most, _TILE * (settings.patch_size * settings.merge_size) ** 2)
        # A small image is enlarged to fill the tile, or a zoom would magnify nothing.
        cells = overview = self._cells(image, tile, tile)
        if detail != "low":
            most = min(most, 4 * tile) if detail == "medium" else most
            cells = self._cells(image, min(fewest, most), most)
        tokens = cells.flatten(0, 1)
        return View(
            ids=[self.image_token] * len(tokens),
            tokens=tokens,
            overview=overview.flatten(0, 1),
            grid=np.arange(len(tokens)).reshape(cells.shape[:2]),
            overview_shape=tuple(overview.shape[:2]),
        )

    def positions(self, ids: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> Tensor:
        """An image's tokens count by row and column; text goes on from the larger of the two."""
        pending = iter(shapes)
        places: list[tuple[int, int, int]] = []
        while len(places) < len(ids):
            start = max(places[-1]) + 1 if places else 0
            rows, columns = next(pending) if ids[len(places)] == self.image_token else (1, 1)
            places += [(start, start + y, start + x) for y in range(rows) for x in range(columns)]
        return torch.tensor(places).T

    def _cells(self, image: Image, fewest: int, most: int) -> Tensor:
        """(rows, columns, D), with the image resized to between `fewest` and `most` pixels."""
        pixels = self.preprocess(image, size={"shortest_edge": fewest, "longest_edge": most})
        layout = pixels.image_grid_thw.to(self.hardware.device)
        features = self.stock_model.model.get_image_features
        # The patches attend to each other, so they are one item of a batch.
        tokens = self.run_tower(
            lambda batch: features(batch[0], layout).pooler_output[0], pixels.pixel_values[None]
        )
        rows = int(pixels.image_grid_thw[0, 1]) // self.processor.image_processor.merge_size
        return tokens.view(rows, -1, tokens.shape[-1])
