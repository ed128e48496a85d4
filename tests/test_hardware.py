"""Devices, memory and built towers. GPUs, processors and containers are all simulated."""

import json
import sys
from types import SimpleNamespace

import onnxruntime as ort
import psutil
import pytest
import safetensors.torch
import torch
from conftest import run_cli

from autov_cli.errors import FatalError, InputError
from autov_cli.ranker.card import HEAD
from autov_cli.ranker.features import CUES, Features, HeadInputs
from autov_cli.ranker.runtime import Head
from autov_cli.vlm import hardware
from autov_cli.vlm.fast import compiled, cpu_tower
from autov_cli.vlm.hardware import Hardware
from autov_cli.zoo.rankers import find_ranker

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
CUDA = "CUDAExecutionProvider"
NO_KERNEL = "no kernel image is available for execution on the device"


@pytest.fixture
def broken_gpus(monkeypatch):
    """There are two GPUs. PyTorch has no kernels for those that a test adds to this set."""
    broken, real = set(), torch.ones

    def ones(*shape, device=CPU, **options):
        if str(device) in broken:
            raise RuntimeError(f"CUDA error: {NO_KERNEL}\nCompile with TORCH_USE_CUDA_DSA")
        return real(*shape, **options)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    return broken


@pytest.fixture
def onnx_without_kernels(monkeypatch):
    """The CUDA provider starts, and then fails at its first kernel."""

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **settings):
            self.on_gpu = len(providers) > 1
            super().__init__(model, options, providers[-1:], **settings)

        def get_providers(self):
            return [CUDA] * self.on_gpu + super().get_providers()

        def run(self, *arguments):
            scores = super().run(*arguments)  # so the trial's inputs must suit the real graph
            if self.on_gpu:
                raise RuntimeError(NO_KERNEL)
            return scores

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)


def doctor():
    return {row["check"]: row for row in run_cli("doctor", "--json").rows}


def test_auto_takes_the_first_device_that_computes(broken_gpus, caplog):
    assert Hardware.choose("auto") == Hardware(GPU, torch.float32)
    broken_gpus.add("cuda:0")
    assert str(Hardware.choose("auto").device) == "cuda:1" and NO_KERNEL in caplog.text
    with pytest.raises(InputError, match=rf"cuda:0 \(CUDA error: {NO_KERNEL}\); "):
        Hardware.choose("cuda")
    broken_gpus.add("cuda:1")
    assert Hardware.choose("auto").on_cpu
    assert "built for this GPU" in doctor()["device"]["fix"]


def test_a_head_without_kernels_scores_on_the_cpu(onnx_without_kernels, broken_gpus):
    path, states = find_ranker("smolvlm-500m").folder / HEAD, torch.ones(3, 960)
    head = Head(path, GPU)
    assert head.provider == "CPUExecutionProvider"
    batch = HeadInputs.of([Features(states, states, torch.ones(len(CUES)))], [1])
    assert head(batch) == Head(path, CPU)(batch)
    found = doctor()["onnx provider"]
    assert NO_KERNEL in found["found"] and "onnxruntime-gpu" in found["fix"]


def test_doctor_runs_the_head(monkeypatch):
    monkeypatch.setattr(Head, "__call__", lambda *_: [float("nan")])
    assert doctor()["onnx provider"]["fix"]


