"""Mixtures of experts with plain attention."""

from typing import Any

from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.families.dense import GRANITE, ROTATING
from gpuload.layout.llama_cpp.family import (
    MIXTRAL,
    ONE_SHARED_EXPERT,
    SIGMOID,
    SOFTMAX,
    Family,
    fused_experts,
    mlp,
    under,
)
from gpuload.layout.llama_cpp.fields import ROUTER, UNSET, columns, key, required, sliding_layers
from gpuload.layout.llama_cpp.model import Model


def _sparse_layers(model: Model) -> list[int]:
    return [number for number, is_sparse in enumerate(model.where(ROUTER)) if is_sparse]


def _gpt_oss_rope(model: Model) -> rope.Rope:
    """Older files do not say that its YaRN is not truncated, nor Ollama's that it is YaRN."""
    parameters = rope.rope(model, scaling="yarn" if model.get("rope.scaling.factor") else "none")
    return {"truncate": False} | parameters if parameters["rope_type"] == "yarn" else parameters


def _llama4_chunk(model: Model) -> int | None:
    return model.get("attention.sliding_window", 8192) or None


def _llama4_layers(model: Model) -> Any:
    return UNSET if _llama4_chunk(model) else ["full_attention"] * len(model.layers)


def _llama4_rotating(model: Model) -> Any:
    """Every fourth layer does not rotate, unless the model has no chunks; then only the file can say."""
    usual = [(number + 1) % 4 != 0 for number in range(len(model.layers))] if _llama4_chunk(model) else None
    return [int(rotates) for rotates in model.by_layer("attention.rope_pattern", usual)]


def _laguna_rope(model: Model) -> rope.Rope:
    local_share = rope.share(model.get("rope.dimension_count_swa", model.head_dim), model.head_dim)
    return rope.by_layer_type(rope.partial_rope(model), rope.local_rope(model) | {"partial_rotary_factor": local_share})


def _cohere_selection(model: Model) -> str:
    return {1: "softmax", 2: "sigmoid"}[model.get("expert_gating_func", 2)]


def _minimax_layers(model: Model) -> list[str]:
    model.stored("attention.indexer.types")  # the tensors say the same
    return ["indexed_attention" if found else "full_attention" for found in model.where("indexer.q_proj.weight")]


