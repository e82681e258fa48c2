"""`load_into`: check every name and shape, then fill a module's own tensors."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload import lazy
from gpuload.checkpoint import Source
from gpuload.lazy import LazyTensor
from gpuload.modules import destinations, placement, state_dicts
from gpuload.modules.fit import Filling, Fitting, LoadResult, fit, reader
from gpuload.modules.match import Slot
from gpuload.modules.state_dicts import StateDict
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.transfer.progress import Progress, check_progress
from gpuload.transfer.ranks import together
from gpuload.transfer.targets import Target, check_dtype, target
from gpuload.weights import load_targets


class Request(NamedTuple):
    """What the caller asked the weights to become."""

    device: Device | None
    device_map: placement.DeviceMap | None
    dtype: torch.dtype | None
    dequantize: bool
    max_memory: placement.MaxMemory | None = None

    def check(self) -> None:
        if self.device is not None and self.device_map is not None:
            raise ValueError("pass device or device_map, not both")
        if self.max_memory is not None and not placement.is_inferred(self.device_map):
            raise ValueError("max_memory needs device_map='auto', 'balanced' or 'sequential'")
        check_dtype(self.dtype)


def load_into(
    module: nn.Module,
    source: Source | StateDict,
    *,
    device: Device | None = None,
    device_map: placement.DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool = True,
    strict: bool = True,
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> LoadResult:
    """Fill parameters in place, and create those that are on meta or must change device, dtype or packing.

    Args:
        module: Any torch module. With PEFT's adapters in it, the source may be an adapter alone.
        source: What `gpuload.open` takes, or a mapping from names to tensors.
        device: Where the module is to be. By default each tensor stays where it is.
        device_map: A device for each submodule, or "auto", "balanced" or "sequential".
        dtype: For floating tensors. By default each keeps its own.
        dequantize: If False, quantized weights stay packed.
        strict: If False, missing and unexpected keys are returned, and are no error.
        progress: Whether to show a bar, or a function of `(done, total)` bytes.
        group: A process group whose ranks all make this call, and share the reading.
        **open_options: Those of `gpuload.open`.
    """
    started = time.perf_counter()
    with together(group, device) as ranks, torch.inference_mode(False):  # new parameters must be fit for training
        request = Request(device, device_map, dtype, dequantize)
        request.check()
        check_progress(progress)
        fitting = fit(module, source, open_options)
        missing, extra = fitting.result if strict else ([], [])
        is_safe = not missing and fitting.are_apart(extra)
        fitting.require(missing, extra, "pass strict=False to leave these out" if is_safe else "")
        fill(fitting, request, progress=progress, group=ranks, started=started)
    return fitting.result


def fill(fitting: Fitting, request: Request, **load_options: Any) -> None:
    """`load_options` are those of `load_targets`."""
    devices = None
    if request.device_map is not None:
        weights = {slot: _weight(slot, filling, request) for slot, filling in fitting.fillings.items()}
        devices = placement.resolve_map(fitting.module, request.device_map, weights, request.max_memory)
    homes = _homes(fitting, request.device, devices)
    targets = {slot: _target(fitting, slot, homes[slot], request) for slot in fitting.fillings}
    planned = list(targets.values())
    destinations.require_consistent(planned, reader(fitting.state_dict, request.dequantize), fitting.where)
    if fitting.state_dict is None:
        loaded = dict(load_targets(planned, "auto", **load_options))
    else:
        loaded = state_dicts.copy_targets(fitting.state_dict, planned, request.dequantize)

    for slot in fitting.slots:
        if slot in targets and targets[slot].into is not None:
            if not slot.tensor.is_inference():  # so that autograd refuses graphs that saved the old values
                torch.autograd.graph.increment_version(slot.tensor)
            slot.replace(slot.tensor)
        elif slot in targets:
            install(slot, loaded.pop(targets[slot].name))
        elif not slot.tensor.is_meta and slot.tensor.device != homes[slot] and not placement.is_dtensor(slot.tensor):
            install(slot, slot.tensor.detach().to(homes[slot]))
    if devices is not None and not any(slot.tensor.is_meta for slot in fitting.slots):
        placement.dispatch(fitting.module, devices)


def _dtype(slot: Slot, request: Request) -> torch.dtype:
    return request.dtype if request.dtype and slot.tensor.is_floating_point() else slot.tensor.dtype


def _weight(slot: Slot, filling: Filling, request: Request) -> placement.Weight:
    planned = target("", filling.tensor, torch.device("cpu"), _dtype(slot, request), request.dequantize)
    # A byte a weight is about the most that a packed one takes.
    return placement.Weight(torch.uint8 if planned.packed else planned.dtype, planned.allocations)


def _homes(
    fitting: Fitting, device: Device | None, devices: Mapping[str, torch.device] | None
) -> dict[Slot, torch.device]:
    """The device on which each slot is to end up."""
    # The buffers of a module that has no weights yet follow them to their device.
    is_empty = {parameter.is_meta for parameter in fitting.module.parameters()} == {True}
    everywhere = None
    if device is not None or (is_empty and devices is None):
        everywhere = resolve_device(device)

    def home(slot: Slot) -> torch.device:
        held: Any = slot.tensor
        if placement.is_dtensor(held) and held.is_meta and device is None:
            return resolve_device(held.device_mesh.device_type)
        chosen = everywhere if devices is None else placement.mapped_device(devices, slot)
        return chosen or resolve_device(None if held.is_meta else held.device)

    return {slot: home(slot) for slot in fitting.slots}


def _target(fitting: Fitting, slot: Slot, device: torch.device, request: Request) -> Target:
    name, _, stored = fitting.fillings[slot]
    held: Any = slot.tensor
    local = held.detach()
    dequantize = request.dequantize
    if placement.is_dtensor(held):
        local = local.to_local()
        stored = _local_part(stored, held, local)
        dequantize = True
    new = target(name, stored, device, _dtype(slot, request), dequantize)
    if (local.device, local.dtype) != (new.device, new.dtype):
        return new

    entry = state_dicts.unchanged(fitting.state_dict, stored) if fitting.state_dict else None
    if isinstance(entry, QuantTensor) and not dequantize:
        packed = entry.to(new.dtype)
    elif new.packed:
        packed = _empty_packed(new)
    else:
        return target(name, stored, device, new.dtype, dequantize, local) if destinations.is_plain(local) else new
    return new._replace(into=local) if destinations.has_same_packing(local, packed) else new


def _local_part(stored: LazyTensor, distributed: torch.Tensor, local: torch.Tensor) -> LazyTensor:
    part = placement.local_part(stored, distributed)
    if part.shape != local.shape:
        raise lazy.blame(stored, f"this rank's part is {list(part.shape)}, but its DTensor holds {list(local.shape)}")
    return part


def _empty_packed(new: Target) -> QuantTensor:
    """What the target would load to, on meta."""
    assert new.packed
    parts = {}
    for name, part in new.packed.parts.items():
        parts[name] = torch.empty(part.shape, dtype=DTYPES[part.format], device="meta")
    return wrap(new.packed.format, parts, new.packed.shape, new.tensor.shape, new.dtype, new.packed.transposed)


def install(slot: Slot, tensor: torch.Tensor) -> None:
    """Replace the slot's tensor with one of the same kind: a parameter or a buffer, distributed or not."""
    old = slot.tensor
    if placement.is_dtensor(old):
        tensor = placement.like_dtensor(tensor, old)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad and not isinstance(tensor, QuantTensor))
        if type(old) is nn.Parameter:
            tensor.__dict__.update(old.__dict__)
    slot.replace(tensor)
