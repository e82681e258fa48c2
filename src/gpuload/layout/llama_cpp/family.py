"""The record of one GGUF architecture, and the names that most of them share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuload.layout.llama_cpp import undo

Names = Mapping[str, str]  # llama.cpp's stem, or its whole name, to Hugging Face's


def under(prefix: str, **names: str) -> dict[str, str]:
    return {stem: f"{prefix}.{name}" for stem, name in names.items()}


def mlp(
    prefix: str, suffix: str = "", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    return under(prefix, **{f"ffn_gate{suffix}": gate, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down})


def fused_experts(prefix: str) -> dict[str, str]:
    return {"ffn_gate_up_exps.weight": f"{prefix}.gate_up_proj", "ffn_down_exps.weight": f"{prefix}.down_proj"}


TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
BARE_TOP = {"token_embd": "embed_tokens", "output_norm": "norm"}  # of a model that is saved with no head
SHARED_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **under("self_attn", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj"),
    **under("self_attn", attn_q_norm="q_norm", attn_k_norm="k_norm", attn_gate="gate_proj"),
    **under("self_attn", attn_q_a="q_a_proj", attn_q_a_norm="q_a_layernorm", attn_q_b="q_b_proj"),
    **under("self_attn", attn_kv_a_mqa="kv_a_proj_with_mqa", attn_kv_a_norm="kv_a_layernorm", attn_kv_b="kv_b_proj"),
    **mlp("mlp"),
    **mlp("mlp.experts", "_exps"),
    **mlp("mlp.shared_experts", "_shexp"),
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "nextn.eh_proj": "eh_proj",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.shared_head_norm": "shared_head.norm",
}
# Groups of exceptions that several families make.
FOUR_NORMS = {"ffn_norm": "pre_feedforward_layernorm"}
MIXTRAL = mlp("block_sparse_moe.experts", "_exps", "w1", "w3", "w2") | {"ffn_gate_inp": "block_sparse_moe.gate"}
ONE_SHARED_EXPERT = mlp("mlp.shared_expert", "_shexp")

LAYERS = {"blk": "model.layers"}
_NONE: Mapping[str, Any] = {}

SOFTMAX = {"expert_gating_func": 1}
SIGMOID = {"expert_gating_func": 2}


class Family(NamedTuple):
    """What llama.cpp's converter does to one architecture, and so how to undo it."""

    # Fields of its transformers configuration, where they are not as in `fields.SHARED_FIELDS`. Each is a value, or a
    # function of the `Model`. None if a GGUF does not record enough.
    config: Mapping[str, Any] | None
    names: Names = _NONE  # within a layer, where they are not as in SHARED_NAMES
    steps: tuple[undo.Step, ...] = undo.REGROUP  # made on each block, before its names are translated
    top: Names = TOP  # of the tensors outside layers
    stacks: Names = LAYERS  # the list of layers that each of llama.cpp's is
    # Where the checkpoint keeps the layer that predicts further tokens. Without this, such a layer is left out.
    prediction: str = ""
    built_in: Mapping[str, Any] = _NONE  # settings for which transformers' model has just this value
    harmless: tuple[str, ...] = ()  # settings that the converter writes, and that this model has no use for
