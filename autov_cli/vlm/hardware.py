"""The device that runs a model, and the number format and threading that suit it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from autov_cli.errors import FatalError, InputError

# PyTorch has already applied CPU affinity and OMP_NUM_THREADS to this count.
CORES = torch.get_num_threads()


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, name: str) -> Self:
        device = _usable_device(name)
        if device.type == "cpu":
            features = torch.cpu.get_capabilities()
            has_bf16 = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
        elif device.type == "cuda":
            has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        else:
            has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        # Never fp16: these models overflow in it. Emulated bf16 is slower than fp32.
        return cls(device, torch.bfloat16 if has_bf16 else torch.float32)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def thread_safe(self) -> bool:
        return self.device.type != "mps"

    @property
    def has_int8(self) -> bool:
        """VNNI. Without it a CPU's int8 products overflow, and gain little."""
        features = torch.cpu.get_capabilities()
        return self.on_cpu and bool(features.get("avx512_vnni") or features.get("avx_vnni"))

    @property
    def lanes(self) -> int:
        """Images to work on at once. Lanes never wait for each other, as threads of one do."""
        if self.on_cpu:
            return min(CORES, 2 if CORES < 8 else 4)
        return 2 if self.thread_safe else 1

    def start_lane(self) -> None:
        """Give the calling thread its share of the cores."""
        torch.get_num_threads()  # a thread's first call resets its count, so make that call now
        torch.set_num_threads(max(1, CORES // self.lanes))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Weights that do not fit stop the job, where an image that does not fit fails its row."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise FatalError(
                f"The model does not fit in the memory of {self.device}; "
                "use a smaller model, or --device cpu."
            ) from error

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a host tensor to the device, without stalling a GPU that is busy."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def _usable_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    usable = [f"cuda:{index}" for index in range(gpus)]
    usable += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = {"auto": usable[0], "cuda": "cuda:0"}.get(name.lower(), name.lower())
    if wanted not in usable:
        raise InputError(
            f"PyTorch cannot use the device {name!r} here; choose from auto, {', '.join(usable)}."
        )
    return torch.device(wanted)
