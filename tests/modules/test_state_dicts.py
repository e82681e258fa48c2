"""A mapping of tensors as the source."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gpuload
from files import assert_same


def linears():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))


def test_a_state_dict_is_copied(device):
    tensors = {name: tensor.to(device) + 1 for name, tensor in linears().state_dict().items()}
    tensors["0.weight"] = nn.Parameter(tensors["0.weight"].T)
    expected = copy.deepcopy(tensors)
    with torch.device("meta"):
        empty = linears()
    modules = linears(), linears().to(device), empty
    for module in modules:
        assert gpuload.load_into(module, tensors) == ([], [])
    for tensor in tensors.values():
        tensor.detach().zero_()
    for module in modules:
        assert_same(module.state_dict(), expected)


def test_a_state_dict_may_be_the_modules_own(device):
    module = linears().to(device)
    own = module.state_dict()
    swapped = own | {"0.weight": own["1.weight"], "1.weight": own["0.weight"].T}
    expected = copy.deepcopy(swapped)
    gpuload.load_into(module, swapped)
    assert_same(module.state_dict(), expected)


@pytest.mark.parametrize("form", ["saved", "own", "packed"])
def test_a_state_dict_is_fused_and_renamed_as_a_file_is(form, converted, device):
    model = converted("mixtral")
    expected = gpuload.from_pretrained(model.q8 if form == "packed" else model.hf, device="cpu", dtype=torch.float32)
    tensors = {"saved": model.saved, "own": expected.state_dict()}.get(form)
    module = transformers.MixtralForCausalLM(model.model.config).to(device)
    gpuload.load_into(module, tensors or gpuload.load(model.q8, device, dequantize=False))
    assert_same(module.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("tensors", "options", "error"),
    [
        ({"state_dict": {}}, {}, "'state_dict' is of type dict"),
        ({"0.bias": torch.empty(3, device="meta")}, {}, "on meta"),
        ({}, {"variant": "fp16"}, "applies to files"),
    ],
)
def test_bad_state_dicts(tensors, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        gpuload.load_into(linears(), tensors, strict=False, **options)


def test_a_state_dict_may_reach_the_modules_memory_through_another_storage():
    memory = np.arange(8, dtype=np.float32)
    module = nn.ParameterDict({"a": torch.from_numpy(memory[:4]), "b": torch.from_numpy(memory[4:])})
    gpuload.load_into(module, {"a": torch.from_numpy(memory[4:]), "b": torch.from_numpy(memory[1:5])})
    assert memory.tolist() == [4, 5, 6, 7, 1, 2, 3, 4]


def test_a_state_dict_rounds_once_and_reports_progress(device):
    module, calls = nn.Linear(2, 2, bias=False, dtype=torch.bfloat16, device=device), []
    just_over_a_tie = torch.full((2, 2), 1 + 2**-8 + 2**-40, dtype=torch.float64)
    gpuload.load_into(module, {"weight": just_over_a_tie}, progress=lambda *counts: calls.append(counts))
    assert (module.weight == 1 + 2**-7).all()
    assert calls == [(0, 32), (32, 32)]


def test_a_state_dict_that_overflows_float16_is_refused(device):
    module = nn.Linear(2, 1, bias=False, dtype=torch.float16, device=device)
    gpuload.load_into(module, {"weight": torch.tensor([[torch.inf, 65504]])})
    assert module.weight.tolist() == [[torch.inf, 65504]]
    with pytest.raises(gpuload.CheckpointError, match="'weight': it overflows float16; use bfloat16"):
        gpuload.load_into(module, {"weight": torch.tensor([[1, -1e5]])})
