"""A module's additions to `load_state_dict`, against `load_state_dict` itself."""

import pytest
import torch
from torch import nn

import gpuload
from files import assert_same, randn, write_gguf, write_safetensors
from llama_cpp import quantized

STORED = {"0.a": randn(3, 3), "0.b": randn(3, 3, seed=1), "1.weight": randn(3, 3, seed=2)}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.zeros(3, 3))
        self.b = nn.Parameter(torch.zeros(3, 3))


def swap(state_dict, prefix):
    state_dict[f"{prefix}a"], state_dict[f"{prefix}b"] = state_dict[f"{prefix}b"].T, state_dict[f"{prefix}a"]


class Overriding(Pair):
    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        swap(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def with_pre_hook():
    pair = Pair()
    pair.register_load_state_dict_pre_hook(lambda _, state_dict, prefix, *__: swap(state_dict, prefix))
    return pair


def with_post_hook():
    def add(module, _):
        module.a.data += module.b

    pair = Pair()
    pair.register_load_state_dict_post_hook(add)
    return pair


def holding(make):
    return nn.Sequential(make(), nn.Linear(3, 3, bias=False))


@pytest.mark.parametrize("make", [Overriding, with_pre_hook, with_post_hook])
def test_hooks_run(make, tmp_path, device):
    expected = holding(make)
    expected.load_state_dict(STORED)
    assert not torch.equal(expected[0].a, STORED["0.a"])
    for source in write_safetensors(tmp_path / "m.safetensors", STORED), STORED:
        module = holding(make).to(device)
        gpuload.load_into(module, source)
        assert_same(module.state_dict(), expected.state_dict())


def test_a_tensor_that_a_hook_may_take_is_not_dropped():
    assert gpuload.load_into(holding(with_pre_hook), STORED | {"1.gain": randn(3)}, strict=False) == ([], ["1.gain"])
    with pytest.raises(gpuload.CheckpointError, match=r"hook: 0\.gain .* module\.load_state_dict"):
        gpuload.load_into(holding(with_pre_hook), STORED | {"0.gain": randn(3)}, strict=False)


def test_a_post_hook_is_told_the_keys_and_weights_stay_packed(tmp_path):
    module, told = nn.Linear(32, 4), []
    module.register_load_state_dict_post_hook(lambda _, keys: told.append(tuple(keys)))
    stored = quantized({"a.weight": randn(4, 32)})["a.weight"]
    path = write_gguf(tmp_path / "m.gguf", {"weight": stored, "other.weight": randn(2)})
    gpuload.load_into(module, path, dequantize=False, strict=False)
    assert told == [(["bias"], ["other.weight"])]
    assert_same(module.weight.dequantize(), stored.values)
