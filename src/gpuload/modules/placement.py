"""Where a module's tensors go: device maps, and each rank's part of a DTensor."""

import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from gpuload import lazy
from gpuload.errors import listing
from gpuload.lazy import LazyTensor
from gpuload.modules.match import Slot, assign
from gpuload.runtime import limits
from gpuload.runtime.devices import Device, resolve_device
from gpuload.transfer import staging

DeviceMap = Mapping[str, Device] | str
MaxMemory = Mapping[int | str, int | str]  # bytes or "10GiB", by GPU number or "cpu"
Entry = TypeVar("Entry")
_STRATEGIES = ("auto", "balanced", "sequential")


class Weight(NamedTuple):
    """What a slot will hold, for a map that is inferred."""

    dtype: torch.dtype  # accelerate sizes it by this
    allocations: list[int]  # the bytes of its tensors


def is_inferred(device_map: DeviceMap | None) -> bool:
    return isinstance(device_map, str) and device_map in _STRATEGIES


def resolve_map(
    module: nn.Module, device_map: DeviceMap, weights: Mapping[Slot, Weight], max_memory: MaxMemory | None
) -> dict[str, torch.device]:
    if is_inferred(device_map):
        device_map = _fitting_map(module, str(device_map), weights, max_memory)
    if not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    if "disk" in device_map.values():
        raise ValueError(
            "the device map needs the disk, where gpuload puts nothing; try dequantize=False or more memory"
        )
    return {prefix: resolve_device(device) for prefix, device in device_map.items()}


