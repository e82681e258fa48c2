"""The fields of transformers' configurations that most families fill alike."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from gpuload.layout.llama_cpp.model import Model
from gpuload.layout.llama_cpp.rope import rope

Fields = dict[str, Any]
Source = Callable[[Model], Any]

UNSET = object()  # leaves a field at its class's default
# Models read these from a configuration whose class need not declare them.
_UNDECLARED = ("architectures", "head_dim", "is_causal", "global_head_dim", "num_global_key_value_heads")
_UNDECLARED += ("hybrid_override_pattern", "tie_word_embeddings", "decoder_start_token_id")


def key(name: str, default: Any = UNSET) -> Source:
    return lambda model: model.get(name, default)


def required(name: str) -> Source:
    return lambda model: model[name]


def optional(name: str) -> Source:
    """A setting that is off if it is absent or 0."""
    return lambda model: model.get(name) or None


def has(*tensors: str) -> Source:
    return lambda model: model.has(*tensors)


def rows(*tensors: str) -> Source:
    return lambda model: model.shape(*tensors)[0] if model.has(*tensors) else UNSET


def columns(*tensors: str) -> Source:
    return lambda model: model.shape(*tensors)[-1] if model.has(*tensors) else UNSET


def kinds(tensor: str, having: str, lacking: str) -> Source:
    """Each layer's kind, by whether it has a tensor."""
    return lambda model: [having if found else lacking for found in model.where(tensor)]


_WINDOW = optional("attention.sliding_window")


def sliding_layers(period: int = 0, full_first: bool = False, window: Source = _WINDOW) -> Source:
    """The last layer of each period sees everything, or else the first. With no period, all layers slide."""

    def layer_types(model: Model) -> list[str]:
        pattern = model.stored("attention.sliding_window_pattern", period)
        numbers = range(len(model.layers))
        if not window(model):
            slides = [False for _ in numbers]
        elif type(pattern) is list:
            slides = model.by_layer("attention.sliding_window_pattern")
        else:
            full_place = 0 if full_first else pattern - 1
            slides = [not pattern or number % pattern != full_place for number in numbers]
        return ["sliding_attention" if slide else "full_attention" for slide in slides]

    return layer_types


def _epsilon(usual: str, other: str) -> Source:
    """The converter picks the key by the field's spelling, though not for every architecture."""

    def epsilon(model: Model) -> float:
        fallback = model.get(other)
        return float(model[usual] if fallback is None else model.get(usual, fallback))

    return epsilon


def expert_count(model: Model) -> int:
    """A model with no router has none, though the converter may write its class's default."""
    claimed = model.get("expert_count")
    routed = model.shape(ROUTER)[0] if model.has(ROUTER) else 0
    if routed and claimed != routed:
        raise ValueError(f"its metadata claims {claimed} experts, and its router has {routed}")
    return routed


def dense_layers(model: Model) -> list[int]:
    return [number for number, is_sparse in enumerate(model.where(ROUTER)) if not is_sparse]


