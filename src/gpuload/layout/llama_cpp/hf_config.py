"""Fill in a transformers configuration from a GGUF, and account for every setting that no field has used."""

from collections.abc import Collection, Mapping
from typing import Any

from gpuload.layout.llama_cpp import getters, rope
from gpuload.layout.llama_cpp.family import Family
from gpuload.layout.llama_cpp.getters import ROUTER, UNSET, Getter, columns, has, optional, required, setting
from gpuload.layout.llama_cpp.metadata import as_list, as_written
from gpuload.layout.llama_cpp.model import GgufModel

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


def _no_rope_layers(model: GgufModel) -> Any:
    return getters.rotating_layers(model) if "attention.rope_pattern" in model.settings else UNSET


def _routed_scaling_factor(model: GgufModel) -> float:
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

_SHARED_FIELDS = {name: getter for spellings, getter in _BY_SPELLINGS.items() for name in spellings.split()}


def value_of(entry: Any, model: GgufModel) -> Any:
    """Evaluate an entry of `Family.config`, which is either a getter or the value itself."""
    return entry(model) if callable(entry) else entry


def fields_of(model: GgufModel, family_config: Mapping[str, Any], declared: Collection[str]) -> Fields:
    """Work out the arguments for a configuration class that declares these fields.

    No getter runs for a field that the class lacks. Its setting then stays unused, and `unknown_keys` judges it.
    """
    fields = {}
    for name, entry in {**_SHARED_FIELDS, **family_config}.items():
        if name in declared or name in _UNDECLARED:
            value = value_of(entry, model)
            if value is not UNSET:
                fields[name] = value
    return fields


# The settings that no field has used. Each is harmless, refused, or unknown. In the lists, an entry that ends in "*"
# stands for every key that starts with the rest.


# The tensors say these too, and every tensor is checked against the model.
_REPEAT_A_SHAPE = """
    vocab_size context_length feed_forward_length embedding_length_out embedding_length_per_layer_input
    attention.head_count attention.key_length attention.value_length attention.key_length_mla
    attention.value_length_mla attention.value_length_swa attention.recurrent_layers full_attention_interval
    expert_feed_forward_length expert_shared_feed_forward_length expert_shared_count leading_dense_block_count
    interleave_moe_layer_step ssm.inner_size altup.num_inputs ssm.v_head_reordered vocab_size_unpadded
    max_position_embeddings
"""
# These bear on training, or say what a runtime does with the model's output: pooling, classifying and sampling.
_AFTER_THE_MODEL = """
    pooling_type normalize_embeddings classifier.* dense_2_* dense_3_* classifier_free_guidance
    decision.type decision.labels decision.max_head_tokens decision.temperature.* altup.lr_multiplier
"""
# These change nothing for text.
_IMAGES_AND_SOUND = """
    vision.* audio.* mm.* n_deepstack_layers image_token_id vision_start_token_id vision_end_token_id
    rope.dimension_sections rope.mrope_section mrope_sections rope.mrope_interleaved rope.section_order
    mrope_interleaved image_token_index spatial_merge_size
"""
# These are used if RoPE is scaled, and mean nothing otherwise.
_DETAILS_OF_SCALING = """
    rope.scaling.finetuned rope.scaling.original_context_length rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow
    rope.scaling.yarn_truncate rope.scaling.beta_fast rope.scaling.beta_slow rope.scaling.mscale
    rope.scaling.mscale_all_dim
"""
_HARMLESS = (_REPEAT_A_SHAPE + _AFTER_THE_MODEL + _IMAGES_AND_SOUND + _DETAILS_OF_SCALING).split()

# These change what a model computes, unless they are 0 or false.
_CHANGING_UNLESS_ZERO = """
    attn_logit_softcapping final_logit_softcapping final_logit_sigmoid_capping router_logit_softcapping
    hidden_activation swiglu_clamp swiglu_clamp_exp swiglu_clamp_shexp use_parallel_residual swin_norm post_norm_epsilon
    rescale_every_n_layers skip_loop_final_norm moe_every_n_layers moe_latent_size experts_per_group hash_layer_count
    activation_sparsity_scale decoder_block_count norm_before_residual norm_before_fc deepstack_mapping
    attention.causal attention.max_alibi_bias attention.clamp_kqv attention.qk_clip
    attention.scale attention.output_scale attention.value_scale attention.temperature_length
    attention.temperature_scale attention.sliding_window attention.sliding_window_pattern attention.rope_pattern
    attention.layer_norm_epsilon attention.layer_norm_rms_epsilon attention.group_norm_epsilon attention.xsa_epsilon
    attention.q_lora_rank attention.kv_lora_rank attention.key_length_swa attention.shared_kv_layers
    attention.kv_source_layers attention.kv_source_map attention.compress_ratios attention.relative_buckets_count
    attention.log_scale_floor attention.log_scale_alpha expert_count expert_used_count expert_weights_norm
    expert_gating_func expert_group_scale rope.dimension_count rope.dimension_count_swa rope.freq_base
    rope.freq_base_swa rope.scaling.alpha rope.scaling.yarn_log_multiplier rope.scaling.yarn_attn_factor
    ssm.dt_b_c_rms ssm.norm_epsilon realtime_delay_tokens decision.block_count
    attention.indexer.* hyper_connection.* kda.* loop.* adapters.* activation.* xielu.*
"""
# These change it too, unless they are 0 or have the value that is given.
_NEUTRAL_VALUES = {
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "embedding_scale": 1,
    "residual_scale": 1,
    "logit_scale": 1,
    "num_loops": 1,
    "rope.scale_linear": 1,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
_CHANGING = [*_CHANGING_UNLESS_ZERO.split(), *_NEUTRAL_VALUES]

_LONGEST_QUOTE = 60  # characters of a value in an error


class UnappliedKeyError(Exception):
    """A setting changes what the model computes, and transformers has no place for it."""

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"transformers' model cannot apply its {key} = {str(value)[:_LONGEST_QUOTE]}")


def unknown_keys(model: GgufModel, family: Family) -> list[str]:
    """Return the settings that no field has used and that gpuload does not know.

    Raises:
        UnappliedKeyError: An unused setting is known to change what the model computes.
    """
    # A model with no field for key-value heads has one for each query head.
    fixed = {"attention.head_count_kv": model.settings.get("attention.head_count"), **family.fixed_settings}
    unknown = []
    for key, stored in model.settings.items():
        if key in model.used:
            continue
        written = as_written(stored)
        if key in fixed:
            if any(value != fixed[key] for value in as_list(written)):
                raise UnappliedKeyError(key, written)
        elif key in family.harmless_settings or _is_listed(key, _HARMLESS):
            continue
        elif _is_listed(key, _CHANGING):
            if any(value and value != _NEUTRAL_VALUES.get(key) for value in as_list(written)):
                raise UnappliedKeyError(key, written)
        else:
            unknown.append(key)
    return unknown


def _is_listed(key: str, entries: list[str]) -> bool:
    prefixes = tuple(entry.removesuffix("*") for entry in entries if entry.endswith("*"))
    return key in entries or key.startswith(prefixes)
