"""A ranker's head in ONNX Runtime."""

import contextlib
import logging
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch

from autov_cli.ranker.features import Batch

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_log = logging.getLogger(__name__)


class Head:
    def __init__(self, model: Path | bytes, device: torch.device) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # the head is small, and the cores are busy
        options.log_severity_level = 3
        providers: list[object] = [_CPU]
        # ONNX Runtime reports on stdout, where it would corrupt piped rows.
        with contextlib.redirect_stdout(sys.stderr):
            if device.type == "cuda" and _CUDA in ort.get_available_providers():
                ort.preload_dlls()
                providers.insert(0, (_CUDA, {"device_id": device.index, "use_tf32": 0}))
            self._session = ort.InferenceSession(model, options, providers)
        self._session.disable_fallback()
        # A provider can be listed as available and still fail to start.
        self.provider: str = self._session.get_providers()[0]
        self._device = device if self.provider == _CUDA else torch.device("cpu")
        if device.type == "cuda" and self.provider != _CUDA:
            _log.warning("The ranker's head runs on the CPU; `autov doctor` says why.")

    def __call__(self, batch: Batch) -> list[float]:
        """A score for each candidate. The head reads the tensors where they lie."""
        inputs = {
            name: tensor.to(self._device, torch.int64 if name == "kinds" else torch.float32)
            for name, tensor in batch._asdict().items()
        }
        binding = self._session.io_binding()
        for name in (needed.name for needed in self._session.get_inputs()):
            tensor = inputs[name] = inputs[name].contiguous()
            binding.bind_input(
                name,
                self._device.type,
                self._device.index or 0,
                np.int64 if name == "kinds" else np.float32,
                tuple(tensor.shape),
                tensor.data_ptr(),
            )
        binding.bind_output("scores")
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # the head has its own stream
        self._session.run_with_iobinding(binding)
        return list(binding.copy_outputs_to_cpu()[0].tolist())
