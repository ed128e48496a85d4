"""InternVL: an image is stretched over square tiles, which are followed by an overview tile."""

from PIL.Image import Image
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from autov_cli.types import Detail
from autov_cli.vlm.adapter import View, tile_grid
from autov_cli.vlm.processed import ProcessedAdapter


class InternVL(ProcessedAdapter):
    def view(self, image: Image, detail: Detail) -> View:
        processor, settings = self.processor, self.processor.image_processor
        most = min(settings.max_patches, {"low": 1, "medium": 4}.get(detail, settings.max_patches))
        fewest = min(settings.min_patches, most)
        # Checkpoints switch tiling off in the image processor; the whole processor switches it on.
        pixels = self.preprocess(image, crop_to_patches=True, min_patches=fewest, max_patches=most)
        tiles = self.project(pixels.pixel_values)
        columns, rows = get_optimal_tiled_canvas(
            (image.height, image.width), (settings.size.height, settings.size.width), fewest, most
        )
        tokens = tiles.flatten(0, 1)
        placeholders = [self.image_token] * len(tokens)
        return View(
            ids=[processor.start_image_token_id, *placeholders, processor.end_image_token_id],
            tokens=tokens,
            overview=tiles[-1],
            grid=tile_grid(rows, columns, tiles.shape[1]),
        )
