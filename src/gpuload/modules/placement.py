"""Device maps: which device each of a module's tensors goes to, and accelerate's hooks between them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from gpuload.errors import listing
from gpuload.modules.logs import unlogged
from gpuload.modules.match import Slot
from gpuload.runtime import limits
from gpuload.runtime.devices import Device, resolve_device
from gpuload.transfer.plan.budget import MOST_DEVICE_BYTES

DeviceMap = Mapping[str, Device] | str  # a device for each submodule's path, a strategy, or one device
MaxMemory = Mapping[int | str, int | str]  # bytes or "10GiB", by GPU number or "cpu"
Budgets = dict[int | str, int]  # the same, in bytes
Entry = TypeVar("Entry")

_STRATEGIES = ("auto", "balanced", "sequential")


class Size(NamedTuple):
    """The memory that a slot will take."""

    dtype: torch.dtype  # accelerate multiplies this one's size by the number of values
    allocations: list[int]  # the bytes of each of its tensors


def is_strategy(device_map: DeviceMap | None) -> bool:
    """Whether accelerate is to work out the map."""
    return isinstance(device_map, str) and device_map in _STRATEGIES


def resolve_map(
    module: nn.Module, device_map: DeviceMap, sizes: Mapping[Slot, Size], max_memory: MaxMemory | None
) -> dict[str, torch.device]:
    """Any form of `device_map` as a device for each path."""
    if is_strategy(device_map):
        device_map = _map_that_fits(module, str(device_map), sizes, max_memory)
    if not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    if "disk" in device_map.values():
        remedy = "try dequantize=False or more memory"
        raise ValueError(f"the device map needs the disk, where gpuload puts nothing; {remedy}")
    return {path: resolve_device(device) for path, device in device_map.items()}


def _map_that_fits(
    module: nn.Module, strategy: str, sizes: Mapping[Slot, Size], max_memory: MaxMemory | None
) -> dict[str, Device]:
    """accelerate's map. It adds up exact sizes, so a GPU that overflows once they are rounded gets a lower budget."""
    # Asking a GPU for its memory opens a context on it, which fails if it is busy.
    indices = [index for index in range(torch.cuda.device_count()) if max_memory is None or index in max_memory]
    gpus = [torch.device("cuda", index) for index in indices]
    room = {gpu: _less_staging(limits.free_bytes(gpu)) for gpu in gpus}
    budgets = _first_budgets(room, strategy, max_memory)
    while True:
        device_map = _accelerates_map(module, strategy, sizes, dict(budgets))
        allocations: dict[Device | None, list[int]] = defaultdict(list)
        for slot, size in sizes.items():
            allocations[_entry_for(device_map, slot.paths[0])] += size.allocations

        overflows = False
        for gpu in gpus:
            excess = limits.reserved_for(allocations[gpu.index], gpu) - room[gpu]
            if excess > 0 and budgets[gpu.index] > 0:
                budgets[gpu.index] = max(budgets[gpu.index] - excess, 0)
                overflows = True
        if not overflows:
            return device_map


def _less_staging(free_bytes: int) -> int:
    return max(free_bytes - MOST_DEVICE_BYTES, 0)


def _first_budgets(room: Mapping[torch.device, int], strategy: str, max_memory: MaxMemory | None) -> Budgets:
    """The bytes of weights that each device may take. `room` is what is free on each GPU."""
    budgets: Budgets = dict.fromkeys(range(torch.cuda.device_count()), 0)
    budgets.update({gpu.index: nbytes for gpu, nbytes in room.items()})
    if any(limits.is_unified(gpu) for gpu in room):
        budgets["cpu"] = 0  # it is the GPU's memory, which has been counted
    else:
        budgets["cpu"] = _less_staging(limits.host_free_bytes(with_swap=False))

    if max_memory is not None:
        return _capped(budgets, max_memory)
    if len(room) == 1 and strategy != "sequential":
        # Keep a tenth for activations, as accelerate does when it is given no limits.
        budgets[0] = budgets[0] * 9 // 10
    return budgets


