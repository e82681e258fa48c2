"""transformers' rules for names and forms, against what transformers itself makes of them."""

import copy
import importlib
import json

import pytest
import torch
import transformers
from torch import nn
from transformers import core_model_loading as steps

import gpuload
from files import assert_same, randn, write_safetensors
from llama_cpp import is_readable, logits
from tiny_models import SMALL, edit_weights, everything, saved_model


class Doubling(steps.ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        return {target_patterns[0]: next(iter(input_dict.values()))[0] * 2}


QKV = [f"self_attn.{letter}_proj" for letter in "qkv"]
RULES = {
    "transpose": ("o_proj.weight", "o_proj.weight", [steps.Transpose()], {}),
    "interleave": ("o_proj.weight", "o_proj.weight", [steps.Interleave(dim=1)], {}),
    "split": (
        "self_attn.qkv",
        QKV,
        [steps.Chunk(), steps.PermuteForRope(permute_layer_names=["q_proj"])],
        {"self_attn.qkv": (96, 32)},
    ),
    "join": (["mlp.b", "mlp.a"], "mlp.up_proj", [steps.Concatenate(1)], {"mlp.a": (32, 8), "mlp.b": (32, 24)}),
}


def with_rule(monkeypatch, sources, targets, operations):
    def rules(*_, **__):
        return [steps.WeightConverter(copy.copy(sources), copy.copy(targets), operations)]

    for module in "conversion_mapping", "modeling_utils":
        monkeypatch.setattr(importlib.import_module(f"transformers.{module}"), "get_model_conversion_mapping", rules)


@pytest.mark.parametrize("rule", RULES)
def test_conversions_give_what_transformers_makes(rule, tmp_path, monkeypatch, device):
    sources, targets, operations, shapes = RULES[rule]

    def change(tensors):
        for part in (targets if isinstance(targets, list) else [targets]) if shapes else ():
            del tensors[f"model.layers.0.{part}.weight"]
        return tensors | {f"model.layers.0.{part}.weight": randn(*shape) for part, shape in shapes.items()}

    edit_weights(saved_model(tmp_path, "llama", **SMALL), change)
    with_rule(monkeypatch, sources, targets, operations)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    model = gpuload.from_pretrained(tmp_path, device=device)
    assert_same(model.state_dict(), expected)
    gpuload.load_into(model, expected)  # which is converted already
    assert_same(model.state_dict(), expected)


def test_a_conversion_that_needs_values_is_refused(converted, monkeypatch):
    source = converted("llama").hf
    with_rule(monkeypatch, "o_proj.weight", "o_proj.weight", [Doubling()])
    with pytest.raises(gpuload.CheckpointError, match=r"applies Doubling to model\.layers\.0\.self_attn\.o_proj"):
        gpuload.from_pretrained(source, strict=False)


def test_names_that_transformers_changes_as_it_loads(tmp_path):
    saved_model(tmp_path, "vit", transformers.AutoModelForImageClassification, **SMALL, image_size=16)
    expected = transformers.AutoModelForImageClassification.from_pretrained(tmp_path).state_dict()
    assert_same(gpuload.from_pretrained(tmp_path).state_dict(), expected)


def test_experts_that_have_no_gate(tmp_path):
    fields = {"hybrid_override_pattern": "*E", "n_routed_experts": 12, "moe_intermediate_size": 8, "head_dim": 16}
    saved_model(tmp_path, "nemotron_h", **SMALL, **fields, num_key_value_heads=2, moe_shared_expert_intermediate_size=8)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert_same(gpuload.from_pretrained(tmp_path).state_dict(), expected)


@pytest.mark.parametrize("width", [12, 16, 32])  # with 16 gate and up are square, and with 32 down is
def test_experts_that_are_stored_transposed(width, tmp_path):
    text = SMALL | {"num_key_value_heads": 2, "num_experts": 3, "moe_intermediate_size": width}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    module = transformers.Qwen3VLMoeForConditionalGeneration(config)
    expected = copy.deepcopy(module.state_dict())
    for change in lambda tensor: tensor.mT, lambda tensor: tensor:
        stored = {name: change(tensor) if ".experts." in name else tensor for name, tensor in expected.items()}
        gpuload.load_into(module, write_safetensors(tmp_path / "m.safetensors", stored))
        assert_same(module.state_dict(), expected)


def test_a_wrapper_around_a_transformers_model(converted):
    model = converted("mixtral")
    inner = transformers.MixtralForCausalLM(model.model.config).eval()
    wrapper = nn.ModuleDict({"model": inner.model, "lm_head": inner.lm_head})
    gpuload.load_into(wrapper, model.f32)
    assert_same(logits(inner), logits(model.model))


@pytest.mark.parametrize("order", [1, -1])
def test_the_modules_own_name_wins(order):
    module = nn.ModuleDict({"lm_head": nn.Linear(2, 2, bias=False)})
    tensors = [("lm_head.weight", randn(2, 2)), ("embed_out.weight", torch.ones(2, 2))]
    assert gpuload.load_into(module, dict(tensors[::order]), strict=False) == ([], ["embed_out.weight"])
    assert_same(module["lm_head"].weight, randn(2, 2))


def test_the_folder_of_every_family(shared):
    cases = json.loads((shared / "data/families/cases.json").read_text())
    for name, case in cases.items():
        folder = shared / "data/families" / name / "hf"
        is_chosen = case["tier"] == 1 or name in ("kimi_linear", "glm5_next", "minimax_m3", "qwen4exp", "qwen3vlmoe")
        if is_chosen and is_readable(folder):
            model = gpuload.from_pretrained(folder, device="cpu", dtype=torch.bfloat16)
            assert_same(everything(model), everything(type(model).from_pretrained(folder, dtype=torch.bfloat16)))
