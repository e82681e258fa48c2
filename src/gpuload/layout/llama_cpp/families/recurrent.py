"""Mamba, and the hybrids that mix attention with state-space layers or convolutions."""

from typing import Any

from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.families.dense import GRANITE_FIELDS
from gpuload.layout.llama_cpp.families.experts import GRANITE_EXPERTS
from gpuload.layout.llama_cpp.family import (
    SIGMOID_ROUTER,
    SOFTMAX_ROUTER,
    TOP_NAMES,
    Family,
    attention,
    mlp,
    numbered_mlp,
    under,
)
from gpuload.layout.llama_cpp.getters import ROUTER, UNSET, Getter, columns, has, required, setting
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel

# Mamba

_BACKBONE_TOP_NAMES = under("backbone", token_embd="embeddings", output_norm="norm_f") | {"output": "lm_head"}
_BACKBONE_STACKS = {"blk": "backbone.layers"}


def _mamba_names(module: str) -> dict[str, str]:
    return {
        **under(module, ssm_in="in_proj", ssm_conv1d="conv1d", ssm_x="x_proj", ssm_dt="dt_proj", ssm_out="out_proj"),
        **under(module, ssm_a="A_log", ssm_d="D", ssm_norm="norm"),
    }


def _mamba2_names(module: str) -> dict[str, str]:
    return _mamba_names(module) | {"ssm_dt.bias": f"{module}.dt_bias"}


# Jamba places attention, and experts, in every layer whose number is `offset` modulo `period`.


def _offset(tensor: str) -> Getter:
    return lambda model: min(model.layers_with(tensor), default=0)


def _period(tensor: str) -> Getter:
    def get(model: GgufModel) -> int:
        numbers = model.layers_with(tensor)
        return numbers[1] - numbers[0] if len(numbers) > 1 else len(model.layers)

    return get


# Nemotron-H


def _nemotron_letter(layer: GgufLayer) -> str:
    """Each layer is just one thing: Mamba, attention, experts or an MLP."""
    if "ssm_a" in layer:
        return "M"
    if "attn_output.weight" in layer:
        return "*"
    if ROUTER in layer:
        return "E"
    return "-"


