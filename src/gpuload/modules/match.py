"""Which of a checkpoint's tensors goes where in a module, and all that does not fit. Nothing is written."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload.checkpoint import Source
from gpuload.errors import CheckpointError, listing, printable
from gpuload.lazy import Lazy
from gpuload.modules import ties
from gpuload.modules.conventions import Conventions, Conversion
from gpuload.modules.destinations import require_fillable
from gpuload.modules.opening import OpenSource, convert_source, open_for_module
from gpuload.modules.slots import Slot, slots_by_key, slots_of, unsaved_paths
from gpuload.modules.state_dicts import StateDict
from gpuload.modules.unexpected import find_unexpected, scale_conflicts
from gpuload.runtime.devices import DTYPES

_LONGEST_PREFIX = 200  # characters; it bounds the work that a name full of dots can cause
_NEVER_SAVED = "is on meta and never saved; build the module under accelerate.init_empty_weights()"


class Assignment(NamedTuple):
    """What one slot is to be filled with. Its `key` may be "model.norm.weight", and its `stored_name` "norm.weight"."""

    key: str
    stored_name: str
    tensor: Lazy


@dataclass
class Match:
    """Which stored tensor is to fill each of a module's slots, and all that is left over or wrong.

    If a file holds "weight" and "gain", its match with an `nn.Linear` assigns the first to the slot of the weight, and
    has `missing=["bias"]` and `unexpected=["gain"]`. A "weight" of another shape would add a line to `conflicts`.
    """

    module: nn.Module
    conventions: Conventions
    source: OpenSource
    stored: Conversion
    slots: list[Slot]
    assignments: dict[Slot, Assignment] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)  # keys
    resized: list[str] = field(default_factory=list)  # the missing keys that are stored, but in another shape
    unexpected: list[str] = field(default_factory=list)  # stored names
    conflicts: list[str] = field(default_factory=list)  # problems that are errors even with strict=False

    def check(self, missing: Sequence[str] = (), unexpected: Sequence[str] = (), advice: str = "") -> None:
        """Raise if there are conflicts, or if any missing or unexpected keys are given.

        `advice` is a way past those keys. It is left out if there are conflicts too, which it would not settle.
        """
        problems = list(self.conflicts)
        unsaved = unsaved_paths(self.slots)
        problems += [f"{key} {_NEVER_SAVED}" if key in unsaved else f"missing: {key}" for key in missing]
        problems += [f"unexpected: {name}" for name in unexpected]
        if not problems:
            return
        kind = type(self.module).__name__
        heading = f"{self.source.where} does not fit {kind}, which is untouched; check the configuration"
        if advice and not self.conflicts:
            heading += f", or {advice}"
        raise CheckpointError("\n  ".join(map(printable, [heading, *problems])))

    def loaded_names(self) -> set[str]:
        """What the module and the checkpoint call each tensor that is to be loaded."""
        names = set()
        for assignment in self.assignments.values():
            names.update([assignment.key, assignment.stored_name])
        return names

    def are_in_unloaded_children(self, names: Collection[str]) -> bool:
        """Whether the names are all in children of which nothing is loaded, such as a head. Others change the model."""
        loaded_children = {_child(name) for name in self.loaded_names()}
        return bool(loaded_children) and not any(_child(name) in loaded_children for name in names)


def _child(name: str) -> str:
    """The child of the module that holds a tensor, or "" for the module itself."""
    child, dot, _ = name.partition(".")
    return child if dot else ""


def match_source(
    module: nn.Module,
    conventions: Conventions,
    source: Source | StateDict | OpenSource,
    options: Mapping[str, Any],
    resize: bool = False,
) -> Match:
    """Match a source to a module. Mismatches are collected, for `Match.check` to raise together.

    Args:
        module: It is not changed.
        conventions: The module's.
        source: What `load_into` takes, or a source that is open already.
        options: Those of `gpuload.open`.
        resize: Whether a tensor that is stored in another shape counts as missing, rather than as a conflict.
    """
    slots, keys_without_slots = slots_of(module)
    require_fillable(slots)
    shapes = {key: slot.tensor.shape for key, slot in slots_by_key(slots).items()}
    opened = source if isinstance(source, OpenSource) else open_for_module(source, shapes, options)
    stored = convert_source(opened, shapes, conventions)
    names = names_by_key(stored.tensors, shapes)

    @functools.cache
    def differ(first_key: str, second_key: str) -> bool:
        if first_key not in names or second_key not in names:
            return False
        first = stored.tensors[names[first_key]]
        second = stored.tensors[names[second_key]]
        return not ties.have_same_values(first, second, opened.read)

    slots = ties.with_declared_ties(slots, conventions.ties, differ)
    match = Match(module, conventions, opened, stored, slots, conflicts=list(opened.conflicts))
    for slot in slots:
        stored_keys = [key for key in slot.keys if key in names]
        if stored_keys:
            key, *tied_keys = stored_keys
            _assign(match, slot, key, names[key], resize)
            for tied_key in tied_keys:
                if differ(key, tied_key):
                    match.conflicts.append(_tie_conflict(stored, names[key], names[tied_key]))
        is_needed = opened.adapter_keys is None or any(key in opened.adapter_keys for key in slot.keys)
        if is_needed and slot not in match.assignments:
            match.missing += _missing_keys(slot)
    match.missing += keys_without_slots

    used = set(names.values())
    unexpected = find_unexpected(stored.tensors, used, slots, conventions.ignored_names, opened.read)
    match.conflicts += scale_conflicts(unexpected, stored, used)
    # The parts of a tensor that was split have one stored name.
    match.unexpected = list(dict.fromkeys(stored.stored_names[name] for name in unexpected))
    return match


def _assign(match: Match, slot: Slot, key: str, name: str, resize: bool) -> None:
    """Note that the tensor of this name is to fill the slot, and whatever is wrong with that."""
    stored = match.stored
    assignment = Assignment(key, stored.stored_names[name], stored.tensors[name])
    if name in stored.errors:
        match.conflicts.append(f"form: {stored.errors[name]}")
    elif resize and assignment.tensor.shape != slot.tensor.shape:
        match.resized += slot.keys
        return
    else:
        match.conflicts += _mismatches(assignment, slot.tensor)
    match.assignments[slot] = assignment


def _tie_conflict(stored: Conversion, first: str, second: str) -> str:
    names = stored.stored_names
    cause = f"{names[first]} and {names[second]} differ in the checkpoint but are one tensor in the module"
    return f"tie: {cause}; untie them, or leave one out with Checkpoint.select"


def _missing_keys(slot: Slot) -> list[str]:
    """What to report if nothing fills the slot."""
    if slot.tensor.is_meta:
        return slot.keys or slot.paths
    # torch, too, lets a checkpoint do without BatchNorm's counter.
    return [key for key in slot.keys if not key.endswith("num_batches_tracked")]


def _mismatches(assignment: Assignment, held: torch.Tensor) -> Iterator[str]:
    """What is wrong with a stored tensor's shape or dtype, given the tensor that the module holds."""
    name = assignment.stored_name
    stored = assignment.tensor
    if stored.shape != held.shape:
        yield f"shape: {name} is {list(stored.shape)} in the checkpoint and {list(held.shape)} in the module"
        return
    stored_dtype = DTYPES.get(stored.format, torch.float32)  # quantized formats decode to floats
    if stored_dtype != held.dtype and not (stored.stored_as.castable and _may_cast(stored_dtype, held.dtype)):
        yield f"dtype: {name} is {stored.format} in the checkpoint and {held.dtype} in the module"


def _may_cast(stored: torch.dtype, held: torch.dtype) -> bool:
    """Whether values may be cast between two dtypes that differ. Floats may be rounded, and nothing else may change."""
    if torch.float4_e2m1fn_x2 in (stored, held):  # torch cannot cast these pairs of values
        return False
    if stored.is_complex or held.is_complex:
        return stored.is_complex and held.is_complex
    if stored.is_floating_point or held.is_floating_point:
        return stored.is_floating_point and held.is_floating_point
    if torch.bool in (stored, held):
        return stored in (torch.bool, torch.uint8)  # older checkpoints hold masks as bytes
    return torch.iinfo(held).min <= torch.iinfo(stored).min and torch.iinfo(stored).max <= torch.iinfo(held).max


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
    free_names = {name for name in names if name not in exact}
    free_keys = {key for key in keys if key not in exact}
    matches = _matches_by_change(free_names, free_keys)

    scores = {}
    for change, found in matches.items():
        # A change that explains less than the exact names do is a coincidence, unless it is short and leaves nothing.
        leaves_nothing = len(found) == len(free_keys) == len(free_names)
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
