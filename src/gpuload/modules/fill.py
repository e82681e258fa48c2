"""`load_into`: check every name and shape, then fill a module's own tensors."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.checkpoint import Source
from gpuload.modules import destinations, dtensors, hooks, placement, state_dicts
from gpuload.modules.fit import Fitting, fit
from gpuload.modules.float32 import kept_in_float32
from gpuload.modules.match import Slot, forget_broken_ties
from gpuload.modules.state_dicts import StateDict
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.transfer.call import Call, calling
from gpuload.transfer.plan.targets import Target, check_dtype, target
from gpuload.transfer.progress import Progress
from gpuload.transfer.report import Report
from gpuload.transfer.run.flight import moved
from gpuload.weight_map import WeightMap
from gpuload.weights import load_targets


class _Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadResult(_Keys):
    """The module's keys that the checkpoint lacks, and the checkpoint's that the module has no place for.

    It unpacks as that pair. Its `report` is None if the source was a state dict.
    """

    report: Report | None = None


class Request(NamedTuple):
    """What the caller asked the weights to become. The fields are arguments of `load_into` and `from_pretrained`."""

    device: Device | None
    device_map: placement.DeviceMap | None
    dtype: torch.dtype | None
    dequantize: bool
    max_memory: placement.MaxMemory | None = None

    def check(self) -> None:
        if self.device is not None and self.device_map is not None:
            raise ValueError("pass device or device_map, not both")
        if self.max_memory is not None and not placement.is_strategy(self.device_map):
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

        gpuload.load_into(module, "model.safetensors")

    Args:
        module: Any torch module. With PEFT's adapters in it, the source may be an adapter alone.
        source: What `gpuload.open` takes, or a mapping from names to tensors.
        device: Where the module is to be. By default each tensor stays where it is.
        device_map: A device for each submodule, or "auto", "balanced" or "sequential".
        dtype: For floating tensors, except those that a model's class keeps in float32. By default each keeps its own.
        dequantize: If False, quantized weights stay packed.
        strict: If False, missing and unexpected keys are returned, and are no error.
        progress: Whether to show a bar, or a function of `(done, total)` bytes.
        group: A process group whose ranks all make this call, and share the reading.
        **open_options: Those of `gpuload.open`.

    Returns:
        The `missing_keys` and the `unexpected_keys`, with the load's `report`.
    """
    with calling(progress, group, device) as call, call.opening(), ordinary_tensors():
        request = Request(device, device_map, dtype, dequantize)
        request.check()
        fitting = fit(module, source, open_options)
        fitting.conflicts += hooks.conflicts(module, fitting.unexpected)
        if strict:
            fitting.check(fitting.missing, fitting.unexpected, _advice(fitting))
        else:
            fitting.check()
        report = fill(fitting, request, call)
        loaded_keys = {key for slot in fitting.assignments for key in slot.keys}
        hooks.run(module, loaded_keys, fitting.unexpected)
    result = LoadResult(fitting.missing, fitting.unexpected)
    result.report = report
    return result


def _advice(fitting: Fitting) -> str:
    """The likely way past a fitting's missing and unexpected keys."""
    if not fitting.missing:
        return "pass strict=False to leave these out" if fitting.are_in_unloaded_children(fitting.unexpected) else ""
    is_under_other_names = fitting.unexpected and len(fitting.missing) > len(fitting.assignments)
    if is_under_other_names and hasattr(fitting.module, "from_single_file"):
        call = f"{type(fitting.module).__name__}.from_single_file(gpuload.load(...), config=...)"
        return f"if the file has the names of the model's original code, which only diffusers translates, call {call}"
    return ""


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leave the caller's modes in which new tensors could not be trained, or, being fake, would have no memory."""
    with torch.inference_mode(False), _disable_current_modes():
        yield


def fill(fitting: Fitting, request: Request, call: Call) -> Report | None:
    """Load a fitting that has passed its check into its module."""
    dtypes = _dtypes(fitting, request.dtype)
    device_map = None
    if request.device_map is not None:
        sizes = {slot: _size(fitting, slot, dtypes[slot], request) for slot in fitting.assignments}
        device_map = placement.resolve_map(fitting.module, request.device_map, sizes, request.max_memory)
    devices = _devices(fitting, request.device, device_map)
    targets = {slot: _target(fitting, slot, devices[slot], dtypes[slot], request) for slot in fitting.assignments}

    loaded = _load(fitting, list(targets.values()), request, call)
    for slot, filled in targets.items():
        _require_still_held(slot, filled)

    for slot in fitting.slots:
        if slot not in targets:
            _move(slot, devices[slot])
        elif targets[slot].into is None:
            install(slot, loaded.pop(targets[slot].name))
        else:
            _note_write(slot)
    forget_broken_ties(fitting.module, fitting.slots)
    if device_map is not None and not any(slot.tensor.is_meta for slot in fitting.slots):
        placement.dispatch(fitting.module, device_map)
    return loaded.report


def _load(fitting: Fitting, targets: list[Target], request: Request, call: Call) -> WeightMap:
    source = fitting.source
    read = functools.partial(source.read, dequantize=request.dequantize)
    destinations.require_consistent(targets, read, source.where)
    if source.state_dict is None:
        return load_targets(targets, call)
    return WeightMap(state_dicts.copy_targets(source.state_dict, targets, request.dequantize, call.progress))


