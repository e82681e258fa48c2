"""Mixtures of experts with plain attention."""

from dataclasses import replace
from typing import Any

from gpuload import lazy
from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.families.dense import GRANITE_FIELDS, GRANITE_WITH_ROPE, HUNYUAN_NAMES
from gpuload.layout.llama_cpp.family import (
    MIXTRAL_EXPERTS,
    NORMALIZED_ROUTER,
    ONE_SHARED_EXPERT,
    SIGMOID,
    SIGMOID_ROUTER,
    SOFTMAX,
    SOFTMAX_ROUTER,
    Family,
    Wrapper,
    fused_experts,
    mlp,
)
from gpuload.layout.llama_cpp.getters import FULL, ROUTER, UNSET, expert_width, required, setting, sliding_layers
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel

# gpt-oss


def _gpt_oss_rope(model: GgufModel) -> rope.Rope:
    """Ollama's files do not say that the scaling is YaRN, and older ones do not say that it is not truncated."""
    likely_scaling = "yarn" if model.get("rope.scaling.factor") else "none"
    parameters = rope.whole_heads(model, scaling=likely_scaling)
    if parameters["rope_type"] == "yarn":
        parameters.setdefault("truncate", False)
        if "original_max_position_embeddings" not in parameters:
            parameters["original_max_position_embeddings"] = round(model["context_length"] / parameters["factor"])
    return parameters


def _interleave_gate_up(layer: GgufLayer) -> None:
    """The checkpoint alternates gate and up: two of [experts, width, ...] become [experts, 2 * width, ...]."""
    for suffix in layer.suffixes("ffn_gate_exps"):
        if "ffn_up_exps" + suffix in layer:
            gate = undo.require_rank(layer.pop("ffn_gate_exps" + suffix), 2, 3)
            up = undo.require_rank(layer.pop("ffn_up_exps" + suffix), 2, 3)
            layer.add("ffn_gate_up_exps" + suffix, lazy.flatten(lazy.stack([gate, up], 2), 1))


_GPT_OSS = Family(
    config={
        "model_type": "gpt_oss",
        "intermediate_size": expert_width,
        "layer_types": sliding_layers(2),
        "rope_parameters": _gpt_oss_rope,
    },
    steps=(*undo.SEPARATE_MATRICES, _interleave_gate_up, undo.transpose_experts),
    layer_names={
        **fused_experts("mlp.experts"),
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
    pre_tokenizer="gpt-4o",
)
_OLLAMAS_GPT_OSS = replace(
    _GPT_OSS,
    # If its gate and up are in one tensor, they are still interleaved there, and so must not be split in halves.
    steps=(undo.split_qkv, undo.stack_experts, _interleave_gate_up, undo.transpose_experts),
    layer_names={**_GPT_OSS.layer_names, "attn_out": "self_attn.o_proj", "attn_sinks": "self_attn.sinks"},
)

# Llama 4

_MAVERICK_EXPERTS = 128  # the one published model with no Q and K norms
_LLAMA4_PERIOD = 4  # the last layer of each does not rotate
_llama4_chunk = getters.optional("attention.sliding_window", 8192)


def _llama4_has_qk_norm(model: GgufModel) -> Any:
    """Only Ollama records whether Llama 4 has Q and K norms. Otherwise the number of experts tells."""
    return model.get("use_qk_norm", model.get("expert_count") != _MAVERICK_EXPERTS)


def _llama4_layer_types(model: GgufModel) -> Any:
    """If attention is chunked, transformers works out the layers' types from the layers that rotate."""
    return UNSET if _llama4_chunk(model) else [FULL] * len(model.layers)


def _llama4_rotating_layers(model: GgufModel) -> list[int]:
    if not _llama4_chunk(model):  # then only the file can say
        return getters.rotating_layers(model)
    usual = [(number + 1) % _LLAMA4_PERIOD != 0 for number in range(len(model.layers))]
    return getters.rotating_layers(model, usual)


# MiniMax

_MINIMAX_FIELDS = {
    "intermediate_size": expert_width,
    "rope_parameters": rope.partial_heads,
    "rotary_dim": required("rope.dimension_count"),
}
_MINIMAX_NAMES = MIXTRAL_EXPERTS | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}

