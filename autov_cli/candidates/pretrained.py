"""The models that some makers run for themselves, each loaded once per process and device."""

import logging
import os
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from autov_cli.errors import FatalError

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_loading = threading.Lock()
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretrained:
    kind: str  # transformers' `model_type`
    default: str  # a hub id
    tokenizer: bool = False

    @property
    def variable(self) -> str:
        return f"AUTOV_{self.kind.upper()}"

    def load(self, device: str) -> tuple[Any, Any]:
        """The model and its processor."""
        with _loading:
            return _load(self, os.environ.get(self.variable) or self.default, device)

    def is_in(self, folder: Path) -> bool:
        """Checked here because transformers makes up a tokenizer whose files are missing."""
        needs = [("config.json",), ("*processor_config.json",), _WEIGHTS]
        needs += [("tokenizer.json", "merges.txt")] * self.tokenizer
        return all(any(any(folder.glob(name)) for name in names) for names in needs)


@cache
def _load(wanted: Pretrained, source: str, device: str) -> tuple[Any, Any]:
    import transformers
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    local = Path(source).expanduser()
    folder = local if local.is_dir() else _fetch(wanted, source)
    unusable = FatalError(
        f"{folder} does not hold a whole {wanted.kind.upper()} model and its processor; "
        f"set {wanted.variable} to a folder or hub id that does."
    )
    try:
        if not wanted.is_in(folder):
            raise unusable
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type != wanted.kind:
            raise unusable
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(folder, config=config, dtype=torch.float32)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise unusable from error
    return model.to(device).requires_grad_(False), processor


def _fetch(wanted: Pretrained, repository: str) -> Path:
    """Given a hub id, transformers would ask the hub at each start and fetch .bin weights twice."""
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, "config.json")
        if isinstance(cached, str) and wanted.is_in(Path(cached).parent):
            return Path(cached).parent
        _log.warning(f"Downloading {repository}, once.")
        for weights in _WEIGHTS:
            files = ["*.json", "merges.txt", weights]
            folder = snapshot_download(repository, allow_patterns=files, ignore_patterns="*/*")
            if wanted.is_in(Path(folder)):
                break
    except (OSError, ValueError, RuntimeError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        raise FatalError(
            f"{repository} is not on this machine and could not be downloaded; check the name, "
            f"the network and the free disk, or set {wanted.variable} to the model's folder."
        ) from error
    return Path(folder)
