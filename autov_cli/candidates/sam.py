"""FGVP's visual prompt (Yang et al., 2023): all is blurred but the object that SAM finds."""

import torch
from PIL import Image

from autov_cli.candidates import draw
from autov_cli.candidates.pretrained import Pretrained
from autov_cli.candidates.subject import Maker, Subject
from autov_cli.types import Box

SAM = Pretrained("sam", "facebook/sam-vit-base")
_SIGMA = 100 / 336  # FGVP's, as a fraction of the long side


def _window(subject: Subject) -> Box:
    return subject.relevance.window(0.4)


def _paint(image: Image.Image, subject: Subject) -> Image.Image:
    if "sam" not in subject.memo:
        subject.memo["sam"] = _mask(subject.image, _window(subject), subject.device)
    return draw.blur_outside(image, subject.memo["sam"], _SIGMA)


@torch.inference_mode()
def _mask(image: Image.Image, box: Box, device: str) -> Image.Image:
    """The object in `box`, as a mask over the whole image; the box itself if SAM finds none."""
    model, processor = SAM.load(device)
    side = model.config.vision_config.image_size
    # Resized here because the processor rounds a very thin image down to no pixels.
    width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
    fitted = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = processor.image_processor(fitted, do_resize=False, return_tensors="pt").pixel_values
    corners = torch.tensor([[box]], dtype=torch.float32) * torch.tensor([width, height] * 2)
    output = model(pixels.to(device), input_boxes=corners.to(device), multimask_output=False)
    # The logits cover a square, of which the image is the top left part.
    logits = torch.nn.functional.interpolate(output.pred_masks[0], (side, side), mode="bilinear")
    inside = (logits[0, 0, :height, :width] > 0).cpu().numpy()
    return Image.fromarray(inside).convert("L") if inside.any() else draw.box_mask(fitted.size, box)


sam_blur = Maker(_paint, window=_window)
