"""LLaVA-1.5: one tile at every detail, cut from the middle of the image."""

from collections.abc import Sequence

from PIL.Image import Image

from autov_cli.errors import InputError
from autov_cli.types import Box, Detail
from autov_cli.vlm.adapter import View, tile_grid
from autov_cli.vlm.checkpoint import Checkpoint
from autov_cli.vlm.hardware import Hardware
from autov_cli.vlm.processed import ProcessedAdapter, centred_square

# Each tower, with the choice of features that gives one token per patch and no other.
_TOWERS = {"clip_vision_model": "default", "siglip_vision_model": "full"}


class Llava(ProcessedAdapter):
    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, exact: bool) -> None:
        super().__init__(checkpoint, hardware, exact)
        tower = self.config["vision_config"]["model_type"]  # Pixtral is a `llava` too
        if _TOWERS.get(tower) != self.config["vision_feature_select_strategy"]:
            raise InputError(
                f"The {tower} tower in {checkpoint.folder} gives no square grid of tokens; "
                "use another model, or serve this one and give --endpoint."
            )

    def view(self, image: Image, detail: Detail) -> View:
        return self.views([image], detail)[0]

    def views(self, images: Sequence[Image], detail: Detail) -> list[View]:
        batch = self.project(self.preprocess(list(images)).pixel_values)
        ids, grid = [self.image_token] * batch.shape[1], tile_grid(1, 1, batch.shape[1])
        return [
            View(ids, tokens, tokens, grid, self._extent(image))
            for image, tokens in zip(images, batch, strict=True)
        ]

    def _extent(self, image: Image) -> Box:
        settings = self.processor.image_processor
        if settings.do_pad and hasattr(settings, "pad_to_square"):
            return centred_square(image, max(image.size))
        if settings.do_center_crop and settings.size.shortest_edge:
            kept = settings.crop_size.height / settings.size.shortest_edge
            return centred_square(image, kept * min(image.size))
        return 0, 0, 1, 1
