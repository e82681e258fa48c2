"""Views, copies and picks of a packed weight, which decode nothing or only what was picked.

Each function in `OPERATIONS` takes its operation's arguments, with a `Packed` for each QuantTensor. It may return None,
which leaves the operation to the fallback in `tensor.py`.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from gpuload.quant.geometry import contiguous_strides, is_whole, meta_tensor, reach, same_order
from gpuload.quant.matmul import can_fuse, upload_codebook
from gpuload.quant.packed import Packed, can_cut_first_dim, dense_twin, pick_entries

aten = torch.ops.aten


def view(func: Any, source: Packed, *args: Any, **kwargs: Any) -> Any:
    """Run any view operation, and return a `Packed` for each view. They stay packed so that a write to one raises."""
    with torch.inference_mode(False):  # so that the meta tensor is an ordinary one, which may be viewed in any way
        meta_views = func(meta_tensor(source.layout), *args, **kwargs)

    def pack(viewed: torch.Tensor) -> Packed:
        if viewed.dtype != source.layout.dtype or viewed.is_neg():
            raise RuntimeError("a QuantTensor's bits cannot be read in another way; use .parts or .dequantize()")
        offset = int(viewed.storage_offset())
        layout = source.layout._replace(size=tuple(viewed.shape), stride=viewed.stride(), offset=offset)
        return _trim(Packed(source.parts, layout, source.origin))

    return tree_map_only(torch.Tensor, pack, meta_views)


def _trim(packed: Packed) -> Packed:
    """The same view, holding only the experts or rows that it covers, so that using it decodes no others."""
    layout = packed.layout
    if not can_cut_first_dim(layout) or 0 in layout.size:
        return packed

    # An entry is one index of the base's first dimension: an expert or a row.
    entry_shape = layout.base[1:]
    entry_values = math.prod(entry_shape)
    first = layout.offset // entry_values
    last = (layout.offset + reach(layout.size, layout.stride)) // entry_values
    dropped_values = first * entry_values
    origin = None if packed.origin is None else packed.origin + dropped_values
    layout = layout._replace(offset=layout.offset - dropped_values)

    is_within_one_entry = first == last and len(layout.size) < len(layout.base)
    if is_within_one_entry:  # the parts lose that dimension, and the next one may be trimmed in turn
        parts = {name: part[first] for name, part in packed.parts.items()}
        return _trim(Packed(parts, layout._replace(base=entry_shape), origin))

    count = last - first + 1
    if count == layout.base[0]:
        return packed
    parts = {name: part[first : last + 1] for name, part in packed.parts.items()}
    return Packed(parts, layout._replace(base=(count, *entry_shape)), origin)


def _alias(source: Packed) -> Packed:
    return source


def _swap(items: tuple[int, ...], first: int, second: int) -> tuple[int, ...]:
    result = list(items)
    result[first] = items[second]
    result[second] = items[first]
    return tuple(result)


def _transpose(source: Packed, first: int, second: int) -> Packed | None:
    """Every matmul begins with this view, so it is worked out here, which is faster than on a meta tensor."""
    layout = source.layout
    dims = len(layout.size)
    if not (-dims <= first < dims and -dims <= second < dims):
        return None
    size = _swap(layout.size, first, second)
    stride = _swap(layout.stride, first, second)
    return Packed(source.parts, layout._replace(size=size, stride=stride), source.origin)


def _t(source: Packed) -> Packed | None:
    return _transpose(source, 0, 1) if len(source.layout.size) == 2 else None


def _as_strided(source: Packed, size: list[int], stride: list[int], storage_offset: int | None = None) -> Any:
    """Unlike other views, this one counts from the start of the dense twin's storage, and can leave its source."""
    remedy = "call it on the whole weight, or on .dequantize()"
    if source.origin is None:
        raise RuntimeError(f"as_strided cannot reach into a copy of a packed view; {remedy}")
    offset = source.layout.offset if storage_offset is None else storage_offset - source.origin
    if offset < 0 or offset + reach(size, stride) >= math.prod(source.layout.base):
        raise RuntimeError(f"as_strided cannot reach beyond the values that this QuantTensor holds; {remedy}")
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
    memory_format = memory_format or torch.preserve_format
    if not dtype.is_floating_point:
        return None

    origin: int | None
    if _dense_copy_keeps_strides(source, memory_format):
        origin = -layout.offset  # a dense copy's storage starts with the view's first value
    elif memory_format == torch.preserve_format:
        origin = None  # a dense copy would close the view's gaps, and a packed one cannot
    else:
        return None  # other strides were asked for

    stays_in_place = options.get("device") in (None, source.device) and not options.get("pin_memory")
    if stays_in_place and dtype != layout.dtype:
        return Packed(source.parts, layout._replace(dtype=dtype), origin)

    parts = {name: aten._to_copy(part, **options) for name, part in source.parts.items()}
    copy = Packed(parts, layout._replace(dtype=dtype), origin)
    upload_codebook(copy)
    return copy


