"""`device_map="auto"`: fill the GPUs, and offload first the weights of which a token uses the least."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import nn

from gpuload.display import size_text
from gpuload.errors import listing, warn
from gpuload.layout.roles import parse_name
from gpuload.modules.file_tensor import is_local
from gpuload.modules.match import Match
from gpuload.modules.placement import MaxMemory, Offload, Place, Places, can_offload, entry_for
from gpuload.modules.slots import Slot
from gpuload.runtime import limits
from gpuload.transfer.plan.budget import MOST_DEVICE_BYTES
from gpuload.transfer.plan.targets import Target, make_target
from gpuload.transfer.quantizing import encoding_for, is_expert_stack, working_bytes

_logger = logging.getLogger("gpuload")
_CPU = torch.device("cpu")


class WeightKind(IntEnum):
    """The kinds of weight, in the order in which they leave the GPU."""

    TABLES = 0  # a token reads a few rows
    EXPERTS = 1  # a few percent
    LAYERS = 2  # all of it


class _Budgets(NamedTuple):
    """The bytes of weights that each place may take."""

    devices: dict[torch.device, int]  # those that compute: the GPUs, or without any the CPU
    host: int  # for what the GPUs offload
    disk: int | None  # None if the source cannot be left where it is
    most_for_disk: WeightKind  # the last kind that may go to disk


def infer_map(match: Match, targets: Mapping[Slot, Target], strategy: str, max_memory: MaxMemory | None) -> Places:
    """Place a module, or raise if it fits nowhere. `targets` say what the loaded slots will be, on whichever device."""
    slots = match.slots
    allocations = {slot: targets[slot].allocations if slot in targets else [slot.tensor.nbytes] for slot in slots}
    sizes = {slot: sum(allocations[slot]) for slot in slots}
    tables = match.conventions.tables
    kinds = {slot: _kind_of(slot, tables) for slot in reversed(slots) if slot in targets and can_offload(slot)}
    can_use_disk = match.source.state_dict is None and all(is_local(each.tensor) for each in targets.values())
    budgets = _budgets(targets, kinds, max_memory, can_use_disk)
    units = _units(match)

    # The largest table goes first. Otherwise the last layers do, and the head after them.
    queue = sorted(kinds, key=lambda slot: (kinds[slot], _rank_within_kind(slot, kinds[slot], sizes[slot])))
    resident = dict(allocations)
    excess = sum(sizes.values()) - sum(budgets.devices.values())
    leaving: list[Slot] = []
    while excess > 0 or (devices := _spread(resident, units, budgets.devices, strategy)) is None:
        if len(leaving) == len(queue):
            raise _no_room_error(targets, sizes, budgets, max_memory)
        slot = queue[len(leaving)]
        leaving.append(slot)
        resident[slot] = []
        excess -= sizes[slot]

    offloads = _choose_offloads(leaving, sizes, kinds, budgets)
    if offloads is None:
        raise _no_room_error(targets, sizes, budgets, max_memory)
    places = {"": Place(next(iter(budgets.devices)))} | {path: Place(device) for path, device in devices.items()}
    for slot, offload in offloads.items():
        places |= dict.fromkeys(slot.paths, Place(devices[units[slot][0]], offload))

    _log(slots, sizes, kinds, places)
    if any(offload == "disk" and kinds[slot] != WeightKind.TABLES for slot, offload in offloads.items()):
        remedy = _smaller_form(targets.values()) or "more memory would hold them"
        warn(f"some weights fit in no memory, so they are read from disk at each use, which is slow; {remedy}")
    return places


def _kind_of(slot: Slot, tables: Collection[str]) -> WeightKind:
    path = slot.paths[0]
    if all(isinstance(owner.module, nn.Embedding) for owner in slot.owners):  # a tied head reads all of it
        return WeightKind.TABLES
    if any(f".{path}".endswith(f".{name}") for name in tables):
        return WeightKind.TABLES
    if is_expert_stack(path, slot.tensor.shape) or parse_name(path).expert is not None:
        return WeightKind.EXPERTS
    return WeightKind.LAYERS


def _rank_within_kind(slot: Slot, kind: WeightKind, size: int) -> int:
    return -size if kind == WeightKind.TABLES else int(parse_name(slot.paths[0]).layer is None)


def _budgets(
    targets: Mapping[Slot, Target], kinds: Mapping[Slot, WeightKind], max_memory: MaxMemory | None, can_use_disk: bool
) -> _Budgets:
    caps = _caps(max_memory)
    # A matmul with many tokens decodes its weight first.
    multiplied = [targets[slot] for slot, kind in kinds.items() if kind != WeightKind.TABLES]
    decoded = [
        math.prod(each.tensor.shape) * each.dtype.itemsize for each in multiplied if each.packed or each.encoding
    ]
    is_quantizing = any(each.encoding for each in targets.values())
    scratch = max([*decoded, working_bytes(list(targets.values())) if is_quantizing else 0])

    def room(free: int) -> int:
        """The free bytes, less the staging and a margin for activations and scratch."""
        usable = max(free - MOST_DEVICE_BYTES, 0)
        return usable - usable // 10 - min(scratch, usable // 4)

    # Asking a GPU for its memory opens a context on it, which fails if it is busy.
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if caps[index]]
    devices = {gpu: min(room(limits.free_bytes(gpu)), caps[gpu.index]) for gpu in gpus}
    devices = {gpu: nbytes for gpu, nbytes in devices.items() if nbytes}
    host = min(room(limits.host_free_bytes(with_swap=False)), caps["cpu"])
    disk = caps["disk"] if can_use_disk else None
    most_for_disk = WeightKind.EXPERTS if max_memory is None else WeightKind.LAYERS
    if not devices:
        return _Budgets({_CPU: host}, 0, disk, most_for_disk)
    is_counted_already = any(map(limits.is_unified, devices))
    return _Budgets(devices, 0 if is_counted_already else host, disk, most_for_disk)


def _caps(max_memory: MaxMemory | None) -> dict[int | str, int]:
    """The most bytes for each place. As in transformers, one that `max_memory` does not name is not used."""
    known: list[int | str] = [*range(torch.cuda.device_count()), "cpu", "disk"]
    if max_memory is None:
        return dict.fromkeys(known, 1 << 62)
    from accelerate.utils import convert_file_size_to_int

    if unknown := max_memory.keys() - set(known):
        raise ValueError(f"max_memory names {listing(map(repr, unknown))}; the devices are {listing(map(repr, known))}")
    return {place: convert_file_size_to_int(max_memory.get(place, 0)) for place in known}


def _units(match: Match) -> dict[Slot, list[str]]:
    """For each of a slot's paths, the submodule that must be on one device with it."""
    classes = match.conventions.unsplit_classes
    unsplit: dict[str, str] = {}
    for path, submodule in match.module.named_modules(remove_duplicate=False):
        if type(submodule).__name__ in classes and entry_for(unsplit, path) is None:
            unsplit[path] = path
    return {slot: [entry_for(unsplit, path) or path.rpartition(".")[0] for path in slot.paths] for slot in match.slots}


