"""What a tensor's name says: its layer, its expert and its role."""

from typing import NamedTuple


class ParsedName(NamedTuple):
    layer: int | None
    expert: int | None
    role: str


_SEGMENTS = {
    "embedding": "embed_tokens token_embd position_embd tok_embeddings wte wpe embed_in embeddings word_embeddings "
    "position_embeddings token_type_embeddings embed_positions token_embedding position_embedding",
    "output": "lm_head embed_out",
    "attention": "self_attn self_attention attention attn SelfAttention cross_attn encoder_attn",
    "attention.q": "q_proj q_a_proj q_b_proj attn_q attn_q_a attn_q_b wq query to_q",
    "attention.k": "k_proj attn_k attn_k_b wk key to_k",
    "attention.v": "v_proj attn_v attn_v_b wv value to_v",
    "attention.qkv": "qkv qkv_proj attn_qkv query_key_value c_attn Wqkv wqkv W_pack in_proj_weight in_proj_bias",
    "attention.o": "o_proj attn_output to_out",
    "ffn": "mlp ffn feed_forward block_sparse_moe experts shared_expert shared_experts exp_probs_b DenseReluDense",
    "ffn.gate": "gate_proj w1 ffn_gate ffn_gate_exps ffn_gate_shexp",
    "ffn.up": "up_proj w3 v1 ffn_up ffn_up_exps ffn_up_shexp dense_h_to_4h c_fc fc1",
    "ffn.gate_up": "gate_up_proj gate_up_proj_bias ffn_gate_up_exps",
    "ffn.down": "down_proj down_proj_bias w2 ffn_down ffn_down_exps ffn_down_shexp dense_4h_to_h fc2",
    "ffn.router": "router shared_expert_gate ffn_gate_inp ffn_gate_inp_shexp",
}
_ROLES = {segment: role for role, segments in _SEGMENTS.items() for segment in segments.split()}
# Segments whose meaning depends on the module around them.
_WITHIN = {
    "attention": dict.fromkeys(("dense", "c_proj", "out_proj", "wo", "o", "proj"), "attention.o")
    | {letter: f"attention.{letter}" for letter in "qkv"},
    "ffn": {"gate": "ffn.router", "c_proj": "ffn.down", "wo": "ffn.down"},
}
_LAYER_LISTS = {"layers", "layer", "blk", "blocks", "block", "h", "transformer_blocks"}
_EXPERT_LISTS = {"experts", "ffn_gate", "ffn_up", "ffn_down"}


def _is_norm(segment: str) -> bool:
    words = segment.lower().split("_")
    return segment != "norm_attn_norm" and any(w == "ln" or w.rstrip("0123456789").endswith("norm") for w in words)


def parse_name(name: str) -> ParsedName:
    """Read a Hugging Face, llama.cpp or Meta tensor name. `layer` and `expert` are None where it has none."""
    layer = expert = None
    role, previous = "output" if name.rpartition(".")[0] == "output" else "other", ""
    for segment in name.split("."):
        if segment.isascii() and segment.isdigit() and len(segment) < 10:
            if previous in _LAYER_LISTS and layer is None:
                layer = int(segment)
            elif previous in _EXPERT_LISTS:
                expert = int(segment)
        elif _is_norm(segment):
            role = "norm"
        elif found := _WITHIN.get(role, {}).get(segment) or _ROLES.get(segment):
            role = found
        elif role == "other" and segment.startswith(("attn_", "ffn_")):
            role = "attention" if segment.startswith("attn_") else "ffn"
        previous = segment
    return ParsedName(layer, expert, role)
