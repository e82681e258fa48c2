"""One thread's default dtype gives the model that transformers' own does."""

import pytest
import torch
import transformers

import gpuload
from files import assert_same
from tiny_models import SMALL, WAV2VEC, everything, saved_model

M2M = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
NEO = SMALL | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 8}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("model_type", "auto", "fields"),
    [
        ("gemma", "AutoModelForCausalLM", SMALL | {"num_key_value_heads": 2}),  # a buffer in the default dtype
        ("gpt_neo", "AutoModelForCausalLM", NEO),  # dtype=bool
        ("jamba", "AutoModelForCausalLM", SMALL | {"num_key_value_heads": 2}),  # the logarithm of integers
        ("m2m_100", "AutoModelForSeq2SeqLM", M2M | {"vocab_size": 8}),  # asks torch for that dtype
        ("t5", "AutoModelForSeq2SeqLM", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 8}),  # keeps float32
        ("wav2vec2", "AutoModelForCTC", WAV2VEC),  # torch.Tensor(size), and weight norm
    ],
)
def test_each_tensor_has_the_dtype_that_transformers_gives_it(model_type, auto, fields, dtype, tmp_path):
    auto = getattr(transformers, auto)
    saved_model(tmp_path, model_type, auto, **fields)
    expected = auto.from_pretrained(tmp_path, dtype=dtype)
    assert_same(everything(gpuload.from_pretrained(tmp_path, dtype=dtype)), everything(expected))
