"""The device that runs a model, and the number format and threading that suit it."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from safetensors import SafetensorError, safe_open

from autov_cli.data.hub import weight_files
from autov_cli.errors import FatalError, InputError

# PyTorch has already applied CPU affinity and OMP_NUM_THREADS to this count.
CORES = torch.get_num_threads()


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call resets its count, so make that call now
    torch.set_num_threads(1)


_PIXEL_WORKERS = ThreadPoolExecutor(CORES, "autov-pixels", _use_one_core)

_VNNI, _BF16 = ("avx_vnni", "avx512_vnni"), ("avx512_bf16", "amx_bf16")
# What remains of those features at each value of ONEDNN_MAX_CPU_ISA. Higher ones keep them all.
_LEFT_BY_ISA: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("SSE41", "AVX", "AVX2", "AVX512_CORE"), ()),
    **dict.fromkeys(("AVX2_VNNI", "AVX2_VNNI_2"), ("avx_vnni",)),
    "AVX512_CORE_VNNI": ("avx512_vnni",),
}
_FLOATS = (
    "F16",
    "BF16",
    "F32",
    "F64",
)  # loading converts these; quantised weights stay as they are
_LEAST_WORKING_MEMORY = 500_000_000
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# A controller -> its file with the limit, and the line of memory.stat that cannot be reclaimed.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_log = logging.getLogger(__name__)


def cpu_features() -> set[str]:
    """The processor's int8 and bf16 instructions, less those that the user has turned off."""
    if os.environ.get("ATEN_CPU_CAPABILITY") in ("default", "avx2"):
        return set()
    allowed = _LEFT_BY_ISA.get(os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper(), _VNNI + _BF16)
    return {name for name in allowed if torch.cpu.get_capabilities().get(name)}


def cpu_has_vnni() -> bool:
    return not cpu_features().isdisjoint(_VNNI)


def cpu_has_bf16() -> bool:
    return not cpu_features().isdisjoint(_BF16)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, name: str) -> Self:
        """The named device, or for `auto` the first on which PyTorch can compute."""
        for device in _devices(name):
            try:
                hardware = cls(device, _number_format(device))
                if device.type == "cuda":
                    # cuDNN's attention builds a plan for each new length, and has been seen to
                    # corrupt replies: https://github.com/pytorch/pytorch/issues/193893
                    torch.backends.cuda.enable_cudnn_sdp(False)
                if not hardware.on_cpu:
                    hardware.rehearse()
                return hardware
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                fault = f"PyTorch cannot compute on {device} ({cause})"
                if name.lower() == "auto":
                    _log.warning(f"{fault}, so it is not used.")
        raise InputError(f"{fault}; see `autov doctor`, or use --device cpu.")

    def rehearse(self) -> None:
        """Raises if PyTorch lists the device but has no kernels for it."""
        ones = torch.ones(8, 8, device=self.device, dtype=self.dtype)
        (ones @ ones).softmax(-1).sum().item()

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def thread_safe(self) -> bool:
        return self.device.type != "mps"

    @property
    def has_int8(self) -> bool:
        """AVX2 is enough, given weights that are rounded for it."""
        return self.on_cpu and bool(torch.cpu.get_capabilities().get("avx2"))

    @property
    def lanes(self) -> int:
        """Images to work on at once. Lanes never wait for each other, as threads of one do."""
        if self.on_cpu:
            return min(CORES, 2 if CORES < 8 else 4)
        return 2 if self.thread_safe else 1

    def start_lane(self, busy: int | None = None) -> None:
        """Give the calling thread its share of the cores, among all lanes or the `busy` ones."""
        torch.get_num_threads()  # a thread's first call resets its count, so make that call now
        torch.set_num_threads(max(1, CORES // min(self.lanes, busy or self.lanes)))

    def spread[T, R](self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Work on pixels. Beside a GPU the cores are idle, and Pillow and PyTorch free the GIL."""
        return [*(map if self.on_cpu else _PIXEL_WORKERS.map)(work, items)]

    def require_memory(self, folder: Path, share: float = 1.0) -> None:
        """Stop before loading `share` of the weights in `folder`, if they cannot fit."""
        weights = share * _weight_bytes(folder, self.dtype)
        needed, free = weights + _LEAST_WORKING_MEMORY, self.free_memory()
        if needed > free:
            fix = "--device cpu" if self.device.type == "cuda" else "a machine with more"
            raise FatalError(
                f"The model in {folder} needs at least {needed / 1e9:.1f} GB of memory on {self} "
                f"({weights / 1e9:.1f} GB of weights), and {free / 1e9:.1f} GB is free; "
                f"use a smaller model, --endpoint, or {fix}."
            )

    def free_memory(self) -> int:
        """Bytes that this process can still take on the device."""
        if self.device.type == "cuda":
            idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(
                self.device
            )
            return torch.cuda.mem_get_info(self.device)[0] + idle
        host = psutil.virtual_memory()
        # macOS compresses other programs' memory and adds swap as it is needed.
        free = host.total if psutil.MACOS else host.available + psutil.swap_memory().free
        return max(0, min([free, *_room_in_cgroups()]))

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


def _devices(name: str) -> list[torch.device]:
    """The devices that `name` may mean, best first."""
    wanted = {"cuda": "cuda:0"}.get(name.lower(), name.lower())
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    present = [f"cuda:{index}" for index in range(gpus)]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if wanted not in ("auto", *present):
        raise InputError(
            f"PyTorch cannot use the device {name!r} here; choose from auto, {', '.join(present)}."
        )
    return [torch.device(each) for each in present if wanted in ("auto", each)]


def _number_format(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        has_bf16 = cpu_has_bf16()
    elif device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
    # Never fp16: these models overflow in it. Emulated bf16 is slower than fp32.
    return torch.bfloat16 if has_bf16 else torch.float32


def _weight_bytes(folder: Path, dtype: torch.dtype) -> int:
    """What the weights take once loaded, from the files' headers alone."""
    total = 0
    for path in (folder / name for name in weight_files(folder)):
        # The loader has the words for a damaged file. "pt" cannot open one larger than the memory.
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as weights:
            total += path.stat().st_size
            for tensor in map(weights.get_slice, weights.keys()):
                if (stored := tensor.get_dtype()) in _FLOATS:
                    growth = dtype.itemsize - int(stored[-2:]) // 8
                    total += growth * math.prod(tensor.get_shape())
    return total


def _room_in_cgroups() -> Iterator[int]:
    """Bytes left under each limit that a container or a batch scheduler has set on Linux."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (_CGROUP_ROOT / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # not visible from here, or "max"
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - int(stats[used])
