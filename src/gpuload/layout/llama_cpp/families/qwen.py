"""Qwen's families. Without its `mmproj`, a Qwen-VL is built as the plain Qwen that computes the same for text."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.layout import Tensors
from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.family import (
    NORMALIZED_ROUTER,
    ONE_SHARED_EXPERT,
    SOFTMAX_ROUTER,
    TOP_NAMES,
    BuiltModel,
    Family,
    convert_config,
    fused_experts,
    under,
)
from gpuload.layout.llama_cpp.getters import FULL, setting
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel, UnknownConversionError
from gpuload.lazy import Lazy

_NORMALIZED_BY_DEFAULT = {"norm_topk_prob": setting("expert_weights_norm", True)}
_shared_gate_as_matrix = undo.as_matrices("ffn_gate_inp_shexp.weight")

# Qwen3-Next and Qwen3.5 are hybrids: most of their layers have linear attention, by the gated delta rule. Those are the
# layers that have `ssm_a`.


class _DeltaRule(NamedTuple):
    """The sizes of a layer of linear attention, which llama.cpp keeps under Mamba's keys."""

    key_heads: int
    key_rows: int  # of all key heads together; the queries have as many
    value_rows: int  # of all value heads together; their gates have as many


def _delta_rule(layer: GgufLayer) -> _DeltaRule:
    key_heads = layer.count("ssm.group_count")
    key_head_dim = layer.count("ssm.state_size")
    return _DeltaRule(key_heads, key_rows=key_heads * key_head_dim, value_rows=layer.count("ssm.inner_size"))


def _split_delta_rule(layer: GgufLayer) -> None:
    """Newer files join the projections of one input, in the order that their names give."""
    if "attn_qkv_gate.weight" in layer:
        sizes = _delta_rule(layer)
        qkv_rows = 2 * sizes.key_rows + sizes.value_rows
        qkv, gate = lazy.split(layer.pop("attn_qkv_gate.weight"), 0, [qkv_rows, sizes.value_rows])
        layer.add("attn_qkv.weight", qkv)
        layer.add("attn_gate.weight", gate)
    if "ssm_beta_alpha.weight" in layer:
        value_heads = layer.count("ssm.time_step_rank")
        beta, alpha = lazy.split(layer.pop("ssm_beta_alpha.weight"), 0, [value_heads, value_heads])
        layer.add("ssm_beta.weight", beta)
        layer.add("ssm_alpha.weight", alpha)
    if "ssm_dt" in layer:  # Ollama's name
        layer.add("ssm_dt.bias", layer.pop("ssm_dt"))
    if "ssm_a" in layer:  # in the other layers, `attn_qkv` is full attention's, and is to be split
        undo.rename(layer, "attn_qkv", "ssm_qkv")


def _group_value_heads(layer: GgufLayer) -> None:
    """With K key heads and R value heads for each, llama.cpp moves Qwen3.5's value head k * R + r to r * K + k."""
    if "ssm_a" not in layer:
        return
    sizes = _delta_rule(layer)
    value_heads = layer.count("ssm.time_step_rank")
    per_key_head, remainder = divmod(value_heads, sizes.key_heads)
    if remainder:
        raise UnknownConversionError(f"its {value_heads} value heads do not divide among {sizes.key_heads} key heads")
    if per_key_head == 1 or layer.settings.get("ssm.v_head_reordered") is False:
        return

    def regroup(tensor: Lazy, dim: int) -> Lazy:
        head_dim = undo.require_dim(tensor, dim).shape[dim] // value_heads
        return lazy.transpose_runs(tensor, dim, (1, per_key_head, sizes.key_heads, head_dim))

    for name, tensor in layer.items():
        if name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
            layer[name] = regroup(tensor, 0)
        elif name in ("ssm_qkv.weight", "ssm_conv1d.weight"):
            queries_and_keys, values = lazy.split(tensor, 0, [2 * sizes.key_rows, sizes.value_rows])
            layer[name] = lazy.cat([queries_and_keys, regroup(values, 0)], 0)
        elif name == "ssm_out.weight":  # its columns, so a head may be narrower than a quantized block
            layer[name] = regroup(tensor, 1)


def _qkvz_by_head(layer: GgufLayer) -> None:
    """Qwen3-Next has one matrix, with (query, key, values, gates) for each key head."""
    if "ssm_qkv.weight" in layer and "attn_gate.weight" in layer:
        sizes = _delta_rule(layer)
        qkv = lazy.split(layer.pop("ssm_qkv.weight"), 0, [sizes.key_rows, sizes.key_rows, sizes.value_rows])
        gates = undo.require_rank(layer.pop("attn_gate.weight"), 2)
        layer.add("ssm_in.weight", undo.interleave([*qkv, gates], sizes.key_heads))


