"""What `from_pretrained` makes of the place that a model comes from."""

import copy
import os
import threading

import peft
import pytest
import torch
import transformers

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors
from gpuload.storage import mounts
from llama_cpp import FOLDERS, logits, require_readable
from tiny_models import SMALL, edit_config, edit_weights, saved_model


def test_an_adapter_is_not_passed_over(tmp_path):
    for folder in tmp_path / "alone", saved_model(tmp_path / "both", "llama", **SMALL):
        write_safetensors(folder / "adapter_model.safetensors", {"q_proj.lora_A.weight": randn(2, 32)})
        write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(gpuload.CheckpointError, match="load its base model"):
        gpuload.from_pretrained(tmp_path / "alone")
    with pytest.raises(gpuload.CheckpointError, match=r"adapter as well as a model; name its model\.safetensors"):
        gpuload.from_pretrained(tmp_path / "both")
    assert gpuload.from_pretrained(tmp_path / "both" / "model.safetensors").config.model_type == "llama"


def test_a_saved_adapter_finds_its_base(converted, tmp_path):
    base = gpuload.from_pretrained(converted("llama").hf, device="cpu")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    assert_same(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)), logits(adapted))


@pytest.mark.parametrize("form", ["hf", "f32"])
def test_an_edited_weight_map(form, converted):
    model = converted("mixtral")
    weights = gpuload.load(getattr(model, form), "cpu")
    weights["model.norm.weight"] *= 2
    expected = copy.deepcopy(model.model)
    expected.model.norm.weight.data *= 2
    assert_same(logits(gpuload.from_pretrained(weights.copy(), device="cpu")), logits(expected))
    assert_same(logits(gpuload.from_pretrained(dict(weights), config=model.hf, device="cpu")), logits(expected))
    with pytest.raises(TypeError, match="pass config="):
        gpuload.from_pretrained(dict(weights))


@pytest.mark.parametrize("options", [{}, {"experts": "fused"}])
@pytest.mark.parametrize("family", ["qwen3vlmoe", "gemma3n", "apertus", "muse_glimmer"])
def test_a_weight_map_gives_the_model_of_its_gguf(family, options):
    """These have experts to transpose, a table to trim, parameters in their metadata, and a tower to remove."""
    folder = FOLDERS[family]
    require_readable(folder / "hf")
    common = {"config": folder / "hf", "device": "cpu", "dtype": torch.float32}
    expected = gpuload.from_pretrained(folder / "BF16.gguf", **common)
    model = gpuload.from_pretrained(gpuload.load(folder / "BF16.gguf", "cpu", torch.float32, **options), **common)
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [{}, {"config": "org/model"}])
def test_a_network_mount_is_asked_on_another_thread(options, tmp_path, monkeypatch):
    """If the mount hangs, Ctrl-C cannot end a system call on the caller's own."""

    def watched_stat(path, **keywords):
        if path == "org/model":
            askers.append(threading.current_thread())
        return stat(path, **keywords)

    askers, stat = [], os.stat
    checkpoint = saved_model(tmp_path / "org/model", "llama", **SMALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mounts, "LOCAL_FILE_SYSTEMS", set())
    monkeypatch.setattr(os, "stat", watched_stat)
    gpuload.from_pretrained(checkpoint if options else "org/model", **options)
    ours = askers[:1] if options else askers  # transformers goes on to read a `config=` itself
    assert ours and threading.current_thread() not in ours


def test_kernels_are_used_only_when_asked_for(converted, monkeypatch):
    calls = []

    def set_use_kernels(model, use_kernels):
        calls.append((use_kernels, model.training, model.device.type))

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", set_use_kernels)
    for options in {}, {"use_kernels": None}, {"use_kernels": False}, {"use_kernels": True}:
        gpuload.from_pretrained(converted("llama").hf, device="cpu", **options)
    assert calls == [(True, False, "cpu")]


@pytest.mark.parametrize(
    ("model_type", "configured", "expected"),
    [("llama", "float16", torch.float16), ("llama", "bfloat16", torch.bfloat16), ("gemma2", "float16", torch.bfloat16)],
)
def test_float16_is_the_default_only_for_a_model_made_for_it(model_type, configured, expected, tmp_path):
    saved_model(tmp_path, model_type, **SMALL, num_key_value_heads=2)
    edit_weights(tmp_path, lambda tensors: {name: tensor.half() for name, tensor in tensors.items()})
    edit_config(tmp_path, dtype=configured)
    assert gpuload.from_pretrained(tmp_path).dtype == expected


def test_a_ggufs_f16_is_only_storage(converted, tmp_path):
    model = converted("llama")
    checkpoint = gpuload.open(model.f32)
    halves = {name: tensor.half() for name, tensor in gpuload.load(model.f32, "cpu", names="stored").items()}
    settings = {key: value for key, value in checkpoint.metadata.items() if key.startswith("llama.")}
    path = write_gguf(tmp_path / "m.gguf", halves, "llama", metadata=settings)
    assert gpuload.from_pretrained(path).dtype == torch.bfloat16
    assert gpuload.from_pretrained(path, dtype="float16").dtype == torch.float16


def test_a_field_that_breaks_the_constructor_is_the_checkpoints_fault(tmp_path):
    saved_model(tmp_path, "llama", **SMALL)
    edit_config(tmp_path, hidden_act="\x1b[0m")
    with pytest.raises(gpuload.CheckpointError, match=r"cannot build LlamaForCausalLM .*x1b\[0m"):
        gpuload.from_pretrained(tmp_path)


def test_an_unexpected_bias_of_a_loaded_layer_is_not_dropped(tmp_path):
    edit_weights(saved_model(tmp_path, "llama", **SMALL), lambda tensors: tensors | {"lm_head.bias": randn(64)})
    with pytest.raises(gpuload.CheckpointError, match=r"unexpected: lm_head\.bias"):
        gpuload.from_pretrained(tmp_path)