@pytest.mark.parametrize(
    ("isa", "aten", "bf16", "vnni"),
    [
        ("", "", True, True),
        ("AVX512_CORE_AMX", "avx512", True, True),
        ("AVX512_CORE_VNNI", "", False, True),
        ("AVX512_CORE", "", False, False),
        ("avx2_vnni", "", False, True),
        ("AVX2", "", False, False),
        ("", "avx2", False, False),
    ],
)
def test_limits_on_the_instruction_set_are_obeyed(monkeypatch, isa, aten, bf16, vnni):
    features = dict.fromkeys(("avx_vnni", "avx512_vnni", "avx512_bf16"), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", aten)
    chosen = Hardware.choose("cpu")
    assert (chosen.dtype == torch.bfloat16, hardware.cpu_has_vnni()) == (bf16, vnni)


def save_empty_weights(folder, count):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [count], "data_offsets": [0, 2 * count]}})
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + 2 * count)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_the_memory_is_measured(tmp_path):
    save_empty_weights(tmp_path, 10**12)
    with pytest.raises(FatalError, match=r"4000.0 GB of weights"):
        Hardware(CPU, torch.float32).require_memory(tmp_path)
    (tmp_path / "model.safetensors").unlink()


@pytest.fixture
def half_billion(tmp_path, monkeypatch):
    """1 GB of bf16 weights in a sparse file, on a machine with 2 GB free and no container."""
    save_empty_weights(tmp_path, 500_000_000)
    memory = SimpleNamespace(total=2 * 10**9, available=2 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    return tmp_path


def test_weights_that_fit_only_in_bf16_are_refused_in_fp32(half_billion):
    Hardware(CPU, torch.bfloat16).require_memory(half_billion)
    Hardware(CPU, torch.float32).require_memory(half_billion, share=0.5)
    with pytest.raises(FatalError, match=r"2.5 GB .* float32 \(2.0 GB of weights\), and 2.0 GB is"):
        Hardware(CPU, torch.float32).require_memory(half_billion)


@pytest.mark.parametrize(
    ("line", "group", "limit", "used"),
    [
        ("0::/", ".", "memory.max", "anon"),
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/docker/1f", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts(half_billion, line, group, limit, used):
    (half_billion / "cgroup").write_text(f"3:cpuset:/\n{line}\n")
    (folder := half_billion / group).mkdir(exist_ok=True)
    (folder / "memory.stat").write_text(f"file 900000000\n{used} 400000000\n")
    (folder / limit).write_text("max\n")
    Hardware(CPU, torch.bfloat16).require_memory(half_billion)
    (folder / limit).write_text("1600000000\n")
    with pytest.raises(FatalError, match=r"1.2 GB is free"):
        Hardware(CPU, torch.bfloat16).require_memory(half_billion)


def test_a_gpus_own_memory_counts(half_billion, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 8 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5 * 10**8)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 * 10**8)
    with pytest.raises(FatalError, match=r"1.3 GB is free.*--device cpu"):
        Hardware(GPU, torch.bfloat16).require_memory(half_billion)


def test_a_new_version_removes_the_old_towers(tmp_path, monkeypatch):
    ov, built = cpu_tower.ov, []

    def graph(*arguments):
        built.append(arguments)
        tile = ov.opset13.parameter([1], ov.Type.f32)
        return SimpleNamespace(model=lambda: ov.Model(ov.opset13.relu(tile), [tile]))

    def towers_after_opening(weights):
        safetensors.torch.save_file({weights: torch.ones(1)}, ranges := tmp_path / weights)
        checkpoint = SimpleNamespace(folder=tmp_path, config={}, tower_ranges=ranges)
        cpu_tower.CpuTower(checkpoint, Hardware(CPU, torch.float32), 8)
        return set((tmp_path / "compiled").iterdir())

    monkeypatch.setenv("AUTOV_HOME", str(tmp_path))
    monkeypatch.setattr(cpu_tower, "TowerGraph", graph)
    monkeypatch.setattr(Hardware, "has_int8", True)
    towers_after_opening("one")
    both = towers_after_opening("another")
    assert towers_after_opening("one") == both and len(both) == len(built) == 2
    monkeypatch.setattr(compiled.metadata, "version", lambda _: "the next")
    after = towers_after_opening("one")
    assert len(after) == 1 and not after & both


def test_cudnns_attention_is_never_used(broken_gpus):
    torch.backends.cuda.enable_cudnn_sdp(True)
    Hardware.choose("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()
