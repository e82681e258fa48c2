"""The fields of transformers' configurations that most families fill alike."""

from collections.abc import Collection, Mapping
from typing import Any

from gpuload.layout.llama_cpp import getters, rope
from gpuload.layout.llama_cpp.getters import ROUTER, UNSET, Getter, columns, has, optional, required, setting
from gpuload.layout.llama_cpp.model import Model

Fields = dict[str, Any]

_EPSILON = "attention.layer_norm_epsilon"
_RMS_EPSILON = "attention.layer_norm_rms_epsilon"

# Models read these from their configuration even if its class does not declare them.
_UNDECLARED = (
    "architectures",
    "decoder_start_token_id",
    "global_head_dim",
    "head_dim",
    "hybrid_override_pattern",
    "is_causal",
    "num_global_key_value_heads",
    "tie_word_embeddings",
)


def _no_rope_layers(model: Model) -> Any:
    return getters.rotating_layers(model) if "attention.rope_pattern" in model.settings else UNSET


def _routed_scaling_factor(model: Model) -> float:
    return float(model.get("expert_weights_scale") or 1)


# Each key lists the spellings that different classes have for one field. A class is given those that it declares.
_BY_SPELLINGS: dict[str, Getter] = {
    # Tokens
    "vocab_size": getters.vocab_size,
    "tie_word_embeddings": lambda model: not model.has("output.weight"),
    "bos_token_id": getters.token_id("bos"),
    "eos_token_id": getters.token_id("eos"),
    "pad_token_id": getters.token_id("padding"),
    # Sizes, norms and scales
    "num_hidden_layers n_layer num_layers": lambda model: len(model.layers),
    "hidden_size n_embd d_model": required("embedding_length"),
    "intermediate_size n_inner d_ff": required("feed_forward_length"),
    "max_position_embeddings": setting("context_length"),
    "rms_norm_eps norm_eps": getters.epsilon(_RMS_EPSILON, _EPSILON),
    "layer_norm_eps layer_norm_epsilon norm_epsilon": getters.epsilon(_EPSILON, _RMS_EPSILON),
    "mlp_bias": has("ffn_up.bias"),
    "final_logit_softcapping": optional("final_logit_softcapping"),
    "logit_scale logits_scaling output_multiplier": setting("logit_scale"),
    "embedding_multiplier": setting("embedding_scale"),
    "residual_multiplier": setting("residual_scale"),
    "num_nextn_predict_layers": lambda model: 0,  # transformers does not build them
    # Attention
    "num_attention_heads n_head num_heads": lambda model: model.heads,
    "num_key_value_heads": lambda model: model.get("attention.head_count_kv") or model.heads,
    "head_dim d_kv": lambda model: model.head_dim,
    "attention_bias qkv_bias use_qkv_bias use_bias": has("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias"),
    "attention_out_bias": has("attn_output.bias"),
    "use_qk_norm qk_layernorm": has("attn_q_norm.weight"),
    "attention_multiplier": setting("attention.scale"),
    "attn_logit_softcapping": optional("attn_logit_softcapping"),
    "clip_qkv": optional("attention.clamp_kqv"),
    "is_causal": lambda model: False if getters.is_bidirectional(model) else UNSET,
    "sliding_window": getters.sliding_window,
    "use_sliding_window": lambda model: getters.sliding_window(model) is not None,
    "layer_types": getters.sliding_layers(),
    "rope_parameters": rope.whole_heads,
    "no_rope_layers": _no_rope_layers,
    "num_kv_shared_layers": setting("attention.shared_kv_layers", 0),
    # Latent attention, and the indexer that makes it sparse
    "q_lora_rank": optional("attention.q_lora_rank"),
    "kv_lora_rank": required("attention.kv_lora_rank"),
    "index_n_heads": required("attention.indexer.head_count"),
    "index_head_dim": required("attention.indexer.key_length"),
    "index_topk index_topk_blocks": required("attention.indexer.top_k"),
    # Experts
    "num_experts num_local_experts n_routed_experts moe_num_experts": getters.expert_count,
    "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk": getters.experts_per_token,
    "moe_intermediate_size": getters.expert_width,
    "shared_expert_intermediate_size shared_intermediate_size": columns("ffn_down_shexp.weight"),
    "moe_shared_expert_intermediate_size": columns("ffn_down_shexp.weight"),
    "n_shared_experts num_shared_experts moe_num_shared_experts": getters.shared_expert_count,
    "first_k_dense_replace num_dense_layers": lambda model: len(getters.dense_layers(model)),
    "mlp_only_layers": getters.dense_layers,
    "mlp_layer_types": getters.layer_kinds(ROUTER, having="sparse", lacking="dense"),
    "n_group num_expert_group": lambda model: model.get("expert_group_count") or 1,
    "topk_group": lambda model: model.get("expert_group_used_count") or 1,
    "norm_topk_prob": setting("expert_weights_norm", False),
    "routed_scaling_factor router_scaling_factor moe_routed_scaling_factor route_scale": _routed_scaling_factor,
    # State-space layers and convolutions
    "conv_kernel mamba_d_conv linear_conv_kernel_dim": required("ssm.conv_kernel"),
    "state_size ssm_state_size mamba_d_state linear_key_head_dim": required("ssm.state_size"),
    "n_groups mamba_n_groups linear_num_key_heads": required("ssm.group_count"),
    "time_step_rank mamba_dt_rank mamba_n_heads mamba_num_heads linear_num_value_heads": required("ssm.time_step_rank"),
    "mamba_d_head mamba_head_dim linear_value_head_dim": getters.ssm_head_dim,
    "expand mamba_expand": lambda model: model["ssm.inner_size"] // model["embedding_length"],
    "use_conv_bias mamba_conv_bias": has("ssm_conv1d.bias"),
    "mamba_proj_bias": has("ssm_in.bias"),
    "conv_L_cache": required("shortconv.l_cache"),
    "conv_bias": has("shortconv.conv.bias"),
}

SHARED_FIELDS: dict[str, Getter] = {}
for _spellings, _getter in _BY_SPELLINGS.items():
    SHARED_FIELDS |= dict.fromkeys(_spellings.split(), _getter)


def value_of(entry: Any, model: Model) -> Any:
    """The value of an entry of `Family.config`, which is either a getter or the value itself."""
    return entry(model) if callable(entry) else entry


def fields_of(model: Model, family_config: Mapping[str, Any], declared: Collection[str]) -> Fields:
    """The arguments for a configuration class that declares these fields.

    No getter runs for a field that the class lacks. Its setting then stays unused, and `keys` judges it.
    """
    fields = {}
    for name, entry in {**SHARED_FIELDS, **family_config}.items():
        if name in declared or name in _UNDECLARED:
            value = value_of(entry, model)
            if value is not UNSET:
                fields[name] = value
    return fields
