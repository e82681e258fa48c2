"""Gemma's families."""

import functools
import statistics
from typing import Any

from gpuload import lazy
from gpuload.layout import Tensors
from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.family import (
    FOUR_NORMS,
    HEADLESS_TOP_NAMES,
    TOP_NAMES,
    BuiltModel,
    Family,
    fused_experts,
    under,
)
from gpuload.layout.llama_cpp.getters import FULL, ROUTER, SLIDING, UNSET, Getter, required, setting, sliding_layers
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel

_FULL_LAYERS_THETA = 1e6  # from Gemma 3 on, if the file gives no base
_gemma = functools.partial(Family, trims_embedding=True)

# Gemma to Gemma 3

_NORMS_MINUS_ONE = (*undo.SEPARATE_MATRICES, undo.norms_minus_one())
_LONG_CONTEXT = 131072  # that of every Gemma 3 whose RoPE is scaled
_LONG_CONTEXT_SCALING = {"rope_type": "linear", "factor": 8.0}


def _query_scalar(*, layers_of_27b: int) -> Getter:
    """Make a getter of `query_pre_attn_scalar`, which is the head size in all but the 27B models."""

    def get(model: GgufModel) -> Any:
        scale = model.get("attention.scale")
        if scale:
            return round(scale**-2)
        if len(model.layers) == layers_of_27b:
            return model["embedding_length"] // model.heads
        return model.head_dim

    return get


def _gemma3_rope(model: GgufModel) -> rope.Rope:
    """Ollama has keys of its own for the two bases, and leaves out the scaling of the models with a long context."""
    full = rope.whole_heads(model, model.get("rope.global.freq_base", _FULL_LAYERS_THETA))
    ollamas_sliding_theta = model.get("rope.local.freq_base")
    if ollamas_sliding_theta and full["rope_type"] == "default" and model.get("context_length") == _LONG_CONTEXT:
        full |= _LONG_CONTEXT_SCALING
    sliding = rope.unscaled_local(model, ollamas_sliding_theta or rope.DEFAULT_THETA)
    return rope.by_layer_type(full=full, sliding=sliding)


_GEMMA3_FIELDS = {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": _query_scalar(layers_of_27b=62),
    "layer_types": sliding_layers(6),
    "sliding_window": setting("attention.sliding_window", 4096),
    "rope_parameters": _gemma3_rope,
    "rms_norm_eps": setting("attention.layer_norm_rms_epsilon", 1e-6),  # Ollama leaves it out
    "use_bidirectional_attention": getters.is_bidirectional,
    "is_causal": UNSET,
}

# Gemma 3n and Gemma 4 may have a second embedding, which gives each layer an input of its own.

_LAYER_INPUT_FIELDS = {
    "hidden_size_per_layer_input": setting("embedding_length_per_layer_input", 0),
    "vocab_size_per_layer_input": getters.rows("per_layer_token_embd.weight"),
}
_LAYER_INPUT_NAMES = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_LAYER_INPUT_TOP_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}

# Gemma 3n

_ALTUP_LISTS = {"altup_proj": "model.altup_projections", "altup_unembd_proj": "model.altup_unembed_projections"}
_MOST_ALTUP_PROJECTIONS = 8  # published models have three
_SPARSITY_DECIMALS = 6  # what survives float32


def _unstack_altup(layer: GgufLayer) -> None:
    """llama.cpp stacks each list of AltUp's projections into one tensor."""
    for stem in _ALTUP_LISTS:
        if f"{stem}.weight" in layer:
            stacked = undo.require_rank(layer.pop(f"{stem}.weight"), 3)
            for number, matrix in enumerate(lazy.unbind(stacked)):
                layer.add(f"{stem}.{number}.weight", matrix)


def _altup_names() -> dict[str, str]:
    names = {}
    for stem, module_list in _ALTUP_LISTS.items():
        for number in range(_MOST_ALTUP_PROJECTIONS):
            names[f"{stem}.{number}"] = f"{module_list}.{number}"
    return names


def _altup_inputs(model: GgufModel) -> int:
    """Every input but the first has a projection."""
    return model.shape("altup_proj.weight")[0] + 1


def _activation_sparsities(model: GgufModel) -> list[float]:
    """llama.cpp stores each layer's as a quantile of the normal distribution."""
    normal = statistics.NormalDist()
    quantiles = model.by_layer("activation_sparsity_scale")
    return [round(normal.cdf(quantile), _SPARSITY_DECIMALS) for quantile in quantiles]


def _trim_layer_inputs(built: BuiltModel) -> Tensors:
    """Cut off the rows of zeros with which the converter pads the per-layer embedding."""
    rows = built.config.vocab_size_per_layer_input
    trimmed = {}
    for name, tensor in built.tensors.items():
        if name.endswith("embed_tokens_per_layer.weight") and tensor.shape and tensor.shape[0] > rows:
            trimmed[name] = lazy.narrow(tensor, 0, 0, rows)
    return trimmed


# Gemma 4

_gemma4_layer_types = sliding_layers(6)