def _spread(
    resident: Mapping[Slot, list[int]],
    units: Mapping[Slot, list[str]],
    budgets: Mapping[torch.device, int],
    strategy: str,
) -> dict[str, torch.device] | None:
    """A device for each unit, in the module's order. None if they do not fit."""
    leaders: dict[str, str] = {}  # units that share a weight go with the first of them
    groups: dict[str, list[int]] = defaultdict(list)
    for slot, allocations in resident.items():
        leader = next((leaders[unit] for unit in units[slot] if unit in leaders), units[slot][0])
        leaders |= dict.fromkeys(units[slot], leader)
        groups[leader] += allocations

    total = sum(map(sum, groups.values()))
    fullness = 1 if strategy == "sequential" else total / max(sum(budgets.values()), 1)
    waiting = list(groups)
    chosen = {}
    for device, budget in budgets.items():
        held: list[int] = []
        share = budget if device == list(budgets)[-1] else budget * fullness
        while waiting:
            size = sum(groups[waiting[0]])
            if sum(held) + size > budget or sum(held) + size / 2 > share:
                break
            held += groups[waiting[0]]
            chosen[waiting.pop(0)] = device
        # torch rounds allocations up, which can waste more than the margin.
        if device.type == "cuda" and limits.reserved_for(held, device) > limits.free_bytes(device) - MOST_DEVICE_BYTES:
            return None
    if waiting:
        return None if strategy == "sequential" else _spread(resident, units, budgets, "sequential")
    return {unit: chosen[leader] for unit, leader in leaders.items()}