# Others

GRANITE_EXPERTS = {
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
}


def _cohere_selection(model: GgufModel) -> str:
    gating = model.get("expert_gating_func", SIGMOID)
    if gating not in (SOFTMAX, SIGMOID):
        raise ValueError(f"transformers' model cannot apply its expert_gating_func = {gating}")
    return "softmax" if gating == SOFTMAX else "sigmoid"


def _laguna_rope(model: GgufModel) -> rope.Rope:
    rotated = model.get("rope.dimension_count_swa", model.head_dim)
    sliding = rope.unscaled_local(model) | {"partial_rotary_factor": rope.rotary_factor(rotated, model.head_dim)}
    return rope.by_layer_type(full=rope.partial_heads(model), sliding=sliding)


FAMILIES = {
    "gpt-oss": _GPT_OSS,
    "gptoss": _OLLAMAS_GPT_OSS,
    "glm4moe": Family(
        config={"model_type": "glm4_moe", "rope_parameters": rope.partial_heads},
        prediction_stack="model.layers",
        fixed_settings=SIGMOID_ROUTER,
    ),
    "olmoe": Family(config={"model_type": "olmoe"}, fixed_settings=SOFTMAX_ROUTER),
    "llama4": Family(
        config={
            "model_type": "llama4_text",
            "intermediate_size": expert_width,
            "intermediate_size_mlp": required("feed_forward_length"),
            "interleave_moe_layer_step": setting("interleave_moe_layer_step"),
            "moe_layers": lambda model: model.layers_with(ROUTER),
            "attention_chunk_size": _llama4_chunk,
            "layer_types": _llama4_layer_types,
            "no_rope_layers": _llama4_rotating_layers,
            "use_qk_norm": _llama4_has_qk_norm,
        },
        steps=undo.TRANSPOSED_EXPERTS,
        layer_names={
            **mlp("feed_forward"),
            **fused_experts("feed_forward.experts"),
            **mlp("feed_forward.shared_expert", "_shexp"),
            "ffn_gate_inp": "feed_forward.router",
        },
        pre_tokenizer="gpt-4o",
        stop_tokens=("<|eom|>",),
    ),
    "minimax-m2": Family(
        config={"model_type": "minimax_m2", **_MINIMAX_FIELDS},
        layer_names=_MINIMAX_NAMES,
        fixed_settings=SIGMOID_ROUTER | NORMALIZED_ROUTER,
    ),
    "minimax-m3": Family(
        config={
            "model_type": "minimax_m3_vl_text",
            **_MINIMAX_FIELDS,
            "dense_intermediate_size": required("feed_forward_length"),
            # Later releases of transformers say "indexed_attention", but all of them read this name.
            "layer_types": getters.layer_kinds("indexer.q_proj.weight", having="minimax_m3_sparse", lacking=FULL),
            "index_block_size": required("attention.indexer.block_size"),
            "index_local_blocks": required("attention.indexer.local_blocks"),
        },
        steps=(*undo.SEPARATE_MATRICES, undo.norms_minus_one()),
        layer_names={
            **_MINIMAX_NAMES,
            **mlp("block_sparse_moe.shared_experts", "_shexp"),
            "indexer.q_proj": "self_attn.index_q_proj",
            "indexer.k_proj": "self_attn.index_k_proj",
            "indexer.q_norm": "self_attn.index_q_norm",
            "indexer.k_norm": "self_attn.index_k_norm",
        },
        fixed_settings=SIGMOID_ROUTER | NORMALIZED_ROUTER,
        harmless_settings=("attention.indexer.types",),  # the tensors say the same
        wrapper=Wrapper("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration"),
    ),
    "granitemoe": Family(
        config={"model_type": "granitemoe", **GRANITE_FIELDS},
        steps=(*undo.FUSED_EXPERTS, undo.unzip_qk),
        layer_names=GRANITE_EXPERTS,
        fixed_settings=SOFTMAX_ROUTER | GRANITE_WITH_ROPE,
    ),
    "afmoe": Family(
        config={"model_type": "afmoe", "layer_types": sliding_layers(4), "mup_enabled": True},
        layer_names={
            "ffn_norm": "pre_mlp_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
            "ffn_gate_inp": "mlp.router.gate",
            "exp_probs_b.bias": "mlp.expert_bias",
        },
        fixed_settings=SIGMOID_ROUTER | NORMALIZED_ROUTER,
    ),
    "cohere2moe": Family(
        config={
            "model_type": "cohere2_moe",
            "layer_types": sliding_layers(4, full_first=True),
            "intermediate_size": expert_width,
            "prefix_dense_intermediate_size": required("feed_forward_length"),
            "expert_selection_fn": _cohere_selection,
            "rope_theta": lambda model: rope.whole_heads(model)["rope_theta"],
            "rms_norm_eps": getters.optional("attention.layer_norm_rms_epsilon"),
        }
    ),
    "dots1": Family(config={"model_type": "dots1"}, fixed_settings=SIGMOID_ROUTER),
    "ernie4_5-moe": Family(
        config={
            "model_type": "ernie4_5_moe",
            "moe_layer_start_index": lambda model: min(model.layers_with(ROUTER)),
            "moe_layer_end_index": lambda model: max(model.layers_with(ROUTER)),
            "moe_layer_interval": setting("interleave_moe_layer_step", 1),
        },
        layer_names={"exp_probs_b.bias": "mlp.moe_statics.e_score_correction_bias"},
    ),
    "exaone-moe": Family(
        config={"model_type": "exaone_moe", "layer_types": sliding_layers(4)},
        layer_names={"exp_probs_b.bias": "mlp.e_score_correction_bias"},
        fixed_settings=SIGMOID_ROUTER,
    ),
    "hunyuan-moe": Family(
        config={"model_type": "hunyuan_v1_moe"},
        layer_names={**HUNYUAN_NAMES, **mlp("mlp.shared_mlp", "_shexp"), "ffn_gate_inp": "mlp.gate.wg"},
    ),
    "hy_v3": Family(
        config={"model_type": "hy_v3"},
        layer_names={
            **mlp("mlp.shared_mlp", "_shexp"),
            "ffn_gate_inp": "mlp.router.gate",
            "exp_probs_b": "mlp.expert_bias",  # it may be stored with no suffix
            "exp_probs_b.bias": "mlp.expert_bias",
        },
        fixed_settings=SIGMOID_ROUTER | NORMALIZED_ROUTER,
    ),
    "laguna": Family(
        config={
            "model_type": "laguna",
            "num_attention_heads": getters.of_first_layer("attention.head_count"),
            "num_attention_heads_per_layer": getters.per_layer("attention.head_count"),
            "layer_types": sliding_layers(4, full_first=True),
            "rope_parameters": _laguna_rope,
            "moe_router_logit_softcapping": setting("router_logit_softcapping"),
        },
        layer_names={
            **ONE_SHARED_EXPERT,
            "attn_gate": "self_attn.g_proj",
            "exp_probs_b.bias": "mlp.experts.e_score_correction_bias",
        },
        fixed_settings=SIGMOID_ROUTER | NORMALIZED_ROUTER,
    ),
    "mellum": Family(
        config={
            "model_type": "mellum",
            "rope_parameters": rope.full_and_sliding,
            "layer_types": sliding_layers(4),
            "norm_topk_prob": setting("expert_weights_norm", True),
        },
        fixed_settings=SOFTMAX_ROUTER,
    ),
}
