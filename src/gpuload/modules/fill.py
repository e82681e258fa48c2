"""Fill a module from its match: each tensor in place if it can take the values, and otherwise a new one."""

import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.errors import listing, warn
from gpuload.modules import auto_map, destinations, dtensors, file_tensor, offload, placement, state_dicts
from gpuload.modules.match import Match
from gpuload.modules.placement import Place, Places
from gpuload.modules.slots import Slot, install
from gpuload.modules.unpack import is_frozen
from gpuload.quant.encode import empty_packed
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import Target, check_dtype, make_target
from gpuload.transfer.quantizing import Quantize, check_quantize, encoding_for
from gpuload.transfer.report import Report
from gpuload.transfer.run.flight import moved_error
from gpuload.weight_map import WeightMap
from gpuload.weights import load_targets

_META = torch.device("meta")
_CPU = torch.device("cpu")


class FillOptions(NamedTuple):
    """What the caller asked the weights to become. The fields are arguments of `load_into` and `from_pretrained`.

    `load_into(module, path, device="cuda")` asks for `FillOptions("cuda", None, None, None)`.
    """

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


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leave the caller's modes in which new tensors could not be trained, or, being fake, would have no memory."""
    with torch.inference_mode(False), _disable_current_modes():
        yield


def fill(match: Match, options: FillOptions, call: Call) -> Report | None:
    """Load a match that has passed its check into its module. A state dict gives no report."""
    wanted = _make_targets(match, options)
    by_path = _resolve_map(match, options, wanted)
    places = _choose_places(match, options.device, by_path)
    targets = {slot: _place_target(match, slot, target, places[slot], options) for slot, target in wanted.items()}
    _warn_of_unpacking(match, targets, options)
    offloaded = _make_offloaded(match, targets, places, options)

    loaded = _load(match, targets, options, call)
    for slot in targets.keys() - offloaded.keys():
        _require_still_held(slot, targets[slot])

    created = {slot: loaded.pop(target.name) for slot, target in targets.items() if target.into is None}
    _install_all(match, created | offloaded, places)
    if by_path is not None and not any(slot.tensor.is_meta for slot in match.slots):
        placement.dispatch(match.module, by_path)
    if by_path is not None or "offloaded_weights" in vars(match.module):
        offload.record_offloads(match.module, match.slots)
    return loaded.report


def _make_offloaded(
    match: Match, targets: dict[Slot, Target], places: Mapping[Slot, Place], options: FillOptions
) -> dict[Slot, torch.Tensor]:
    """Make the new weights that live on disk or in host memory, and leave in `targets` what is then to be loaded."""
    on_disk = {slot: targets.pop(slot) for slot in list(targets) if places[slot].offload == "disk"}
    on_host = {
        slot: target for slot, target in targets.items() if places[slot].offload == "cpu" and target.into is None
    }
    offload.require_in_files(on_disk.values(), match.source.state_dict)
    offload.require_host_room(list(on_host.values()))

    weights: dict[Slot, torch.Tensor] = {slot: file_tensor.make_file_tensor(target) for slot, target in on_disk.items()}
    for slot, target in on_host.items():
        targets[slot], weights[slot] = offload.allocate_on_host(target, _packing_of(match, slot, target, options))
    return weights


def _install_all(match: Match, created: Mapping[Slot, torch.Tensor], places: Mapping[Slot, Place]) -> None:
    """Finish every slot: those with a new tensor, those that were filled in place, and those that were not loaded."""
    were_read_only = {slot for slot in created if isinstance(slot.tensor, file_tensor.READ_ONLY)}
    is_trained = bool(were_read_only) and not match.conventions.has_adapter and not is_frozen(match.module)
    for slot in match.slots:
        if slot in created:
            install(slot, created[slot])
        elif slot in match.assignments:
            _note_write(slot)
        else:
            _move(slot, places[slot].device)
        if slot in were_read_only and type(slot.tensor) is nn.Parameter:
            slot.tensor.requires_grad_(is_trained)


def _load(match: Match, targets: Mapping[Slot, Target], options: FillOptions, call: Call) -> WeightMap:
    source = match.source
    all_targets = list(targets.values())
    kept_packed = {target.name for slot, target in targets.items() if not options.decodes(slot)}
    read = functools.partial(source.read, kept_packed=kept_packed)
    destinations.require_consistent(all_targets, read, source.where)
    if source.state_dict is None:
        return load_targets(all_targets, call, quantizing=options.quantize is not None)
    return WeightMap(state_dicts.copy_targets(source.state_dict, all_targets, kept_packed, call.progress))


def _warn_of_unpacking(match: Match, targets: Mapping[Slot, Target], options: FillOptions) -> None:
    if options.dequantize:
        return
    packed = {slot: target for slot, target in targets.items() if isinstance(slot.tensor, QuantTensor)}
    unpacked = [target.name for slot, target in packed.items() if _packing_of(match, slot, target, options) is None]
    if unpacked:
        remedy = "quantize= packs dense weights, and dequantize=True accepts this"
        warn(f"{listing(unpacked)} were packed, but load dense from {match.source.where}; {remedy}")


