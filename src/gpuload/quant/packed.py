"""What a QuantTensor holds, as a plain record, and the way from that to its values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.quant.decode import decode, exact_dtype
from gpuload.quant.saved import Layout, format_of
from gpuload.runtime import devices


@dataclass(slots=True)
class Packed:
    """Packed parts, and the view of their values that a tensor shows. Its dense twin is the tensor it stands for."""

    parts: dict[str, torch.Tensor]
    layout: Layout
    # Where the parts' first value lies in the dense twin's storage, since a view keeps only the parts that it covers.
    # None if the twin's storage is in another order.
    origin: int | None = 0

    @property
    def device(self) -> torch.device:
        return next(iter(self.parts.values())).device


@functools.cache
def part_names(spelled: str) -> tuple[str, ...]:
    return tuple(part.name for part in format_of(spelled).parts) or ("blocks",)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = [max(size, 1) for size in shape]
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def same_order(size: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides reach the same elements. That of a dimension of one element is never used."""
    return all(length == 1 or a == b for length, a, b in zip(size, first, second, strict=True))


def is_whole(layout: Layout) -> bool:
    """Whether the view is all that the parts decode to, in the same order."""
    if layout.transposed or math.prod(layout.size) != math.prod(layout.base):
        return False
    return same_order(layout.size, layout.stride, contiguous_strides(layout.size))


def leading_dims(layout: Layout) -> int:
    """How many of the base's first dimensions are also those of every part."""
    packs_matrices = layout.transposed or format_of(layout.format).kind != "blocks"
    return len(layout.base) - (2 if packs_matrices else 1)


def picked(source: Packed, indices: torch.Tensor, pick: Callable[..., torch.Tensor] | None = None) -> Packed | None:
    """The rows or experts at `indices`, as one flat stack. `pick(part, indices)` takes them from each part."""
    layout = source.layout
    each = math.prod(layout.base[1:])
    shares_first_dim = layout.size[:1] == layout.base[:1] and layout.stride[:1] == (each,) and layout.offset == 0
    if not shares_first_dim or not leading_dims(layout) or indices.dtype not in (torch.int32, torch.int64):
        return None
    flat = indices.reshape(-1)
    count = flat.numel()
    parts = {name: pick(part, flat) if pick else part.index_select(0, flat) for name, part in source.parts.items()}
    return Packed(parts, layout._replace(base=(count, *layout.base[1:]), size=(count, *layout.size[1:])), None)


@torch.library.custom_op("gpuload::decode", mutates_args=())
def _decode(format: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    out = devices.empty(shape, dtype, parts[0].device)
    decode(format_of(format), dict(zip(part_names(format), parts, strict=True)), out, "auto")
    return out


@_decode.register_fake
def _(format: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


def values(packed: Packed) -> torch.Tensor:
    """The dense twin, by way of an operation that `torch.compile` can trace."""
    layout = packed.layout
    decoded = _decode(layout.format, list(packed.parts.values()), layout.base, exact_dtype(layout.dtype))
    return _viewed(decoded.to(layout.dtype), layout)


def decode_into(packed: Packed, out: torch.Tensor, backend: str) -> None:
    """Fill `out`, which has the view's shape, and any strides and floating dtype."""
    layout = packed.layout
    format = format_of(layout.format)
    if is_whole(layout) and out.dtype in KERNEL_DTYPES and out.is_contiguous():
        decode(format, packed.parts, out.detach().view(layout.base), backend)
        return
    decoded = devices.empty(layout.base, exact_dtype(out.dtype), out.device)
    decode(format, packed.parts, decoded, backend)
    out.copy_(_viewed(decoded, layout))


def _viewed(decoded: torch.Tensor, layout: Layout) -> torch.Tensor:
    # The copy gives the strides of the dense weight, and so the same matrix products to the last bit.
    flat = decoded.mT.contiguous() if layout.transposed else decoded
    return flat.as_strided(layout.size, layout.stride, layout.offset)
