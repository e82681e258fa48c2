"""A weight map that is saved gives a checkpoint that works, in the loader that it was made for."""

import copy
import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import gpuload
from files import assert_same, randn, write_json, write_safetensors, write_shards
from llama_cpp import logits
from tiny_models import SMALL, edit_config, edit_weights, saved_model

load_model = transformers.AutoModelForCausalLM.from_pretrained


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("experts", ["stacked", "fused", "separate"])
@pytest.mark.parametrize("case", ["mixtral", "qwen2moe"])
def test_experts_load_in_transformers(case, experts, converted, tmp_path):
    model = converted(case)
    own = shutil.copytree(model.hf, tmp_path / "own")
    weights = gpuload.load(own, "cpu", experts=experts)
    weights.save(own, overwrite=True)
    weights.save(tmp_path / "new")
    for folder in own, tmp_path / "new":
        assert_same(logits(load_model(folder)), logits(model.model))
        assert config_of(folder) == config_of(model.hf)
    assert sorted(os.listdir(tmp_path / "new")) == sorted(os.listdir(model.hf))


def test_experts_of_a_map_that_does_not_know_its_files(converted, tmp_path):
    model = converted("mixtral")
    packed = gpuload.load(model.q8, "cpu", dequantize=False)
    maps = gpuload.WeightMap(gpuload.load(model.hf, "cpu")), gpuload.load(model.f32, "cpu"), packed
    for weights, expected in zip(
        maps, [model.saved, model.saved, gpuload.load(model.q8, "cpu", experts="separate")], strict=True
    ):
        weights.save(tmp_path, overwrite=True)
        assert_same(load_file(tmp_path / "model.safetensors"), expected)


def test_only_what_was_stacked_is_taken_apart(tmp_path):
    stored = {f"a.experts.{n}.fc1.weight": randn(2, 3, seed=n) for n in range(2)} | {
        "b.experts.w1.weight": randn(2, 2, 2)
    }
    gpuload.load(write_safetensors(tmp_path / "m.safetensors", stored), "cpu").save(tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), stored)


@pytest.fixture
def quantized(tmp_path):
    """A Llama with one layer in FP8."""
    layer = "model.layers.0.mlp.up_proj"
    parts = {f"{layer}.weight": randn(32, 32).to(torch.float8_e4m3fn), f"{layer}.weight_scale": torch.tensor(0.25)}
    folder = saved_model(tmp_path / "fp8", "llama", **SMALL)
    edit_weights(folder, lambda tensors: tensors | parts | {f"{layer}.input_scale": torch.tensor(2.0)})
    return edit_config(folder, quantization_config={"quant_method": "fp8"})


