"""DeepSeek, and the other families with its latent attention."""

from typing import Any

from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.family import MIXTRAL, SIGMOID, Family, fused_experts, mlp, under
from gpuload.layout.llama_cpp.fields import UNSET, key, required
from gpuload.layout.llama_cpp.model import Model


def _head_width(side: str) -> fields.Source:
    """Newer files describe the absorbed form, with one key-value head, and keep the true sizes under `*_mla`."""

    def width(model: Model) -> Any:
        stated = model.get(f"attention.{side}_length_mla") or model.get(f"attention.{side}_length")
        if stated or side == "key":
            return stated or model.shape("attn_q_b.weight", "attn_q.weight")[0] // model.heads
        return model.shape("attn_output.weight")[-1] // model.heads

    return width


def _heads(model: Model) -> int:
    model.stored("attention.head_count_kv")
    return model.heads


def _latent_rope(model: Model) -> rope.Rope:
    return rope.with_mscale(model, rope.frequencies(model), 0.1)


def _deepseek_type(model: Model) -> str:
    """Version 3 routes by sigmoids, and has a bias for them. GLM-4.7-Flash computes as it does."""
    is_v3 = model.has("exp_probs_b.bias")
    gating = model.get("expert_gating_func")
    if gating and gating != (2 if is_v3 else 1):
        raise ValueError(f"transformers' model cannot apply its expert_gating_func = {gating}")
    return "deepseek_v3" if is_v3 else "deepseek_v2"


def _mistral4_rope(model: Model) -> rope.Rope:
    rotated = rope.share(model["rope.dimension_count"], _head_width("key")(model))
    beta = model.get("attention.temperature_scale", 0.1)
    return _latent_rope(model) | {"llama_4_scaling_beta": beta, "partial_rotary_factor": rotated}


def _indexer_types(model: Model) -> list[str]:
    """Until GLM-5.2, which llama.cpp knows by its longer context, every layer had an indexer of its own."""
    default = True if model["context_length"] < 1 << 20 else None
    return ["full" if is_full else "shared" for is_full in model.by_layer("attention.indexer.types", default)]


_LATENT = {
    "num_key_value_heads": _heads,
    "head_dim": UNSET,
    "qk_rope_head_dim": required("rope.dimension_count"),
    "qk_nope_head_dim": lambda model: _head_width("key")(model) - model["rope.dimension_count"],
    "v_head_dim": _head_width("value"),
    "rope_parameters": _latent_rope,
}
_STEPS = (*undo.REGROUP, undo.join_kv_b)
_INDEXER = {
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_KIMI_DELTA = {
    **under("self_attn", ssm_a="A_log", ssm_beta="b_proj", ssm_norm="o_norm"),
    **under("self_attn", ssm_conv1d_q="q_conv1d", ssm_conv1d_k="k_conv1d", ssm_conv1d_v="v_conv1d"),
    **under("self_attn", ssm_f_a="f_a_proj", ssm_f_b="f_b_proj", ssm_g_a="g_a_proj", ssm_g_b="g_b_proj"),
    "ssm_dt.bias": "self_attn.dt_bias",
}
_HYPER_CONNECTIONS = {
    f"hc_{place}_{part}.weight": f"hc_{place}_{part}" for place in ("attn", "ffn") for part in ("base", "fn", "scale")
}


def _compressor(stem: str, module: str) -> dict[str, str]:
    parts = {"_ape.weight": "ape", "_norm": "norm", "_gate": "wgate", "_kv": "wkv"}
    return {stem + part: f"{module}.{name}" for part, name in parts.items()}


def _sparse_attention(model_type: str, **config: Any) -> Family:
    fixed = {"model_type": model_type, "layer_types": UNSET}
    return Family(_LATENT | fixed | config, _INDEXER, _STEPS, prediction="model.layers", built_in=SIGMOID)


FAMILIES = {
    "deepseek2": Family(
        _LATENT
        | {
            "model_type": _deepseek_type,
            "topk_method": lambda model: "group_limited_greedy" if model.get("expert_group_count", 1) > 1 else "greedy",
        },
        steps=_STEPS,
        prediction="model.layers",
    ),
    "deepseek32": _sparse_attention("deepseek_v32"),
    "glm-dsa": _sparse_attention("glm_moe_dsa", indexer_types=_indexer_types),
    "mistral4": Family(
        _LATENT | {"model_type": "mistral4", "rope_parameters": _mistral4_rope},
        fused_experts("mlp.experts"),
        (*undo.FUSED_EXPERTS, undo.join_kv_b),
    ),
    "minicpm3": Family(_LATENT | {"model_type": "minicpm3"}, steps=_STEPS),
    "kimi-linear": Family(
        _LATENT
        | {
            "model_type": "kimi_linear",
            "layer_types": fields.kinds("ssm_a", "linear_attention", "full_attention"),
            "linear_head_dim": required("kda.head_dim"),
            "linear_num_heads": fields.rows("ssm_beta.weight"),
            "norm_topk_prob": key("expert_weights_norm", True),
        },
        _KIMI_DELTA
        | MIXTRAL
        | mlp("block_sparse_moe.shared_experts", "_shexp")
        | {"exp_probs_b.bias": "block_sparse_moe.gate.e_score_correction_bias"},
        (*_STEPS, *undo.MAMBA),
        built_in=SIGMOID,
    ),
    "glm5-next": Family(
        None,
        _KIMI_DELTA
        | _INDEXER
        | _HYPER_CONNECTIONS
        | {
            "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
            "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
        },
        (*_STEPS, *undo.MAMBA),
        prediction="model.layers",
    ),
    "deepseek4": Family(
        None,
        {
            "attn_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            **under("attn", attn_q_a="wq_a", attn_q_b="wq_b", attn_q_a_norm="q_norm", attn_kv="wkv"),
            **under("attn", attn_kv_a_norm="kv_norm", attn_output_a="wo_a", attn_output_b="wo_b"),
            "attn_sinks.weight": "attn.attn_sink",
            **_compressor("attn_compressor", "attn.compressor"),
            **_compressor("indexer_compressor", "attn.indexer.compressor"),
            "indexer.proj": "attn.indexer.weights_proj",
            "indexer.attn_q_b": "attn.indexer.wq_b",
            **mlp("ffn.experts", "_exps", "w1", "w3", "w2"),
            **mlp("ffn.shared_experts", "_shexp", "w1", "w3", "w2"),
            "ffn_gate_inp": "ffn.gate",
            "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
            "exp_probs_b.bias": "ffn.gate.bias",
            **_HYPER_CONNECTIONS,
        },
        top={"token_embd": "embed", "output_norm": "norm", "output": "head"}
        | {f"output_hc_{part}.weight": f"hc_head_{part}" for part in ("base", "fn", "scale")},
        stacks={"blk": "layers"},
    ),
}
