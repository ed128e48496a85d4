"""The base of the families that take their pixels and template from a transformers processor."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from tokenizers import Tokenizer
from torch import Tensor

from autov_cli.errors import InputError
from autov_cli.lazy import lazy
from autov_cli.types import Box, Detail
from autov_cli.vlm import stock
from autov_cli.vlm.adapter import Adapter, View
from autov_cli.vlm.checkpoint import Checkpoint
from autov_cli.vlm.hardware import Hardware

_MAX_ASPECT = 200  # Qwen's processor refuses more, and LLaVA's would enlarge it to gigabytes
_MIN_THICKNESS = 28


class ProcessedAdapter(Adapter):
    def __init__(self, checkpoint: Checkpoint, hardware: Hardware, exact: bool) -> None:
        super().__init__(checkpoint, hardware, exact)
        if self.tokenizer.encode(self.template(2, "")).ids.count(self.image_token) != 2:
            raise InputError(
                f"The chat template in {checkpoint.folder} does not place the model's image token; "
                "copy the template of the model that it was made from."
            )

    @abstractmethod
    def view(self, image: Image, detail: Detail) -> View:
        """Encode one image, whose aspect is at most 200:1."""

    def views(self, images: Sequence[Image], detail: Detail) -> list[View]:
        """A family whose images all have one shape can do this as a batch."""
        return [self.view(image, detail) for image in images]

    def encode(self, images: Sequence[Image], detail: Detail) -> list[View]:
        return self.views([_thickened(image) for image in images], detail)

    def template(self, images: int, text: str) -> str:
        content = [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]
        turn = {"role": "user", "content": content}
        return str(self.processor.apply_chat_template([turn], add_generation_prompt=True))

    def read_config(self) -> dict[str, Any]:
        """With each class's defaults filled in, and Qwen's flat layout nested."""
        return dict(stock.load_part("AutoConfig", self.checkpoint.folder).to_dict())

    def read_tokenizer(self) -> Tokenizer:
        """A copy of the processor's, which transformers may have rebuilt unlike the file."""
        if not self.processor.chat_template:
            raise InputError(
                f"{self.checkpoint.folder} has no chat template; "
                "copy the template of the model that it was made from."
            )
        tokenizer = Tokenizer.from_str(self.processor.tokenizer.backend_tokenizer.to_str())
        start = self.processor.tokenizer.bos_token
        if start and self.template(1, "").startswith(start):
            tokenizer.post_processor = None  # or a prompt would start with two
        return tokenizer

    @lazy
    def processor(self) -> Any:
        return stock.load_part("AutoProcessor", self.checkpoint.folder)

    def preprocess(self, images: Any, **settings: Any) -> Any:
        """The image processor's output, with its pixels on the device."""
        # Left to guess, it can take a side of 1 or 3 pixels for the channels.
        output = self.processor.image_processor(
            images, input_data_format="channels_first", return_tensors="pt", **settings
        )
        output["pixel_values"] = self.hardware.upload(output["pixel_values"])
        return output

    def project(self, tiles: Tensor) -> Tensor:
        """(tiles, tokens, D), from a tower that needs nothing but the pixels."""
        features = self.stock_model.model.get_image_features
        return self.run_tower(lambda batch: torch.stack([*features(batch).pooler_output]), tiles)


def centred_square(image: Image, side: float) -> Box:
    """A crop's part of the image. Padding makes it reach past 0 and 1."""
    across, down = side / image.width / 2, side / image.height / 2
    return 0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down


def _thickened(image: Image) -> Image:
    """A thin strip is stretched, not padded, so that fractions of its sides keep their meaning."""
    short, long = sorted(image.size)
    if long <= _MAX_ASPECT * short:
        return image
    short = max(short, _MIN_THICKNESS)
    long = min(long, _MAX_ASPECT * short)
    return image.resize((long, short) if image.width > image.height else (short, long))
