"""Gemma's families."""

import statistics
from typing import Any

from gpuload import lazy
from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.family import BARE_TOP, FOUR_NORMS, TOP, Family, fused_experts, under
from gpuload.layout.llama_cpp.fields import UNSET, key, sliding_layers
from gpuload.layout.llama_cpp.model import Block, Model


def _query_scalar(layers_of_27b: int) -> fields.Source:
    def scalar(model: Model) -> int:
        if scale := model.get("attention.scale"):
            return round(scale**-2)
        return model["embedding_length"] // model.heads if len(model.layers) == layers_of_27b else model.head_dim

    return scalar


def _gemma3_rope(model: Model) -> rope.Rope:
    """Ollama has keys of its own for the bases, and leaves out the factor of the models with a long context."""
    full = rope.rope(model, model.get("rope.global.freq_base", 1e6))
    local_theta = model.get("rope.local.freq_base")
    if local_theta and full["rope_type"] == "default" and model.get("context_length") == 131072:
        full |= {"rope_type": "linear", "factor": 8.0}
    return rope.by_layer_type(full, rope.local_rope(model, local_theta or 10000.0))


def _sparsities(model: Model) -> list[float]:
    """llama.cpp stores the normal quantile of each."""
    return [round(statistics.NormalDist().cdf(quantile), 6) for quantile in model.by_layer("activation_sparsity_scale")]


def _altup_inputs(model: Model) -> int:
    return model.shape("altup_proj.weight")[0] + 1


def _unstack_altup(block: Block) -> None:
    for stem in "altup_proj", "altup_unembd_proj":
        if stacked := block.pop(f"{stem}.weight", None):
            for number, matrix in enumerate(lazy.unbind(undo.ranked(stacked, 3))):
                block.put(f"{stem}.{number}.weight", matrix)


def _of_layers(kind: str, setting: str) -> fields.Source:
    """A setting that Gemma 4's sliding layers share, and its full layers too."""

    def shared_value(model: Model) -> Any:
        pairs = zip(sliding_layers(6)(model), model.by_layer(setting), strict=True)
        values = {value for layer_type, value in pairs if layer_type == kind}
        if len(values) > 1:
            raise ValueError(f"its {setting} differs between layers of {kind}")
        return values.pop() if values else UNSET

    return shared_value


def _keys_are_values(model: Model) -> bool:
    return model.where("attn_k.weight") != model.where("attn_v.weight")


def _gemma4_rope(model: Model) -> rope.Rope:
    if model.get("rope.dimension_count_swa", model["attention.key_length_swa"]) != model["attention.key_length_swa"]:
        raise ValueError("its rope.dimension_count_swa rotates only part of a head")
    return rope.by_layer_type(rope.rope(model, 1e6), rope.local_rope(model))


_MINUS_ONE = (*undo.REGROUP, undo.norms_minus_one())
_GEMMA3 = {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": _query_scalar(62),
    "layer_types": sliding_layers(6),
    "sliding_window": key("attention.sliding_window", 4096),
    "rope_parameters": _gemma3_rope,
    "rms_norm_eps": key("attention.layer_norm_rms_epsilon", 1e-6),  # Ollama leaves it out
    "use_bidirectional_attention": lambda model: not model.get("attention.causal", True),
    "is_causal": UNSET,
}
_PER_LAYER_INPUT = {
    "hidden_size_per_layer_input": key("embedding_length_per_layer_input", 0),
    "vocab_size_per_layer_input": fields.rows("per_layer_token_embd.weight"),
}
_PER_LAYER_NAMES = FOUR_NORMS | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_PER_LAYER_TOP = TOP | under(
    "model",
    per_layer_token_embd="embed_tokens_per_layer",
    per_layer_model_proj="per_layer_model_projection",
    per_layer_proj_norm="per_layer_projection_norm",
)
_MOST_ALTUP = 8  # published models have three

FAMILIES = {
    "gemma": Family({"model_type": "gemma"}, steps=_MINUS_ONE),
    "gemma2": Family(
        {
            "model_type": "gemma2",
            "query_pre_attn_scalar": _query_scalar(46),
            "layer_types": UNSET,
            "sliding_window": key("attention.sliding_window", 4096),
            "attn_logit_softcapping": lambda model: model.get("attn_logit_softcapping", 50.0) or None,
            "final_logit_softcapping": lambda model: model.get("final_logit_softcapping", 30.0) or None,
        },
        FOUR_NORMS,
        _MINUS_ONE,
        built_in={"attention.sliding_window_pattern": 2},
    ),
    "gemma3": Family(_GEMMA3, FOUR_NORMS, _MINUS_ONE),
    "gemma-embedding": Family(
        _GEMMA3 | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True},
        FOUR_NORMS,
        _MINUS_ONE,
        BARE_TOP,
        {"blk": "layers"},
    ),
    "gemma3n": Family(
        {
            "model_type": "gemma3n_text",
            "intermediate_size": lambda model: model.by_layer("feed_forward_length"),
            "layer_types": sliding_layers(5),
            "rope_parameters": _gemma3_rope,
            "final_logit_softcapping": key("final_logit_softcapping", 30.0),
            "activation_sparsity_pattern": _sparsities,
            "num_kv_shared_layers": lambda model: int(model["attention.shared_kv_layers"]),  # once written as a float
            "altup_active_idx": key("altup.active_idx"),
            "altup_num_inputs": _altup_inputs,
            "laurel_rank": fields.rows("laurel_l.weight"),
            **_PER_LAYER_INPUT,
        },
        _PER_LAYER_NAMES
        | under("altup", altup_correct_coef="correction_coefs", altup_predict_coef="prediction_coefs")
        | under("altup", altup_router="modality_router", altup_router_norm="router_norm")
        | under("laurel", laurel_l="linear_left", laurel_r="linear_right", laurel_post_norm="post_laurel_norm")
        | {"altup_correct_scale.weight": "altup.correct_output_scale"},
        (*undo.REGROUP, _unstack_altup),
        _PER_LAYER_TOP
        | {f"altup_proj.{number}": f"model.altup_projections.{number}" for number in range(_MOST_ALTUP)}
        | {f"altup_unembd_proj.{number}": f"model.altup_unembed_projections.{number}" for number in range(_MOST_ALTUP)},
    ),
    "gemma4": Family(
        {
            "model_type": "gemma4_text",
            "layer_types": sliding_layers(6),
            "rope_parameters": _gemma4_rope,
            "head_dim": fields.required("attention.key_length_swa"),
            "global_head_dim": fields.required("attention.key_length"),
            "num_key_value_heads": _of_layers("sliding_attention", "attention.head_count_kv"),
            "num_global_key_value_heads": _of_layers("full_attention", "attention.head_count_kv"),
            "attention_k_eq_v": _keys_are_values,
            "intermediate_size": lambda model: model.by_layer("feed_forward_length")[0],
            "use_double_wide_mlp": lambda model: len(set(model.by_layer("feed_forward_length"))) > 1,
            "enable_moe_block": fields.has(fields.ROUTER),
            "use_bidirectional_attention": lambda model: None if model.get("attention.causal", True) else "all",
            **_PER_LAYER_INPUT,
        },
        _PER_LAYER_NAMES
        | fused_experts("experts")
        | {
            "layer_output_scale.weight": "layer_scalar",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
        },
        undo.FUSED_EXPERTS,
        _PER_LAYER_TOP,
    ),
}
