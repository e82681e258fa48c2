"""Stored tensors that a module has no place for."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gpuload
from files import assert_same, randn, write_safetensors
from tiny_models import SMALL, edit_weights, saved_model


def test_an_unexpected_bias_is_harmless_only_if_it_is_zero(tmp_path):
    module = nn.Linear(3, 3, bias=False)
    tensors = {"weight": randn(3, 3), "bias": torch.zeros(3).half()}
    assert gpuload.load_into(module, write_safetensors(tmp_path / "a.safetensors", tensors)) == ([], [])
    tensors["bias"][2] = 1e-7
    with pytest.raises(gpuload.CheckpointError, match="configuration\n  unexpected: bias"):
        gpuload.load_into(module, write_safetensors(tmp_path / "b.safetensors", tensors))


def test_a_scale_is_never_dropped(converted):
    model = converted("mixtral")
    for part in "q_proj", "w1":
        names = [name for name in model.saved if part in name or (part == "w1" and "w3" in name)]
        tensors = model.saved | {name: model.saved[name].to(torch.float8_e4m3fn) for name in names}
        tensors |= {f"{name}_scale": torch.tensor(0.1) for name in names}
        with pytest.raises(gpuload.CheckpointError, match=rf"{part}\.weight_scale is beside"):
            gpuload.load_into(copy.deepcopy(model.model), tensors, strict=False)


def test_experts_with_biases_of_zeros(converted):
    model = converted("mixtral")
    weights = {name: tensor for name, tensor in model.saved.items() if ".experts." in name}
    zeros = {name.replace("weight", "bias"): torch.zeros(len(tensor)) for name, tensor in weights.items()}
    assert gpuload.load_into(copy.deepcopy(model.model), model.saved | zeros) == ([], [])


def test_a_prediction_layer_is_left_out(tmp_path):
    saved_model(tmp_path, "llama", **SMALL)
    expected = load_file(tmp_path / "model.safetensors")
    extra = {name.replace("layers.1", "layers.2"): t.clone() for name, t in expected.items() if "layers.1" in name}
    extra |= {"model.layers.2.eh_proj.weight": randn(32, 64), "mtp.layers.0.norm.weight": randn(32)}
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(
            gpuload.from_pretrained(edit_weights(tmp_path, lambda tensors: tensors | extra)).state_dict(), expected
        )
    for count, name in (1, "layers.1.mlp"), (3, "layers.2.eh_proj"):
        with pytest.raises(gpuload.CheckpointError, match=f"unexpected: model.{name}"):
            gpuload.from_pretrained(tmp_path, num_hidden_layers=count)
