"""Without a GPU, a pretended second device catches the tensors that CUDA would refuse."""

import pytest
import tiny
import torch
from conftest import run_cli
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from autov_cli import AutoV
from autov_cli.vlm import pretrained
from autov_cli.vlm.hardware import Hardware

HOST, FAR = torch.device("cpu"), torch.device("cpu", 1)


class SecondDevice(TorchFunctionMode):
    """Tensors really stay on the CPU, so the models still compute. Meta tensors could not."""

    def __init__(self):
        super().__init__()
        self.far, self.faults, self.operations = WeakIdKeyDictionary(), [], 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, given = function.__name__, tree_leaves((args, kwargs or {}))
        tensors = [*filter(torch.is_tensor, given)]
        far = [each in self.far for each in tensors]
        if function == torch.Tensor.device.__get__ and any(far):
            return FAR
        result = function(*args, **(kwargs or {}))
        devices = [each for each in given if isinstance(each, torch.device)]
        if name in ("to", "cpu") or devices:
            is_far = devices == [FAR] if devices else name == "to" and far[-1]
            result = result.clone() if tensors and result is tensors[0] else result
        else:
            is_far = any(far)
            # CUDA takes single numbers from the host, and indices into its own tensors.
            indexes = name in ("__getitem__", "__setitem__") and far[0]
            others = [(n, is_on) for n, is_on in zip(tensors, far, strict=True) if not indexes]
            strays = [each for each, is_on in others if each.dim() and not is_on]
            if is_far and (strays or name in ("numpy", "__array__")):
                self.faults.append(name)
        if is_far:
            self.operations += 1
            self.far.update(dict.fromkeys(filter(torch.is_tensor, tree_leaves(result))))
        return result


@pytest.fixture
def device(monkeypatch):
    mode, load = SecondDevice(), pretrained._load_model

    def moved(*arguments):
        model = load(*arguments)
        mode.far.update(dict.fromkeys([*model.parameters(), *model.buffers()]))
        return model

    monkeypatch.setattr(pretrained, "_load_model", moved)
    monkeypatch.setattr(Hardware, "choose", lambda _: Hardware(HOST, torch.float32))
    monkeypatch.setattr(Hardware, "upload", lambda _, tensor: tensor.to(FAR))
    monkeypatch.setattr(Hardware, "lanes", 1)  # a mode sees its own thread alone
    monkeypatch.setattr("autov_cli.pipeline.looking.DRAFT_TOKENS", 2)
    monkeypatch.setattr("autov_cli.pipeline.plan._FIELD_TOKENS", 2)
    return mode


def pictures(data):
    return [Image.open(data.images / f"{n}.png").resize((800, 500 + 99 * n)) for n in range(2)]


def test_a_tensor_that_was_not_uploaded_is_caught():
    with SecondDevice() as mode:
        far = torch.ones(3).to(FAR)
        (far + torch.ones(3, device=far.device))[torch.arange(2)].cpu().numpy()
        assert not mode.faults
        (far + torch.ones(3)).numpy()
    assert mode.faults == ["add", "numpy"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_pool_keeps_its_tensors_on_the_device(family, data, tiny_model, device, tmp_path):
    rows = (data.images, "-q", data.questions, "--limit", 6, "--model", tiny_model(family))
    run_cli("label", *rows, "--pool", "original,zoom-tight", "-o", tmp_path / "labels").ok()
    run_cli("train", tmp_path / "labels", "-o", tmp_path / "ranker", "--epochs", 1).ok()
    autov = AutoV(tiny_model(family), ranker=tmp_path / "ranker", exact=True, batch_size=2)
    answers = autov.ask(pictures(data), "What?", detail="medium", max_new_tokens=2)
    with device:
        assert len([*answers]) == 2
    assert device.operations > 100 and not device.faults


def test_so_does_the_search(data, model, searcher, device):
    autov = AutoV(model, ranker=searcher, exact=True, batch_size=2)
    answers = autov.ask(pictures(data), "What?", max_new_tokens=2)
    fields = autov.extract(pictures(data), ["sum:number", "paid:yes-no"])
    with device:
        assert len([*answers, *fields]) == 4
    assert device.operations > 100 and not device.faults