_EXPERT_WIDTH = columns("ffn_down_exps.weight")
_NORMALIZING = {"expert_weights_norm": True}
_MINIMAX = {"rope_parameters": rope.partial_rope, "rotary_dim": required("rope.dimension_count")}
_MINIMAX_NAMES = MIXTRAL | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}
_GPT_OSS = Family(
    {
        "model_type": "gpt_oss",
        "intermediate_size": _EXPERT_WIDTH,
        "layer_types": sliding_layers(2),
        "rope_parameters": _gpt_oss_rope,
    },
    fused_experts("mlp.experts")
    | {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
    (*undo.REGROUP, undo.interleave_gate_up, undo.transposed("ffn_gate_up_exps", "ffn_down_exps")),
)
GRANITE_MOE = {
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
}

FAMILIES = {
    "gpt-oss": _GPT_OSS,
    # Ollama's. If gate and up are in one tensor, they are still interleaved there.
    "gptoss": _GPT_OSS._replace(
        names={**_GPT_OSS.names, "attn_out": "self_attn.o_proj", "attn_sinks": "self_attn.sinks"},
        steps=tuple(step for step in _GPT_OSS.steps if step is not undo.split_gate_up),
    ),
    "glm4moe": Family(
        {"model_type": "glm4_moe", "rope_parameters": rope.partial_rope}, prediction="model.layers", built_in=SIGMOID
    ),
    "olmoe": Family({"model_type": "olmoe"}, built_in=SOFTMAX),
    "llama4": Family(
        {
            "model_type": "llama4_text",
            "intermediate_size": _EXPERT_WIDTH,
            "intermediate_size_mlp": required("feed_forward_length"),
            "interleave_moe_layer_step": key("interleave_moe_layer_step"),
            "moe_layers": _sparse_layers,
            "attention_chunk_size": _llama4_chunk,
            "layer_types": _llama4_layers,
            "no_rope_layers": _llama4_rotating,
            "use_qk_norm": lambda model: model.get("expert_count") != 128,  # Maverick alone has none
        },
        mlp("feed_forward")
        | fused_experts("feed_forward.experts")
        | mlp("feed_forward.shared_expert", "_shexp")
        | {"ffn_gate_inp": "feed_forward.router"},
        undo.INPUT_MAJOR,
    ),
    "minimax-m2": Family(
        {"model_type": "minimax_m2", "intermediate_size": _EXPERT_WIDTH, **_MINIMAX},
        _MINIMAX_NAMES,
        built_in=SIGMOID | _NORMALIZING,
    ),
    "minimax-m3": Family(
        {
            "model_type": "minimax_m3_vl_text",
            "intermediate_size": _EXPERT_WIDTH,
            "dense_intermediate_size": required("feed_forward_length"),
            "layer_types": _minimax_layers,
            "index_block_size": required("attention.indexer.block_size"),
            "index_local_blocks": required("attention.indexer.local_blocks"),
            **_MINIMAX,
        },
        _MINIMAX_NAMES
        | mlp("block_sparse_moe.shared_experts", "_shexp")
        | {f"indexer.{part}": f"self_attn.index_{part}" for part in ("q_proj", "k_proj", "q_norm", "k_norm")},
        (*undo.REGROUP, undo.norms_minus_one()),
        built_in=SIGMOID | _NORMALIZING,
    ),
    "granitemoe": Family(
        {"model_type": "granitemoe", **GRANITE},
        GRANITE_MOE,
        (*undo.FUSED_EXPERTS, undo.unzip_qk),
        built_in=SOFTMAX | ROTATING,
    ),
    "afmoe": Family(
        {"model_type": "afmoe", "layer_types": sliding_layers(4), "mup_enabled": True},
        {
            "ffn_norm": "pre_mlp_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
            "ffn_gate_inp": "mlp.router.gate",
            "exp_probs_b.bias": "mlp.expert_bias",
        },
        built_in=SIGMOID | _NORMALIZING,
    ),
    "cohere2moe": Family(
        {
            "model_type": "cohere2_moe",
            "layer_types": sliding_layers(4, full_first=True),
            "intermediate_size": _EXPERT_WIDTH,
            "prefix_dense_intermediate_size": required("feed_forward_length"),
            "expert_selection_fn": _cohere_selection,
            "rope_theta": lambda model: rope.rope(model)["rope_theta"],
            "rms_norm_eps": fields.optional("attention.layer_norm_rms_epsilon"),
        }
    ),
    "dots1": Family({"model_type": "dots1"}, built_in=SIGMOID),
    "ernie4_5-moe": Family(
        {
            "model_type": "ernie4_5_moe",
            "moe_layer_start_index": lambda model: _sparse_layers(model)[0],
            "moe_layer_end_index": lambda model: _sparse_layers(model)[-1],
            "moe_layer_interval": key("interleave_moe_layer_step", 1),
        },
        {"exp_probs_b.bias": "mlp.moe_statics.e_score_correction_bias"},
    ),
    "exaone-moe": Family(
        {"model_type": "exaone_moe", "layer_types": sliding_layers(4)},
        {"exp_probs_b.bias": "mlp.e_score_correction_bias"},
        built_in=SIGMOID,
    ),
    "hy_v3": Family(
        {"model_type": "hy_v3"},
        mlp("mlp.shared_mlp", "_shexp")
        | {"ffn_gate_inp": "mlp.router.gate", "exp_probs_b": "mlp.expert_bias", "exp_probs_b.bias": "mlp.expert_bias"},
        built_in=SIGMOID | _NORMALIZING,
    ),
    "laguna": Family(
        {
            "model_type": "laguna",
            "num_attention_heads": lambda model: model.by_layer("attention.head_count")[0],
            "num_attention_heads_per_layer": lambda model: model.by_layer("attention.head_count"),
            "layer_types": sliding_layers(4, full_first=True),
            "rope_parameters": _laguna_rope,
            "moe_router_logit_softcapping": key("router_logit_softcapping"),
        },
        ONE_SHARED_EXPERT
        | {"attn_gate": "self_attn.g_proj", "exp_probs_b.bias": "mlp.experts.e_score_correction_bias"},
        built_in=SIGMOID | _NORMALIZING,
    ),
    "mellum": Family(
        {
            "model_type": "mellum",
            "rope_parameters": rope.global_and_local,
            "layer_types": sliding_layers(4),
            "norm_topk_prob": key("expert_weights_norm", True),
        },
        built_in=SOFTMAX,
    ),
    "dbrx": Family(
        None,
        under("norm_attn_norm", attn_norm="norm_1", attn_output_norm="norm_2")
        | under("norm_attn_norm.attn", attn_qkv="Wqkv", attn_output="out_proj")
        | mlp("ffn.experts.mlp", "_exps.weight", "w1", "v1", "w2")
        | {"ffn_gate_inp": "ffn.router.layer"},
        (undo.transposed("ffn_down_exps"), undo.flatten_experts),
        under("transformer", token_embd="wte", output_norm="norm_f") | {"output": "lm_head"},
        {"blk": "transformer.blocks"},
    ),
}
