"""`load_into`: check every name and shape, then fill a module's own tensors."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload import checkpoint as checkpoints
from gpuload import lazy
from gpuload.checkpoint import Checkpoint, Source, origin_of, with_experts
from gpuload.errors import CheckpointError, printable
from gpuload.layout import experts
from gpuload.lazy import LazyTensor
from gpuload.modules import placement
from gpuload.modules.match import Slot, matched, slots_of, unexpected, with_declared_ties
from gpuload.modules.renames import in_memory_names
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.transfer.targets import Target, check_dtype, target
from gpuload.weights import load_targets

_COMPARED_ROWS = 2048


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Fitting(NamedTuple):
    """A checkpoint held against a module. Nothing has been written."""

    module: nn.Module
    checkpoint: Checkpoint
    slots: list[Slot]
    sources: dict[Slot, str]
    result: LoadResult
    conflicts: list[str]

    def require(self, missing: list[str], extra: list[str]) -> None:
        unsaved = {path for slot in self.slots if not slot.keys for path in slot.paths}
        meta = "is on meta and never saved; build the module under accelerate.init_empty_weights()"
        problems = self.conflicts + [f"{key} {meta}" if key in unsaved else f"missing: {key}" for key in missing]
        if problems := problems + [f"unexpected: {name}" for name in extra]:
            remedy = "check the configuration" + ("" if self.conflicts else ", or pass strict=False to load_into")
            kind = type(self.module).__name__
            head = f"{origin_of(self.checkpoint).blob} does not fit {kind}, which is untouched; {remedy}"
            raise CheckpointError("\n  ".join(map(printable, [head, *problems])))


def load_into(
    module: nn.Module,
    source: Source,
    *,
    device: Device | None = None,
    device_map: placement.DeviceMap | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool = True,
    strict: bool = True,
) -> LoadResult:
    """Fill parameters in place, and create those that are on meta or must change device, dtype or packing."""
    fitting = fit(module, source)
    fitting.require(*(fitting.result if strict else ([], [])))
    fill(fitting, device, device_map, dtype, dequantize)
    return fitting.result


def fit(module: nn.Module, source: Source) -> Fitting:
    slots, unfillable = slots_of(module)
    keys = {key for slot in slots for key in slot.keys}
    layout = experts.layout_of(keys)
    if isinstance(source, Checkpoint):
        checkpoint = with_experts(source, layout)
    else:
        checkpoint = checkpoints.open(source, experts=layout)
    spellings, rearranged = in_memory_names(module, checkpoint, keys)
    names = matched(spellings, keys)

    @functools.cache
    def differ(*pair: str) -> bool:
        return all(key in names for key in pair) and not same_values(*(checkpoint[names[key]] for key in pair))

    slots = with_declared_ties(module, slots, lambda copy, original: differ(original, copy))
    stored = {slot: found for slot in slots if (found := [key for key in slot.keys if key in names])}
    conflicts = [
        f"form: transformers rearranges {name} as it loads, which gpuload cannot"
        for name in names.values()
        if name in rearranged
    ]
    for slot, (first, *others) in stored.items():
        conflicts += _misfits(names[first], checkpoint[names[first]], slot.tensor)
        tie = "tie: {} and {} differ in the checkpoint but are one tensor in the module"
        conflicts += [tie.format(names[first], names[other]) for other in others if differ(first, other)]

    def is_needed(slot: Slot) -> bool:  # torch, too, lets a checkpoint do without BatchNorm's counter
        return slot.tensor.is_meta or any(not key.endswith("num_batches_tracked") for key in slot.keys)

    missing = [key for slot in slots if slot not in stored and is_needed(slot) for key in slot.keys or slot.paths]
    result = LoadResult(missing + unfillable, unexpected(module, checkpoint, set(names.values()), slots))
    return Fitting(
        module, checkpoint, slots, {slot: names[found[0]] for slot, found in stored.items()}, result, conflicts
    )


def _holds(held: torch.dtype, own: torch.dtype) -> bool:
    """Floats may be rounded. Nothing else may lose a value."""
    if held == own or torch.float4_e2m1fn_x2 in (held, own):
        return held == own
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (held, own)):
        return (held.is_floating_point, held.is_complex) == (own.is_floating_point, own.is_complex)
    if torch.bool in (held, own):
        return own in (torch.bool, torch.uint8)  # older checkpoints hold masks as bytes
    return torch.iinfo(held).min <= torch.iinfo(own).min and torch.iinfo(own).max <= torch.iinfo(held).max


def _misfits(name: str, stored: LazyTensor, held: torch.Tensor) -> Iterator[str]:
    own = DTYPES.get(stored.format, torch.float32)
    if stored.shape != held.shape:
        yield f"shape: {name} is {list(stored.shape)} in the checkpoint and {list(held.shape)} in the module"
    elif not _holds(held.dtype, own) or (own != held.dtype and not stored.stored_as.castable):
        yield f"dtype: {name} is {stored.format} in the checkpoint and {held.dtype} in the module"


def _rounding(tensor: LazyTensor) -> float:
    """The share of a weight's norm that its format may cost. llama.cpp's types stay under this bound."""
    if dtype := DTYPES.get(tensor.format):
        return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    return min(0.6, 2.0 ** (1.5 - 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)))


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two stored tensors are one weight. Copies in different formats may differ by their rounding."""
    if first.shape != second.shape:
        return False
    slack = 0.0 if first.format == second.format else _rounding(first) + _rounding(second)
    pair = [tensor if tensor.shape else lazy.stack([tensor]) for tensor in (first, second)]
    for start in range(0, pair[0].shape[0], _COMPARED_ROWS):
        rows = [lazy.narrow(tensor, 0, start, min(start + _COMPARED_ROWS, tensor.shape[0])) for tensor in pair]
        targets = [target(str(i), tensor, torch.device("cpu"), torch.float64) for i, tensor in enumerate(rows)]
        a, b = load_targets(targets, "torch", progress=False).values()
        if (a - b).nan_to_num().norm() > slack * a.nan_to_num(0, 0, 0).norm():
            return False
    return True


