"""A setting in a GGUF is applied, harmless or refused. It never silently gives another model."""

import copy
import math

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf
from llama_cpp import FOLDERS, logits, rewritten


@pytest.fixture
def built(converted, tmp_path):
    def build(case, settings, tensors=None, metadata=None, **options):
        path = rewritten(converted(case).f32, tmp_path / "m.gguf", tensors, settings, metadata)
        return gpuload.from_pretrained(path, device="cpu", **options)

    return build


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen3", "attention.scale", 0.5),
        ("qwen3", "final_logit_softcapping", 30.0),
        ("qwen3", "attention.max_alibi_bias", 8.0),
        ("qwen3", "rope.scaling.attn_factor", 1.5),
        ("qwen3", "rope.dimension_count", 16),
        ("qwen3", "attention.head_count_kv", [2, 1]),
        ("llama", "logit_scale", 2.0),
        ("qwen2", "rope.scaling.type", "none"),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "expert_weights_scale", 2.5),
        ("deepseek2", "expert_gating_func", 2),
        ("qwen3", "decision.block_count", 1),
        ("qwen3", "swiglu_clamp_shexp", [0.0, 7.0]),
        ("qwen3moe", "expert_gating_func", [1, 2]),
        ("qwen3", "hyper_connection.count", 4),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(case, key, value, built):
    with pytest.raises(gpuload.CheckpointError, match=f"its {key.removesuffix('type')}"):
        built(case, {key: value})


@pytest.mark.filterwarnings("error:.*gguf")
def test_settings_that_change_nothing_are_quiet(built, converted):
    settings = {"logit_scale": 1.0, "attention.max_alibi_bias": 0.0, "pooling_type": 3, "vision.block_count": 27}
    settings |= {"attention.head_count_kv": [2, 2], "feed_forward_length": [96, 96], "expert_count": 0}
    settings |= {"rope.section_order": "zyxt", "classifier_free_guidance": True, "decision.temperature.choice": 0.5}
    assert torch.equal(logits(built("qwen3", settings)), logits(converted("qwen3").model))


def test_an_unknown_setting_needs_a_configuration(built, converted):
    with pytest.raises(gpuload.CheckpointError, match=r"does not know what its qwen3\.novel\.gain .*config="):
        built("qwen3", {"novel.gain": 2.0})
    model = built("qwen3", {"novel.gain": 2.0}, config=converted("qwen3").hf)
    assert torch.equal(logits(model), logits(converted("qwen3").model))


def test_rotated_weights_are_refused_even_with_a_configuration(built, converted):
    with pytest.raises(gpuload.CheckpointError, match=r"prism\.hadamard\.block_size"):
        built("qwen3", {}, metadata={"prism.hadamard.block_size": 32}, config=converted("qwen3").hf)


def test_attention_in_both_directions(built, converted):
    causal = converted("qwen3").model
    original = copy.deepcopy(causal)
    original.config.is_causal = False
    assert torch.equal(logits(built("qwen3", {"attention.causal": False})), logits(original))
    assert not torch.equal(logits(original), logits(causal))


def test_absent_settings_take_llama_cpps_defaults(built):
    config = built("gemma2", dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"])).config
    assert (config.attn_logit_softcapping, config.final_logit_softcapping) == (50.0, 30.0)


@pytest.mark.parametrize(("stored", "scale"), [(1.2, 1.2), (0.6, 0.6), (0.8782488, 1 + 0.1 * math.log(4))])
def test_yarns_attention_factor_is_not_confused_with_a_multiplier(stored, scale, built):
    model = built("qwen2", {"rope.scaling.yarn_attn_factor": stored})
    assert model.model.rotary_emb.attention_scaling == pytest.approx(scale)


def test_deepseeks_mscale_is_ten_times_its_log_multiplier(built):
    settings = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32}
    rope = built("deepseek2", settings | {"rope.scaling.yarn_log_multiplier": 0.0707}).config.rope_parameters
    assert (rope["mscale"], rope["mscale_all_dim"]) == (0.707, 0.707)


def test_ollamas_gemma3(built):
    settings = {"rope.local.freq_base": 2e4, "context_length": 131072, "attention.layer_norm_rms_epsilon": None}
    config = built("gemma3", settings).config
    assert config.rms_norm_eps == 1e-6
    assert config.rope_parameters["sliding_attention"]["rope_theta"] == 2e4
    assert config.rope_parameters["full_attention"] == {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}


def test_ollamas_keys_for_settings_that_llama_cpp_has_too(built, converted):
    blanks = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
    settings = blanks | {"attention.key_length": None, "head_dim": 32, "image_token_index": 10, "spatial_merge_size": 2}
    assert torch.equal(logits(built("qwen3", settings)), logits(converted("qwen3").model))
    for is_normalized in True, False:
        assert built("qwen3moe", {"norm_top_k_prob": is_normalized}).config.norm_topk_prob is is_normalized


def test_ollamas_qwen35(tmp_path):
    original = FOLDERS["qwen35"] / "BF16.gguf"
    tensors = {"mtp.fc.weight": randn(2, 2)}
    for name, tensor in gpuload.load(original, "cpu", names="stored").items():
        if name.endswith("ssm_dt.bias"):
            tensors |= {name: None, name.removesuffix(".bias"): tensor}
    path = rewritten(original, tmp_path / "m.gguf", tensors, {"ssm.v_head_reordered": True})
    with pytest.warns(UserWarning, match=r"leaving out mtp\.fc"):
        weights = gpuload.load(path, "cpu", torch.float32, names="hf")
    assert_same(weights, gpuload.load(original, "cpu", torch.float32))


def test_ollamas_gpt_oss(converted, tmp_path):
    model = converted("gpt-oss")
    tensors = {}
    for name, tensor in model.tensors.items():
        for ours, theirs in ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_", "ffn_"):
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    weights = gpuload.load(write_gguf(tmp_path / "m.gguf", tensors, "gptoss"), "cpu", names="hf")
    torch.testing.assert_close(dict(weights), model.saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "key", "claim", "cause"),
    [
        ("gemma3", "block_count", 2**24, "claims 16777216 layers, and it holds tensors of 6"),
        ("mixtral", "expert_count", 2**24, "holds 4 experts, but the metadata says 16777216"),
        ("llama", "attention.key_length", 2**30, "over the limit"),
        ("llama", "attention.head_count", "four", "attention.head_count"),
        ("qwen3", "embedding_length", "wide", "cannot be built|refuses its configuration"),
    ],
)
def test_counts_are_bounded_by_the_file_or_a_limit(case, key, claim, cause, built):
    with pytest.raises(gpuload.CheckpointError, match=cause):
        built(case, {key: claim})


def test_a_tensor_that_the_model_has_no_place_for_is_refused(built):
    with pytest.raises(gpuload.CheckpointError, match=r"unexpected: .*q_norm"):
        built("llama", {}, {"blk.0.attn_q_norm.weight": randn(16)})
