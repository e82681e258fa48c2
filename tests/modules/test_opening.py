"""A source is opened in the layout of the module that it is for."""

import pytest
import torch
from torch import nn

import gpuload
from files import assert_same
from llama_cpp import logits


@pytest.mark.parametrize("layout", ["stacked", "fused", "separate"])
def test_finds_the_modules_expert_layout(layout, converted):
    source = converted("qwen3moe").q8
    expected = gpuload.load(source, "cpu", torch.float32, experts=layout)
    for given in source, gpuload.open(source), gpuload.open(source, experts="separate"):
        module = nn.Module()
        for name, tensor in expected.items():
            owner = module
            for segment in name.split(".")[:-1]:
                owner = owner._modules.setdefault(segment, nn.Module())
            owner.register_parameter(name.rpartition(".")[2], nn.Parameter(torch.zeros_like(tensor)))
        gpuload.load_into(module, given)
        assert_same(module.state_dict(), expected)


@pytest.mark.parametrize("layout", ["fused", "separate"])
def test_from_pretrained_takes_any_expert_layout(layout, converted):
    model = converted("qwen2moe")
    assert_same(
        logits(gpuload.from_pretrained(gpuload.open(model.f32, experts=layout), device="cpu")), logits(model.model)
    )
