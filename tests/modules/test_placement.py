"""Device maps."""

import pytest
import torch
from accelerate import dispatch_model
from torch import nn

import gpuload
from files import assert_same
from gpuload.modules import placement
from llama_cpp import logits
from tiny_models import network, saved_network


@pytest.mark.parametrize("dequantize", [True, False])
@pytest.mark.parametrize("kind", ["auto", "single", "split"])
def test_device_maps(kind, dequantize, converted, device):
    source, options = converted("llama3").q8, {"dtype": torch.float32, "dequantize": dequantize}
    device_map = {"auto": "auto", "single": {"": device}, "split": {"": device, "model.layers.1": "cpu"}}[kind]
    module = gpuload.from_pretrained(source, device_map=device_map, **options)
    torch.testing.assert_close(
        logits(module), logits(gpuload.from_pretrained(source, device="cpu", **options)), atol=1e-4, rtol=1e-4
    )
    assert module.hf_device_map and module.lm_head.weight is module.model.embed_tokens.weight
    if kind == "split":
        assert [layer.mlp.up_proj.weight.device.type for layer in module.model.layers] == [device.type, "cpu"]


def test_accelerate_gets_a_map_without_overlaps(monkeypatch):
    calls, module = [], nn.ModuleDict({"a": network(), "b": network()})
    monkeypatch.setattr(
        "accelerate.dispatch_model", lambda _, devices, **options: calls.append((devices, options["main_device"]))
    )
    placement.dispatch(module, {"": torch.device("cuda", 1), "b.2": torch.device("cpu")})
    assert calls == [({"a": 1, "b.0": 1, "b.1": 1, "b.2": "cpu"}, "cpu")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"0": "cpu", "1": "cpu"}}, "no device for 2.weight"),
        ({"device_map": {"": "cpu", "2": "disk"}}, "disk"),
        ({"device_map": "auto", "device": "cpu"}, "not both"),
    ],
)
def test_bad_device_maps(options, message, tmp_path):
    file, _ = saved_network(tmp_path)
    with pytest.raises(ValueError, match=message):
        gpuload.load_into(network(), file, **options)


def test_accelerates_hooks_leave_packed_weights_alone(converted):
    module = gpuload.from_pretrained(converted("llama3").q8, device="cpu", dtype=torch.float32, dequantize=False)
    expected = logits(module)
    dispatch_model(module, {"model": "cpu", "lm_head": "cpu"}, main_device="cpu", force_hooks=True)
    assert_same(logits(module), expected)


@pytest.mark.cuda
def test_max_memory_spills_to_the_cpu_without_a_word_about_meta(converted, caplog):
    model = converted("llama")
    nbytes = sum(tensor.nbytes for tensor in model.saved.values())
    module = gpuload.from_pretrained(model.hf, device_map="auto", max_memory={0: nbytes * 9 // 10, "cpu": "1GiB"})
    assert {parameter.device.type for parameter in module.parameters()} == {"cuda", "cpu"}
    torch.testing.assert_close(logits(module), logits(model.model), atol=1e-4, rtol=1e-4)
    assert "meta" not in caplog.text


@pytest.mark.parametrize("strategy", ["auto", "sequential"])
def test_only_the_gpus_that_max_memory_names_are_asked(strategy, monkeypatch):
    asked = set()

    def answer(value):
        return lambda *arguments: asked.add(arguments[-1].index) or value

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(placement.limits, "free_bytes", answer(1 << 32))
    monkeypatch.setattr(placement.limits, "is_unified", answer(False))
    monkeypatch.setattr(placement.limits, "reserved_for", answer(0))
    monkeypatch.setattr(placement, "resolve_device", lambda device: device)
    assert placement.resolve_map(network(), strategy, {}, {1: "1GiB"}) == {"": 1}
    assert asked == {1}