def _shared_experts(model: Model) -> int:
    if not model.has("ffn_down_shexp.weight"):
        return 0
    return max(model.shape("ffn_down_shexp.weight")[-1] // model.shape(*_EXPERTS_DOWN)[-1], 1)


def token(name: str) -> Source:
    def token_id(model: Model) -> int | None:
        number = model.metadata.get(f"tokenizer.ggml.{name}_token_id")
        return number if type(number) is int and 0 <= number < model.shape("token_embd.weight")[0] else None

    return token_id


def _rotating_layers(model: Model) -> Any:
    if "attention.rope_pattern" not in model.settings:
        return UNSET
    return [int(rotates) for rotates in model.by_layer("attention.rope_pattern")]


ROUTER = "ffn_gate_inp.weight"
_EPSILON = "attention.layer_norm_epsilon"
_RMS_EPSILON = "attention.layer_norm_rms_epsilon"
_EXPERTS_DOWN = ("ffn_down_exps.weight", "ffn_down.0.weight")
_ATTENTION_BIASES = ("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias")

# Every spelling of a field, and where its value comes from. A class is given those that it has.
_BY_SPELLINGS: dict[str, Source] = {
    "vocab_size": lambda model: model.shape("token_embd.weight")[0],
    "tie_word_embeddings": lambda model: not model.has("output.weight"),
    "bos_token_id": token("bos"),
    "eos_token_id": token("eos"),
    "pad_token_id": token("padding"),
    "num_hidden_layers n_layer num_layers": lambda model: len(model.layers),
    "hidden_size n_embd d_model": required("embedding_length"),
    "intermediate_size n_inner d_ff": required("feed_forward_length"),
    "max_position_embeddings": key("context_length"),
    "rms_norm_eps norm_eps": _epsilon(_RMS_EPSILON, _EPSILON),
    "layer_norm_eps layer_norm_epsilon norm_epsilon": _epsilon(_EPSILON, _RMS_EPSILON),
    "mlp_bias": has("ffn_up.bias"),
    "final_logit_softcapping": optional("final_logit_softcapping"),
    "logit_scale logits_scaling output_multiplier": key("logit_scale"),
    "embedding_multiplier": key("embedding_scale"),
    "residual_multiplier": key("residual_scale"),
    "num_nextn_predict_layers": lambda model: 0,
    # Attention
    "num_attention_heads n_head num_heads": lambda model: model.heads,
    "num_key_value_heads": lambda model: model.get("attention.head_count_kv") or model.heads,
    "head_dim d_kv": lambda model: model.head_dim,
    "attention_bias qkv_bias use_qkv_bias use_bias": has(*_ATTENTION_BIASES),
    "attention_out_bias": has("attn_output.bias"),
    "use_qk_norm qk_layernorm": has("attn_q_norm.weight"),
    "attention_multiplier": key("attention.scale"),
    "attn_logit_softcapping": optional("attn_logit_softcapping"),
    "clip_qkv": optional("attention.clamp_kqv"),
    "is_causal": lambda model: UNSET if model.get("attention.causal", True) else False,
    "sliding_window": _WINDOW,
    "use_sliding_window": lambda model: bool(model.get("attention.sliding_window")),
    "layer_types": sliding_layers(),
    "rope_parameters": rope,
    "no_rope_layers": _rotating_layers,
    "num_kv_shared_layers": key("attention.shared_kv_layers", 0),
    "q_lora_rank": optional("attention.q_lora_rank"),
    "kv_lora_rank": required("attention.kv_lora_rank"),
    "index_n_heads": required("attention.indexer.head_count"),
    "index_head_dim": required("attention.indexer.key_length"),
    "index_topk index_topk_blocks": required("attention.indexer.top_k"),
    # Experts
    "num_experts num_local_experts n_routed_experts moe_num_experts": expert_count,
    "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk": lambda model: (
        model["expert_used_count"] if model.has(ROUTER) else model.get("expert_used_count", UNSET)
    ),
    "moe_intermediate_size": columns(*_EXPERTS_DOWN),
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": columns(
        "ffn_down_shexp.weight"
    ),
    "n_shared_experts num_shared_experts moe_num_shared_experts": _shared_experts,
    "first_k_dense_replace num_dense_layers": lambda model: len(dense_layers(model)),
    "mlp_only_layers": dense_layers,
    "mlp_layer_types": kinds(ROUTER, "sparse", "dense"),
    "n_group num_expert_group": lambda model: model.get("expert_group_count") or 1,
    "topk_group": lambda model: model.get("expert_group_used_count") or 1,
    "norm_topk_prob": key("expert_weights_norm", False),
    "routed_scaling_factor router_scaling_factor moe_routed_scaling_factor route_scale": lambda model: float(
        model.get("expert_weights_scale") or 1
    ),
    # State-space layers and convolutions
    "conv_kernel mamba_d_conv linear_conv_kernel_dim": required("ssm.conv_kernel"),
    "state_size ssm_state_size mamba_d_state linear_key_head_dim": required("ssm.state_size"),
    "n_groups mamba_n_groups linear_num_key_heads": required("ssm.group_count"),
    "time_step_rank mamba_dt_rank mamba_n_heads mamba_num_heads linear_num_value_heads": required("ssm.time_step_rank"),
    "mamba_d_head mamba_head_dim linear_value_head_dim": lambda model: (
        model["ssm.inner_size"] // model["ssm.time_step_rank"]
    ),
    "expand mamba_expand": lambda model: model["ssm.inner_size"] // model["embedding_length"],
    "use_conv_bias mamba_conv_bias": has("ssm_conv1d.bias"),
    "mamba_proj_bias": has("ssm_in.bias"),
    "conv_L_cache": required("shortconv.l_cache"),
    "conv_bias": has("shortconv.conv.bias"),
}
SHARED_FIELDS = {field: source for spellings, source in _BY_SPELLINGS.items() for field in spellings.split()}


def value_of(source: Any, model: Model) -> Any:
    return source(model) if callable(source) else source


def fields_of(model: Model, config: Mapping[str, Any], declared: Collection[str]) -> Fields:
    """The arguments of a configuration class that declares these fields. `config` is the family's."""
    fields = {}
    for field, source in {**SHARED_FIELDS, **config}.items():
        if field in declared or field in _UNDECLARED:
            fields[field] = value_of(source, model)
    return {field: value for field, value in fields.items() if value is not UNSET}