def _choose_offloads(
    leaving: Sequence[Slot], sizes: Mapping[Slot, int], kinds: Mapping[Slot, WeightKind], budgets: _Budgets
) -> dict[Slot, Offload] | None:
    """Host memory goes to the slots that left the GPU last, as they are read the most. None if some fit nowhere."""
    host = budgets.host
    disk = budgets.disk or 0
    offloads: dict[Slot, Offload] = {}
    for slot in reversed(leaving):
        if sizes[slot] <= host:
            offloads[slot] = "cpu"
            host -= sizes[slot]
        elif sizes[slot] <= disk and kinds[slot] <= budgets.most_for_disk:
            offloads[slot] = "disk"
            disk -= sizes[slot]
        else:
            return None
    return offloads


def _log(slots: Iterable[Slot], sizes: Mapping[Slot, int], kinds: Mapping[Slot, WeightKind], places: Places) -> None:
    totals = Counter[str]()
    for slot in slots:
        place = entry_for(places, slot.paths[0])
        assert place
        if place.offload:
            where = "in host memory" if place.offload == "cpu" else "on disk"
            totals[f"of {kinds[slot].name.lower()} {where}"] += sizes[slot]
        else:
            totals[f"on {place.device}"] += sizes[slot]
    _logger.info("placed %s", ", ".join(f"{size_text(nbytes)} {where}" for where, nbytes in totals.most_common()))


def _smaller_form(targets: Iterable[Target]) -> str | None:
    """The option that would shrink this checkpoint the most, if any would by much."""
    now = 0
    totals = Counter[str]()
    for each in targets:
        now += sum(each.allocations)
        packed = make_target(each.name, each.tensor, each.device, each.dtype, dequantize=False)
        totals["dequantize=False"] += sum(packed.allocations)
        encoded = packed._replace(encoding=encoding_for(each.name, each.tensor, "Q4_K"))
        totals["quantize='Q4_K'"] += sum(encoded.allocations)
    for option, nbytes in totals.items():
        if nbytes < 0.8 * now and nbytes < 1.2 * min(totals.values()):
            return f"with {option} they would take {size_text(nbytes)}"
    return None


def _no_room_error(
    targets: Mapping[Slot, Target], sizes: Mapping[Slot, int], budgets: _Budgets, max_memory: MaxMemory | None
) -> MemoryError:
    rooms = [f"{size_text(nbytes)} on {device}" for device, nbytes in budgets.devices.items()]
    if budgets.host:
        rooms.append(f"{size_text(budgets.host)} on the host")
    if budgets.disk is None:
        disk = "load from a file on a local disk, in which weights can stay"
    elif max_memory is None:
        disk = "map some layers to 'disk', to read them at each use"
    else:
        disk = "raise max_memory, or give it a 'disk'"
    remedies = filter(None, [_smaller_form(targets.values()), disk])
    cause = f"the weights need {size_text(sum(sizes.values()))}, but there is room for {' and '.join(rooms)}"
    return MemoryError(f"{cause}; {'; or '.join(remedies)}")
