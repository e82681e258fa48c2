"""What becomes of a setting that the configuration did not use: it is harmless, refused, or unknown.

In the lists below, an entry that ends in "*" stands for every key that starts so.
"""

from typing import Any

from gpuload.layout.llama_cpp.family import Family
from gpuload.layout.llama_cpp.model import Model
from gpuload.layout.llama_cpp.settings import as_list, as_written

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


def unknown_keys(model: Model, family: Family) -> list[str]:
    """Judge the settings that no field has used, and return those that are unknown.

    Raises:
        UnappliedKeyError: One of them is known to change the model.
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
