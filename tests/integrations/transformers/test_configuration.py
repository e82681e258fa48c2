"""Where the configuration and the settings for generation come from."""

import pytest
import torch
import transformers

import gpuload
from files import assert_same, write_json
from llama_cpp import logits
from tiny_models import SMALL, edit_config, saved_model


def test_where_the_configuration_comes_from(converted, tmp_path):
    model = converted("qwen3")
    path, fields = model.write(tmp_path / "m.gguf", model.tensors), model.model.config.to_dict()
    write_json(tmp_path / "config.json", {"model_type": "qwen3"})
    assert gpuload.from_pretrained(path).config.rms_norm_eps == 1e-6
    write_json(tmp_path / "config.json", fields | {"rms_norm_eps": 0.25})
    with pytest.raises(gpuload.CheckpointError, match="contradicts"):
        gpuload.from_pretrained(path)
    for config in model.hf, str(model.hf / "config.json"), fields, model.model.config:
        assert gpuload.from_pretrained(path, config=config).config.rms_norm_eps == 1e-6
    with pytest.raises(gpuload.CheckpointError, match=r"unexpected: model\.layers\.1\."):
        gpuload.from_pretrained(path, config=fields | {"num_hidden_layers": 1, "layer_types": None})


def test_a_configuration_means_what_it_means_to_transformers(tmp_path):
    auto = transformers.AutoModelForCausalLM
    edit = {"layer_types": ["sliding_attention", "full_attention"]}  # which makes it a Ministral
    saved_model(tmp_path, "mistral", **SMALL, num_key_value_heads=2, sliding_window=2)
    edit_config(tmp_path, **edit)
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


def test_settings_for_generation_in_config_json(tmp_path):
    saved_model(tmp_path, "llama", **SMALL)
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, num_beams=4, forced_bos_token_id=7, no_repeat_ngram_size=2, max_length=12)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert expected.num_beams == 4
    for config in None, tmp_path, tmp_path / "config.json", gpuload.open(tmp_path).config:
        assert gpuload.from_pretrained(tmp_path, config=config).generation_config.to_dict() == expected.to_dict()


def test_bad_settings_for_generation_are_the_checkpoints_fault(tmp_path):
    write_json(saved_model(tmp_path, "llama", **SMALL) / "generation_config.json", {"cache_implementation": "\x1b[0m"})
    with pytest.raises(gpuload.CheckpointError, match=r"settings for generation .*x1b\[0m.*generation_config="):
        gpuload.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("named", "used"), [("eager", "eager"), ("someone/kernel", "sdpa"), ("flash_attention_2", "sdpa")]
)
def test_a_file_cannot_choose_a_kernel_that_would_be_downloaded(named, used, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    edit_config(saved_model(tmp_path, "llama", **SMALL), attn_implementation=named)
    assert gpuload.from_pretrained(tmp_path).config._attn_implementation == used
