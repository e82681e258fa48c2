"""`load_into`: check every name and shape, then fill a module's own tensors."""

import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.checkpoint import Source
from gpuload.errors import listing, warn
from gpuload.modules import (
    auto_map,
    destinations,
    dtensors,
    file_tensor,
    hooks,
    offload,
    placement,
    read_only,
    state_dicts,
)
from gpuload.modules.fit import Fitting, fit
from gpuload.modules.float32 import kept_in_float32
from gpuload.modules.match import Slot, forget_broken_ties
from gpuload.modules.placement import Place, Places
from gpuload.modules.state_dicts import StateDict
from gpuload.quant.encode import empty_packed
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.transfer.call import Call, Progress, public_call
from gpuload.transfer.plan.targets import Target, check_dtype, make_target
from gpuload.transfer.quantizing import Quantize, check_quantize, encoding_for
from gpuload.transfer.report import Report
from gpuload.transfer.run.flight import moved_error
from gpuload.weight_map import WeightMap
from gpuload.weights import load_targets

_META = torch.device("meta")
_CPU = torch.device("cpu")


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
    dequantize: bool | None  # None keeps packed what the module holds packed
    quantize: Quantize = None
    max_memory: placement.MaxMemory | None = None

    def check(self) -> None:
        if self.device is not None and self.device_map is not None:
            raise ValueError("pass device or device_map, not both")
        if self.max_memory is not None and not placement.is_strategy(self.device_map):
            raise ValueError("max_memory needs device_map='auto', 'balanced' or 'sequential'")
        check_dtype(self.dtype)
        check_quantize(self.quantize)

    def decodes(self, slot: Slot) -> bool:
        """Whether the slot is to be dense if its weight is stored quantized."""
        if dtensors.is_dtensor(slot.tensor):
            return True
        if self.quantize is not None:
            return False
        if self.dequantize is not None:
            return self.dequantize
        if isinstance(slot.tensor, file_tensor.FileTensor):
            return not slot.tensor.reads_packed
        return not isinstance(slot.tensor, QuantTensor)


