"""What becomes of a setting that a configuration did not use: it is harmless, refused, or unknown."""

from gpuload.layout.llama_cpp.family import Family
from gpuload.layout.llama_cpp.model import Model, as_written

# The tensors say these too, and every tensor is checked against the model.
_SHAPES = """
    vocab_size context_length feed_forward_length embedding_length_out embedding_length_per_layer_input
    attention.head_count attention.key_length attention.value_length attention.key_length_mla
    attention.value_length_mla attention.value_length_swa attention.recurrent_layers full_attention_interval
    expert_feed_forward_length expert_shared_feed_forward_length expert_shared_count leading_dense_block_count
    interleave_moe_layer_step ssm.inner_size altup.num_inputs ssm.v_head_reordered
"""
# These concern pooling, images, sound, the padding of the vocabulary, or a scaling that is not switched on.
_OUTSIDE_THE_MODEL = """
    pooling_type n_deepstack_layers vocab_size_unpadded rope.dimension_sections rope.mrope_section mrope_sections
    rope.mrope_interleaved rope.scaling.finetuned rope.scaling.original_context_length rope.scaling.yarn_beta_fast
    rope.scaling.yarn_beta_slow image_token_id vision_start_token_id vision_end_token_id normalize_embeddings
"""
_HARMLESS = frozenset((_SHAPES + _OUTSIDE_THE_MODEL).split())
_HARMLESS_GROUPS = ("vision.", "audio.", "mm.", "classifier.", "dense_2_", "dense_3_")

# The value that changes nothing, where that is not only 0 or false.
_NEUTRAL = {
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
# llama.cpp's other settings, which change what a model computes.
_CHANGING = """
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
    ssm.dt_b_c_rms ssm.norm_epsilon realtime_delay_tokens
"""
_CHANGING_KEYS = frozenset(_CHANGING.split()) | _NEUTRAL.keys()
_CHANGING_GROUPS = ("attention.indexer.", "hyper_connection.", "kda.", "loop.", "adapters.", "activation.", "xielu.")


class UnappliedKeyError(Exception):
    """A setting changes what the model computes, and transformers has no place for it."""


def unknown_keys(model: Model, family: Family) -> list[str]:
    """Call it once the configuration is built. A known key that is neither applied nor harmless raises."""
    # A model with no field for key-value heads has one for each query head.
    built_in = {"attention.head_count_kv": model.settings.get("attention.head_count"), **family.built_in}
    unknown = []
    for key, stored in model.settings.items():
        is_harmless = key in _HARMLESS or key in family.harmless or key.startswith(_HARMLESS_GROUPS)
        if key in model.used or (is_harmless and key not in built_in):
            continue
        values = [as_written(item) for item in (stored if type(stored) is list else [stored])]
        if key in built_in:
            is_applied = all(value == built_in[key] for value in values)
        elif key in _CHANGING_KEYS or key.startswith(_CHANGING_GROUPS):
            is_applied = all(not value or value == _NEUTRAL.get(key) for value in values)
        else:
            unknown.append(key)
            continue
        if not is_applied:
            raise UnappliedKeyError(f"transformers' model cannot apply its {key} = {str(as_written(stored))[:60]}")
    return unknown
