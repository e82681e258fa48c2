"""Mamba, and the hybrids that mix attention with state-space layers or convolutions."""

from typing import Any

from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.families.dense import GRANITE
from gpuload.layout.llama_cpp.families.experts import GRANITE_MOE
from gpuload.layout.llama_cpp.family import SIGMOID, SOFTMAX, TOP, Family, mlp, under
from gpuload.layout.llama_cpp.fields import ROUTER, UNSET, columns, key, required
from gpuload.layout.llama_cpp.model import Block, Model


def _mamba_names(prefix: str) -> dict[str, str]:
    names = under(prefix, ssm_in="in_proj", ssm_conv1d="conv1d", ssm_x="x_proj", ssm_dt="dt_proj", ssm_out="out_proj")
    return names | under(prefix, ssm_a="A_log", ssm_d="D", ssm_norm="norm")


def _mamba2_names(prefix: str) -> dict[str, str]:
    return _mamba_names(prefix) | {"ssm_dt.bias": f"{prefix}.dt_bias"}


def _nemotron_pattern(model: Model) -> str:
    letters = {"ssm_a": "M", "attn_output.weight": "*", ROUTER: "E"}
    return "".join(next((letters[name] for name in letters if name in block), "-") for block in model.layers)


def _periodic(tensor: str, which: int) -> fields.Source:
    """Jamba places a kind of layer by an offset (0) and a period (1)."""

    def number(model: Model) -> int:
        places = [place for place, found in enumerate(model.where(tensor)) if found] or [0]
        period = places[1] - places[0] if len(places) > 1 else len(model.layers)
        return (places[0], period)[which]

    return number


def _lfm_layers(model: Model) -> list[str]:
    pairs = zip(model.where("shortconv.conv.weight"), fields.sliding_layers()(model), strict=True)
    return ["conv" if is_convolution else kind for is_convolution, kind in pairs]


def _granite_positions(model: Model) -> str:
    """llama.cpp borrows this key to say whether the model rotates at all."""
    return "rope" if model.get("rope.scaling.finetuned", True) else "nope"


def _join_shared_mlp(block: Block) -> None:
    """With no experts, the MLP that they would share is stored as the layer's own."""
    for projection in "gate", "up", "down":
        undo.renamed(f"ffn_{projection}", f"ffn_{projection}_shexp")(block)
    undo.joined("ffn_gate_up_shexp", "ffn_gate_shexp", "ffn_up_shexp")(block)


def _lfm(model_type: str, names: dict[str, str], top: dict[str, str], **config: Any) -> Family:
    shared = {
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
        **mlp("feed_forward", "", "w1", "w3", "w2"),
        **mlp("feed_forward.experts", "_exps", "w1", "w3", "w2"),
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }
    return Family(
        {"model_type": model_type, "layer_types": _lfm_layers, **config},
        shared | names,
        (*undo.REGROUP, undo.depthwise_kernels),
        TOP | top,
        built_in=SIGMOID,
    )


_BACKBONE_TOP = under("backbone", token_embd="embeddings", output_norm="norm_f") | {"output": "lm_head"}
_BACKBONE = {"blk": "backbone.layers"}
_NO_ATTENTION = {"head_dim": UNSET, "use_bias": fields.has("ssm_in.bias")}
_LFM2_NAMES = under("self_attn", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm", attn_output="out_proj")
_LFM2_TOP = {"token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"}
_NEMOTRON_H = Family(
    {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": _nemotron_pattern,
        "intermediate_size": columns("ffn_down.weight"),
        "use_bias": fields.has("ssm_in.bias"),
        "moe_latent_size": fields.optional("moe_latent_size"),
        "expand": UNSET,
    },
    {
        "attn_norm": "norm",
        **_mamba2_names("mixer"),
        **under("mixer", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj"),
        **mlp("mixer"),
        **mlp("mixer.experts", "_exps"),
        **mlp("mixer.shared_experts", "_shexp"),
        **under("mixer", ffn_gate_inp="gate", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    },
    (*undo.LLAMA, *undo.MAMBA2),
    _BACKBONE_TOP,
    _BACKBONE,
    built_in=SIGMOID,
    harmless=("rope.dimension_count", "rope.freq_base"),  # it does not rotate
)

FAMILIES = {
    "mamba": Family(
        {
            "model_type": lambda model: "falcon_mamba" if model.get("ssm.dt_b_c_rms") else "mamba",
            "intermediate_size": required("ssm.inner_size"),
            **_NO_ATTENTION,
        },
        _mamba_names("mixer") | {"attn_norm": "norm"},
        undo.MAMBA,
        _BACKBONE_TOP,
        _BACKBONE,
    ),
    "mamba2": Family(
        {
            "model_type": "mamba2",
            **_NO_ATTENTION,
            "num_heads": required("ssm.time_step_rank"),
            "head_dim": fields.SHARED_FIELDS["mamba_head_dim"],
            "time_step_rank": UNSET,
        },
        _mamba2_names("mixer") | {"attn_norm": "norm"},
        undo.MAMBA2,
        _BACKBONE_TOP,
        _BACKBONE,
    ),
    "jamba": Family(
        {
            "model_type": "jamba",
            "attn_layer_offset": _periodic("attn_output.weight", 0),
            "attn_layer_period": _periodic("attn_output.weight", 1),
            "expert_layer_offset": _periodic(ROUTER, 0),
            "expert_layer_period": _periodic(ROUTER, 1),
            "num_experts": lambda model: fields.expert_count(model) or 1,
        },
        _mamba_names("mamba")
        | under("mamba", ssm_b_norm="b_layernorm", ssm_c_norm="c_layernorm", ssm_dt_norm="dt_layernorm")
        | mlp("feed_forward")
        | mlp("feed_forward.experts", "_exps")
        | {"ffn_gate_inp": "feed_forward.router", "ffn_norm": "pre_ff_layernorm"},
        (*undo.REGROUP, *undo.MAMBA),
        TOP | {"output_norm": "model.final_layernorm"},
        built_in=SOFTMAX,
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "granitehybrid": Family(
        {
            "model_type": "granitemoehybrid",
            "layer_types": fields.kinds("ssm_a", "mamba", "attention"),
            "position_embedding_type": _granite_positions,
            "shared_intermediate_size": columns("ffn_down_shexp.weight", "ffn_down.weight"),
            **GRANITE,
        },
        _mamba2_names("mamba")
        | GRANITE_MOE
        | under("shared_mlp", ffn_gate_up_shexp="input_linear", ffn_down_shexp="output_linear"),
        (*undo.FUSED_EXPERTS, undo.unzip_qk, _join_shared_mlp, *undo.MAMBA2),
        built_in=SOFTMAX,
    ),
    "lfm2": _lfm("lfm2", _LFM2_NAMES, _LFM2_TOP, block_auto_adjust_ff_dim=False),  # the stored width is final
    "lfm2moe": _lfm(
        "lfm2_moe",
        _LFM2_NAMES,
        _LFM2_TOP,
        norm_topk_prob=key("expert_weights_norm", True),
        use_expert_bias=fields.has("exp_probs_b.bias"),
    ),
    "lfm3": _lfm(
        "lfm3",
        {"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"},
        _LFM2_TOP,
        rope_parameters=rope.global_and_local,
        use_sandwich_norm=fields.has("post_ffw_norm.weight"),
        use_attention_gate=fields.has("attn_gate.weight"),
    ),
}
