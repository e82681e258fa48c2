"""Qwen's families. Without its `mmproj`, a Qwen-VL is the plain Qwen that it computes as for text."""

import functools
from typing import Any

from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.family import ONE_SHARED_EXPERT, SOFTMAX, TOP, Family, fused_experts, under
from gpuload.layout.llama_cpp.model import Model


def _sectioned_rope(model: Model) -> rope.Rope:
    sections = model.stored("rope.dimension_sections")
    if sections is None:
        return rope.partial_rope(model)
    return rope.partial_rope(model) | {"mrope_section": sections[:3], "mrope_interleaved": True}


def _hybrid(model_type: str, *steps: undo.Step, **config: Any) -> Family:
    """Three in four layers have linear attention, by the gated delta rule."""
    linear_attention = {
        **under("linear_attn", ssm_qkv="in_proj_qkv", attn_gate="in_proj_z", ssm_in="in_proj_qkvz"),
        **under("linear_attn", ssm_alpha="in_proj_a", ssm_beta="in_proj_b", ssm_ba="in_proj_ba"),
        **under("linear_attn", ssm_a="A_log", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj"),
        "ssm_dt.bias": "linear_attn.dt_bias",
    }
    predicting = {
        "nextn.eh_proj": "mtp.fc",
        "nextn.enorm": "mtp.pre_fc_norm_embedding",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "nextn.shared_head_norm": "mtp.norm",
    }
    return Family(
        {
            "model_type": model_type,
            # `full_attention_interval` is written as 4 when the configuration lacks it, true or not.
            "layer_types": fields.kinds("ssm_a", "linear_attention", "full_attention"),
            "rope_parameters": _sectioned_rope,
            **config,
        },
        linear_attention | ONE_SHARED_EXPERT,
        (
            undo.split_delta_rule,
            functools.partial(undo.split_qkv, query_parts=2),
            undo.stack_experts,
            undo.split_gate_up,
            *steps,
            *undo.MAMBA,
            _SHARED_GATE,
            undo.norms_minus_one("ssm_norm"),
        ),
        TOP | predicting,
        prediction="mtp.layers",
        built_in=SOFTMAX | {"expert_weights_norm": True},
    )


_SHARED_GATE = undo.as_rows("ffn_gate_inp_shexp.weight")
_NORMALIZED = {"norm_topk_prob": fields.key("expert_weights_norm", True)}
_QWEN2 = Family({"model_type": "qwen2"})
_QWEN3 = Family({"model_type": "qwen3"})
_QWEN3_MOE = Family({"model_type": "qwen3_moe", **_NORMALIZED}, built_in=SOFTMAX)

FAMILIES = {
    "qwen2": _QWEN2,
    "qwen2vl": _QWEN2,
    "qwen25vl": _QWEN2,  # Ollama's name
    "qwen2moe": Family({"model_type": "qwen2_moe"}, ONE_SHARED_EXPERT, (*undo.REGROUP, _SHARED_GATE), built_in=SOFTMAX),
    "qwen3": _QWEN3,
    "qwen3vl": _QWEN3,
    "qwen3moe": _QWEN3_MOE,
    "qwen3vlmoe": _QWEN3_MOE._replace(
        names=fused_experts("mlp.experts"),
        steps=undo.INPUT_MAJOR,
    ),
    "qwen3next": _hybrid("qwen3_next", undo.qkvz_by_head, **_NORMALIZED),
    "qwen35": _hybrid("qwen3_5_text", undo.group_value_heads),
    "qwen35moe": _hybrid("qwen3_5_moe_text", undo.group_value_heads),
}
