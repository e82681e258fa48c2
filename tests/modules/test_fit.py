"""Mismatches between a module and a checkpoint."""

import pytest
import torch
import transformers
from torch import nn

import gpuload
from files import assert_same, randn, write_safetensors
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
