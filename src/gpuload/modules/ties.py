"""Tied weights: whether their stored copies agree, and the ties that a module declares but may not have made."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from gpuload import lazy
from gpuload.lazy import Lazy
from gpuload.modules.destinations import ReadTargets
from gpuload.modules.slots import Slot, slots_by_key
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan.targets import Target, make_target

_ROWS_AT_A_TIME = 2048  # bounds the memory that comparing two embedding tables takes


def have_same_values(first: Lazy, second: Lazy, read: ReadTargets) -> bool:
    """Whether two stored tensors have exactly the same values, whatever their formats. NaNs count as equal."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    if not first.shape:  # give scalars a row
        first = lazy.stack([first])
        second = lazy.stack([second])

    rows = first.shape[0]
    for start in range(0, rows, _ROWS_AT_A_TIME):
        stop = min(start + _ROWS_AT_A_TIME, rows)
        loaded = read([_rows_to_compare("first", first, start, stop), _rows_to_compare("second", second, start, stop)])
        both_nan = loaded["first"].isnan() & loaded["second"].isnan()
        if not ((loaded["first"] == loaded["second"]) | both_nan).all():
            return False
    return True


def _rows_to_compare(name: str, tensor: Lazy, start: int, stop: int) -> Target:
    """A target for some rows on the host, in a dtype that loses nothing."""
    dtype = DTYPES.get(tensor.format, torch.float32)
    if dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2:
        dtype = torch.float64
    return make_target(name, lazy.narrow(tensor, 0, start, stop), torch.device("cpu"), dtype)


def with_declared_ties(slots: list[Slot], ties: Mapping[str, str], differ: Callable[[str, str], bool]) -> list[Slot]:
    """The slots, merged where an empty module declares a tie, and split where the checkpoint has two values for one.

    `ties` is `Conventions.ties`, and `differ` tells whether the tensors that are stored for two keys differ. The module
    is not changed until its slots are filled.
    """
    by_key = slots_by_key(slots)
    merged = set()
    untied = []
    for copy_key, original_key in ties.items():
        copy = by_key.get(copy_key)
        original = by_key.get(original_key)
        if copy is None or original is None or copy.tensor.shape != original.tensor.shape:
            continue
        if differ(original_key, copy_key):
            if copy is original and _can_untie(original, copy_key):
                untied.append(_untie(original, copy_key))
        elif copy is not original and copy.tensor.is_meta:
            original.owners += copy.owners
            original.paths += copy.paths
            original.keys += copy.keys
            by_key |= dict.fromkeys(copy.keys, original)
            merged.add(copy)
    return [slot for slot in slots if slot not in merged] + untied


def _can_untie(slot: Slot, key: str) -> bool:
    """One submodule under two names cannot be untied, and nor can a tensor that something else manages."""
    if key not in slot.paths or type(slot.tensor) is not nn.Parameter:
        return False
    return slot.owners.count(slot.owners[slot.paths.index(key)]) == 1


def _untie(slot: Slot, key: str) -> Slot:
    """Move a key of a tied slot to a new slot."""
    index = slot.paths.index(key)
    slot.keys.remove(key)
    parameter = nn.Parameter(torch.empty_like(slot.tensor), slot.tensor.requires_grad)
    return Slot(parameter, [slot.owners.pop(index)], [slot.paths.pop(index)], [key])