_NEMOTRON_H = Family(
    config={
        "model_type": "nemotron_h",
        "hybrid_override_pattern": lambda model: "".join(map(_nemotron_letter, model.layers)),
        "intermediate_size": columns("ffn_down.weight"),
        "use_bias": has("ssm_in.bias"),
        "moe_latent_size": getters.optional("moe_latent_size"),
        "expand": UNSET,
    },
    steps=(*undo.LLAMA, *undo.MAMBA2),
    layer_names={
        "attn_norm": "norm",
        **_mamba2_names("mixer"),
        **attention("mixer"),
        **mlp("mixer"),
        **mlp("mixer.experts", "_exps"),
        **mlp("mixer.shared_experts", "_shexp"),
        **under("mixer", ffn_gate_inp="gate", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    },
    top_names=_BACKBONE_TOP_NAMES,
    stacks=_BACKBONE_STACKS,
    fixed_settings=SIGMOID_ROUTER,
    harmless_settings=("rope.dimension_count", "rope.freq_base"),  # it does not rotate
)

# Granite


def _granite_positions(model: GgufModel) -> str:
    """llama.cpp borrows `rope.scaling.finetuned` to say whether Granite rotates at all."""
    return "rope" if model.get("rope.scaling.finetuned", True) else "nope"


def _own_mlp_as_shared(layer: GgufLayer) -> None:
    """A Granite with no experts still calls its MLP shared, where llama.cpp stores it as the layer's own."""
    for stem in "ffn_gate", "ffn_up", "ffn_down":
        undo.rename(layer, stem, f"{stem}_shexp")


# LFM

_LFM_NAMES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    **numbered_mlp("feed_forward"),
    **numbered_mlp("feed_forward.experts", "_exps"),
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM2_NAMES = under("self_attn", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm", attn_output="out_proj")
_LFM3_NAMES = {"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"}


def _lfm_layer_types(model: GgufModel) -> list[str]:
    layer_types: list[str] = getters.sliding_layers()(model)
    for number in model.layers_with("shortconv.conv.weight"):
        layer_types[number] = "conv"
    return layer_types


def _lfm(model_type: str, layer_names: dict[str, str], **fields: Any) -> Family:
    return Family(
        config={"model_type": model_type, "layer_types": _lfm_layer_types, **fields},
        steps=(*undo.SEPARATE_MATRICES, undo.depthwise_kernels),
        layer_names=_LFM_NAMES | layer_names,
        # Its last norm has been stored under both names.
        top_names=TOP_NAMES | {"token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"},
        fixed_settings=SIGMOID_ROUTER,
    )


FAMILIES = {
    "mamba": Family(
        config={
            "model_type": lambda model: "falcon_mamba" if model.get("ssm.dt_b_c_rms") else "mamba",
            "intermediate_size": required("ssm.inner_size"),
            "use_bias": has("ssm_in.bias"),
            "head_dim": UNSET,
        },
        steps=undo.MAMBA,
        layer_names=_mamba_names("mixer") | {"attn_norm": "norm"},
        top_names=_BACKBONE_TOP_NAMES,
        stacks=_BACKBONE_STACKS,
    ),
    "mamba2": Family(
        config={
            "model_type": "mamba2",
            "use_bias": has("ssm_in.bias"),
            "num_heads": required("ssm.time_step_rank"),
            "head_dim": getters.ssm_head_dim,
            "time_step_rank": UNSET,
        },
        steps=undo.MAMBA2,
        layer_names=_mamba2_names("mixer") | {"attn_norm": "norm"},
        top_names=_BACKBONE_TOP_NAMES,
        stacks=_BACKBONE_STACKS,
    ),
    "jamba": Family(
        config={
            "model_type": "jamba",
            "attn_layer_offset": _offset("attn_output.weight"),
            "attn_layer_period": _period("attn_output.weight"),
            "expert_layer_offset": _offset(ROUTER),
            "expert_layer_period": _period(ROUTER),
            "num_experts": lambda model: getters.expert_count(model) or 1,
        },
        steps=(*undo.SEPARATE_MATRICES, *undo.MAMBA),
        layer_names={
            **_mamba_names("mamba"),
            **under("mamba", ssm_b_norm="b_layernorm", ssm_c_norm="c_layernorm", ssm_dt_norm="dt_layernorm"),
            **mlp("feed_forward"),
            **mlp("feed_forward.experts", "_exps"),
            "ffn_gate_inp": "feed_forward.router",
            "ffn_norm": "pre_ff_layernorm",
        },
        top_names=TOP_NAMES | {"output_norm": "model.final_layernorm"},
        fixed_settings=SOFTMAX_ROUTER,
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "granitehybrid": Family(
        config={
            "model_type": "granitemoehybrid",
            "layer_types": getters.layer_kinds("ssm_a", having="mamba", lacking="attention"),
            "position_embedding_type": _granite_positions,
            "shared_intermediate_size": columns("ffn_down_shexp.weight", "ffn_down.weight"),
            **GRANITE_FIELDS,
        },
        steps=(
            *undo.FUSED_EXPERTS,
            undo.unzip_qk,
            _own_mlp_as_shared,
            undo.join("ffn_gate_up_shexp", "ffn_gate_shexp", "ffn_up_shexp"),
            *undo.MAMBA2,
        ),
        layer_names={
            **_mamba2_names("mamba"),
            **GRANITE_EXPERTS,
            **under("shared_mlp", ffn_gate_up_shexp="input_linear", ffn_down_shexp="output_linear"),
        },
        fixed_settings=SOFTMAX_ROUTER,
    ),
    "lfm2": _lfm("lfm2", _LFM2_NAMES, block_auto_adjust_ff_dim=False),  # the stored width is final
    "lfm2moe": _lfm(
        "lfm2_moe",
        _LFM2_NAMES,
        norm_topk_prob=setting("expert_weights_norm", True),
        use_expert_bias=has("exp_probs_b.bias"),
    ),
    "lfm3": _lfm(
        "lfm3",
        _LFM3_NAMES,
        rope_parameters=rope.full_and_sliding,
        use_sandwich_norm=has("post_ffw_norm.weight"),
        use_attention_gate=has("attn_gate.weight"),
    ),
}
