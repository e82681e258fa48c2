"""What a tensor's name says: its layer, its expert and its role."""

from typing import NamedTuple


class ParsedName(NamedTuple):
    """What `parse_name` finds in a tensor's name.

    Attributes:
        layer: The number of its layer, or None if it is in no layer.
        expert: The number of its expert, or None if the name has none.
        role: What it does, such as "embedding", "attention.q", "ffn.up" or "norm". It is "other" if that is not known.
    """

    layer: int | None
    expert: int | None
    role: str


# For each role, the segments of a name that stand for it.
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
# Segments whose meaning depends on the role of the module around them.
_ROLES_WITHIN = {
    "attention": {
        "q": "attention.q",
        "k": "attention.k",
        "v": "attention.v",
        **dict.fromkeys(("o", "wo", "dense", "proj", "c_proj", "out_proj"), "attention.o"),
    },
    "ffn": {"gate": "ffn.router", "c_proj": "ffn.down", "wo": "ffn.down"},
}
# The segments that come before a layer's number, and before an expert's.
_LAYER_LISTS = {"layers", "layer", "blk", "blocks", "block", "h", "transformer_blocks"}
_EXPERT_LISTS = {"experts", "ffn_gate", "ffn_up", "ffn_down"}
_MOST_DIGITS = 9
_ROLES = {segment: role for role, segments in _SEGMENTS.items() for segment in segments.split()}


def parse_name(name: str) -> ParsedName:
    """Read the layer, the expert and the role from a tensor's name.

    Args:
        name: A name as Hugging Face, llama.cpp or Meta gives it.

    Example:
        >>> parse_name("model.layers.3.mlp.experts.7.up_proj.weight")
        ParsedName(layer=3, expert=7, role='ffn.up')
    """
    layer = None
    expert = None
    # "output" is the head only as a module of its own. Within a layer it means something else.
    role = "output" if name.rpartition(".")[0] == "output" else "other"
    previous = ""
    for segment in name.split("."):
        is_number = segment.isascii() and segment.isdigit() and len(segment) <= _MOST_DIGITS
        if not is_number:
            role = _role_after(role, segment)
        elif previous in _LAYER_LISTS and layer is None:
            layer = int(segment)
        elif previous in _EXPERT_LISTS:
            expert = int(segment)
        previous = segment
    return ParsedName(layer, expert, role)


def _role_after(role: str, segment: str) -> str:
    """Return the role of a name whose segments so far have `role`, once one more segment is read."""
    if _is_norm(segment):
        return "norm"
    known = _ROLES_WITHIN.get(role, {}).get(segment) or _ROLES.get(segment)
    if known:
        return known
    if role == "other" and segment.startswith("attn_"):
        return "attention"
    if role == "other" and segment.startswith("ffn_"):
        return "ffn"
    return role


def _is_norm(segment: str) -> bool:
    if segment == "norm_attn_norm":  # DBRX's module, which holds its attention too
        return False
    words = segment.lower().split("_")
    return any(word == "ln" or word.rstrip("0123456789").endswith("norm") for word in words)