def _fitting_map(
    module: nn.Module, strategy: str, weights: Mapping[Slot, Weight], max_memory: MaxMemory | None
) -> dict[str, Device]:
    """accelerate adds up exact sizes. So a GPU that would overflow once they are rounded gets a lower limit."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    room = {gpu: max(limits.free_bytes(gpu) - staging.MOST_BYTES, 0) for gpu in gpus}
    most: dict[int | str, int] = {gpu.index: room[gpu] for gpu in gpus}
    if (
        len(gpus) == 1 and strategy != "sequential" and max_memory is None
    ):  # accelerate keeps a tenth for activations, if given no limits
        most[0] = most[0] * 9 // 10
    # Unified memory is counted once, as the GPU's.
    is_shared = any(map(limits.is_unified, gpus))
    most["cpu"] = 0 if is_shared else max(limits.host_free_bytes(with_swap=False) - staging.MOST_BYTES, 0)
    if max_memory is not None:
        most = _capped(most, max_memory)
    dtypes = {slot: weight.dtype for slot, weight in weights.items()}
    while True:
        device_map = _inferred(module, strategy, dtypes, dict(most))
        sizes: dict[Device | None, list[int]] = defaultdict(list)
        for slot, weight in weights.items():
            sizes[_entry_for(device_map, slot.paths[0])] += weight.allocations
        overflows = False
        for gpu in gpus:
            excess = limits.reserved_for(sizes[gpu.index], gpu) - room[gpu]
            if excess > 0 and most[gpu.index] > 0:
                most[gpu.index] = max(most[gpu.index] - excess, 0)
                overflows = True
        if not overflows:
            return device_map


def _capped(free: Mapping[int | str, int], max_memory: MaxMemory) -> dict[int | str, int]:
    """As in transformers, a device that `max_memory` does not name is not used."""
    from accelerate.utils import convert_file_size_to_int

    if unknown := max_memory.keys() - {*free, "disk"}:
        raise ValueError(f"max_memory names {listing(map(repr, unknown))}; the devices are {listing(map(repr, free))}")
    return {device: min(room, convert_file_size_to_int(max_memory.get(device, 0))) for device, room in free.items()}


def _inferred(
    module: nn.Module, strategy: str, dtypes: Mapping[Slot, torch.dtype], most: dict[int | str, int]
) -> dict[str, Device]:
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    options = {
        "no_split_module_classes": list(getattr(module, "_no_split_modules", None) or ()),
        "special_dtypes": {path: dtype for slot, dtype in dtypes.items() for path in slot.paths},
    }
    originals = {slot: [getattr(*owner) for owner in slot.owners] for slot in dtypes if len(slot.owners) > 1}
    try:
        for slot in originals:  # accelerate keeps tied weights together only if it sees the tie
            slot.replace(slot.tensor)
        if strategy != "sequential":
            most = get_balanced_memory(module, max_memory=most, **options)
        return dict(infer_auto_device_map(module, max_memory=most, **options))
    finally:
        for slot, tensors in originals.items():
            for (owner, attribute), tensor in zip(slot.owners, tensors, strict=True):
                assign(owner, attribute, tensor)


def _entry_for(device_map: Mapping[str, Entry], path: str) -> Entry | None:
    """The longest name in the map that covers the path wins."""
    while path and path not in device_map:
        path = path.rpartition(".")[0]
    return device_map.get(path)


def mapped_device(devices: Mapping[str, torch.device], slot: Slot) -> torch.device | None:
    chosen = {_entry_for(devices, path) for path in slot.paths}
    if len(chosen) > 1:
        raise ValueError(f"the device map parts {' and '.join(slot.paths)}, which are tied; give them one device")
    if None in chosen and slot.keys:
        raise ValueError(f"the device map gives no device for {slot.paths[0]}; add it, or '' for all the rest")
    return chosen.pop()


def dispatch(module: nn.Module, devices: Mapping[str, torch.device]) -> None:
    """Add the hooks that carry activations between devices. The weights are in place already."""
    from accelerate import dispatch_model

    plain = {prefix: "cpu" if device.type == "cpu" else device.index for prefix, device in devices.items()}
    if len(set(plain.values())) > 1:
        # With the CPU as the main device its modules run there, rather than being copied to a GPU at every call.
        main = "cpu" if "cpu" in plain.values() else None
        skip = getattr(module, "_skip_keys_device_placement", None)
        with unlogged("accelerate.big_modeling", "on the meta device"):  # it says so of any map that has the CPU
            dispatch_model(module, _disjoint(module, "", plain, None), main_device=main, skip_keys=skip)
    module.__dict__["hf_device_map"] = plain


@contextmanager
def unlogged(logger: str, words: str) -> Iterator[None]:
    """Drop a message that another library logs in this thread, and that is not true of what gpuload does."""
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or words not in record.getMessage()

    logging.getLogger(logger).addFilter(is_kept)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_kept)


def _disjoint(module: nn.Module, prefix: str, devices: Mapping[str, Any], inherited: Any) -> dict[str, Any]:
    """accelerate moves everything below an entry, so an entry with exceptions inside it is spelled out."""
    device, start = devices.get(prefix, inherited), f"{prefix}." if prefix else ""
    if not any(key != prefix and key.startswith(start) for key in devices):
        return {} if device is None else {prefix: device}
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    spelled = {start + name: devices.get(start + name, device) for name, _ in own}
    for name, child in module.named_children():
        spelled |= _disjoint(child, start + name, devices, device)
    return {key: value for key, value in spelled.items() if value is not None}


def is_dtensor(tensor: torch.Tensor) -> bool:
    # Slow to import, and there can be no DTensor until someone has.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def local_part(stored: LazyTensor, distributed: Any) -> LazyTensor:
    """This rank's part. torch shards a list of indices the same way, which covers uneven and strided splits."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = distributed.placements
    if any(placement.is_partial() for placement in placements):
        raise lazy.blame(stored, "its DTensor is Partial, so no rank holds stored values; shard or replicate it")
    for dim in {placement.dim for placement in placements if not placement.is_replicate()}:
        along = [p if getattr(p, "dim", None) == dim else Replicate() for p in placements]
        shape = [size if d == dim % len(stored.shape) else 1 for d, size in enumerate(stored.shape)]
        every = torch.arange(stored.shape[dim], device="cpu").view(shape)
        mine = (
            distribute_tensor(every, distributed.device_mesh, along, src_data_rank=None).to_local().flatten().tolist()
        )
        runs = [[index for _, index in run] for _, run in groupby(enumerate(mine), lambda pair: pair[1] - pair[0])]
        dim %= len(stored.shape)
        stored = lazy.cat(
            [lazy.narrow(stored, dim, *span) for span in [(r[0], r[-1] + 1) for r in runs] or [(0, 0)]], dim
        )
    return stored


def like_dtensor(local: torch.Tensor, distributed: Any) -> torch.Tensor:
    mesh, placements = distributed.device_mesh, distributed.placements
    return type(distributed).from_local(local, mesh, placements, shape=distributed.shape, stride=distributed.stride())  # type: ignore[no-any-return]