def _hybrid_rope(model: GgufModel) -> rope.Rope:
    parameters = rope.partial_heads(model)
    sections = model.get_raw("rope.dimension_sections")
    if sections is not None:
        parameters["mrope_section"] = sections[:3]  # time, height and width; llama.cpp pads them to four
        parameters["mrope_interleaved"] = True
    return parameters


def _hybrid(model_type: str, order_heads: undo.Step, pre_tokenizer: str, **fields: Any) -> Family:
    """Make a hybrid's record. The step `order_heads` puts the heads of linear attention in the checkpoint's order."""
    return Family(
        config={
            "model_type": model_type,
            # Not by `full_attention_interval`, which is written as 4 when the configuration lacks it.
            "layer_types": getters.layer_kinds("ssm_a", having="linear_attention", lacking=FULL),
            "rope_parameters": _hybrid_rope,
            **fields,
        },
        steps=(
            _split_delta_rule,
            functools.partial(undo.split_qkv, query_width=2),
            undo.stack_experts,
            undo.split_gate_up,
            order_heads,
            *undo.MAMBA,
            _shared_gate_as_matrix,
            undo.norms_minus_one(but="ssm_norm.weight"),
        ),
        layer_names={
            **under("linear_attn", ssm_qkv="in_proj_qkv", attn_gate="in_proj_z", ssm_in="in_proj_qkvz"),
            **under("linear_attn", ssm_alpha="in_proj_a", ssm_beta="in_proj_b", ssm_ba="in_proj_ba"),
            **under("linear_attn", ssm_a="A_log", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj"),
            "ssm_dt.bias": "linear_attn.dt_bias",
            **ONE_SHARED_EXPERT,
        },
        top_names={
            **TOP_NAMES,
            "nextn.eh_proj": "mtp.fc",
            "nextn.enorm": "mtp.pre_fc_norm_embedding",
            "nextn.hnorm": "mtp.pre_fc_norm_hidden",
            "nextn.shared_head_norm": "mtp.norm",
        },
        prediction_stack="mtp.layers",
        fixed_settings=SOFTMAX_ROUTER | NORMALIZED_ROUTER,
        pre_tokenizer=pre_tokenizer,
    )


# Qwen-VL's language models have no head of their own in transformers. For text, these plain Qwens compute the same.
_PLAIN_TYPES = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}


def _as_plain_qwen(config: Any, config_classes: Any) -> Any:
    if config.model_type not in _PLAIN_TYPES:
        return config
    # For text, the three kinds of position in Qwen-VL's RoPE are all the same one.
    plain_rope = {key: value for key, value in config.rope_parameters.items() if not key.startswith(("mrope", "type"))}
    plain_class = config_classes[_PLAIN_TYPES[config.model_type]]
    return convert_config(plain_class, config, rope_parameters=plain_rope, architectures=None, norm_topk_prob=True)


def _experts_for_plain_qwen(built: BuiltModel) -> Tensors:
    """Qwen3-VL's checkpoint has experts as [experts, in, out], and plain Qwen3 takes them the other way."""
    if built.config.model_type != "qwen3_moe":
        return {}
    return {name: lazy.transpose(tensor) for name, tensor in built.tensors.items() if ".experts." in name}


_QWEN2 = Family(config={"model_type": "qwen2"}, text_only_config=_as_plain_qwen)
_QWEN3 = replace(_QWEN2, config={"model_type": "qwen3"}, pre_tokenizer="qwen2")
_QWEN3_MOE = replace(
    _QWEN3, config={"model_type": "qwen3_moe", **_NORMALIZED_BY_DEFAULT}, fixed_settings=SOFTMAX_ROUTER
)

FAMILIES = {
    "qwen2": _QWEN2,
    "qwen2vl": _QWEN2,
    "qwen25vl": replace(_QWEN2, pre_tokenizer="qwen2"),  # Ollama's name
    "qwen2moe": Family(
        config={"model_type": "qwen2_moe"},
        steps=(*undo.SEPARATE_MATRICES, _shared_gate_as_matrix),
        layer_names=ONE_SHARED_EXPERT,
        fixed_settings=SOFTMAX_ROUTER,
        pre_tokenizer="qwen2",
    ),
    "qwen3": _QWEN3,
    "qwen3vl": _QWEN3,
    "qwen3moe": _QWEN3_MOE,
    "qwen3vlmoe": replace(
        _QWEN3_MOE,
        steps=undo.TRANSPOSED_EXPERTS,
        layer_names=fused_experts("mlp.experts"),
        model_tensors=_experts_for_plain_qwen,
    ),
    "qwen3next": _hybrid("qwen3_next", _qkvz_by_head, "qwen2", **_NORMALIZED_BY_DEFAULT),
    "qwen35": _hybrid("qwen3_5_text", _group_value_heads, "qwen35"),
    "qwen35moe": _hybrid("qwen3_5_moe_text", _group_value_heads, "qwen35"),
}
