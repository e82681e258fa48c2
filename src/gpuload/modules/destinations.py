"""Whether a module's own memory can take a load. The lanes write by address, so torch checks nothing for them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gpuload.errors import CheckpointError, listing, printable
from gpuload.modules.slots import Slot
from gpuload.quant.geometry import footprint, has_distinct_elements, reach
from gpuload.quant.tensor import QuantTensor
from gpuload.transfer.plan.targets import Target

ReadTargets = Callable[[Sequence[Target]], Mapping[str, torch.Tensor]]  # loads targets, and gives them by name

_ALIGNMENT = 16  # bytes: of the widest element, and of a kernel's widest access
_QUANTIZERS = ("bitsandbytes", "torchao", "optimum", "quanto", "hqq")  # packages that have tensor classes


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's bytes: a packed tensor's parts, or else itself."""
    return list(tensor.parts.values()) if isinstance(tensor, QuantTensor) else [tensor]


def require_fillable(slots: Iterable[Slot]) -> None:
    """Raise if a tensor of the state dict can be neither filled nor replaced."""
    for slot in slots:
        cause = _obstacle(slot) if slot.keys else None
        if cause:
            raise ValueError(f"the module is untouched, as {slot.paths[0]} {cause}")


def _obstacle(slot: Slot) -> str | None:
    tensor = slot.tensor
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet; run the module once"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantized by torch; load into a dense one, and convert that"
    if _is_quantized_by_another(tensor):
        return f"is a {type(tensor).__name__}, which another library has quantized; load into a plain module"
    if tensor.is_meta and any(_is_offloaded(owner.module) for owner in slot.owners):
        return "is offloaded by accelerate, whose hook would bring back the old values; remove the hooks"
    # It cannot be replaced either: whatever freed it, such as FSDP, will bring back the old values.
    if type(tensor.detach()) is torch.Tensor and not tensor.is_meta and _is_freed(tensor):
        return "has had its memory freed; gather or allocate it first"
    return None


def _is_quantized_by_another(tensor: torch.Tensor) -> bool:
    """A layer expects its library's own class, and would compute wrongly or fail later with a plain parameter."""
    package, _, _ = type(tensor).__module__.partition(".")
    return package in _QUANTIZERS or hasattr(tensor, "quant_type") or hasattr(tensor, "quant_state")


