"""Tied weights, and when two stored tensors count as one."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import gpuload
from files import assert_same, randn, write_gguf, write_safetensors
from llama_cpp import logits, quantized
from tiny_models import saved_model


@pytest.mark.parametrize("exact", [True, False])
def test_copies_of_a_tied_weight_must_be_equal_whatever_their_formats(exact, tmp_path):
    table = randn(8, 32)
    (packed,) = quantized({"a.weight": table}).values()
    for stored, values in (table.half(), table.half().float()), (packed, packed.values):
        module = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
        module[1].weight = module[0].weight
        path = write_gguf(tmp_path / "m.gguf", {"0.weight": values if exact else table, "1.weight": stored})
        with nullcontext() if exact else pytest.raises(gpuload.CheckpointError, match=r"tie: .* untie them"):
            gpuload.load_into(module, path)


def test_tied_weights_stay_tied_and_must_agree(tmp_path, device):
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(3000, 2), nn.Linear(2, 3000, bias=False))
    module[1].weight = module[0].weight
    table = randn(3000, 2)
    for tensors in {"1.weight": table}, {"0.weight": table, "1.weight": table.clone()}:
        assert gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors), device=device) == (
            [],
            [],
        )
        assert module[0].weight is module[1].weight
        assert_same(module[0].weight, table)
    tensors["1.weight"][-1, -1] += 1e-3
    with pytest.raises(gpuload.CheckpointError, match=r"tie: 0\.weight and 1\.weight differ"):
        gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors))


def test_a_head_that_is_stored_apart_is_not_tied(converted, tmp_path):
    model = converted("llama")
    config = model.model.config.to_dict() | {"tie_word_embeddings": True}
    for source in model.hf, model.f32:
        module = gpuload.from_pretrained(source, config=config, device="cpu")
        assert_same(logits(module), logits(model.model))
        assert not module.all_tied_weights_keys
        module.save_pretrained(tmp_path)
        assert_same(load_file(tmp_path / "model.safetensors"), model.saved)


def test_a_tied_transformers_model_is_untied_for_a_head_that_differs(converted):
    model = converted("llama")
    module = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**model.model.config.to_dict() | {"tie_word_embeddings": True})
    ).eval()
    embedding = module.model.embed_tokens.weight
    assert module.lm_head.weight is embedding
    gpuload.load_into(module, model.f32)
    assert_same(logits(module), logits(model.model))
    assert module.model.embed_tokens.weight is embedding and not module.all_tied_weights_keys


def test_only_the_head_of_a_t5_is_untied(tmp_path):
    saved_model(
        tmp_path, "t5", transformers.AutoModelForSeq2SeqLM, d_model=8, d_kv=4, d_ff=8, num_layers=1, vocab_size=16
    )
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    write_safetensors(tmp_path / "model.safetensors", tensors | {"lm_head.weight": randn(16, 8)})
    module = gpuload.from_pretrained(tmp_path)
    assert module.encoder.embed_tokens.weight is module.shared.weight
    assert_same(module.lm_head.weight, randn(16, 8))