@pytest.mark.parametrize("place", ["fp8", "fp8/model.safetensors", "new"])
def test_decoded_weights_get_a_dense_models_configuration(place, quantized, tmp_path):
    expected = logits(gpuload.from_pretrained(quantized, device="cpu", dtype=torch.bfloat16))
    write_json(quantized / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    gpuload.load(quantized, "cpu", torch.bfloat16, dequantize=False).save(tmp_path / place, overwrite=True)
    folder = tmp_path / place.removesuffix("/model.safetensors")
    assert sorted(os.listdir(folder)) == ["config.json", "generation_config.json", "model.safetensors"]
    for model in load_model(folder), gpuload.from_pretrained(folder, device="cpu"):
        assert_same(logits(model), expected)


def test_stored_parts_keep_their_configuration(quantized, tmp_path):
    before = config_of(quantized)
    weights = gpuload.load(quantized, "cpu", names="stored")
    for each, folder in (weights, tmp_path / "new"), (weights, quantized), (gpuload.WeightMap(weights), quantized):
        each.save(folder, overwrite=True)
        assert config_of(folder) == before
        assert_same(load_file(folder / "model.safetensors"), weights)


def test_another_file_changes_nothing_beside_it(quantized):
    before = config_of(quantized)
    weights = gpuload.load(quantized, "cpu")
    weights.save(quantized / "all.safetensors")
    assert config_of(quantized) == before
    assert_same(load_file(quantized / "all.safetensors"), weights)


def test_one_shard_cannot_be_decoded_alone(quantized):
    shard = (quantized / "model.safetensors").rename(quantized / "model-00001-of-00002.safetensors")
    with pytest.raises(ValueError, match="one shard of a quantized checkpoint"):
        gpuload.load(shard, "cpu").save(shard, overwrite=True)


def test_whose_configuration_a_folder_gets(converted, tmp_path):
    source = converted("llama").hf
    weights = gpuload.load(source, "cpu", torch.bfloat16)
    write_json(tmp_path / "edited/config.json", config_of(source) | {"rms_norm_eps": 0.5})
    weights.save(tmp_path / "edited")
    assert config_of(tmp_path / "edited") == config_of(source) | {"rms_norm_eps": 0.5, "dtype": "bfloat16"}

    other = shutil.copytree(converted("qwen2").hf, tmp_path / "other")
    weights.save(other, overwrite=True)
    assert config_of(other) == config_of(source) | {"dtype": "bfloat16"}

    parts = weights.subtree("model.layers.0"), gpuload.load(gpuload.open(source).select("*norm*"), "cpu")
    for part in parts:
        part.save(tmp_path / "part", overwrite=True)
        assert os.listdir(tmp_path / "part") == ["model.safetensors"]


@pytest.mark.parametrize("name", ["diffusion_pytorch_model", "adapter_model", "model.fp16", "Flux-Dev"])
def test_weights_go_back_under_their_own_name(name, tmp_path):
    write_shards(tmp_path, [{"a": randn(2)}, {"b": randn(3)}], None, name + "-{:05}-of-{:05}.safetensors")
    weights = gpuload.load(tmp_path, "cpu")
    weights["a"] += 1
    with pytest.raises(FileExistsError):
        weights.save(tmp_path)
    weights.save(tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == [f"{name}.safetensors"]
    assert_same(gpuload.load(tmp_path, "cpu"), weights)


def test_the_file_that_the_configuration_names_is_replaced(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", {"a": randn(1)})
    write_shards(tmp_path, [{"a": randn(2)}, {"b": randn(3)}], "own.safetensors.index.json", "own-{}-of-{}.safetensors")
    write_json(tmp_path / "config.json", {"transformers_weights": "own.safetensors.index.json"})
    for weights in gpuload.load(tmp_path, "cpu"), gpuload.WeightMap({"c": randn(4)}):
        weights.save(tmp_path, overwrite=True)
        assert_same(load_file(tmp_path / config_of(tmp_path)["transformers_weights"]), weights)


def test_a_named_model_file_replaces_its_shards(tmp_path):
    write_shards(tmp_path, [{"a": randn(2)}, {"b": randn(3)}])
    gpuload.load(tmp_path, "cpu").save(tmp_path / "model.safetensors", overwrite=True)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_second_copy_that_would_stay_in_force_is_refused(tmp_path):
    for name in "model", "consolidated":
        write_safetensors(tmp_path / f"{name}.safetensors", {"a": randn(2)})
    with pytest.raises(FileExistsError, match=r"consolidated\.safetensors, which vLLM"):
        gpuload.load(tmp_path, "cpu").save(tmp_path, overwrite=True)


def test_an_adapter_loads_in_peft(converted, tmp_path):
    base = converted("llama").model
    trained = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    trained.save_pretrained(tmp_path / "adapter")
    beside = shutil.copytree(converted("llama").hf, tmp_path / "base")
    gpuload.load(tmp_path / "adapter", "cpu").save(beside)
    assert_same(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), beside).eval()), logits(trained))
    assert_same(load_file(beside / "model.safetensors"), converted("llama").saved)


@pytest.mark.parametrize("names", ["stored", "auto"])
def test_metadata_and_modes_are_kept(names, tmp_path):
    path = tmp_path / "comfy.safetensors"
    description = {"_quantization_metadata": json.dumps({"layers": {"l": {"format": "float8_e4m3fn"}}})}
    parts = {"l.weight": randn(8, 8).to(torch.float8_e4m3fn), "l.weight_scale": torch.tensor(0.5)}
    save_file(parts, path, description | {"license": "MIT"})
    path.chmod(0o640)
    expected = gpuload.load(path, "cpu")
    gpuload.load(path, "cpu", names=names).save(path, overwrite=True)
    assert metadata_of(path) == {"format": "pt", "license": "MIT"} | (description if names == "stored" else {})
    assert path.stat().st_mode & 0o777 == 0o640
    assert_same(gpuload.load(path, "cpu"), expected)


def test_new_files_are_as_private_as_the_shards_that_they_replace(tmp_path):
    for path in write_shards(tmp_path, [{"a": randn(2)}, {"b": randn(3)}]).iterdir():
        path.chmod(0o600)
    gpuload.load(tmp_path, "cpu").save(tmp_path, overwrite=True)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o600


def test_an_entry_that_is_no_tensor(tmp_path):
    weights = gpuload.WeightMap({"w": randn(2)})
    weights["step"] = 100
    assert "step  int" in repr(weights) and weights.nbytes == 8
    with pytest.raises(TypeError, match="'step' is of type int"):
        weights.save(tmp_path)


def test_near_names_are_sought_only_when_a_miss_is_shown(monkeypatch):
    monkeypatch.delattr("difflib.get_close_matches")
    with pytest.raises(KeyError) as caught:
        gpuload.WeightMap({"weight": randn(2)})["wieght"]
    monkeypatch.undo()
    assert str(caught.value) == "no tensor 'wieght'; did you mean 'weight'?"
