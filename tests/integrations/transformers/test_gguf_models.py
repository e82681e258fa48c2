"""A configuration is fitted to what a GGUF holds. `layout/llama_cpp/test_families.py` has the cases by family."""

import gpuload
from files import assert_same
from llama_cpp import logits


def test_a_stored_head_is_not_tied_whatever_the_configuration_says(converted):
    source = converted("llama")
    config = source.model.config.to_dict() | {"tie_word_embeddings": True}
    model = gpuload.from_pretrained(source.f32, config=config, device="cpu")
    assert not model.config.tie_word_embeddings
    model.tie_weights()
    assert_same(logits(model), logits(source.model))
