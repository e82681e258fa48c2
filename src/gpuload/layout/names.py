"""Select tensors by patterns, and rename them: by a function, or from three other families' names to Llama's."""

import bisect
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Mapping

from gpuload import lazy
from gpuload.layout import Tensors
from gpuload.lazy import Lazy

Pattern = str | Callable[[str], object]

_BEFORE_WILDCARDS = re.compile(r"[^*?[]*")


class NameIndex:
    """A checkpoint's tensor names, indexed so that many patterns do not each have to try every name."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._names)

    def find(self, pattern: Pattern) -> list[str]:
        """Return the names that a whole name, a glob or a function picks. A pattern that picks none raises."""
        if callable(pattern):
            names = [name for name in self._names if pattern(name)]
            if not names:
                raise ValueError(f"the function {pattern!r} is true of no tensor's name")
            return names
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern is a string or a function, not {type(pattern).__name__}; unpack a list with *")
        names = self._find_glob(pattern)
        if not names:
            hint = "it must match a whole name, as '*.q_proj.*' does"
            raise ValueError(f"the pattern {pattern!r} matches no tensor; {hint}")
        return names

    def _find_glob(self, glob: str) -> list[str]:
        prefix = _BEFORE_WILDCARDS.findall(glob)[0]
        if prefix == glob:
            return [glob] if glob in self._names else []
        # Names with the same prefix are neighbours when sorted.
        start = bisect.bisect_left(self._sorted, prefix)
        stop = bisect.bisect_right(self._sorted, prefix, key=lambda name: name[: len(prefix)])
        matches = re.compile(fnmatch.translate(glob)).match
        # A name may itself hold a wildcard, such as "[".
        return [name for name in self._sorted[start:stop] if name == glob or matches(name)]


# Renaming


_MLP = {r"dense_h_to_4h": "up_proj", r"dense_4h_to_h": "down_proj"}
# For each model type, patterns for whole segments of a name, and what replaces them. They apply in this order.
_LLAMA_STYLE = {
    "falcon": {
        r"transformer\.h": "model.layers",
        r"transformer\.word_embeddings": "model.embed_tokens",
        r"transformer\.ln_f": "model.norm",
        r"self_attention\.dense": "self_attn.o_proj",
        r"self_attention": "self_attn",
        r"ln_attn": "input_layernorm",
        r"ln_mlp": "post_attention_layernorm",
        **_MLP,
    },
    "gpt_neox": {
        r"gpt_neox\.layers": "model.layers",
        r"gpt_neox\.embed_in": "model.embed_tokens",
        r"gpt_neox\.final_layer_norm": "model.norm",
        r"embed_out": "lm_head",
        r"attention\.dense": "self_attn.o_proj",
        r"attention": "self_attn",
        **_MLP,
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


def rename(tensors: Mapping[str, Lazy], function: Callable[[str], str]) -> Tensors:
    """Give each tensor the name `function(name)`. Two names that collide raise."""
    old_names: dict[str, str] = {}
    for old in tensors:
        new = function(old)
        if not isinstance(new, str):
            raise TypeError(f"renaming {old!r} gave {new!r}, not a string; to drop tensors, use select()")
        if new in old_names:
            raise lazy.tensor_error(tensors[old], f"'{old_names[new]}' and '{old}' would both be named '{new}'")
        old_names[new] = old
    return {new: tensors[old] for new, old in old_names.items()}


def rename_like_llama(tensors: Tensors, model_type: str) -> Tensors:
    """Give Falcon's, GPT-NeoX's or DBRX's tensors Llama's names. Any other model's tensors keep their names."""
    model_type = _MODEL_TYPE_ALIASES.get(model_type, model_type)
    replacements = _LLAMA_STYLE.get(model_type, {})

    def llama_name(name: str) -> str:
        for pattern, replacement in replacements.items():
            whole_segments = rf"(?<![^.]){pattern}(?![^.])"  # with a dot or nothing on each side
            name = re.sub(whole_segments, replacement, name)
        return name

    result = rename(tensors, llama_name)
    return _stack_dbrx_experts(result) if model_type == "dbrx" else result


def _stack_dbrx_experts(tensors: Tensors) -> Tensors:
    """DBRX stores each projection of all its experts as one [E * I, H], and down the same way round as up."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        layer, is_expert, projection = name.partition("block_sparse_moe.experts.")
        if not is_expert:
            continue
        router = tensors.get(f"{layer}block_sparse_moe.gate.weight")
        experts = _split_by_expert(tensor, router)
        result[name] = lazy.transpose(experts) if projection.startswith("down") else experts
    return result


def _split_by_expert(flat: Lazy, router: Lazy | None) -> Lazy:
    """Reshape [E * I, H] to [E, I, H], where E is the number of the router's rows."""
    count = router.shape[0] if router and router.shape else 0
    if not count or len(flat.shape) != 2 or 0 in flat.shape or flat.shape[0] % count:
        raise lazy.tensor_error(
            flat, "its rows do not divide among its router's experts; load all shards, or use names='hf'"
        )
    rows = flat.shape[0] // count
    return lazy.stack(lazy.split(flat, 0, [rows] * count))
