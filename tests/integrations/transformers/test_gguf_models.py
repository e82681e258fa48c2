"""A configuration is fitted to what a GGUF holds. `layout/llama_cpp/test_families.py` has the cases by family."""

import pytest

import gpuload
from files import assert_same
from llama_cpp import FOLDERS, logits


def test_a_stored_head_is_not_tied_whatever_the_configuration_says(converted):
    source = converted("llama")
    config = source.model.config.to_dict() | {"tie_word_embeddings": True}
    model = gpuload.from_pretrained(source.f32, config=config, device="cpu")
    assert not model.config.tie_word_embeddings
    model.tie_weights()
    assert_same(logits(model), logits(source.model))


def test_another_models_configuration_is_not_put_in_a_wrapper(converted):
    config = converted("llama").model.config
    with pytest.raises(gpuload.CheckpointError, match="does not fit LlamaForCausalLM"):
        gpuload.from_pretrained(FOLDERS["muse_glimmer"] / "BF16.gguf", config=config, device="cpu")