def _dense_copy_keeps_strides(source: Packed, memory_format: torch.memory_format) -> bool:
    layout = source.layout
    if memory_format == torch.preserve_format and is_whole(layout):  # the usual case, which needs no meta tensor
        return True
    dense_copy = torch.empty_like(meta_tensor(layout), memory_format=memory_format)
    return same_order(layout.size, layout.stride, dense_copy.stride())


def _values_at(entries: Packed, indices: torch.Tensor) -> torch.Tensor:
    """Decode what `pick_entries` gave for `indices`, as [*indices.shape, *the shape of an entry]."""
    return dense_twin(entries).view((*indices.shape, *entries.layout.size[1:]))


def _embedding(weight: Any, indices: Any, *_: Any) -> torch.Tensor | None:
    """Decode only the rows that are looked up. The other arguments affect only the gradient."""
    if not isinstance(indices, torch.Tensor) or len(weight.layout.size) != 2:
        return None
    rows = pick_entries(weight, indices)
    if rows is None:
        return None
    return _values_at(rows, indices).contiguous()


def _index(source: Packed, indices_by_dim: list[torch.Tensor | None]) -> torch.Tensor | Packed | None:
    """`weight[indices]`, which decodes at most the rows or experts that it picks."""
    indices, *other_dims = indices_by_dim
    if indices is None or other_dims:
        return None
    entries = pick_entries(source, indices, torch.Tensor.__getitem__)
    if entries is None:
        return None

    # Experts are picked for `bmm`, which can be fused if they stay packed.
    are_experts = len(source.layout.size) == 3 and indices.dim() == 1
    has_known_size = are_experts and isinstance(indices.shape[0], int)  # a layout cannot hold a compiler's symbol
    if has_known_size and can_fuse(source):
        return entries
    return _values_at(entries, indices)


def _cat(tensors: list[Any], dim: int = 0) -> Packed | None:
    """Rows of one block type are joined as they are, which keeps packed a QKV that a converter takes apart."""
    first = tensors[0]
    if dim != 0 or not all(isinstance(each, Packed) and is_whole(each.layout) for each in tensors):
        return None
    layout = first.layout
    kinds = {(each.layout.format, each.layout.dtype, each.device, each.layout.size[1:]) for each in tensors}
    has_own_rows = all(each.layout.size == each.layout.base for each in tensors)
    if len(kinds) > 1 or layout.format.kind != "blocks" or len(layout.size) < 2 or not has_own_rows:
        return None
    blocks = torch.cat([each.parts["blocks"] for each in tensors])
    shape = (len(blocks), *layout.size[1:])
    return Packed({"blocks": blocks}, layout._replace(base=shape, size=shape, stride=contiguous_strides(shape)))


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
    aten.cat.default: _cat,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
}
