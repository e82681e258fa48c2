"""The keywords that `from_pretrained` shares with transformers' own."""

import pytest
import torch
import transformers

import gpuload
from files import assert_same
from llama_cpp import logits


def test_transformers_options(converted):
    source = converted("llama").hf
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "torch_dtype": "float64", "low_cpu_mem_usage": True}
    model = gpuload.from_pretrained(source, device="cpu", use_cache=False, max_new_tokens=7, **options)
    assert model.generation_config.max_new_tokens == 7
    assert_same(logits(model), logits(transformers.AutoModelForCausalLM.from_pretrained(source, **options)))
    assert (model.config._attn_implementation, model.generation_config.use_cache) == ("eager", False)
    assert model.name_or_path == model.config.name_or_path == str(source)
    config = model.config.to_dict() | {"dtype": "float16"}
    assert gpuload.from_pretrained(source, config=config, dtype="auto").dtype == torch.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atn_implementation": "eager"}, "did you mean 'attn_implementation'"),
        ({"quantization_config": {"bits": 4}}, "pass quantize="),
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": "float16", "torch_dtype": torch.float32}, "disagree"),
        ({"max_memory": {"cpu": "1GiB"}}, "needs device_map"),
        ({"max_memory": {99: "1GiB"}, "device_map": "auto"}, "names 99"),
        ({"model_class": "LlamaModel"}, "model_class must be"),
        ({"model_class": transformers.AutoModelForCTC}, "has no model for LlamaConfig"),
    ],
)
def test_bad_options(options, message, converted):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuload.from_pretrained(converted("llama").hf, **options)