def fill(
    fitting: Fitting,
    device: Device | None,
    device_map: placement.DeviceMap | None,
    dtype: torch.dtype | None,
    dequantize: bool,
) -> None:
    if device is not None and device_map is not None:
        raise ValueError("pass device or device_map, not both")
    check_dtype(dtype)
    module = fitting.module
    checkpoint = fitting.checkpoint
    slots = fitting.slots
    sources = fitting.sources
    dtypes = {slot: dtype if dtype and slot.tensor.is_floating_point() else slot.tensor.dtype for slot in sources}
    devices = None
    if device_map is not None:
        weights = {slot: _weight(checkpoint[name], dtypes[slot], dequantize) for slot, name in sources.items()}
        devices = placement.resolve_map(module, device_map, weights)
    # The buffers of a module that has no weights yet follow them to their device.
    is_empty = {parameter.is_meta for parameter in module.parameters()} == {True}
    everywhere = resolve_device(device) if device is not None or (is_empty and devices is None) else None

    def home(slot: Slot) -> torch.device:
        held: Any = slot.tensor
        if placement.is_dtensor(held) and held.is_meta and device is None:
            return resolve_device(held.device_mesh.device_type)
        chosen = everywhere if devices is None else placement.mapped_device(devices, slot)
        return chosen or resolve_device(None if held.is_meta else held.device)

    homes = {slot: home(slot) for slot in slots}
    targets = {
        slot: _target(name, checkpoint[name], slot.tensor, homes[slot], dtypes[slot], dequantize)
        for slot, name in sources.items()
    }
    loaded = load_targets(list(targets.values()), "auto", progress=None)
    for slot in slots:
        if slot in targets and targets[slot].into is not None:
            if not slot.tensor.is_inference():  # so that autograd refuses graphs that saved the old values
                torch.autograd.graph.increment_version(slot.tensor)
            slot.replace(slot.tensor)
        elif slot in targets:
            _install(slot, loaded.pop(sources[slot]))
        elif not slot.tensor.is_meta and slot.tensor.device != homes[slot] and not placement.is_dtensor(slot.tensor):
            _install(slot, slot.tensor.detach().to(homes[slot]))
    if devices is not None and not any(slot.tensor.is_meta for slot in slots):
        placement.dispatch(module, devices)


def _weight(stored: LazyTensor, dtype: torch.dtype, dequantize: bool) -> placement.Weight:
    planned = target("", stored, torch.device("cpu"), dtype, dequantize)
    # A byte a weight is about the most that a packed one takes.
    return placement.Weight(torch.uint8 if planned.packed else dtype, planned.allocations)


def _target(
    name: str, stored: LazyTensor, held: Any, device: torch.device, dtype: torch.dtype, dequantize: bool
) -> Target:
    local = held.detach()
    if placement.is_dtensor(held):
        stored, local, dequantize = placement.local_part(stored, held), local.to_local(), True
        if stored.shape != local.shape:
            raise lazy.blame(
                stored, f"this rank's part is {list(stored.shape)}, but its DTensor holds {list(local.shape)}"
            )
    in_place = type(local) is torch.Tensor and (local.device, local.dtype) == (device, dtype)
    return target(name, stored, device, dtype, dequantize, local if in_place else None)


def _install(slot: Slot, tensor: torch.Tensor) -> None:
    old = slot.tensor
    if placement.is_dtensor(old):
        tensor = placement.like_dtensor(tensor, old)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad and not isinstance(tensor, QuantTensor))
        if type(old) is nn.Parameter:
            tensor.__dict__.update(old.__dict__)
    slot.replace(tensor)
