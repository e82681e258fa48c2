"""What a QuantTensor holds, as a plain record, and the way from that to its values.

Its *dense twin* is the ordinary tensor that it stands for: the one that loading dense, and then taking the same views,
would have given.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpuload.formats import BLOCKS, SCALED_NVFP4, Format, Part, Scheme, scaled_format
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.quant.decode import check_allocated, decode, exact_dtype
from gpuload.quant.geometry import Layout, is_whole
from gpuload.quant.scaled_rows import can_pick_rows, pick_rows
from gpuload.runtime import devices

_BLOCK_PARTS = (Part("codes", "blocks"),)


@dataclass(slots=True)
class Packed:
    """Packed parts, and the view of their values that a tensor shows.

    For example, `weight[2:5]` of a Q8_0 weight [8, 96] keeps only three rows: `parts` is {"blocks": uint8 [3, 102]},
    the layout has `base=(3, 96)` and `offset=0`, and `origin` is 192, for the two rows that were dropped.
    """

    parts: dict[str, torch.Tensor]
    layout: Layout
    # Where the parts' first value lies in the dense twin's storage. A view keeps only the rows or experts that it
    # covers, so the twin's storage offset is `origin + layout.offset`. None if the twin's storage is in another order.
    origin: int | None = 0

    @property
    def device(self) -> torch.device:
        return next(iter(self.parts.values())).device


def stored_parts(format: Format) -> tuple[Part, ...]:
    """The role and name of each tensor that a packed weight of this format holds, in order."""
    return format.parts or _BLOCK_PARTS


def can_cut_first_dim(layout: Layout) -> bool:
    """Whether the base's first dimension is also that of every part, so that it can be cut with no decoding."""
    if layout.format.kind == "blocks" and not layout.transposed:
        return len(layout.base) > 1  # each row stands alone
    return len(layout.base) > 2  # each matrix does


def _select(part: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return part.index_select(0, indices)


def pick_entries(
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
    if can_cut_first_dim(layout):
        parts = {name: pick(part, flat_indices) for name, part in source.parts.items()}
    elif len(layout.base) == 2 and not layout.transposed and can_pick_rows(layout.format):
        rows = pick(torch.arange(layout.base[0], device=source.device), flat_indices)
        format, parts = pick_rows(layout.format, source.parts, layout.base, rows)
        layout = layout._replace(format=format)
    else:
        return None
    layout = layout._replace(base=(count, *layout.base[1:]), size=(count, *layout.size[1:]))
    return Packed(parts, layout, origin=None)


@functools.cache
def format_to_json(format: Format) -> str:
    """A format as an argument of a custom op, which may be text but not a record."""
    return json.dumps([format.name, format.scheme, format.parts])


@functools.cache
def format_from_json(text: str) -> Format:
    """The reverse of `format_to_json`."""
    name, scheme_fields, parts = json.loads(text)
    if scheme_fields is None:
        return SCALED_NVFP4 if parts else BLOCKS[name]
    scheme = Scheme(*scheme_fields)
    block_rows, block_columns = scheme.block  # JSON made it a list
    return scaled_format(name, scheme._replace(block=(block_rows, block_columns)), [Part(*part) for part in parts])


def name_parts(format: Format, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """A weight's parts by name, from the list in which a custom op takes them."""
    return {part.name: tensor for part, tensor in zip(stored_parts(format), tensors, strict=True)}


@torch.library.custom_op("gpuload::dequantize", mutates_args=())
def _dequantize_op(format_json: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Decoding as a custom op, which `torch.compile` calls without looking inside."""
    format = format_from_json(format_json)
    out = devices.empty(shape, dtype, parts[0].device)
    decode(format, name_parts(format, parts), out, "auto")
    return out


@_dequantize_op.register_fake
def _(format_json: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


def dense_twin(packed: Packed) -> torch.Tensor:
    """Decode a view, with the strides that it would have had dense, by operations that `torch.compile` can trace."""
    layout = packed.layout
    parts = list(packed.parts.values())
    base = _dequantize_op(format_to_json(layout.format), parts, layout.base, exact_dtype(layout.dtype))
    return _take_view(base.to(layout.dtype), layout)


def decode_into(packed: Packed, out: torch.Tensor, backend: str) -> None:
    """Fill `out`, which has the view's shape, and may have any strides and any floating dtype."""
    layout = packed.layout
    check_allocated(layout.format, {"out": out})
    if is_whole(layout) and out.dtype in KERNEL_DTYPES and out.is_contiguous():
        decode(layout.format, packed.parts, out.detach().view(layout.base), backend)
        torch.autograd.graph.increment_version(out)  # autograd does not see a kernel's write
        return
    base = devices.empty(layout.base, exact_dtype(out.dtype), out.device)
    decode(layout.format, packed.parts, base, backend)
    out.copy_(_take_view(base, layout))


def _take_view(base: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The layout's view of all that its parts decoded to."""
    if layout.transposed:
        # The copy gives the strides of the dense twin, and so the same matmuls to the last bit.
        base = base.mT.contiguous()
    return base.as_strided(layout.size, layout.stride, layout.offset)
