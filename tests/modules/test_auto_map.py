"""`device_map="auto"`."""

import logging

import pytest
import torch

import gpuload
from gpuload.integrations.transformers.conventions import conventions_of
from gpuload.modules import auto_map
from gpuload.modules.match import match_source
from gpuload.modules.placement import entry_for
from gpuload.runtime import limits
from gpuload.transfer.plan.targets import make_target
from llama_cpp import logits

EMBEDDING = "model.embed_tokens.weight"
EXPERTS = [f"model.layers.{layer}.mlp.experts.{name}" for layer in (1, 0) for name in ("down_proj", "gate_up_proj")]


@pytest.fixture(scope="module")
def mixture(converted):
    return gpuload.from_pretrained(converted("mixtral").q8, device="cpu", dequantize=False)


@pytest.fixture
def place(mixture, converted, monkeypatch):
    """Where the packed mixture's weights would go on a machine with three large GPUs, as (GPU, offload) by name."""
    asked = set()
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(limits, "free_bytes", lambda gpu: asked.add(gpu.index) or 1 << 32)
    monkeypatch.setattr(limits, "is_unified", lambda gpu: False)

    def place(max_memory, strategy="auto"):
        asked.clear()
        match = match_source(mixture, conventions_of(mixture), converted("mixtral").q8, {})
        targets = {
            slot: make_target(key, tensor, cpu, slot.tensor.dtype, False)
            for slot, (key, _, tensor) in match.assignments.items()
        }
        places = auto_map.infer_map(match, targets, strategy, max_memory)
        assert asked <= set(max_memory)
        found = {name: entry_for(places, name) for name, _ in mixture.named_parameters()}
        return {name: (where.device.index, where.offload) for name, where in found.items()}

    return place


def offloaded(places):
    return {name: offload for name, (_, offload) in places.items() if offload}


def size(model, *names):
    return sum(model.get_parameter(name).nbytes for name in names)


def test_true_sizes_count_and_tables_leave_before_experts_before_layers(place, mixture, caplog):
    total = mixture.get_memory_footprint()
    assert set(place({1: total, "cpu": "1GiB"}).values()) == {(1, None)}
    assert offloaded(place({0: total - 1, "cpu": "1GiB"})) == {EMBEDDING: "cpu"}
    with caplog.at_level(logging.INFO, "gpuload"):
        places = place({0: total - size(mixture, EMBEDDING, *EXPERTS[:2]), "cpu": "1GiB"})
    assert offloaded(places).keys() == {EMBEDDING, *EXPERTS[:2]}
    assert "on cuda:0" in caplog.text and "of experts in host memory" in caplog.text
    places = place({0: total - size(mixture, EMBEDDING, *EXPERTS) - 1, "cpu": "1GiB"})
    (layer,) = offloaded(places).keys() - {EMBEDDING, *EXPERTS}
    assert layer.startswith("model.layers.1.")


def test_the_disk_takes_what_is_read_least(place, mixture):
    on_gpu = mixture.get_memory_footprint() - size(mixture, EMBEDDING, *EXPERTS)
    places = place({0: on_gpu, "cpu": size(mixture, *EXPERTS), "disk": "1GiB"})
    assert offloaded(places) == dict.fromkeys(EXPERTS, "cpu") | {EMBEDDING: "disk"}
    with pytest.warns(UserWarning, match="read from disk at each use"):
        assert set(offloaded(place({0: on_gpu, "disk": "1GiB"})).values()) == {"disk"}


def test_a_table_that_the_model_names_leaves_first(place, mixture, monkeypatch):
    monkeypatch.setattr(mixture, "_no_placement_params", ["0.self_attn.q_proj.weight"], raising=False)
    names = {EMBEDDING, "model.layers.0.self_attn.q_proj.weight"}
    assert offloaded(place({0: mixture.get_memory_footprint() - size(mixture, *names), "cpu": "1GiB"})).keys() == names


def test_gpus_get_whole_layers(place):
    assert set(place({0: "1GiB", 2: "1GiB"}, "sequential").values()) == {(0, None)}
    places = place({0: "1GiB", 2: "1GiB"})
    for layer, gpu in (0, 0), (1, 2):
        assert {where for name, where in places.items() if f"layers.{layer}." in name} == {(gpu, None)}


@pytest.mark.parametrize(
    ("file", "options", "remedy"),
    [
        ("q8", {}, "with dequantize=False they would take"),
        ("hf", {}, "with quantize='Q4_K' they would take"),
        ("q8", {"dequantize": False}, "on cpu; raise max_memory, or give it a 'disk'"),
    ],
)
def test_the_error_names_the_remedy_for_that_checkpoint(file, options, remedy, converted):
    with pytest.raises(MemoryError, match=remedy):
        gpuload.from_pretrained(
            getattr(converted("mixtral"), file), device_map="auto", max_memory={"cpu": 9999}, **options
        )


def test_a_model_that_spills_everywhere_runs(converted, device):
    case = converted("mixtral")
    third = sum(tensor.nbytes for tensor in case.saved.values()) // 3
    max_memory = {"cpu": third, "disk": "1GiB"} | ({0: third} if device.type == "cuda" else {})
    with pytest.warns(UserWarning, match="read from disk"):
        model = gpuload.from_pretrained(case.hf, device_map="auto", max_memory=max_memory)
    assert set(model.offloaded_weights.values()) == ({"cpu", "disk"} if device.type == "cuda" else {"disk"})
    torch.testing.assert_close(logits(model), logits(case.model), atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_two_gpus_share_a_model_whose_experts_are_on_the_host(converted, second_gpu):
    case = converted("mixtral")
    model = gpuload.from_pretrained(case.hf, device_map={"": 0, "model.layers.1": 1, "*.experts": "cpu"})
    assert model.model.layers[1].mlp.experts.down_proj.device == second_gpu
    assert len(model.offloaded_weights) == 4
    torch.testing.assert_close(logits(model), logits(case.model), atol=1e-4, rtol=1e-4)