def load_into(
    module: nn.Module,
    source: Source | StateDict,
    *,
    device: Device | None = None,
    device_map: placement.DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool | None = None,
    quantize: Quantize = None,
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
        device_map: A device, "cpu" or "disk" for each submodule or glob; or "auto", "balanced" or "sequential".
        dtype: For floating tensors, except those that a model's class keeps in float32. By default each keeps its own.
        dequantize: If False, quantized weights stay packed. By default those do that the module holds packed.
        quantize: A format in which to pack the dense matrices of layers and experts, as in `gpuload.load`.
        strict: If False, missing and unexpected keys are returned, and are no error.
        progress: Whether to show a bar, or a function of `(done, total)` bytes.
        group: A process group whose ranks all make this call, and share the reading.
        **open_options: Those of `gpuload.open`.

    Returns:
        The `missing_keys` and the `unexpected_keys`, with the load's `report`.
    """
    with public_call(progress, group, device) as call, call.opening(), ordinary_tensors():
        request = Request(device, device_map, dtype, dequantize, quantize)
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
    wanted = _wanted(fitting, request)
    by_path = _resolve_map(fitting, request, wanted)
    places = _places(fitting, request.device, by_path)
    targets = {slot: _target(fitting, slot, new, places[slot], request) for slot, new in wanted.items()}
    _warn_of_unpacking(fitting, targets, request)

    # An offloaded weight is made here, and any other by the load.
    on_disk = {slot: targets.pop(slot) for slot in wanted if places[slot].offload == "disk"}
    offload.require_in_files(list(on_disk.values()), fitting.source.state_dict)
    offloaded: dict[Slot, torch.Tensor] = {slot: file_tensor.in_file(new) for slot, new in on_disk.items()}
    for_host = [slot for slot, new in targets.items() if places[slot].offload == "cpu" and new.into is None]
    offload.require_host_room([targets[slot] for slot in for_host])
    for slot in for_host:
        packed = None if request.decodes(slot) else _packed_result(targets[slot], fitting.source.state_dict)
        targets[slot], offloaded[slot] = offload.to_host(targets[slot], packed)

    loaded = _load(fitting, targets, request, call)
    for slot in targets.keys() - offloaded.keys():
        _require_still_held(slot, targets[slot])

    created = {slot: loaded.pop(new.name) for slot, new in targets.items() if new.into is None}
    _install_all(fitting, created | offloaded, places)
    if by_path is not None and not any(slot.tensor.is_meta for slot in fitting.slots):
        placement.dispatch(fitting.module, by_path)
    if by_path is not None or "offloaded_weights" in vars(fitting.module):
        offload.record(fitting.module, fitting.slots)
    return loaded.report


def _install_all(fitting: Fitting, created: Mapping[Slot, torch.Tensor], places: Mapping[Slot, Place]) -> None:
    """Finish every slot: those with a new tensor, those that were filled in place, and those that were not loaded."""
    were_read_only = {slot for slot in created if isinstance(slot.tensor, read_only.READ_ONLY)}
    is_trained_whole = bool(were_read_only) and read_only.is_trained_whole(fitting.module)
    for slot in fitting.slots:
        if slot in created:
            install(slot, created[slot])
        elif slot in fitting.assignments:
            _note_write(slot)
        else:
            _move(slot, places[slot].device)
        if slot in were_read_only and type(slot.tensor) is nn.Parameter:
            slot.tensor.requires_grad_(is_trained_whole)
    forget_broken_ties(fitting.module, fitting.slots)
    read_only.declare(fitting.module)


def _load(fitting: Fitting, targets: Mapping[Slot, Target], request: Request, call: Call) -> WeightMap:
    source = fitting.source
    all_targets = list(targets.values())
    kept_packed = {new.name for slot, new in targets.items() if not request.decodes(slot)}
    read = functools.partial(source.read, kept_packed=kept_packed)
    destinations.require_consistent(all_targets, read, source.where)
    if source.state_dict is None:
        return load_targets(all_targets, call, quantizing=request.quantize is not None)
    return WeightMap(state_dicts.copy_targets(source.state_dict, all_targets, kept_packed, call.progress))


def _warn_of_unpacking(fitting: Fitting, targets: Mapping[Slot, Target], request: Request) -> None:
    if request.dequantize:
        return
    packed = {slot: new for slot, new in targets.items() if isinstance(slot.tensor, QuantTensor)}
    unpacked = [new.name for new in packed.values() if _packed_result(new, fitting.source.state_dict) is None]
    if unpacked:
        remedy = "quantize= packs dense weights, and dequantize=True accepts this"
        warn(f"{listing(unpacked)} were packed, but load dense from {fitting.source.where}; {remedy}")


def _require_still_held(slot: Slot, filled: Target) -> None:
    """If the module was cast or moved meanwhile, the load has filled memory that is no longer the module's."""
    if filled.into is None:
        return
    held: Any = slot.tensor.detach()
    now = destinations.parts_of(held.to_local() if dtensors.is_dtensor(held) else held)
    if now[0].data_ptr() != destinations.parts_of(filled.into)[0].data_ptr():
        raise moved_error(filled.name)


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


def _wanted(fitting: Fitting, request: Request) -> dict[Slot, Target]:
    """What each slot that is loaded is to become, on whichever device."""
    dtypes = _dtypes(fitting, request.dtype)
    is_by_name = isinstance(request.quantize, str)
    kept_wide = kept_in_float32(fitting.module, torch.float16) if is_by_name else set()
    wanted = {}
    for slot, (key, _, stored) in fitting.assignments.items():
        held: Any = slot.tensor
        is_distributed = dtensors.is_dtensor(held)
        if is_distributed:
            stored = dtensors.local_part(stored, held.detach())
        new = make_target(key, stored, _CPU, dtypes[slot], request.decodes(slot))
        if request.quantize is not None and not is_distributed:
            is_left_dense = is_by_name and _is_sensitive(slot, kept_wide)
            new = new._replace(encoding=None if is_left_dense else encoding_for(key, stored, request.quantize))
        wanted[slot] = new
    return wanted


def _is_sensitive(slot: Slot, kept_wide: Collection[str]) -> bool:
    """What the module shows to be no matrix of a layer, whatever its name."""
    is_table = any(isinstance(owner.module, nn.Embedding) for owner in slot.owners)
    return is_table or not isinstance(slot.tensor, nn.Parameter) or slot.paths[0] in kept_wide


def _resolve_map(fitting: Fitting, request: Request, wanted: Mapping[Slot, Target]) -> Places | None:
    device_map = request.device_map
    if device_map is None:
        return None
    if not placement.is_strategy(device_map):
        return placement.resolve_map(fitting.module, fitting.slots, device_map)
    can_use_disk = fitting.source.state_dict is None and all(
        file_tensor.is_local(new.tensor) for new in wanted.values()
    )
    return auto_map.infer_map(fitting.module, fitting.slots, wanted, str(device_map), request.max_memory, can_use_disk)


def _places(fitting: Fitting, asked: Device | None, by_path: Places | None) -> dict[Slot, Place]:
    """Where each slot is to end up."""
    parameters = list(fitting.module.parameters())
    is_empty = bool(parameters) and all(parameter.is_meta for parameter in parameters)
    # A module that has no weights yet goes to one device as a whole, so that its buffers follow them.
    moves_as_a_whole = asked is not None or (is_empty and by_path is None)
    common = Place(resolve_device(asked)) if moves_as_a_whole else None

    def place_of(slot: Slot) -> Place:
        held: Any = slot.tensor
        if asked is None and held.is_meta and dtensors.is_dtensor(held):
            return Place(resolve_device(held.device_mesh.device_type))
        chosen = common if by_path is None else placement.place_of(by_path, slot)
        if chosen is None:
            return Place(resolve_device(None if held.is_meta else held.device), offload.where(held))
        return Place(chosen.device) if dtensors.is_dtensor(held) else chosen

    return {slot: place_of(slot) for slot in fitting.slots}


def _target(fitting: Fitting, slot: Slot, new: Target, place: Place, request: Request) -> Target:
    """What to load for a slot: into the tensor that it holds if that can take it, and otherwise into a new one."""
    new = new._replace(device=place.device)
    held: Any = slot.tensor.detach()
    if dtensors.is_dtensor(slot.tensor):
        held = held.to_local()
    if held.device != new.device or held.dtype != new.dtype or offload.where(held) != place.offload:
        return new
    decodes = request.decodes(slot)
    packed = None if decodes else _packed_result(new, fitting.source.state_dict)
    if packed is not None:
        return new._replace(into=held) if destinations.has_same_packing(held, packed) else new
    if destinations.is_plain(held):
        return make_target(new.name, new.tensor, new.device, new.dtype, decodes, into=held)
    return new


def _packed_result(new: Target, state_dict: StateDict | None) -> torch.Tensor | None:
    """A tensor that is packed as the target would be, to compare layouts with. None if it would be dense."""
    if state_dict is not None:
        entry = state_dicts.whole_entry(state_dict, new.tensor)
        if isinstance(entry, QuantTensor):
            return entry.to(new.dtype)
    if new.encoding:
        return empty_packed(new.encoding, new.tensor.shape, new.dtype, _META)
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
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad and not isinstance(tensor, read_only.READ_ONLY))
        if type(old) is nn.Parameter:  # keep the marks that libraries put on it; a subclass's attributes are its own
            tensor.__dict__.update(old.__dict__)
    slot.replace(tensor)
