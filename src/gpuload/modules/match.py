"""The places in a module that hold tensors, and which stored tensor belongs in each."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from gpuload.errors import CheckpointError, listing
from gpuload.layout.quantized import is_activation_part, is_scaled
from gpuload.lazy import LazyTensor

_COMPUTED = re.compile(r"\b(masked_bias|causal_mask|inv_freq|position_ids)$")
_MASK = re.compile(r"(attn|attention)\.bias$")


@dataclass(eq=False)
class Slot:
    """One parameter or buffer. A tied one has several names and owners."""

    tensor: torch.Tensor
    paths: list[str] = field(default_factory=list)
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # in the state dict; a buffer that is not saved has none

    def replace(self, tensor: torch.Tensor) -> None:
        for owner, attribute in self.owners:
            setattr(owner, attribute, tensor)
        self.tensor = tensor


def slots_of(module: nn.Module) -> tuple[list[Slot], list[str]]:
    """Also the state dict's keys that are no parameter or buffer, and so cannot be filled."""
    slots: dict[int, Slot] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                slot = slots.setdefault(id(tensor), Slot(tensor))
                slot.paths.append(f"{prefix}.{attribute}" if prefix else attribute)
                slot.owners.append((owner, attribute))
    unfillable: list[str] = []
    for key, value in module.state_dict(keep_vars=True).items():
        (slots[id(value)].keys if id(value) in slots else unfillable).append(key)
    return list(slots.values()), unfillable


def with_declared_ties(module: nn.Module, slots: list[Slot], differ: Callable[[str, str], bool]) -> list[Slot]:
    """`init_empty_weights` unties a transformers model, which still says what to tie, unless stored values differ."""
    by_key = {key: slot for slot in slots for key in slot.keys}
    for copy, original in getattr(module, "all_tied_weights_keys", {}).items():
        lost, kept = by_key.get(copy), by_key.get(original)
        if not (lost and kept and lost is not kept and lost.tensor.is_meta):
            continue
        if lost.tensor.shape == kept.tensor.shape and not differ(copy, original):
            kept.paths, kept.owners, kept.keys = (
                kept.paths + lost.paths,
                kept.owners + lost.owners,
                kept.keys + lost.keys,
            )
            by_key |= dict.fromkeys(lost.keys, kept)
            slots = [slot for slot in slots if slot is not lost]
    return slots


def matched(names: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    """Module key to stored name, from stored name to spelling. One prefix may be added or dropped, if one fits best."""
    found = {new: name for name, new in names.items() if new in keys}
    others = {new: name for name, new in names.items() if new not in keys}
    free = {key for key in keys if key not in found}

    pairs: dict[tuple[str, str], dict[str, str]] = {}
    for key in free:
        first, _, rest = key.partition(".")
        if rest in others:
            pairs.setdefault(("adding", first), {})[key] = others[rest]
    for new, name in others.items():
        first, _, rest = new.partition(".")
        if rest in free:
            pairs.setdefault(("dropping", first), {})[rest] = name
    ranked = Counter({change: len(fitted) for change, fitted in pairs.items()}).most_common()
    # A prefix that explains less than the plain names do, and not all the rest, is a coincidence.
    least = min(len(found) + 1, max(len(free), len(others)))
    best = [change for change, count in ranked if count == ranked[0][1] and count >= least]
    if len(best) > 1:
        options = listing(f"{verb} '{prefix}.'" for verb, prefix in sorted(best))
        raise CheckpointError(f"the names fit equally well after {options}; choose with Checkpoint.select and .rename")
    return found | (pairs[best[0]] if best else {})


def unexpected(
    module: nn.Module, stored: Mapping[str, LazyTensor], used: Collection[str], slots: list[Slot]
) -> list[str]:
    """Stored tensors that nothing takes, less those that the module computes or declares that it has no use for."""
    unsaved = {path for slot in slots if not slot.keys for path in slot.paths}
    declared = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    quantized = any(is_scaled(tensor) for tensor in stored.values())

    def ignorable(name: str) -> bool:
        return bool(
            name in unsaved
            or _COMPUTED.search(name)
            or (_MASK.search(name) and len(stored[name].shape) == 4)
            or (quantized and is_activation_part(name))
            or any(re.search(pattern, name) for pattern in declared)
        )

    return [name for name in stored if name not in used and not ignorable(name)]
