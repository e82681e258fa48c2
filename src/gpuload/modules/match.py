"""The places in a module that hold tensors, and which stored tensor belongs in each."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload.errors import CheckpointError, listing
from gpuload.layout.quantized import is_activation_part, is_scaled
from gpuload.lazy import LazyTensor

_COMPUTED = re.compile(r"\b(masked_bias|causal_mask|inv_freq|position_ids)$")
_MASK = re.compile(r"(attn|attention)\.bias$")
# Layers for speculative decoding: Qwen keeps them apart, and DeepSeek and GLM number them after the last layer.
_PREDICTION = re.compile(r"(model\.)?mtp\.|.*\blayers\.\d+\.(?=eh_proj\.weight$)")
_LONGEST_PREFIX = 200  # characters


@dataclass(eq=False)
class Slot:
    """One parameter or buffer. A tied one has several names and owners."""

    tensor: torch.Tensor
    paths: list[str] = field(default_factory=list)
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # in the state dict; a buffer that is not saved has none

    def replace(self, tensor: torch.Tensor) -> None:
        for owner, attribute in self.owners:
            assign(owner, attribute, tensor)
        self.tensor = tensor


def assign(owner: nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    """Not `setattr`, which puts a parameter on meta while any thread is within accelerate's `init_empty_weights`."""
    table: Any = owner._parameters if attribute in owner._parameters else owner._buffers
    table[attribute] = tensor


def slots_of(module: nn.Module) -> tuple[list[Slot], list[str]]:
    """Also the state dict's keys that are no parameter or buffer, and so cannot be filled."""
    state_dict = module.state_dict(keep_vars=True)  # first, as FSDP puts its shards back for it
    slots: dict[int, Slot] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                slot = slots.setdefault(id(tensor), Slot(tensor))
                slot.paths.append(f"{prefix}.{attribute}" if prefix else attribute)
                slot.owners.append((owner, attribute))
    unfillable: list[str] = []
    for key, value in state_dict.items():
        (slots[id(value)].keys if id(value) in slots else unfillable).append(key)
    return list(slots.values()), unfillable


def with_declared_ties(module: nn.Module, slots: list[Slot], differ: Callable[[str, str], bool]) -> list[Slot]:
    """An empty transformers model is untied, but says what to tie. That holds unless the stored values differ."""
    by_key = {key: slot for slot in slots for key in slot.keys}
    for copy, original in getattr(module, "all_tied_weights_keys", {}).items():
        lost = by_key.get(copy)
        kept = by_key.get(original)
        if not (lost and kept and lost is not kept and lost.tensor.is_meta):
            continue
        if lost.tensor.shape == kept.tensor.shape and not differ(original, copy):
            kept.paths += lost.paths
            kept.owners += lost.owners
            kept.keys += lost.keys
            by_key |= dict.fromkeys(lost.keys, kept)
            slots = [slot for slot in slots if slot is not lost]
    return slots


class _PrefixChange(NamedTuple):
    verb: str  # "adding" or "dropping"
    prefix: str


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as a prefix, with its dot, and a rest."""
    for dot in re.finditer(r"\.", name[:_LONGEST_PREFIX]):
        yield name[: dot.end()], name[dot.end() :]


def matched(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The name for each of the module's keys that has one. One prefix may be added or dropped, if one fits best."""
    found = {name: name for name in names if name in keys}
    spare = {name for name in names if name not in found}
    free = {key for key in keys if key not in found}

    pairs: dict[_PrefixChange, dict[str, str]] = defaultdict(dict)
    for key in free:
        for prefix, rest in _splits(key):
            if rest in spare:
                pairs[_PrefixChange("adding", prefix)][key] = rest
    for name in spare:
        for prefix, rest in _splits(name):
            if rest in free:
                pairs[_PrefixChange("dropping", prefix)][rest] = name

    ranks = {}
    for change, fitted in pairs.items():
        depth = change.prefix.count(".")
        # One that explains less than the plain names do is a coincidence, unless it is short and explains all else.
        if len(fitted) > len(found) or (depth == 1 and len(fitted) == len(free) == len(spare)):
            ranks[change] = len(fitted), -depth
    top = max(ranks.values(), default=None)
    best = sorted(change for change, rank in ranks.items() if rank == top)
    if len(best) > 1:
        options = listing(f"{change.verb} '{change.prefix}'" for change in best)
        raise CheckpointError(f"the names fit equally well after {options}; choose with Checkpoint.select and .rename")
    return found | (pairs[best[0]] if best else {})


def unexpected(
    module: nn.Module, stored: Mapping[str, LazyTensor], used: Collection[str], slots: list[Slot]
) -> list[str]:
    """Stored tensors that nothing takes, less those that the module computes or declares that it has no use for."""
    unsaved = {path for slot in slots if not slot.keys for path in slot.paths}
    declared = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    quantized = any(is_scaled(tensor) for tensor in stored.values())
    spare = [name for name in stored if name not in used]
    prediction_layers = tuple({match[0] for name in spare if (match := _PREDICTION.match(name))})
    if any(name.startswith(prediction_layers) for name in used):  # then its configuration may count one layer too many
        prediction_layers = ()

    def ignorable(name: str) -> bool:
        return bool(
            name in unsaved
            or _COMPUTED.search(name)
            or (_MASK.search(name) and len(stored[name].shape) == 4)
            or name.startswith(prediction_layers)
            or (quantized and is_activation_part(name))
            or any(re.search(pattern, name) for pattern in declared)
        )

    return [name for name in spare if not ignorable(name)]
