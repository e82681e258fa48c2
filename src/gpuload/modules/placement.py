"""Where a module's tensors go: device maps, and each rank's part of a DTensor."""

import sys
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import nn

from gpuload import lazy
from gpuload.lazy import LazyTensor
from gpuload.modules.slots import Slot
from gpuload.quant.memory import Device, resolve_device

DeviceMap = Mapping[str, Device] | str
_STRATEGIES = ("auto", "balanced", "sequential")


def resolve_map(
    module: nn.Module, device_map: DeviceMap, dtypes: Mapping[Slot, torch.dtype]
) -> dict[str, torch.device]:
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        device_map = _inferred(module, device_map, dtypes)
    if not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    if "disk" in device_map.values():
        raise ValueError(
            "the device map needs the disk, where gpuload puts nothing; try dequantize=False or more memory"
        )
    return {prefix: resolve_device(device) for prefix, device in device_map.items()}


def _inferred(module: nn.Module, strategy: str, dtypes: Mapping[Slot, torch.dtype]) -> dict[str, Device]:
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
        limits = None if strategy == "sequential" else get_balanced_memory(module, **options)
        return dict(infer_auto_device_map(module, max_memory=limits, **options))
    finally:
        for slot, tensors in originals.items():
            for (owner, attribute), tensor in zip(slot.owners, tensors, strict=True):
                setattr(owner, attribute, tensor)


def mapped_device(devices: Mapping[str, torch.device], slot: Slot) -> torch.device | None:
    chosen = set()
    for path in slot.paths:
        while path and path not in devices:
            path = path.rpartition(".")[0]
        chosen.add(devices.get(path))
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
        dispatch_model(module, _disjoint(module, "", plain, None), main_device=main, skip_keys=skip)
    module.__dict__["hf_device_map"] = plain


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