def _is_offloaded(module: nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    hooks = getattr(hook, "hooks", [hook])  # accelerate wraps several in one
    return any(getattr(each, "offload", False) for each in hooks)


def _span_bytes(tensor: torch.Tensor) -> int:
    """The bytes from the start of a tensor's first element to the end of its last. It must have elements."""
    return (reach(tensor.shape, tensor.stride()) + 1) * tensor.itemsize


def _is_freed(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0:
        return False
    needed_bytes = int(tensor.storage_offset()) * tensor.itemsize + _span_bytes(tensor)
    return tensor.untyped_storage().nbytes() < needed_bytes or tensor.data_ptr() == 0


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether each element has aligned bytes of its own, which hold its value as it is."""
    if type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
        return False
    is_aligned = tensor.data_ptr() % tensor.itemsize == 0
    return is_aligned and not _is_freed(tensor) and has_distinct_elements(tensor.shape, tensor.stride())


def has_same_packing(held: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether both are packed, and `new`'s parts can be written over `held`'s."""
    if not isinstance(held, QuantTensor) or not isinstance(new, QuantTensor) or held._layout != new._layout:
        return False
    for held_part, new_part in zip(parts_of(held), parts_of(new), strict=True):
        if held_part.shape != new_part.shape or held_part.dtype != new_part.dtype:
            return False
        if not held_part.is_contiguous() or held_part.data_ptr() % _ALIGNMENT or _is_freed(held_part):
            return False
    return True


class _Region(NamedTuple):
    """The addresses that one part of a tensor spans. Column 0 of a [4, 6] float32 matrix at 0 spans from 0 to 76."""

    device: str
    start: int
    stop: int
    name: str  # the tensor's
    part: int  # an index into its `parts_of`
    is_written: bool


def _regions(tensors: Mapping[str, torch.Tensor], is_written: bool) -> list[_Region]:
    regions = []
    for name, tensor in tensors.items():
        for index, part in enumerate(parts_of(tensor)):
            if part.numel():
                start = part.data_ptr()
                regions.append(_Region(str(part.device), start, start + _span_bytes(part), name, index, is_written))
    return regions


def _group_overlaps(regions: Iterable[_Region]) -> list[list[_Region]]:
    """The groups of two or more regions that overlap, directly or through others. Each is in order of address."""
    groups: list[list[_Region]] = []
    device = None
    stop = 0  # of the last group
    for region in sorted(regions):
        if region.device != device or region.start >= stop:
            groups.append([])
            device = region.device
            stop = region.stop
        groups[-1].append(region)
        stop = max(stop, region.stop)
    return [group for group in groups if len(group) > 1]


def _destinations_of(targets: Iterable[Target]) -> dict[str, torch.Tensor]:
    return {target.name: target.into for target in targets if target.into is not None}


def find_overwritten(targets: Sequence[Target], tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """The names of the tensors that loading the targets may write to. It goes by address, as storages can overlap."""
    regions = _regions(_destinations_of(targets), is_written=True) + _regions(tensors, is_written=False)
    names: set[str] = set()
    for group in _group_overlaps(regions):
        if any(region.is_written for region in group):
            names.update(region.name for region in group if not region.is_written)
    return names


def require_consistent(targets: Sequence[Target], read: ReadTargets, where: str) -> None:
    """Destinations may share memory, as a fused weight and its slices do. Raise if their stored values clash there.

    `where` is how the message names the source.
    """
    by_name = {target.name: target for target in targets}
    held = _destinations_of(targets)
    host = torch.device("cpu")
    for spanning in _group_overlaps(_regions(held, is_written=True)):
        group = _regions_that_share_bytes(spanning, held)
        if not group:
            continue
        names = list(dict.fromkeys(region.name for region in group))
        loaded = read([by_name[name]._replace(device=host, into=None) for name in names])
        if not _all_survive(group, held, loaded):
            cause = f"{listing(names)} share memory in the module, which is untouched, but differ in {where}"
            raise CheckpointError(printable(f"{cause}; give each its own memory"))


def _regions_that_share_bytes(regions: list[_Region], held: Mapping[str, torch.Tensor]) -> list[_Region]:
    """The regions that have a byte in common with another. The halves of stacked experts interleave, but share none."""
    footprints = {}
    for region in regions:
        part = parts_of(held[region.name])[region.part]
        footprints[region] = footprint(region.start, part.shape, part.stride(), part.itemsize)
    sharing = set()
    for first, second in itertools.combinations(regions, 2):
        if second.start < first.stop and np.shares_memory(footprints[first], footprints[second]):
            sharing |= {first, second}
    return sorted(sharing)


def _all_survive(group: list[_Region], held: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> bool:
    """Whether all of the regions' values can be read back, once written to scratch memory laid out as theirs is."""
    base = group[0].start // _ALIGNMENT * _ALIGNMENT
    scratch = torch.empty(max(region.stop for region in group) - base, dtype=torch.uint8, device="cpu")
    written = []
    for region in group:
        destination = parts_of(held[region.name])[region.part]
        values = parts_of(loaded[region.name])[region.part]
        memory = scratch[region.start - base : region.stop - base].view(destination.dtype)
        view = memory.as_strided(destination.shape, destination.stride())
        view.copy_(values)
        written.append((view, values))
    return all(torch.equal(_as_bytes(view), _as_bytes(values)) for view, values in written)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bytes, since as bytes a NaN equals itself."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
