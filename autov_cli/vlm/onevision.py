"""LLaVA-OneVision: an overview tile, then a mosaic of tiles with a newline token after each row.

Its processor stops tiling when a prompt has several images. Here each image is processed alone,
so a zoom never lowers the main image's detail.
"""

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from autov_cli.types import Detail
from autov_cli.vlm.adapter import View, tile_grid
from autov_cli.vlm.processed import ProcessedAdapter, centred_square


class OneVision(ProcessedAdapter):
    def view(self, image: Image, detail: Detail) -> View:
        if detail == "low":
            return self._untiled(image)
        edge = 2 * self.config["vision_config"]["image_size"]
        if detail == "medium" and max(image.size) > edge:
            size = [max(1, round(side * edge / max(image.size))) for side in image.size]
            image = image.resize((size[0], size[1]), Resampling.BICUBIC)
        pixels, model = self.preprocess(image), self.stock_model.model
        tiles = self.run_tower(self._tower, pixels.pixel_values[0])
        (tokens,), _ = model.pack_image_features(
            [tiles[:, :-1]],
            pixels.image_sizes,
            image_newline=model.image_newline,
            vision_aspect_ratio=self.config["vision_aspect_ratio"],
        )
        start = tiles.shape[1] - 1
        rows = int((tokens[start:] == model.image_newline).all(-1).sum())
        if 0 < rows < len(tokens) - start:
            grid = np.arange(start, len(tokens)).reshape(rows, -1)[:, :-1]
        else:  # a thin strip's mosaic is all padding, which was cut away
            grid = tile_grid(1, 1, start)
        return View([self.image_token] * len(tokens), tokens, tiles[0].clone(), grid)

    def _untiled(self, image: Image) -> View:
        """As the processor shows each of several images, padded to a square; so it gets two."""
        tokens = self.run_tower(self._tower, self.preprocess([[image, image]]).pixel_values[0])[0]
        grid, extent = tile_grid(1, 1, len(tokens) - 1), centred_square(image, max(image.size))
        return View([self.image_token] * len(tokens), tokens, tokens, grid, extent)

    def _tower(self, tiles: Tensor) -> Tensor:
        """(tiles, tokens + 1, D): each tile's tokens and a newline."""
        # Told that these are several images, the model returns them as they are.
        features = self.stock_model.model.get_image_features(
            tiles, [tiles.shape[-2:]] * len(tiles), batch_num_images=[max(2, len(tiles))]
        )
        return torch.stack([*features.pooler_output])
