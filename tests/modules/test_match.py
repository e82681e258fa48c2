"""Prefixes, and mismatches between a module and a checkpoint."""

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

import gpuload
from files import assert_same, randn, write_safetensors
from llama_cpp import logits
from tiny_models import network, saved_network


def test_a_mismatch_lists_every_problem_and_touches_nothing(tmp_path):
    _, values = saved_network(tmp_path)
    tensors = values | {"2.weight": randn(4, 5), "1.bias": torch.ones(3).int(), "extra\x1b": randn(1)}
    del tensors["0.bias"]
    module, path = network(), write_safetensors(tmp_path / "bad.safetensors", tensors)
    before = {name: t.clone() for name, t in module.state_dict().items()}
    for strict in True, False:
        with pytest.raises(gpuload.CheckpointError) as caught:
            gpuload.load_into(module, path, strict=strict)
        problems = ["dtype: 1.bias is I32", "shape: 2.weight is [4, 5]", "missing: 0.bias", "unexpected: extra\\x1b"]
        assert [problem in str(caught.value) for problem in problems] == [True, True, strict, strict]
        assert_same(module.state_dict(), before)


def test_not_strict_reports_and_loads_the_rest(tmp_path):
    _, values = saved_network(tmp_path)
    module = network()
    path = write_safetensors(tmp_path / "part.safetensors", {"2.bias": values["2.bias"], "extra": randn(1)})
    result = gpuload.load_into(module, path, strict=False)
    assert (set(result.missing_keys), result.unexpected_keys) == (
        values.keys() - {"2.bias", "1.num_batches_tracked"},
        ["extra"],
    )
    assert_same(module[2].bias, values["2.bias"])


def test_a_buffer_that_would_stay_on_meta_is_reported(converted):
    model = converted("llama")
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(model.model.config)
    with pytest.raises(gpuload.CheckpointError, match=r"inv_freq is on meta.*init_empty_weights"):
        gpuload.load_into(module, model.hf)
    assert "model.rotary_emb.inv_freq" in gpuload.load_into(module, model.hf, strict=False).missing_keys


def test_integers_may_widen_but_not_narrow(tmp_path):
    module, path = nn.Module(), write_safetensors(tmp_path / "m.safetensors", {"n": torch.tensor([300]).short()})
    module.register_buffer("n", torch.zeros(1).long())
    gpuload.load_into(module, path)
    assert module.n.item() == 300
    module.n = torch.zeros(1).char()
    with pytest.raises(gpuload.CheckpointError, match="dtype: n is I16"):
        gpuload.load_into(module, path)


@pytest.mark.parametrize("change", [{"0.scale": randn(3)}, {"0.act.scales": randn(3)}, {"0.bias": None}])
def test_strict_false_is_not_advised_where_it_would_change_the_model(change):
    tensors = {name: tensor for name, tensor in (network().state_dict() | change).items() if tensor is not None}
    with pytest.raises(gpuload.CheckpointError, match=next(iter(change))) as caught:
        gpuload.load_into(network(), tensors)
    assert "strict" not in str(caught.value)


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