def _capped(budgets: Budgets, max_memory: MaxMemory) -> Budgets:
    """As in transformers, a device that `max_memory` does not name is not used."""
    from accelerate.utils import convert_file_size_to_int

    unknown = max_memory.keys() - {*budgets, "disk"}
    if unknown:
        known = listing(map(repr, budgets))
        raise ValueError(f"max_memory names {listing(map(repr, unknown))}; the devices are {known}")
    capped = {}
    for device, budget in budgets.items():
        capped[device] = min(budget, convert_file_size_to_int(max_memory.get(device, 0)))
    return capped


def _accelerates_map(
    module: nn.Module, strategy: str, sizes: Mapping[Slot, Size], budgets: Budgets
) -> dict[str, Device]:
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    dtypes = {}
    for slot, size in sizes.items():
        dtypes.update(dict.fromkeys(slot.paths, size.dtype))
    options = {
        "no_split_module_classes": list(getattr(module, "_no_split_modules", None) or ()),
        "special_dtypes": dtypes,
    }
    with _tied(sizes):
        if strategy != "sequential":
            budgets = get_balanced_memory(module, max_memory=budgets, **options)
        return dict(infer_auto_device_map(module, max_memory=budgets, **options))


@contextmanager
def _tied(slots: Iterable[Slot]) -> Iterator[None]:
    """Tie, for a while, what an empty model only declares to be tied. accelerate keeps together the ties it sees."""
    shared = [slot for slot in slots if len(slot.owners) > 1]
    originals = []
    for slot in shared:
        originals += [(owner, owner.get()) for owner in slot.owners]
    try:
        for slot in shared:
            slot.replace(slot.tensor)
        yield
    finally:
        for owner, tensor in originals:
            owner.set(tensor)


def _entry_for(device_map: Mapping[str, Entry], path: str) -> Entry | None:
    """The longest path in the map that covers this one wins."""
    while path and path not in device_map:
        path, _, _ = path.rpartition(".")
    return device_map.get(path)


def mapped_device(device_map: Mapping[str, torch.device], slot: Slot) -> torch.device | None:
    """The slot's device. Only a buffer that is not saved may be left without one."""
    devices = {_entry_for(device_map, path) for path in slot.paths}
    if len(devices) > 1:
        raise ValueError(f"the device map parts {' and '.join(slot.paths)}, which are tied; give them one device")
    if None in devices and slot.keys:
        raise ValueError(f"the device map gives no device for {slot.paths[0]}; add it, or '' for all the rest")
    return devices.pop()


def dispatch(module: nn.Module, device_map: Mapping[str, torch.device]) -> None:
    """Add the hooks that carry activations between devices. The weights are in place already."""
    from accelerate import dispatch_model

    # accelerate names a GPU by its number.
    hf_device_map = {path: "cpu" if device.type == "cpu" else device.index for path, device in device_map.items()}
    devices = set(hf_device_map.values())
    if len(devices) > 1:
        # With the CPU as the main device its modules run there, rather than being copied to a GPU at every call.
        main_device = "cpu" if "cpu" in devices else None
        skip_keys = getattr(module, "_skip_keys_device_placement", None)
        disjoint_map = _without_overlaps(hf_device_map, module, path="", inherited=None)
        with unlogged("accelerate.big_modeling", "on the meta device"):  # it says so of any map that has the CPU
            dispatch_model(module, disjoint_map, main_device=main_device, skip_keys=skip_keys)
    module.__dict__["hf_device_map"] = hf_device_map


def _without_overlaps(device_map: Mapping[str, Any], module: nn.Module, path: str, inherited: Any) -> dict[str, Any]:
    """The map for the submodule at `path`, with no entry inside another. `inherited` is its parent's device.

    accelerate moves everything below an entry, so an entry with exceptions inside it is spelled out child by child.
    """
    device = device_map.get(path, inherited)
    prefix = f"{path}." if path else ""
    has_exceptions = any(other != path and other.startswith(prefix) for other in device_map)
    entries = {}
    if has_exceptions:
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            entries[prefix + name] = device_map.get(prefix + name, device)
        for name, child in module.named_children():
            entries |= _without_overlaps(device_map, child, prefix + name, inherited=device)
    else:
        entries[path] = device
    return {key: value for key, value in entries.items() if value is not None}
