"""Where the configuration and the settings for generation come from."""

import json

import pytest
import torch
import transformers

import gpuload
from files import assert_same, write_json
from llama_cpp import logits
from tiny_models import SMALL, saved_model


def test_where_the_configuration_comes_from(converted, tmp_path):
    model = converted("qwen3")
    path, fields = model.write(tmp_path / "m.gguf", model.tensors), model.model.config.to_dict()
    write_json(tmp_path / "config.json", {"model_type": "qwen3"})
    assert gpuload.from_pretrained(path).config.rms_norm_eps == 1e-6
    write_json(tmp_path / "config.json", fields | {"rms_norm_eps": 0.25})
    with pytest.warns(UserWarning, match="contradicts"):
        assert gpuload.from_pretrained(path).config.rms_norm_eps == 0.25
    for config in model.hf, str(model.hf / "config.json"), fields, model.model.config:
        assert gpuload.from_pretrained(path, config=config).config.rms_norm_eps == 1e-6
    with pytest.raises(gpuload.CheckpointError, match=r"unexpected: model\.layers\.1\."):
        gpuload.from_pretrained(path, config=fields | {"num_hidden_layers": 1, "layer_types": None})


def test_a_configuration_means_what_it_means_to_transformers(tmp_path):
    auto = transformers.AutoModelForCausalLM
    edit = {"layer_types": ["sliding_attention", "full_attention"]}  # which makes it a Ministral
    saved_model(tmp_path, "mistral", **SMALL, num_key_value_heads=2, sliding_window=2)
    write_json(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | edit)
    for config in None, tmp_path:
        assert_same(
            logits(gpuload.from_pretrained(tmp_path, config=config, device="cpu")),
            logits(auto.from_pretrained(tmp_path)),
        )
    with pytest.raises(gpuload.CheckpointError, match="transformers refuses its configuration"):
        gpuload.from_pretrained(tmp_path, config={"model_type": "llama", "hidden_size": "32"})


def test_generate_stops_where_it_should(converted, tmp_path):
    model, prompt = converted("qwen3"), torch.tensor([[5, 6, 7]])
    first = model.model.generate(prompt, max_new_tokens=1)[0, -1].item()
    tokens = ["<|im_end|>" if n == first else f"t{n}" for n in range(96)]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 96,
        "tokenizer.ggml.eot_token_id": 1,
    }
    path = model.write(tmp_path / "m.gguf", model.tensors, **metadata)
    module = gpuload.from_pretrained(path, device="cpu")
    assert module.generation_config.eos_token_id == [2, 1, first]
    assert module.generate(prompt, max_new_tokens=9).shape == (1, 4)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [8, 9]})
    assert gpuload.from_pretrained(path).generation_config.eos_token_id == [8, 9]
