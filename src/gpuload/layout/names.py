"""Renaming: by a function, and from three other families' names to Llama's."""

import re
from collections.abc import Callable, Mapping

from gpuload import lazy
from gpuload.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

_FOUR_H = {r"dense_h_to_4h": "up_proj", r"dense_4h_to_h": "down_proj"}
_LLAMA_STYLE = {
    "falcon": {
        r"transformer\.h": "model.layers",
        r"transformer\.word_embeddings": "model.embed_tokens",
        r"transformer\.ln_f": "model.norm",
        r"self_attention\.dense": "self_attn.o_proj",
        r"self_attention": "self_attn",
        r"ln_attn": "input_layernorm",
        r"ln_mlp": "post_attention_layernorm",
        **_FOUR_H,
    },
    "gpt_neox": {
        r"gpt_neox\.layers": "model.layers",
        r"gpt_neox\.embed_in": "model.embed_tokens",
        r"gpt_neox\.final_layer_norm": "model.norm",
        r"embed_out": "lm_head",
        r"attention\.dense": "self_attn.o_proj",
        r"attention": "self_attn",
        **_FOUR_H,
    },
    "dbrx": {
        r"transformer\.blocks": "model.layers",
        r"transformer\.wte": "model.embed_tokens",
        r"transformer\.norm_f": "model.norm",
        r"norm_attn_norm\.attn\.Wqkv": "self_attn.query_key_value",
        r"norm_attn_norm\.attn\.out_proj": "self_attn.o_proj",
        r"norm_attn_norm\.norm_1": "input_layernorm",
        r"norm_attn_norm\.norm_2": "post_attention_layernorm",
        r"ffn\.router\.layer": "block_sparse_moe.gate",
        r"ffn\.experts\.mlp\.w1": "block_sparse_moe.experts.gate_proj.weight",
        r"ffn\.experts\.mlp\.v1": "block_sparse_moe.experts.up_proj.weight",
        r"ffn\.experts\.mlp\.w2": "block_sparse_moe.experts.down_proj.weight",
    },
}
_MODEL_TYPE_ALIASES = {"gptneox": "gpt_neox", "RefinedWeb": "falcon", "RefinedWebModel": "falcon"}


def renamed(tensors: Mapping[str, LazyTensor], function: Callable[[str], str]) -> Tensors:
    sources: dict[str, str] = {}
    for name in tensors:
        new = function(name)
        if not isinstance(new, str):
            raise TypeError(f"renaming {name!r} gave {new!r}, not a string; to drop tensors, use select()")
        if sources.setdefault(new, name) != name:
            raise lazy.blame(tensors[name], f"'{sources[new]}' and '{name}' would both be named '{new}'")
    return {new: tensors[name] for new, name in sources.items()}


def in_llama_style(tensors: Tensors, model_type: str) -> Tensors:
    table = _LLAMA_STYLE.get(_MODEL_TYPE_ALIASES.get(model_type, model_type), {})

    def new_name(name: str) -> str:
        for pattern, replacement in table.items():
            name = re.sub(rf"(?<![^.]){pattern}(?![^.])", replacement, name)
        return name

    result = renamed(tensors, new_name)
    if model_type == "dbrx":
        for name, tensor in result.items():
            layer, is_expert, projection = name.partition("block_sparse_moe.experts.")
            if is_expert:
                experts = _unflattened(tensor, result.get(f"{layer}block_sparse_moe.gate.weight"))
                result[name] = lazy.transpose(experts) if projection.startswith("down") else experts
    return result


def _unflattened(flat: LazyTensor, router: LazyTensor | None) -> LazyTensor:
    """DBRX's [E*I, H] as [E, I, H]. Its router has a row for each expert."""
    count = router.shape[0] if router and router.shape else 0
    if not count or len(flat.shape) != 2 or 0 in flat.shape or flat.shape[0] % count:
        raise lazy.blame(flat, "its rows do not divide among its router's experts; load all shards, or use names='hf'")
    rows = flat.shape[0] // count
    return lazy.stack([lazy.narrow(flat, 0, e * rows, (e + 1) * rows) for e in range(count)])