def _require_still_held(slot: Slot, filled: Target) -> None:
    """If the module was cast or moved meanwhile, the load has filled memory that is no longer the module's."""
    if filled.into is None:
        return
    held: Any = slot.tensor.detach()
    now = destinations.parts_of(held.to_local() if dtensors.is_dtensor(held) else held)
    if now[0].data_ptr() != destinations.parts_of(filled.into)[0].data_ptr():
        raise moved(filled.name)


def _dtypes(fitting: Fitting, asked: torch.dtype | None) -> dict[Slot, torch.dtype]:
    """The dtype in which each slot that is loaded is to end up."""
    kept_wide = functools.cache(functools.partial(kept_in_float32, fitting.module))
    dtypes = {}
    for slot, assignment in fitting.assignments.items():
        dtype = slot.tensor.dtype
        if asked is not None and dtype.is_floating_point:
            dtype = asked
        is_reloaded_as_it_is = asked is None and DTYPES.get(assignment.tensor.format) == dtype
        if not is_reloaded_as_it_is and slot.paths[0] in kept_wide(dtype):
            dtype = torch.float32
        dtypes[slot] = dtype
    return dtypes


def _size(fitting: Fitting, slot: Slot, dtype: torch.dtype, request: Request) -> placement.Size:
    """How much memory the slot will take, on whichever device."""
    assignment = fitting.assignments[slot]
    new = target(assignment.key, assignment.tensor, torch.device("cpu"), dtype, request.dequantize)
    # One byte for each value is about the most that a packed weight takes.
    return placement.Size(torch.uint8 if new.packed else new.dtype, new.allocations)


def _devices(
    fitting: Fitting, asked: Device | None, device_map: Mapping[str, torch.device] | None
) -> dict[Slot, torch.device]:
    """The device on which each slot is to end up."""
    parameters = list(fitting.module.parameters())
    is_empty = bool(parameters) and all(parameter.is_meta for parameter in parameters)
    # A module that has no weights yet goes to one device as a whole, so that its buffers follow them.
    moves_as_a_whole = asked is not None or (is_empty and device_map is None)
    common_device = resolve_device(asked) if moves_as_a_whole else None

    def device_of(slot: Slot) -> torch.device:
        held: Any = slot.tensor
        if asked is None and held.is_meta and dtensors.is_dtensor(held):
            return resolve_device(held.device_mesh.device_type)
        chosen = common_device if device_map is None else placement.mapped_device(device_map, slot)
        if chosen is not None:
            return chosen
        return resolve_device(None if held.is_meta else held.device)

    return {slot: device_of(slot) for slot in fitting.slots}


def _target(fitting: Fitting, slot: Slot, device: torch.device, dtype: torch.dtype, request: Request) -> Target:
    """What to load for a slot: into the tensor that it holds if that can take it, and otherwise into a new one."""
    assignment = fitting.assignments[slot]
    stored = assignment.tensor
    held: Any = slot.tensor.detach()
    dequantize = request.dequantize
    if dtensors.is_dtensor(slot.tensor):
        stored = dtensors.local_part(stored, held)
        held = held.to_local()
        dequantize = True

    new = target(assignment.key, stored, device, dtype, dequantize)
    if held.device != new.device or held.dtype != new.dtype:
        return new
    packed = None if dequantize else _packed_result(new, fitting.source.state_dict)
    if packed is not None:
        return new._replace(into=held) if destinations.has_same_packing(held, packed) else new
    if destinations.is_plain(held):
        return target(assignment.key, stored, device, new.dtype, dequantize, into=held)
    return new


def _packed_result(new: Target, state_dict: StateDict | None) -> torch.Tensor | None:
    """A tensor that is packed as the target would be, to compare layouts with. None if it would be dense."""
    if state_dict is not None:
        entry = state_dicts.whole_entry(state_dict, new.tensor)
        return entry.to(new.dtype) if isinstance(entry, QuantTensor) else None
    if not new.packed:
        return None
    parts = {}
    for name, part in new.packed.parts.items():
        parts[name] = torch.empty(part.shape, dtype=DTYPES[part.format], device="meta")
    return wrap(new.packed.format, parts, new.packed.shape, new.tensor.shape, new.dtype, new.packed.transposed)


def _move(slot: Slot, device: torch.device) -> None:
    """A tensor that is not loaded still follows the rest of the module."""
    held = slot.tensor
    if not held.is_meta and held.device != device and not dtensors.is_dtensor(held):
        install(slot, held.detach().to(device))


def _note_write(slot: Slot) -> None:
    """Finish a slot that was filled in place, behind torch's back."""
    if not slot.tensor.is_inference():  # so that autograd refuses graphs that saved the old values
        torch.autograd.graph.increment_version(slot.tensor)
    slot.replace(slot.tensor)  # owners that are only declared to be tied do not hold it yet


def install(slot: Slot, tensor: torch.Tensor) -> None:
    """Replace the slot's tensor with one of the same kind: a parameter or a buffer, distributed or not."""
    old = slot.tensor
    if dtensors.is_dtensor(old):
        tensor = dtensors.distributed_like(tensor, old)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad and not isinstance(tensor, QuantTensor))
        if type(old) is nn.Parameter:  # keep the marks that libraries put on it; a subclass's attributes are its own
            tensor.__dict__.update(old.__dict__)
    slot.replace(tensor)
