"""What a QuantTensor holds, as a plain record, and the way from that to its values.

Its *dense twin* is the ordinary tensor that it stands for: the one that loading dense, and then taking the same views,
would have given.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.quant.decode import check_allocated, decode, exact_dtype
from gpuload.quant.geometry import Layout, is_whole
from gpuload.quant.saved import format_from_text, format_to_text
from gpuload.quant.scaled_rows import can_pick_rows, pick_rows
from gpuload.runtime import devices


@dataclass(slots=True)
class Packed:
    """Packed parts, and the view of their values that a tensor shows."""

    parts: dict[str, torch.Tensor]
    layout: Layout
    # Where the parts' first value lies in the dense twin's storage. A view keeps only the rows or experts that it
    # covers, so the twin's storage offset is `origin + layout.offset`. None if the twin's storage is in another order.
    origin: int | None = 0

    @property
    def device(self) -> torch.device:
        return next(iter(self.parts.values())).device


@functools.cache
def part_names(format_text: str) -> tuple[str, ...]:
    """The names of a format's parts, in order."""
    format = format_from_text(format_text)
    if format.kind == "blocks":
        return ("blocks",)
    return tuple(part.name for part in format.parts)


def can_cut_first_dim(layout: Layout) -> bool:
    """Whether the base's first dimension is also that of every part, so that it can be cut with no decoding."""
    if format_from_text(layout.format).kind == "blocks" and not layout.transposed:
        return len(layout.base) > 1  # each row stands alone
    return len(layout.base) > 2  # each matrix does


def _select(part: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return part.index_select(0, indices)


def picked(
    source: Packed, indices: torch.Tensor, pick: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _select
) -> Packed | None:
    """A packed copy of the rows or experts at `indices`, as one flat stack. None if that would need decoding.

    `pick(part, flat_indices)` takes them from each part, and so decides what a negative index means.
    """
    layout = source.layout
    if indices.dtype not in (torch.int32, torch.int64):
        return None
    entry_values = math.prod(layout.base[1:])
    shares_first_dim = layout.size[:1] == layout.base[:1] and layout.stride[:1] == (entry_values,)
    if not shares_first_dim or layout.offset != 0:
        return None

    flat_indices = indices.reshape(-1)
    count = flat_indices.numel()
    format = format_from_text(layout.format)
    if can_cut_first_dim(layout):
        parts = {name: pick(part, flat_indices) for name, part in source.parts.items()}
    elif len(layout.base) == 2 and not layout.transposed and can_pick_rows(format):
        rows = pick(torch.arange(layout.base[0], device=source.device), flat_indices)
        format, parts = pick_rows(format, source.parts, layout.base, rows)
        layout = layout._replace(format=format_to_text(format))
    else:
        return None
    layout = layout._replace(base=(count, *layout.base[1:]), size=(count, *layout.size[1:]))
    return Packed(parts, layout, origin=None)


@torch.library.custom_op("gpuload::decode", mutates_args=())
def _decode_op(format: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Decoding as a custom op, which `torch.compile` calls without looking inside."""
    out = devices.empty(shape, dtype, parts[0].device)
    named_parts = dict(zip(part_names(format), parts, strict=True))
    decode(format_from_text(format), named_parts, out, "auto")
    return out


@_decode_op.register_fake
def _(format: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


def values(packed: Packed) -> torch.Tensor:
    """The dense twin, by way of operations that `torch.compile` can trace."""
    layout = packed.layout
    base = _decode_op(layout.format, list(packed.parts.values()), layout.base, exact_dtype(layout.dtype))
    return _viewed(base.to(layout.dtype), layout)


def decode_into(packed: Packed, out: torch.Tensor, backend: str) -> None:
    """Fill `out`, which has the view's shape, and may have any strides and any floating dtype."""
    layout = packed.layout
    format = format_from_text(layout.format)
    check_allocated(format, {"out": out})
    if is_whole(layout) and out.dtype in KERNEL_DTYPES and out.is_contiguous():
        decode(format, packed.parts, out.detach().view(layout.base), backend)
        torch.autograd.graph.increment_version(out)  # autograd does not see a kernel's write
        return
    base = devices.empty(layout.base, exact_dtype(out.dtype), out.device)
    decode(format, packed.parts, base, backend)
    out.copy_(_viewed(base, layout))


def _viewed(base: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The layout's view of all that its parts decoded to."""
    if layout.transposed:
        # The copy gives the strides of the dense twin, and so the same matrix products to the last bit.
        base = base.mT.contiguous()
    return base.as_strided(layout.size, layout.stride, layout.offset)
