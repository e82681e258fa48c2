"""Prefixes and ties."""

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import nn

import gpuload
from files import assert_same, randn, write_safetensors
from llama_cpp import logits
from tiny_models import network, saved_model, saved_network


def test_a_prefix_is_added_or_dropped_unless_it_is_ambiguous(tmp_path):
    file, values = saved_network(tmp_path)
    wrapped = nn.ModuleDict({"backbone": network()})
    gpuload.load_into(wrapped, file)
    assert_same(wrapped["backbone"].state_dict(), values)
    gpuload.load_into(module := network(), write_safetensors(tmp_path / "w.safetensors", wrapped.state_dict()))
    assert_same(module.state_dict(), values)
    with pytest.raises(gpuload.CheckpointError, match=r"adding 'student\.', adding 'teacher\.'"):
        gpuload.load_into(nn.ModuleDict({"teacher": network(), "student": network()}), file, strict=False)


def test_a_prefix_beside_a_larger_head(tmp_path):
    module = nn.ModuleDict({"base": nn.Embedding(2, 2), "head": nn.Linear(2, 2)})
    tensors = {name.removeprefix("base."): t + 1 for name, t in module.state_dict().items()}
    assert gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors)) == ([], [])
    assert_same(module["base"].weight, tensors["weight"])


def test_a_name_that_matches_by_coincidence_fills_nothing():
    module = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    before = module["head"].weight.clone()
    tensors = {"body.weight": randn(2, 2), "body.bias": randn(2), "teacher.head.weight": randn(2, 2)}
    result = gpuload.load_into(module, tensors, strict=False)
    assert result == (["head.weight", "head.bias"], ["teacher.head.weight"])
    assert_same(module["head"].weight, before)


def test_a_diffusion_models_prefix(tmp_path):
    tensors = network().state_dict()
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}
    wrapped = nn.ModuleDict({"model": nn.ModuleDict({"diffusion_model": network()})})
    gpuload.load_into(wrapped, write_safetensors(tmp_path / "plain.safetensors", tensors))
    assert_same(wrapped.state_dict(), prefixed)

    path = write_safetensors(tmp_path / "all.safetensors", prefixed | {"first_stage_model.conv.weight": randn(2)})
    with pytest.raises(gpuload.CheckpointError, match="strict=False"):
        gpuload.load_into(network(), path)
    module = network()
    assert gpuload.load_into(module, path, strict=False) == ([], ["first_stage_model.conv.weight"])
    assert_same(module.state_dict(), tensors)


def test_gpt2_as_the_hub_has_it(converted, tmp_path):
    model = converted("gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in model.saved.items()}
    tensors |= {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    with init_empty_weights():
        module = transformers.GPT2LMHeadModel(model.model.config).eval()
    assert gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", tensors), device="cpu") == ([], [])
    assert module.lm_head.weight is module.transformer.wte.weight
    assert_same(logits(module), logits(model.model))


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
