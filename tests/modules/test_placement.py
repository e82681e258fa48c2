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
    assert len(module.offloaded_weights) == (7 if kind == "split" and device.type == "cuda" else 0)


def test_accelerate_gets_a_map_without_overlaps(monkeypatch):
    calls, module = [], nn.ModuleDict({"a": network(), "b": network()})
    monkeypatch.setattr("accelerate.dispatch_model", lambda _, devices, **options: calls.append(devices))
    first, second = (placement.Place(torch.device("cuda", index)) for index in range(2))
    placement.dispatch(module, {"": second, "a.0": second._replace(offload="cpu"), "b.2": first})
    assert calls == [{"a": 1, "b.0": 1, "b.1": 1, "b.2": 0}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"0": "cpu", "1": "cpu"}}, "no device for 2.weight"),
        ({"device_map": {"": "cpu", "2.weigth": "cpu"}}, "matches nothing in Sequential; did you mean '2.weight'"),
        ({"device_map": {"": "cpu", "*.experts": "disk"}}, "matches nothing"),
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
