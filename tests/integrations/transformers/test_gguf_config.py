"""The configuration that a GGUF's metadata gives, and its comparison with a config.json beside the file."""

import json
import math

import pytest
import torch
import transformers

import gpuload
from files import write_gguf, write_json
from gpuload.integrations.transformers.gguf_config import config_fields, require_agreement
from llama_cpp import FOLDERS, require_readable, rewritten

SIZES = {"embedding_length": 64, "feed_forward_length": 96, "context_length": 4096, "attention.head_count": 4}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-5}
MISTRAL_V01 = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": 1e4}


@pytest.fixture
def fields(tmp_path):
    """The fields for a GGUF of any depth, with no more tensors than it takes to count the layers."""

    def work_out(architecture, settings, tensors=None):
        settings = SIZES | {"block_count": 2} | settings
        stored = {f"blk.{layer}.attn_norm.weight": torch.ones(64) for layer in range(settings["block_count"])}
        stored |= {"token_embd.weight": torch.ones(8, 64)} | (tensors or {})
        path = write_gguf(tmp_path / "m.gguf", stored, architecture, settings)
        return config_fields(gpuload.open(path), transformers.CONFIG_MAPPING)

    return work_out


@pytest.mark.parametrize(
    ("architecture", "settings", "field", "expected"),
    [
        ("llama", MISTRAL_V01, "sliding_window", 4096),
        ("llama", MISTRAL_V01 | {"rope.freq_base": 1e6}, "model_type", "llama"),
        ("gemma2", {"block_count": 46, "attention.key_length": 32}, "query_pre_attn_scalar", 16),
        ("gemma3", {"block_count": 62, "attention.key_length": 32}, "query_pre_attn_scalar", 16),
        ("gemma3", {"block_count": 48, "attention.key_length": 32}, "query_pre_attn_scalar", 32),
        ("gemma3", {"attention.scale": 0.125}, "query_pre_attn_scalar", 64),
        ("exaone4", {"block_count": 64}, "sliding_window", 4096),
        ("exaone4", {"block_count": 30}, "sliding_window", None),
    ],
)
def test_what_only_the_sizes_of_a_published_model_tell(architecture, settings, field, expected, fields):
    assert fields(architecture, settings)[field] == expected


@pytest.mark.parametrize(
    ("architecture", "pattern", "expected"),
    [("cohere2", None, "sssFs"), ("cohere2", 2, "sFsFs"), ("cohere2", [False, True, True, False, False], "FssFF")],
)
def test_which_layers_slide(architecture, pattern, expected, fields):
    settings = {"block_count": 5, "attention.sliding_window": 8}
    if pattern:
        settings["attention.sliding_window_pattern"] = pattern
    layer_types = fields(architecture, settings)["layer_types"]
    assert layer_types == [{"s": "sliding_attention", "F": "full_attention"}[letter] for letter in expected]


def llama3_divisors(head_dim, factor, high_freq_factor=4):
    """As llama.cpp's converter computes `rope_freqs`, for a base of 500,000 and a first context of 8192."""
    wavelengths = 2 * math.pi * 5e5 ** (torch.arange(0, head_dim, 2) / head_dim)
    blends = ((8192 / wavelengths - 1) / (high_freq_factor - 1)).clamp(0, 1)
    return {"rope_freqs.weight": 1 / ((1 - blends) / factor + blends)}


@pytest.mark.parametrize(("head_dim", "factor"), [(128, 8.0), (64, 32.0)])
def test_llama_3s_scaling_is_recovered_or_refused(head_dim, factor, fields):
    settings = {"attention.key_length": head_dim, "rope.freq_base": 5e5}
    rope = fields("llama", settings, llama3_divisors(head_dim, factor))["rope_parameters"]
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("llama3", factor, 8192)
    with pytest.raises(gpuload.CheckpointError, match="not those of Llama 3's scaling"):
        fields("llama", settings, llama3_divisors(head_dim, factor, high_freq_factor=8))


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_factor_of_no_stated_kind_is_linear(key, fields):
    assert fields("llama", {key: 4.0})["rope_parameters"] == {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_models_own_config_json_does_not_contradict_it(name):
    require_readable(FOLDERS[name] / "hf")
    config = transformers.AutoConfig.from_pretrained(FOLDERS[name] / "hf").get_text_config()
    require_agreement(gpuload.open(FOLDERS[name] / "BF16.gguf", names="stored"), config)


def test_a_config_json_that_contradicts_the_file_is_used_only_if_it_is_passed(converted, tmp_path):
    path = rewritten(converted("qwen2").f32, tmp_path / "m.gguf")
    config = json.loads((converted("qwen2").hf / "config.json").read_text())
    write_json(tmp_path / "config.json", config)
    gpuload.from_pretrained(path, device="cpu")
    write_json(tmp_path / "config.json", config | {"rms_norm_eps": 1e-3, "rope_parameters": {"rope_theta": 5e5}})
    differences = r"epsilon is 1e-06, not 0.001.*freq_base.*factor is 4.0, not 1"
    with pytest.raises(gpuload.CheckpointError, match=f"contradicts.*{differences}.*config="):
        gpuload.from_pretrained(path, device="cpu")
    assert gpuload.from_pretrained(path, config=tmp_path, device="cpu").config.rms_norm_eps == 1e-3


def test_a_field_that_is_a_list_by_layer_hides_no_contradiction(converted):
    config = transformers.AutoConfig.from_pretrained(converted("qwen3moe").hf, rope_parameters={"rope_theta": 5e5})
    vars(config)["num_experts_per_tok"] = [2, 2]
    with pytest.raises(gpuload.CheckpointError, match=r"its rope\.freq_base is 10000.0, not 500000.0"):
        require_agreement(gpuload.open(converted("qwen3moe").f32), config)