def _require_still_held(slot: Slot, filled: Target) -> None:
    """Raise if the module was cast or moved meanwhile, so that the load filled memory that is no longer its own."""
    if filled.into is None:
        return
    held = destinations.parts_of(dtensors.local_tensor(slot.tensor))
    if held[0].data_ptr() != destinations.parts_of(filled.into)[0].data_ptr():
        raise moved_error(filled.name)


def _choose_dtypes(match: Match, asked: torch.dtype | None) -> dict[Slot, torch.dtype]:
    """The dtype in which each slot that is loaded is to end up."""
    float32_paths = functools.cache(match.conventions.float32_paths)
    dtypes = {}
    for slot, assignment in match.assignments.items():
        dtype = slot.tensor.dtype
        if asked is not None and dtype.is_floating_point:
            dtype = asked
        is_reloaded_as_it_is = asked is None and DTYPES.get(assignment.tensor.format) == dtype
        if not is_reloaded_as_it_is and slot.paths[0] in float32_paths(dtype):
            dtype = torch.float32
        dtypes[slot] = dtype
    return dtypes


def _make_targets(match: Match, options: FillOptions) -> dict[Slot, Target]:
    """What each slot that is loaded is to become, on whichever device."""
    dtypes = _choose_dtypes(match, options.dtype)
    is_by_name = isinstance(options.quantize, str)
    float32_paths = match.conventions.float32_paths(torch.float16) if is_by_name else set()
    wanted = {}
    for slot, (key, _, stored) in match.assignments.items():
        is_distributed = dtensors.is_dtensor(slot.tensor)
        if is_distributed:
            stored = dtensors.local_part(stored, slot.tensor.detach())
        target = make_target(key, stored, _CPU, dtypes[slot], options.decodes(slot))
        if options.quantize is not None and not is_distributed:
            is_left_dense = is_by_name and _is_sensitive(slot, float32_paths)
            target = target._replace(encoding=None if is_left_dense else encoding_for(key, stored, options.quantize))
        wanted[slot] = target
    return wanted


def _is_sensitive(slot: Slot, float32_paths: Collection[str]) -> bool:
    """Whether the module shows a slot to be no matrix of a layer, whatever its name. Quantizing leaves those dense."""
    is_table = any(isinstance(owner.module, nn.Embedding) for owner in slot.owners)
    return is_table or not isinstance(slot.tensor, nn.Parameter) or slot.paths[0] in float32_paths


def _resolve_map(match: Match, options: FillOptions, wanted: Mapping[Slot, Target]) -> Places | None:
    device_map = options.device_map
    if device_map is None:
        return None
    if not placement.is_strategy(device_map):
        return placement.resolve_map(match.module, match.slots, device_map)
    return auto_map.infer_map(match, wanted, str(device_map), options.max_memory)


def _choose_places(match: Match, asked: Device | None, by_path: Places | None) -> dict[Slot, Place]:
    """Where each slot is to end up."""
    parameters = list(match.module.parameters())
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
            return Place(resolve_device(None if held.is_meta else held.device), offload.offload_of(held))
        return Place(chosen.device) if dtensors.is_dtensor(held) else chosen

    return {slot: place_of(slot) for slot in match.slots}


def _place_target(match: Match, slot: Slot, target: Target, place: Place, options: FillOptions) -> Target:
    """What to load for a slot: into the tensor that it holds if that can take it, and otherwise into a new one."""
    target = target._replace(device=place.device)
    held = dtensors.local_tensor(slot.tensor)
    if held.device != target.device or held.dtype != target.dtype or offload.offload_of(held) != place.offload:
        return target
    packed = _packing_of(match, slot, target, options)
    if packed is not None:
        return target._replace(into=held) if destinations.has_same_packing(held, packed) else target
    if destinations.is_plain(held):
        return make_target(target.name, target.tensor, target.device, target.dtype, options.decodes(slot), into=held)
    return target


def _packing_of(match: Match, slot: Slot, target: Target, options: FillOptions) -> torch.Tensor | None:
    """A tensor that is packed as the target would be, to compare layouts with. None if it would be dense."""
    if options.decodes(slot):
        return None
    if match.source.state_dict is not None:
        entry = state_dicts.whole_entry(match.source.state_dict, target.tensor)
        if isinstance(entry, QuantTensor):
            return entry.to(target.dtype)
    if target.encoding:
        return empty_packed(target.encoding, target.tensor.shape, target.dtype, _META)
    if not target.packed:
        return None
    parts = target.packed.parts.values()
    return target.wrap_parts([torch.empty(part.shape, dtype=DTYPES[part.format], device="meta") for part in parts])


def _move(slot: Slot, device: torch.device) -> None:
    """Move a tensor that is not loaded, so that it follows the rest of the module."""
    held = slot.tensor
    if not held.is_meta and held.device != device and not dtensors.is_dtensor(held):
        install(slot, held.detach().to(device))


def _note_write(slot: Slot) -> None:
    """Finish a slot that was filled in place, behind torch's back."""
    if not slot.tensor.is_inference():  # so that autograd refuses graphs that saved the old values
        torch.autograd.graph.increment_version(slot.tensor)
    slot.replace(slot.tensor)  # owners that are only declared to be tied do not hold it yet
