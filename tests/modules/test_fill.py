"""`load_into`: which tensors are filled in place, and which are created."""

import pytest
import torch
from accelerate import init_empty_weights
from torch import nn

import gpuload
from files import assert_same, write_safetensors
from llama_cpp import logits
from tiny_models import network, saved_network


def test_fills_in_place_in_each_parameters_dtype_and_layout(device, tmp_path):
    file, values = saved_network(tmp_path)
    module = network().to(device, memory_format=torch.channels_last)
    module[2].half()
    before = {name: (t, t.data_ptr(), t.dtype) for name, t in module.state_dict(keep_vars=True).items()}
    assert gpuload.load_into(module, file) == ([], [])
    assert_same(module.state_dict(), {name: t.to(before[name][2]) for name, t in values.items()})
    assert all(
        t is before[name][0] and t.data_ptr() == before[name][1]
        for name, t in module.state_dict(keep_vars=True).items()
    )


def test_parameters_that_are_views_of_one_buffer(tmp_path):
    flat, module = torch.zeros(30), nn.Linear(4, 5)
    module.weight, module.bias = nn.Parameter(flat[1:21].view(5, 4)), nn.Parameter(flat[23:28])
    gpuload.load_into(
        module, write_safetensors(tmp_path / "m.safetensors", {"weight": torch.ones(5, 4), "bias": torch.ones(5)})
    )
    assert flat.tolist() == [0] + [1] * 20 + [0] * 2 + [1] * 5 + [0] * 2


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), init_empty_weights, torch.no_grad])
def test_creates_what_is_on_meta_or_must_change(context, device, tmp_path):
    file, values = saved_network(tmp_path)
    with context():
        module = network()
    module[2].bias.requires_grad_(False)
    gpuload.load_into(module, file, device=device, dtype=torch.bfloat16)
    assert_same(module.state_dict(), {name: t.bfloat16() if t.is_floating_point() else t for name, t in values.items()})
    assert {t.device for t in module.state_dict().values()} == {device}
    assert (module[2].weight.requires_grad, module[2].bias.requires_grad) == (True, False)


def test_packed_and_dense_replace_each_other(converted):
    model = converted("llama3")
    module = gpuload.from_pretrained(model.q8, device="cpu", dtype=torch.float32, dequantize=False)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    gpuload.load_into(module, model.hf)
    assert not any(isinstance(parameter, gpuload.QuantTensor) for parameter in module.parameters())
    assert_same(logits(module), logits(model.model))
    gpuload.load_into(module, model.q8, dequantize=False)
    assert module.lm_head.weight.format == "Q8_0"


def test_the_options_of_open_and_progress(tmp_path):
    tensors = {name: tensor + 1 for name, tensor in network().state_dict().items()}
    write_safetensors(tmp_path / "model.safetensors", network().state_dict())
    write_safetensors(tmp_path / "model.fp16.safetensors", tensors)
    calls = []
    gpuload.load_into(module := network(), tmp_path, variant="fp16", progress=lambda *call: calls.append(call))
    assert_same(module.state_dict(), tensors)
    assert calls[-1] == (sum(tensor.nbytes for tensor in tensors.values()),) * 2


def test_a_graph_that_saved_the_old_values_is_refused(tmp_path):
    file, _ = saved_network(tmp_path)
    module = network()
    loss = module[2].weight.square().sum()
    gpuload.load_into(module, file)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
