"""DeepSeek, and the other families with its latent attention.

Newer files describe that attention in its absorbed form, with one wide key-value head. They keep the true sizes of a
head under the keys that end in "_mla".
"""

from typing import Any

from gpuload import lazy
from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.family import (
    MIXTRAL_EXPERTS,
    SIGMOID,
    SIGMOID_ROUTER,
    SOFTMAX,
    Family,
    Wrapper,
    fused_experts,
    mlp,
    numbered_mlp,
    under,
)
from gpuload.layout.llama_cpp.getters import FULL, UNSET, required, setting
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel

# Latent attention


def _join_kv_b(layer: GgufLayer) -> None:
    """Make [heads * (key + value), rank] from `attn_k_b`, [heads, rank, key], and `attn_v_b`, [heads, value, rank]."""
    if "attn_k_b.weight" not in layer or "attn_v_b.weight" not in layer:
        return
    keys = undo.require_rank(layer.pop("attn_k_b.weight"), 3)
    values = layer.pop("attn_v_b.weight")
    if "attn_kv_b.weight" not in layer:  # some converters write both forms
        by_head = lazy.cat([lazy.transpose(keys), values], 1)
        layer["attn_kv_b.weight"] = lazy.flatten(by_head, 0)


def _key_head_dim(model: GgufModel) -> Any:
    """The size of a key head, with its rotated and its unrotated part together."""
    stated = model.get("attention.key_length_mla") or model.get("attention.key_length")
    return stated or model.shape("attn_q_b.weight", "attn_q.weight")[0] // model.heads


def _value_head_dim(model: GgufModel) -> Any:
    stated = model.get("attention.value_length_mla") or model.get("attention.value_length")
    return stated or model.shape("attn_output.weight")[-1] // model.heads


def _kv_heads(model: GgufModel) -> int:
    """Every query head has a key-value head of its own, whatever the file says of the absorbed form."""
    model.used.add("attention.head_count_kv")
    return model.heads


def _latent_rope(model: GgufModel) -> rope.Rope:
    return rope.add_mscale(model, rope.frequencies(model), stored_share=0.1)


_LATENT_FIELDS = {
    "num_key_value_heads": _kv_heads,
    "head_dim": UNSET,
    "qk_rope_head_dim": required("rope.dimension_count"),
    "qk_nope_head_dim": lambda model: _key_head_dim(model) - model["rope.dimension_count"],
    "v_head_dim": _value_head_dim,
    "rope_parameters": _latent_rope,
}
_LATENT_STEPS = (*undo.SEPARATE_MATRICES, _join_kv_b)

# DeepSeek V2 and V3


def _deepseek_type(model: GgufModel) -> str:
    """V3 routes by sigmoids, and has a bias for them. GLM-4.7-Flash computes as it does."""
    is_v3 = model.has("exp_probs_b.bias")
    expected_gating = SIGMOID if is_v3 else SOFTMAX
    gating = model.get("expert_gating_func")
    if gating and gating != expected_gating:
        raise ValueError(f"transformers' model cannot apply its expert_gating_func = {gating}")
    return "deepseek_v3" if is_v3 else "deepseek_v2"


def _deepseek_topk_method(model: GgufModel) -> str:
    return "group_limited_greedy" if model.get("expert_group_count", 1) > 1 else "greedy"


# Sparse attention, in which an indexer picks the keys to attend to

_GLM_5_2_CONTEXT = 1 << 20
_INDEXER_NAMES = {
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}


def _indexer_types(model: GgufModel) -> list[str]:
    """Until GLM-5.2, which llama.cpp knows by its longer context, every layer had an indexer of its own."""
    default = True if model["context_length"] < _GLM_5_2_CONTEXT else None
    return ["full" if has_own else "shared" for has_own in model.by_layer("attention.indexer.types", default)]


def _sparse_attention_family(model_type: str, **fields: Any) -> Family:
    return Family(
        config={"model_type": model_type, **_LATENT_FIELDS, "layer_types": UNSET, **fields},
        steps=_LATENT_STEPS,
        layer_names=_INDEXER_NAMES,
        prediction_stack="model.layers",
        fixed_settings=SIGMOID_ROUTER,
    )


# Others

_KIMI_LINEAR_ATTENTION = {
    **under("self_attn", ssm_a="A_log", ssm_beta="b_proj", ssm_norm="o_norm"),
    **under("self_attn", ssm_conv1d_q="q_conv1d", ssm_conv1d_k="k_conv1d", ssm_conv1d_v="v_conv1d"),
    **under("self_attn", ssm_f_a="f_a_proj", ssm_f_b="f_b_proj", ssm_g_a="g_a_proj", ssm_g_b="g_b_proj"),
    "ssm_dt.bias": "self_attn.dt_bias",
}


