"""A checkpoint held against a module: which tensor goes where, and all that does not fit. Nothing is written."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload.checkpoint import Source
from gpuload.errors import CheckpointError, printable
from gpuload.lazy import Lazy
from gpuload.modules import spare, values
from gpuload.modules.destinations import require_fillable
from gpuload.modules.match import Slot, names_by_key, slots_by_key, slots_of, unsaved_paths, with_declared_ties
from gpuload.modules.sources import OpenSource, open_adapter, open_for
from gpuload.modules.state_dicts import StateDict
from gpuload.runtime.devices import DTYPES

_NEVER_SAVED = "is on meta and never saved; build the module under accelerate.init_empty_weights()"


class Assignment(NamedTuple):
    """What one slot is to be filled with."""

    key: str
    stored_name: str
    tensor: Lazy


@dataclass
class Fitting:
    """What `fit` found."""

    module: nn.Module
    source: OpenSource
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
        """Whether these belong to children of which nothing is loaded, such as a head. Others change the model."""
        loaded_children = {_child(name) for name in self.loaded_names()}
        return bool(loaded_children) and not any(_child(name) in loaded_children for name in names)


def _child(name: str) -> str:
    """The child of the module that holds a tensor, or "" for the module itself."""
    child, dot, _ = name.partition(".")
    return child if dot else ""


def fit(module: nn.Module, source: Source | StateDict, options: Mapping[str, Any], resize: bool = False) -> Fitting:
    """Match a source to a module. Mismatches are collected, for `Fitting.check` to raise together.

    Args:
        module: It is not changed.
        source: As `load_into` takes it.
        options: Those of `gpuload.open`.
        resize: Whether a tensor that is stored in another shape counts as missing, rather than as a conflict.
    """
    adapter = open_adapter(module, source, options)  # first, as PEFT resizes AdaLoRA's tensors to fit a file
    slots, keys_without_slots = slots_of(module)
    require_fillable(slots)
    shapes = {key: slot.tensor.shape for key, slot in slots_by_key(slots).items()}
    opened = adapter or open_for(module, shapes, source, options)
    stored = opened.stored
    names = names_by_key(stored.tensors, shapes)

    @functools.cache
    def differ(first_key: str, second_key: str) -> bool:
        if first_key not in names or second_key not in names:
            return False
        first = stored.tensors[names[first_key]]
        second = stored.tensors[names[second_key]]
        return not values.same_values(first, second, opened.read)

    fitting = Fitting(module, opened, with_declared_ties(module, slots, differ), conflicts=list(opened.conflicts))
    for slot in fitting.slots:
        stored_keys = [key for key in slot.keys if key in names]
        if stored_keys:
            key, *tied_keys = stored_keys
            _assign(fitting, slot, key, names[key], resize)
            for tied_key in tied_keys:
                if differ(key, tied_key):
                    fitting.conflicts.append(_broken_tie(opened, names[key], names[tied_key]))
        is_needed = opened.needed_keys is None or any(key in opened.needed_keys for key in slot.keys)
        if is_needed and slot not in fitting.assignments:
            fitting.missing += _missing_keys(slot)
    fitting.missing += keys_without_slots

    used = set(names.values())
    unexpected = spare.unexpected(module, fitting.slots, stored.tensors, used, opened.read)
    fitting.conflicts += spare.dropped_scales(unexpected, stored, used)
    # The parts of a tensor that was split have one stored name.
    fitting.unexpected = list(dict.fromkeys(stored.stored_names[name] for name in unexpected))
    return fitting


def _assign(fitting: Fitting, slot: Slot, key: str, name: str, resize: bool) -> None:
    """Note that the tensor of this name is to fill the slot, and whatever is wrong with that."""
    stored = fitting.source.stored
    assignment = Assignment(key, stored.stored_names[name], stored.tensors[name])
    if name in stored.refused:
        fitting.conflicts.append(f"form: {stored.refused[name]}")
    elif resize and assignment.tensor.shape != slot.tensor.shape:
        fitting.resized += slot.keys
        return
    else:
        fitting.conflicts += _mismatches(assignment, slot.tensor)
    fitting.assignments[slot] = assignment


def _broken_tie(source: OpenSource, first: str, second: str) -> str:
    names = source.stored.stored_names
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
    """For two dtypes that differ. Floats may be rounded, and nothing else may lose a value."""
    if torch.float4_e2m1fn_x2 in (stored, held):  # torch cannot cast these pairs of values
        return False
    if stored.is_complex or held.is_complex:
        return stored.is_complex and held.is_complex
    if stored.is_floating_point or held.is_floating_point:
        return stored.is_floating_point and held.is_floating_point
    if torch.bool in (stored, held):
        return stored in (torch.bool, torch.uint8)  # older checkpoints hold masks as bytes
    return torch.iinfo(held).min <= torch.iinfo(stored).min and torch.iinfo(stored).max <= torch.iinfo(held).max
