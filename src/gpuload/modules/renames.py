"""transformers holds some models under other names, or in other forms, than it saves them. Its own table says how."""

import sys
from collections.abc import Collection, Mapping

from torch import nn

from gpuload.lazy import LazyTensor

# What gpuload's expert layouts do too, and what changes no value.
_HARMLESS = ("MergeModulelist", "Concatenate", "Force16BytesAlignment", "_IdentityOp")
# The commonest renamings, for a module that only wraps or imitates a transformers model.
_SEGMENTS = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}


def in_memory_names(
    module: nn.Module, stored: Mapping[str, LazyTensor], keys: Collection[str]
) -> tuple[dict[str, str], set[str]]:
    """The module's name for each stored tensor, and the tensors whose values transformers would rearrange."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        respelled = {name: ".".join(_SEGMENTS.get(part, part) for part in name.split(".")) for name in stored}
        return {name: new if new in keys and name not in keys else name for name, new in respelled.items()}, set()
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if not hasattr(rule, "operations")]
    # A transposition that checks dimensions happens only where shapes differ, and that is reported anyway.
    rearranging = [
        rule
        for rule in rules
        for step in getattr(rule, "operations", ())
        if type(step).__name__ not in _HARMLESS and not getattr(step, "check_dims", False)
    ]

    def renamed(name: str) -> str:
        for rule in renamings:
            name = rule.rename_source_key(name)[0]
        return name

    def is_rearranged(name: str) -> bool:
        spellings = (renamed(spelling) for spelling in (name, *(piece.name for piece in stored[name].pieces[:1])))
        return any(rule.rename_source_key(spelling)[1] for spelling in spellings for rule in rearranging)

    names = {name: renamed(name) for name in sorted(stored)}  # in order, as some rules remember what they have seen
    names |= {name: name for name, new in names.items() if name in keys and new not in keys}
    return names, {name for name in stored if rearranging and is_rearranged(name)}
