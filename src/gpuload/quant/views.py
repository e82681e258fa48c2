"""Views, copies and picks of a packed weight, which decode nothing or only what was picked.

Each function takes its operation's arguments, with a `Packed` for each QuantTensor. It may return None, to fall back on
decoding the whole weight.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from gpuload.quant.packed import Packed, is_whole, leading_dims, picked, same_order, values
from gpuload.quant.products import can_fuse, prepare
from gpuload.quant.saved import Layout

aten = torch.ops.aten


def view(func: Any, source: Packed, *args: Any, **kwargs: Any) -> Any:
    """Any view operation. Views stay packed, so that writing to one raises too."""
    # The shadow is an ordinary tensor in any mode, so that it may be viewed.
    with torch.inference_mode(False):
        shadows = func(_shadow(source.layout), *args, **kwargs)

    def packed_view(shadow: torch.Tensor) -> Packed:
        if shadow.dtype != source.layout.dtype or shadow.is_neg():
            raise RuntimeError("a QuantTensor's bits cannot be read in another way; use .parts or .dequantize()")
        offset = int(shadow.storage_offset())
        layout = source.layout._replace(size=tuple(shadow.shape), stride=shadow.stride(), offset=offset)
        return _trimmed(Packed(source.parts, layout, source.origin))

    return tree_map_only(torch.Tensor, packed_view, shadows)


def _shadow(layout: Layout) -> torch.Tensor:
    """A tensor of that geometry with no values, on which torch works out what an operation does to it."""
    base = torch.empty(layout.base, dtype=layout.dtype, device="meta")
    return base.as_strided(layout.size, layout.stride, layout.offset)


def _reach(size: Sequence[int], stride: Sequence[int]) -> int:
    """From a view's first element to its last."""
    return sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def _trimmed(packed: Packed) -> Packed:
    """With only the experts or rows that its view covers."""
    layout = packed.layout
    if not leading_dims(layout) or 0 in layout.size:
        return packed
    each = math.prod(layout.base[1:])
    first = layout.offset // each
    last = (layout.offset + _reach(layout.size, layout.stride)) // each
    origin = None if packed.origin is None else packed.origin + first * each
    layout = layout._replace(offset=layout.offset - first * each)

    if first == last and len(layout.size) < len(layout.base):
        parts = {name: part[first] for name, part in packed.parts.items()}
        return _trimmed(Packed(parts, layout._replace(base=layout.base[1:]), origin))
    count = last - first + 1
    if count == layout.base[0]:
        return packed
    parts = {name: part[first : last + 1] for name, part in packed.parts.items()}
    return Packed(parts, layout._replace(base=(count, *layout.base[1:])), origin)


def _alias(source: Packed) -> Packed:
    return source


def _transpose(source: Packed, first: int = 0, second: int = -1) -> Packed | None:
    """Every product begins with this view, so it does without a shadow."""
    layout = source.layout
    dims = len(layout.size)
    if not (-dims <= first < dims and -dims <= second < dims):
        return None
    size = list(layout.size)
    stride = list(layout.stride)
    size[first], size[second] = size[second], size[first]
    stride[first], stride[second] = stride[second], stride[first]
    return Packed(source.parts, layout._replace(size=tuple(size), stride=tuple(stride)), source.origin)


def _t(source: Packed) -> Packed | None:
    return _transpose(source) if len(source.layout.size) == 2 else None


def _as_strided(source: Packed, size: list[int], stride: list[int], storage_offset: int | None = None) -> Any:
    """It counts from the start of the twin's storage, and can leave its source's bounds."""
    refusal = "as_strided cannot reach {}; call it on the whole weight, or on .dequantize()"
    if source.origin is None:
        raise RuntimeError(refusal.format("into a copy of a packed view"))
    offset = source.layout.offset if storage_offset is None else storage_offset - source.origin
    if offset < 0 or offset + _reach(size, stride) >= math.prod(source.layout.base):
        raise RuntimeError(refusal.format("beyond the values that this QuantTensor holds"))
    return view(aten.as_strided.default, source, size, stride, offset)


def _slice_inverse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("a QuantTensor's slice does not hold the values around it; use the whole weight")


def _is_set_to(first: Any, second: Any) -> bool:
    if not (isinstance(first, Packed) and isinstance(second, Packed)) or first.layout != second.layout:
        return False
    return all(part.is_set_to(second.parts[name]) for name, part in first.parts.items())


def _copy(source: Packed, *, memory_format: Any = None, dtype: Any = None, **options: Any) -> Packed | None:
    """`clone` and `to`. A change of dtype alone shares the parts, so that autocast copies nothing."""
    layout = source.layout
    dtype = dtype or layout.dtype
    if not dtype.is_floating_point:
        return None

    origin: int | None = -layout.offset
    keeps_strides = memory_format in (None, torch.preserve_format)
    if not (keeps_strides and is_whole(layout)):
        twin = torch.empty_like(_shadow(layout), memory_format=memory_format or torch.preserve_format)
        if not same_order(layout.size, layout.stride, twin.stride()):
            if not keeps_strides:
                return None
            origin = None

    stays = options.get("device") in (None, source.device) and not options.get("pin_memory")
    if stays and dtype != layout.dtype:
        return Packed(source.parts, layout._replace(dtype=dtype), origin)
    parts = {name: aten._to_copy(part, **options) for name, part in source.parts.items()}
    copy = Packed(parts, layout._replace(dtype=dtype), origin)
    prepare(copy)
    return copy


def _decoded(rows: Packed | None, indices: torch.Tensor) -> torch.Tensor | None:
    if rows is None:
        return None
    return values(rows).view((*indices.shape, *rows.layout.size[1:]))


def _embedding(weight: Any, indices: Any, *_: Any) -> torch.Tensor | None:
    if not isinstance(indices, torch.Tensor) or len(weight.layout.size) != 2:
        return None
    rows = _decoded(picked(weight, indices), indices)
    return None if rows is None else rows.contiguous()


def _index(source: Packed, indices: list[torch.Tensor | None]) -> torch.Tensor | Packed | None:
    first, *others = indices
    if first is None or others:
        return None
    chosen = picked(source, first, torch.Tensor.__getitem__)
    # Experts are picked for `bmm`, which can then be fused. A layout cannot hold a size that the compiler left open.
    are_experts = len(source.layout.size) == 3 and first.dim() == 1 and isinstance(first.shape[0], int)
    if are_experts and can_fuse(source):
        return chosen
    return _decoded(chosen, first)


OPERATIONS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.t.default: _t,
    aten.transpose.int: _transpose,
    aten.as_strided.default: _as_strided,
    aten.slice_inverse.default: _slice_inverse,
    aten.is_set_to.default: _is_set_to,
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
}
