"""A module's slots, and which of a checkpoint's names belongs to each of their keys."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload.errors import CheckpointError, listing

_LONGEST_PREFIX = 200  # characters; it bounds the work that a name full of dots can cause


class Owner(NamedTuple):
    """A module, and the attribute in which it holds a parameter or buffer."""

    module: nn.Module
    attribute: str

    def get(self) -> Any:
        return getattr(self.module, self.attribute)

    def set(self, tensor: torch.Tensor) -> None:
        """Not by `setattr`, which puts a parameter on meta while any thread is within `init_empty_weights`."""
        is_parameter = self.attribute in self.module._parameters
        table: Any = self.module._parameters if is_parameter else self.module._buffers
        table[self.attribute] = tensor


@dataclass(eq=False)
class Slot:
    """One parameter or buffer. A tied one has several owners, paths and keys."""

    tensor: torch.Tensor
    owners: list[Owner] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # the dotted attributes that lead to it
    keys: list[str] = field(default_factory=list)  # in the state dict; a buffer that is not saved has none

    def replace(self, tensor: torch.Tensor) -> None:
        """Give every owner this tensor, which ties them."""
        for owner in self.owners:
            owner.set(tensor)
        self.tensor = tensor


def slots_of(module: nn.Module) -> tuple[list[Slot], list[str]]:
    """The module's slots, and the keys of its state dict that belong to none, such as those of extra state."""
    state_dict = module.state_dict(keep_vars=True)  # first, as FSDP puts its shards back for it
    by_identity: dict[int, Slot] = {}
    for prefix, submodule in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*submodule._parameters.items(), *submodule._buffers.items()):
            if tensor is None:
                continue
            slot = by_identity.setdefault(id(tensor), Slot(tensor))
            slot.owners.append(Owner(submodule, attribute))
            slot.paths.append(f"{prefix}.{attribute}" if prefix else attribute)

    other_keys = []
    for key, value in state_dict.items():
        if id(value) in by_identity:
            by_identity[id(value)].keys.append(key)
        else:
            other_keys.append(key)
    return list(by_identity.values()), other_keys


def slots_by_key(slots: Iterable[Slot]) -> dict[str, Slot]:
    by_key = {}
    for slot in slots:
        for key in slot.keys:
            by_key[key] = slot
    return by_key


def unsaved_paths(slots: Iterable[Slot]) -> set[str]:
    """The paths of the buffers that the module computes, and leaves out of its state dict."""
    paths: set[str] = set()
    for slot in slots:
        if not slot.keys:
            paths.update(slot.paths)
    return paths


def with_declared_ties(module: nn.Module, slots: list[Slot], differ: Callable[[str, str], bool]) -> list[Slot]:
    """The slots, with the ties that a transformers model declares made as transformers makes them.

    An empty model's are merged, and any for which the checkpoint has two values are parted. `differ` tells whether what
    is stored for two keys differs. The module is not changed until its slots are filled.
    """
    by_key = slots_by_key(slots)
    merged = set()
    parted = []
    for copy_key, original_key in getattr(module, "all_tied_weights_keys", {}).items():
        copy = by_key.get(copy_key)
        original = by_key.get(original_key)
        if copy is None or original is None or copy.tensor.shape != original.tensor.shape:
            continue
        if differ(original_key, copy_key):
            if copy is original and _can_part(original, copy_key):
                parted.append(_part(original, copy_key))
        elif copy is not original and copy.tensor.is_meta:
            original.owners += copy.owners
            original.paths += copy.paths
            original.keys += copy.keys
            by_key |= dict.fromkeys(copy.keys, original)
            merged.add(copy)
    return [slot for slot in slots if slot not in merged] + parted


def _can_part(slot: Slot, key: str) -> bool:
    """Not if it is one submodule under two names, or a tensor that something else manages."""
    if key not in slot.paths or type(slot.tensor) is not nn.Parameter:
        return False
    return slot.owners.count(slot.owners[slot.paths.index(key)]) == 1


def _part(slot: Slot, key: str) -> Slot:
    """Move a key of a tied slot to a new slot."""
    index = slot.paths.index(key)
    slot.keys.remove(key)
    parameter = nn.Parameter(torch.empty_like(slot.tensor), slot.tensor.requires_grad)
    return Slot(parameter, [slot.owners.pop(index)], [slot.paths.pop(index)], [key])


def forget_broken_ties(module: nn.Module, slots: Iterable[Slot]) -> None:
    """A copy that is stored with other values is not tied, and must not be left out when the model is saved."""
    ties = vars(module).get("all_tied_weights_keys", {})
    by_key = slots_by_key(slots)
    for copy, original in list(ties.items()):
        if by_key.get(copy) is not by_key.get(original):
            del ties[copy]


class _PrefixChange(NamedTuple):
    """What is done to a checkpoint's names to make them the module's keys."""

    verb: str  # "adding" or "dropping"
    prefix: str  # with its last dot

    @property
    def depth(self) -> int:
        return self.prefix.count(".")


def names_by_key(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The checkpoint's name for each key that has one. One prefix may be added or dropped, if one fits best."""
    exact = {name: name for name in names if name in keys}
    spare_names = {name for name in names if name not in exact}
    free_keys = {key for key in keys if key not in exact}
    matches = _matches_by_change(spare_names, free_keys)

    scores = {}
    for change, found in matches.items():
        # A change that explains less than the exact names do is a coincidence, unless it is short and leaves nothing.
        leaves_nothing = len(found) == len(free_keys) == len(spare_names)
        if len(found) > len(exact) or (change.depth == 1 and leaves_nothing):
            scores[change] = len(found), -change.depth  # the most matches win, and then the shortest prefix
    if not scores:
        return exact

    top_score = max(scores.values())
    best = sorted(change for change, score in scores.items() if score == top_score)
    if len(best) > 1:
        options = listing(f"{change.verb} '{change.prefix}'" for change in best)
        raise CheckpointError(f"the names fit equally well after {options}; choose with Checkpoint.select and .rename")
    return exact | matches[best[0]]


def _matches_by_change(names: Collection[str], keys: Collection[str]) -> dict[_PrefixChange, dict[str, str]]:
    """For each change of prefix that matches anything, the name that it gives each key."""
    matches: dict[_PrefixChange, dict[str, str]] = defaultdict(dict)
    for key in keys:
        for prefix, rest in _splits(key):
            if rest in names:
                matches[_PrefixChange("adding", prefix)][key] = rest
    for name in names:
        for prefix, rest in _splits(name):
            if rest in keys:
                matches[_PrefixChange("dropping", prefix)][rest] = name
    return matches


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as a prefix, with its dot, and a rest."""
    for dot in re.finditer(r"\.", name[:_LONGEST_PREFIX]):
        yield name[: dot.end()], name[dot.end() :]
