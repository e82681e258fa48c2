"""What llama.cpp's converter did to each architecture, as data: the names it gave, and the changes to undo."""

from typing import NamedTuple

from gpuload.layout.llama_cpp import undo

Names = dict[str, str]  # llama.cpp's stem, or stem and suffix, to Hugging Face's


class Architecture(NamedTuple):
    top: Names
    layers: str
    block: Names
    steps: tuple[undo.Step, ...] = ()
    # A tensor whose presence changes what other names mean.
    marked: tuple[str, Names] = ("", {})


def _under(prefix: str, **names: str) -> Names:
    return {stem: f"{prefix}.{name}" for stem, name in names.items()}


def _mlp(prefix: str, suffix: str = "", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Names:
    return _under(prefix, **{f"ffn_gate{suffix}": gate, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down})


_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_ATTENTION = _under("self_attn", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj")
_QK_NORMS = _under("self_attn", attn_q_norm="q_norm", attn_k_norm="k_norm")
_DENSE = _NORMS | _ATTENTION | _mlp("mlp")
_MOE = _DENSE | _mlp("mlp.experts", "_exps") | {"ffn_gate_inp": "mlp.gate"}
_MIXTRAL = _mlp("block_sparse_moe.experts", "_exps", "w1", "w3", "w2") | {"ffn_gate_inp": "block_sparse_moe.gate"}
_GEMMA = _DENSE | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_FOUR_H = _under("mlp", ffn_up="dense_h_to_4h", ffn_down="dense_4h_to_h")
_LATENT_ATTENTION = _under(
    "self_attn",
    attn_q_a="q_a_proj",
    attn_q_a_norm="q_a_layernorm",
    attn_q_b="q_b_proj",
    attn_kv_a_mqa="kv_a_proj_with_mqa",
    attn_kv_a_norm="kv_a_layernorm",
    attn_kv_b="kv_b_proj",
)


def _llama_like(block: Names, *steps: undo.Step) -> Architecture:
    return Architecture(_TOP, "model.layers", block, (undo.split_qkv, undo.regroup_experts, *steps))


ARCHITECTURES = {
    "llama": _llama_like(_DENSE | _MIXTRAL, undo.unzip_qk),
    "qwen2": _llama_like(_DENSE),
    "qwen3": _llama_like(_DENSE | _QK_NORMS),
    "qwen2moe": _llama_like(
        _MOE | _mlp("mlp.shared_expert", "_shexp") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
        undo.shared_gate_as_row,
    ),
    "qwen3moe": _llama_like(_MOE | _QK_NORMS),
    "olmoe": _llama_like(_MOE | _QK_NORMS),
    "gemma2": _llama_like(_GEMMA, undo.norms_minus_one),
    "gemma3": _llama_like(_GEMMA | _QK_NORMS, undo.norms_minus_one),
    "phi3": Architecture(
        _TOP,
        "model.layers",
        _NORMS
        | _under("self_attn", attn_qkv="qkv_proj", attn_output="o_proj")
        | _under("mlp", ffn_up="gate_up_proj", ffn_down="down_proj"),
    ),
    "deepseek2": _llama_like(
        _MOE
        | _LATENT_ATTENTION
        | _mlp("mlp.shared_experts", "_shexp")
        | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"},
        undo.join_kv_b,
    ),
    "gpt-oss": _llama_like(
        _ATTENTION
        | {
            "attn_norm": "input_layernorm",
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
            "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
            "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
            "ffn_down_exps.weight": "mlp.experts.down_proj",
            "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
        },
        undo.interleave_gate_up,
        undo.transposed("ffn_gate_up_exps", "ffn_down_exps"),
    ),
    "falcon": Architecture(
        _under("transformer", token_embd="word_embeddings", output_norm="ln_f") | {"output": "lm_head"},
        "transformer.h",
        _NORMS | _FOUR_H | _under("self_attention", attn_qkv="query_key_value", attn_output="dense"),
        (undo.qkv_by_head,),
        marked=("attn_norm_2.weight", {"attn_norm_2": "ln_attn", "attn_norm": "ln_mlp"}),
    ),
    "gptneox": Architecture(
        _under("gpt_neox", token_embd="embed_in", output_norm="final_layer_norm") | {"output": "embed_out"},
        "gpt_neox.layers",
        _NORMS | _FOUR_H | _under("attention", attn_qkv="query_key_value", attn_output="dense"),
        (undo.qkv_by_head,),
    ),
    "gpt2": Architecture(
        _under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f") | {"output": "lm_head"},
        "transformer.h",
        {"attn_norm": "ln_1", "ffn_norm": "ln_2"}
        | _under("attn", attn_qkv="c_attn", attn_output="c_proj")
        | _under("mlp", ffn_up="c_fc", ffn_down="c_proj"),
        (undo.transposed("attn_qkv", "attn_output", "ffn_up", "ffn_down"),),
    ),
    "dbrx": Architecture(
        _under("transformer", token_embd="wte", output_norm="norm_f") | {"output": "lm_head"},
        "transformer.blocks",
        _under(
            "norm_attn_norm",
            attn_norm="norm_1",
            attn_output_norm="norm_2",
            attn_qkv="attn.Wqkv",
            attn_output="attn.out_proj",
        )
        | _mlp("ffn.experts.mlp", "_exps.weight", "w1", "v1", "w2")
        | {"ffn_gate_inp": "ffn.router.layer"},
        (undo.transposed("ffn_down_exps"), undo.flatten_experts),
    ),
}