def _mistral4_rope(model: GgufModel) -> rope.Rope:
    return {
        **_latent_rope(model),
        "llama_4_scaling_beta": model.get("attention.temperature_scale", 0.1),
        "partial_rotary_factor": rope.rotary_factor(model["rope.dimension_count"], _key_head_dim(model)),
    }


def _name_mistral4_class(config: Any, config_classes: Any) -> Any:
    """Name Mistral 4's class, which transformers' auto classes do not know. Its GGUF may be a deepseek2 too."""
    if config.model_type == "mistral4":
        config.architectures = ["Mistral4ForCausalLM"]
    return config


def _hyper_connection(stored_prefix: str, prefix: str) -> dict[str, str]:
    return {f"{stored_prefix}_{part}.weight": f"{prefix}_{part}" for part in ("base", "fn", "scale")}


_HYPER_CONNECTIONS = _hyper_connection("hc_attn", "hc_attn") | _hyper_connection("hc_ffn", "hc_ffn")


def _compressor(stored_prefix: str, module: str) -> dict[str, str]:
    return {
        f"{stored_prefix}_ape.weight": f"{module}.ape",
        f"{stored_prefix}_norm": f"{module}.norm",
        f"{stored_prefix}_gate": f"{module}.wgate",
        f"{stored_prefix}_kv": f"{module}.wkv",
    }


FAMILIES = {
    "deepseek2": Family(
        config={"model_type": _deepseek_type, **_LATENT_FIELDS, "topk_method": _deepseek_topk_method},
        steps=_LATENT_STEPS,
        prediction_stack="model.layers",
        text_only_config=_name_mistral4_class,
    ),
    "deepseek32": _sparse_attention_family("deepseek_v32"),
    "glm-dsa": _sparse_attention_family("glm_moe_dsa", indexer_types=_indexer_types),
    "mistral4": Family(
        config={"model_type": "mistral4", **_LATENT_FIELDS, "rope_parameters": _mistral4_rope},
        steps=(*undo.FUSED_EXPERTS, _join_kv_b),
        layer_names=fused_experts("mlp.experts"),
        text_only_config=_name_mistral4_class,
    ),
    "minicpm3": Family(config={"model_type": "minicpm3", **_LATENT_FIELDS}, steps=_LATENT_STEPS),
    "kimi-linear": Family(
        config={
            "model_type": "kimi_linear",
            **_LATENT_FIELDS,
            "layer_types": getters.layer_kinds("ssm_a", having="linear_attention", lacking=FULL),
            "linear_head_dim": required("kda.head_dim"),
            "linear_num_heads": getters.rows("ssm_beta.weight"),
            "norm_topk_prob": setting("expert_weights_norm", True),
        },
        steps=(*_LATENT_STEPS, *undo.MAMBA),
        layer_names={
            **_KIMI_LINEAR_ATTENTION,
            **MIXTRAL_EXPERTS,
            **mlp("block_sparse_moe.shared_experts", "_shexp"),
            "exp_probs_b.bias": "block_sparse_moe.gate.e_score_correction_bias",
        },
        fixed_settings=SIGMOID_ROUTER,
    ),
    "glm5-next": Family(
        config=None,
        steps=(*_LATENT_STEPS, *undo.MAMBA),
        layer_names={
            **_KIMI_LINEAR_ATTENTION,
            **_INDEXER_NAMES,
            **_HYPER_CONNECTIONS,
            "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
            "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
        },
        prediction_stack="model.layers",
        wrapper=Wrapper("glm5_next", "Glm5NextForConditionalGeneration"),
    ),
    "deepseek4": Family(
        config=None,
        layer_names={
            "attn_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            **under("attn", attn_q_a="wq_a", attn_q_b="wq_b", attn_q_a_norm="q_norm", attn_kv="wkv"),
            **under("attn", attn_kv_a_norm="kv_norm", attn_output_a="wo_a", attn_output_b="wo_b"),
            "attn_sinks.weight": "attn.attn_sink",
            **_compressor("attn_compressor", "attn.compressor"),
            **_compressor("indexer_compressor", "attn.indexer.compressor"),
            "indexer.proj": "attn.indexer.weights_proj",
            "indexer.attn_q_b": "attn.indexer.wq_b",
            **numbered_mlp("ffn.experts", "_exps"),
            **numbered_mlp("ffn.shared_experts", "_shexp"),
            "ffn_gate_inp": "ffn.gate",
            "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
            "exp_probs_b.bias": "ffn.gate.bias",
            **_HYPER_CONNECTIONS,
        },
        top_names={
            "token_embd": "embed",
            "output_norm": "norm",
            "output": "head",
            **_hyper_connection("output_hc", "hc_head"),
        },
        stacks={"blk": "layers"},
    ),
}
