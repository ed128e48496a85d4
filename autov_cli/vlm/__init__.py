"""Vision-language models behind one interface, `adapter.Adapter`."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from autov_cli.errors import InputError

if TYPE_CHECKING:
    from autov_cli.vlm.adapter import Adapter
    from autov_cli.vlm.hardware import Hardware

# A checkpoint's `model_type` -> its adapter. Import strings keep torch out of start-up.
FAMILIES = {
    "idefics3": "autov_cli.vlm.smolvlm:SmolVLM",
    "llava": "autov_cli.vlm.llava:Llava",
    "llava_onevision": "autov_cli.vlm.onevision:OneVision",
    "qwen2_5_vl": "autov_cli.vlm.qwen:Qwen",
    "internvl": "autov_cli.vlm.internvl:InternVL",
}


def load_adapter(
    folder: Path, hardware: "Hardware", exact: bool = False, tower_ranges: Path | None = None
) -> "Adapter":
    """Open the checkpoint in `folder`. Weights are read when they are first needed."""
    from autov_cli.vlm.checkpoint import Checkpoint

    checkpoint = Checkpoint(folder, tower_ranges)
    family = checkpoint.config.get("model_type")
    if family not in FAMILIES:
        raise InputError(
            f"The model in {folder} is of type {family!r}; use one of {', '.join(FAMILIES)}."
        )
    adapter: Adapter = pkgutil.resolve_name(FAMILIES[family])(checkpoint, hardware, exact)
    return adapter
