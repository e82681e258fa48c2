"""Whether a module's own memory can take a load. The lanes write by address, so torch checks nothing for them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from gpuload.errors import CheckpointError, listing
from gpuload.quant.tensor import QuantTensor
from gpuload.transfer.targets import Target

Reader = Callable[[Sequence[Target]], Mapping[str, torch.Tensor]]

_ALIGNMENT = 16  # of the widest element, and of a kernel's widest access


def memory_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold its bytes."""
    return list(tensor.parts.values()) if isinstance(tensor, QuantTensor) else [tensor]


def obstacle(tensor: torch.Tensor, owners: Sequence[nn.Module]) -> str | None:
    """Why the tensor can be neither filled nor replaced, if it cannot."""
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet; run the module once"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantized by torch; load into a dense one, and convert that"
    if tensor.is_meta and any(map(_offloads, owners)):
        return "is offloaded by accelerate, whose hook would bring back the old values; remove the hooks"
    # Whatever freed it, such as FSDP, will bring back the old values too.
    if type(tensor.detach()) is torch.Tensor and not tensor.is_meta and _is_freed(tensor):
        return "has had its memory freed; gather or allocate it first"
    return None


def _offloads(module: nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(member, "offload", False) for member in getattr(hook, "hooks", [hook]))


def _reach(tensor: torch.Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _is_freed(tensor: torch.Tensor) -> bool:
    needed = int(tensor.storage_offset()) * tensor.itemsize + _reach(tensor)
    return tensor.numel() > 0 and (tensor.untyped_storage().nbytes() < needed or not tensor.data_ptr())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether each element has bytes of its own, which hold its value as it is."""
    if type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
        return False
    if _is_freed(tensor) or tensor.data_ptr() % tensor.itemsize:
        return False
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < covered:
            return False
        covered += (size - 1) * stride
    return True


def has_same_packing(held: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether both are packed, and `new`'s parts can be written over `held`'s."""
    if not (isinstance(held, QuantTensor) and isinstance(new, QuantTensor)) or held._layout != new._layout:
        return False
    for own, other in zip(held.parts.values(), new.parts.values(), strict=True):
        if (own.shape, own.dtype) != (other.shape, other.dtype):
            return False
        if not own.is_contiguous() or own.data_ptr() % _ALIGNMENT or _is_freed(own):
            return False
    return True


class _Region(NamedTuple):
    """The addresses that filling one plain tensor may write to."""

    device: str
    start: int
    stop: int
    target: Target
    part: int  # in `memory_of` its destination


def _overlapping(targets: Sequence[Target]) -> Iterator[list[_Region]]:
    regions = [
        _Region(str(target.device), part.data_ptr(), part.data_ptr() + _reach(part), target, number)
        for target in targets
        if target.into is not None
        for number, part in enumerate(memory_of(target.into))
        if part.numel()
    ]
    regions.sort(key=lambda region: (region.device, region.start))
    for _, on_device in itertools.groupby(regions, lambda region: region.device):
        groups: list[list[_Region]] = []
        end = 0
        for region in on_device:
            if region.start >= end:
                groups.append([])
            groups[-1].append(region)
            end = max(end, region.stop)
        yield from (group for group in groups if len(group) > 1)


def require_consistent(targets: Sequence[Target], read: Reader, where: str) -> None:
    """Tensors may share memory, as a fused weight and its slices do. Each must keep its values once all are written.

    The load is rehearsed on the host, for just those tensors.
    """
    host = torch.device("cpu")
    for group in _overlapping(targets):
        on_host = {region.target.name: region.target._replace(device=host, into=None) for region in group}
        loaded = read(list(on_host.values()))
        first = group[0].start // _ALIGNMENT * _ALIGNMENT
        scratch = torch.empty(max(region.stop for region in group) - first, dtype=torch.uint8, device=host)
        written = []
        for region in group:
            assert region.target.into is not None
            held = memory_of(region.target.into)[region.part]
            values = memory_of(loaded[region.target.name])[region.part]
            view = scratch[region.start - first : region.stop - first].view(held.dtype)
            written.append((view.as_strided(held.shape, held.stride()).copy_(values), values))
        if not all(has_same_bits(view, values) for view, values in written):
            cause = f"{listing(on_host)} share memory in the module, which is untouched, but differ in {where}"
            raise CheckpointError(f"{cause}; give each its own memory")


def has_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    flat = [tensor.clone(memory_format=torch.contiguous_format).view(-1) for tensor in (first, second)]
    return torch.equal(flat[0].view(torch.uint8), flat[1].view(torch.uint8))