def _kv_heads_of(layer_type: str) -> Getter:
    """The sliding layers share one number of key-value heads, and the full layers another."""

    def get(model: GgufModel) -> Any:
        layer_types = _gemma4_layer_types(model)
        counts = model.by_layer("attention.head_count_kv")
        return counts[layer_types.index(layer_type)] if layer_type in layer_types else UNSET

    return get


def _keys_are_values(model: GgufModel) -> bool:
    """Whether the full layers use their keys as values, and so have no matrix for values."""
    return model.layers_with("attn_k.weight") != model.layers_with("attn_v.weight")


def _gemma4_rope(model: GgufModel) -> rope.Rope:
    sliding_head_dim = model["attention.key_length_swa"]
    if model.get("rope.dimension_count_swa", sliding_head_dim) != sliding_head_dim:
        raise ValueError("its rope.dimension_count_swa rotates only part of a head")
    return rope.by_layer_type(full=rope.whole_heads(model, _FULL_LAYERS_THETA), sliding=rope.unscaled_local(model))


FAMILIES = {
    "gemma": _gemma(config={"model_type": "gemma"}, steps=_NORMS_MINUS_ONE),
    "gemma2": _gemma(
        config={
            "model_type": "gemma2",
            "query_pre_attn_scalar": _query_scalar(layers_of_27b=46),
            "layer_types": UNSET,
            "sliding_window": setting("attention.sliding_window", 4096),
            "attn_logit_softcapping": getters.optional("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": getters.optional("final_logit_softcapping", 30.0),
        },
        steps=_NORMS_MINUS_ONE,
        layer_names=FOUR_NORMS,
        fixed_settings={"attention.sliding_window_pattern": 2},
    ),
    "gemma3": _gemma(config=_GEMMA3_FIELDS, steps=_NORMS_MINUS_ONE, layer_names=FOUR_NORMS),
    "gemma-embedding": _gemma(
        config={**_GEMMA3_FIELDS, "architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True},
        steps=_NORMS_MINUS_ONE,
        layer_names=FOUR_NORMS,
        top_names=HEADLESS_TOP_NAMES,
        stacks={"blk": "layers"},
    ),
    "gemma3n": _gemma(
        config={
            "model_type": "gemma3n_text",
            "intermediate_size": getters.per_layer("feed_forward_length"),
            "layer_types": sliding_layers(5),
            "rope_parameters": _gemma3_rope,
            "final_logit_softcapping": setting("final_logit_softcapping", 30.0),
            "activation_sparsity_pattern": _activation_sparsities,
            "num_kv_shared_layers": lambda model: int(model["attention.shared_kv_layers"]),  # once written as a float
            "altup_active_idx": setting("altup.active_idx"),
            "altup_correct_scale": setting("altup.correct_scale", True),  # only Ollama records it
            "altup_num_inputs": _altup_inputs,
            "laurel_rank": getters.rows("laurel_l.weight"),
            **_LAYER_INPUT_FIELDS,
        },
        steps=(*undo.SEPARATE_MATRICES, _unstack_altup),
        layer_names={
            **FOUR_NORMS,
            **_LAYER_INPUT_NAMES,
            **under("altup", altup_correct_coef="correction_coefs", altup_predict_coef="prediction_coefs"),
            **under("altup", altup_router="modality_router", altup_router_norm="router_norm"),
            "altup_correct_scale.weight": "altup.correct_output_scale",
            **under("laurel", laurel_l="linear_left", laurel_r="linear_right", laurel_post_norm="post_laurel_norm"),
        },
        top_names=TOP_NAMES | _LAYER_INPUT_TOP_NAMES | _altup_names(),
        model_tensors=_trim_layer_inputs,
    ),
    "gemma4": _gemma(
        config={
            "model_type": "gemma4_text",
            "layer_types": _gemma4_layer_types,
            "rope_parameters": _gemma4_rope,
            "head_dim": required("attention.key_length_swa"),
            "global_head_dim": required("attention.key_length"),
            "num_key_value_heads": _kv_heads_of(SLIDING),
            "num_global_key_value_heads": _kv_heads_of(FULL),
            "attention_k_eq_v": _keys_are_values,
            "intermediate_size": getters.of_first_layer("feed_forward_length"),
            "use_double_wide_mlp": lambda model: len(set(model.by_layer("feed_forward_length"))) > 1,
            "enable_moe_block": getters.has(ROUTER),
            "use_bidirectional_attention": lambda model: "all" if getters.is_bidirectional(model) else None,
            **_LAYER_INPUT_FIELDS,
        },
        steps=undo.FUSED_EXPERTS,
        layer_names={
            **FOUR_NORMS,
            **_LAYER_INPUT_NAMES,
            **fused_experts("experts"),
            "layer_output_scale.weight": "layer_scalar",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "ffn_gate_inp": "router.proj",
            # These two are the router's parameters, and no scales of quantized weights.
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
        },
        top_names=TOP_NAMES | _LAYER_INPUT_TOP_NAMES,
    ),
}
