"""QuantTensor: a weight that stays packed, and decodes when an operation needs its values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, Format
from gpuload.quant import saved
from gpuload.quant.backends import KERNEL_DTYPES, check_backend
from gpuload.quant.decode import decode, exact_dtype, undecodable
from gpuload.quant.saved import Layout, format_of
from gpuload.runtime import devices

aten = torch.ops.aten


def _part_names(spelled: str) -> list[str]:
    return [part.name for part in format_of(spelled).parts] or ["blocks"]


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def wrap(
    format: Format,
    parts: Mapping[str, torch.Tensor],
    base: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool = False,
) -> QuantTensor:
    return QuantTensor(
        parts, Layout(saved.spelled(format), tuple(base), transposed, tuple(shape), _strides(shape), 0, dtype)
    )


class QuantTensor(torch.Tensor):
    """A read-only tensor of packed values. `shape` and `dtype` are those that it decodes to."""

    _layout: Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parts: Mapping[str, torch.Tensor], layout: Layout) -> QuantTensor:
        device = next(iter(parts.values())).device
        return cls._make_wrapper_subclass(
            cls, layout.size, layout.stride, layout.offset, dtype=layout.dtype, device=device
        )

    def __init__(self, parts: Mapping[str, torch.Tensor], layout: Layout) -> None:
        self._layout = layout
        for name, part in parts.items():  # torch.compile finds inner tensors as attributes
            setattr(self, f"_part_{name}", part)

    @classmethod
    def from_blocks(cls, data: torch.Tensor, format: str, shape: Sequence[int]) -> QuantTensor:
        """Wrap GGUF blocks, given as uint8. It decodes to bfloat16 until `.to(dtype)` says otherwise."""
        if format not in BLOCKS:
            raise ValueError(f"{format!r} is not a GGUF block type; they are {', '.join(BLOCKS)}")
        known, shape = BLOCKS[format], tuple(shape)
        if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
            raise ValueError(f"the blocks must be a uint8 tensor, not {getattr(data, 'dtype', type(data).__name__)}")
        if not shape or min(shape) < 0 or shape[-1] % known.block:
            raise ValueError(f"the rows of shape {list(shape)} are not whole {known} blocks of {known.block} values")
        in_bytes = (*shape[:-1], shape[-1] // known.block * known.block_bytes)
        if data.numel() != math.prod(in_bytes):
            raise ValueError(f"{known} of shape {list(shape)} takes {math.prod(in_bytes)} bytes, not {data.numel()}")
        return wrap(known, {"blocks": data.contiguous().view(in_bytes)}, shape, shape, torch.bfloat16)

    @property
    def format(self) -> str:
        return format_of(self._layout.format).name

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The packed tensors, by their stored names. GGUF types have one, "blocks"."""
        return {name: getattr(self, f"_part_{name}") for name in _part_names(self._layout.format)}

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts.values())

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return dequantize(self, dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantTensor({self.format}, {list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def record_stream(self, stream: Any) -> None:
        """As for any tensor: its memory is not reused until the work now queued on `stream` is done."""
        for part in self.parts.values():
            part.record_stream(stream)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def data_ptr(self) -> int:
        # accelerate tells tied weights by address. The high bit makes a kernel fault rather than read packed bytes.
        return next(iter(self.parts.values())).data_ptr() | 1 << 62

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # torch would change the wrapper and keep the old parts
            raise RuntimeError(_READ_ONLY.format("assigning .data"))
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (saved.VERSION, self.parts, saved.write(self._layout), isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        parts = {name: part.clone() for name, part in self.parts.items()}
        return _restore(saved.VERSION, parts, saved.write(self._layout), isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return [f"_part_{name}" for name in _part_names(self._layout.format)], tuple(self._layout)

    def _stable_hash_for_caching(self) -> str:
        parts = [(part.shape, part.stride(), part.dtype) for part in self.parts.values()]
        return repr((self._layout, self.device, self.requires_grad, parts))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], layout: Any, size: Any, stride: Any) -> QuantTensor:
        parts = {name.removeprefix("_part_"): part for name, part in inner.items()}
        return QuantTensor(parts, Layout(*layout)._replace(size=tuple(size), stride=tuple(stride)))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.record_stream.default:  # its schema calls it a write
            return args[0].record_stream(args[1])
        # Inference mode hands over composite ops whole, and `.to()` would fall through to a dense result.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(isinstance(tensor, QuantTensor) for tensor in tree_leaves(written)):
            raise RuntimeError(_READ_ONLY.format(func))
        if args and isinstance(args[0], QuantTensor):
            if func.is_view:
                return _view(func, args, kwargs)
            if func in _PACKED_OPS and (result := _PACKED_OPS[func](*args, **kwargs)) is not None:
                return result
        if func is aten._grouped_mm.default and (used := _used_experts(given)) is not None:
            return func(given.pop("self"), **given | used)
        args, kwargs = tree_map_only(QuantTensor, _values, (args, kwargs))
        return func(*args, **kwargs)


_READ_ONLY = "a QuantTensor is read-only, so {} cannot write to it; replace it, or work on its .dequantize()"


def _restore(version: int, parts: dict[str, torch.Tensor], layout: Sequence[Any], is_parameter: bool) -> torch.Tensor:
    """Saved files name this function: it keeps its module, its name, and every version that was ever written."""
    tensor = QuantTensor(parts, saved.read(version, layout))
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([_restore])


@torch.library.custom_op("gpuload::decode", mutates_args=())
def _decode(format: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    out = devices.empty(shape, dtype, parts[0].device)
    decode(format_of(format), dict(zip(_part_names(format), parts, strict=True)), out, "auto")
    return out


@_decode.register_fake
def _(format: str, parts: list[torch.Tensor], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


def _values(tensor: QuantTensor) -> torch.Tensor:
    layout = tensor._layout
    decoded = _decode(layout.format, list(tensor.parts.values()), layout.base, exact_dtype(layout.dtype))
    return _viewed(decoded.to(layout.dtype), layout)


def _viewed(decoded: torch.Tensor, layout: Layout) -> torch.Tensor:
    # The copy gives the strides of the dense weight, and so the same matrix products to the last bit.
    flat = decoded.mT.contiguous() if layout.transposed else decoded
    return flat.as_strided(layout.size, layout.stride, layout.offset)


def dequantize(
    quantized: QuantTensor, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None, backend: str = "auto"
) -> torch.Tensor:
    """Decode in float32 and round once, to `dtype`, else to `out`'s dtype, else to the tensor's own."""
    if not isinstance(quantized, QuantTensor):
        raise TypeError(f"dequantize takes a QuantTensor, not {type(quantized).__name__}; see QuantTensor.from_blocks")
    dtype = dtype or (quantized if out is None else out).dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"a weight decodes to a floating dtype, not {dtype}")
    wanted = list(quantized.shape), dtype, quantized.device
    if out is not None and (isinstance(out, QuantTensor) or (list(out.shape), out.dtype, out.device) != wanted):
        given = f"a {type(out).__name__} of shape {list(out.shape)}, {out.dtype}, on {out.device}"
        raise ValueError("out must be a dense tensor of shape {}, {}, on {}, not {}".format(*wanted, given))
    format = format_of(quantized._layout.format)
    if cause := undecodable(format):
        raise CheckpointError(cause)
    if out is None and (torch.compiler.is_compiling() or quantized.is_meta):
        return _values(QuantTensor(quantized.parts, quantized._layout._replace(dtype=dtype))).contiguous()

    check_backend(backend, quantized.device)
    base = quantized._layout.base
    out = devices.empty(quantized.shape, dtype, quantized.device) if out is None else out
    if _is_whole(quantized) and dtype in KERNEL_DTYPES and out.is_contiguous():
        decode(format, quantized.parts, out.detach().view(base), backend)
        return out
    decoded = devices.empty(base, exact_dtype(dtype), quantized.device)
    decode(format, quantized.parts, decoded, backend)
    return out.copy_(_viewed(decoded, quantized._layout))


def _is_whole(tensor: QuantTensor) -> bool:
    return tensor.is_contiguous() and tensor.numel() == math.prod(tensor._layout.base) and not tensor._layout.transposed


def _leading_dims(layout: Layout) -> int:
    """How many of the base's first dimensions are also those of every part."""
    return len(layout.base) - (2 if layout.transposed or format_of(layout.format).scheme else 1)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    """Views stay packed, so that writing to one raises too. Each keeps only the experts or rows that it covers."""
    source: QuantTensor = args[0]
    if func in (aten.detach.default, aten.alias.default):
        views: Any = source
    else:
        _, base, _, size, stride, offset, dtype = source._layout
        with torch.inference_mode(False):
            shadow = torch.empty(base, dtype=dtype, device="meta").as_strided(size, stride, offset)
            views = func(shadow, *args[1:], **kwargs)

    def packed_view(view: torch.Tensor) -> QuantTensor:
        if view.dtype != source.dtype:
            raise RuntimeError("a QuantTensor's bits cannot be viewed as another dtype; use .parts or .dequantize()")
        offset = int(view.storage_offset())
        layout = source._layout._replace(size=tuple(view.shape), stride=view.stride(), offset=offset)
        return QuantTensor(*_trimmed(source.parts, layout))

    # A view and its base must agree on being inference tensors.
    with torch.inference_mode(source.is_inference()):
        return tree_map_only(torch.Tensor, packed_view, views)


def _trimmed(parts: dict[str, torch.Tensor], layout: Layout) -> tuple[dict[str, torch.Tensor], Layout]:
    if not _leading_dims(layout) or 0 in layout.size:
        return parts, layout
    each = math.prod(layout.base[1:])
    reach = sum((size - 1) * stride for size, stride in zip(layout.size, layout.stride, strict=True))
    first, last = layout.offset // each, (layout.offset + reach) // each
    layout = layout._replace(offset=layout.offset - first * each)
    if first == last and len(layout.size) < len(layout.base):
        return _trimmed({name: part[first] for name, part in parts.items()}, layout._replace(base=layout.base[1:]))
    if last - first + 1 == layout.base[0]:
        return parts, layout
    kept = {name: part[first : last + 1] for name, part in parts.items()}
    return kept, layout._replace(base=(last - first + 1, *layout.base[1:]))


def _to_copy(source: QuantTensor, *, memory_format: Any = None, **options: Any) -> QuantTensor | None:
    dtype = options.pop("dtype", None) or source.dtype
    reorders = memory_format not in (None, torch.preserve_format) and not source.is_contiguous(
        memory_format=memory_format
    )
    if reorders or not dtype.is_floating_point:
        return None
    parts = {name: aten._to_copy(part, **options) for name, part in source.parts.items()}
    return QuantTensor(parts, source._layout._replace(dtype=dtype))


def _gather(source: QuantTensor, indices: torch.Tensor, pick: Callable[..., torch.Tensor]) -> torch.Tensor | None:
    """`source[indices]`, decoding only those rows or experts."""
    layout = source._layout
    each = math.prod(layout.base[1:])
    by_first_dim = (layout.size[:1], layout.stride[:1], layout.offset) == (layout.base[:1], (each,), 0)
    if not by_first_dim or not _leading_dims(layout) or indices.dtype not in (torch.int32, torch.int64):
        return None
    flat = indices.reshape(-1)
    parts = {name: pick(part, flat) for name, part in source.parts.items()}
    count = flat.numel()
    picked = QuantTensor(parts, layout._replace(base=(count, *layout.base[1:]), size=(count, *layout.size[1:])))
    return _values(picked).view(*indices.shape, *layout.size[1:]) if indices.dim() else _values(picked)[0]


def _select_rows(part: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return part.index_select(0, rows)


def _index(source: QuantTensor, indices: list[torch.Tensor | None]) -> torch.Tensor | None:
    first, *others = indices
    return None if first is None or others else _gather(source, first, torch.Tensor.__getitem__)


def _used_experts(given: dict[str, Any]) -> dict[str, Any] | None:
    """For a grouped product, only the experts that have tokens: one token uses few of them."""
    tokens, mat2, offs = given["self"], given["mat2"], given.get("offs")
    # Under torch.compile these are stand-ins, with no values to look at.
    if (
        type(offs) is not torch.Tensor
        or type(tokens) is not torch.Tensor
        or tokens.dim() != 2
        or given.get("bias") is not None
    ):
        return None
    used = offs.diff(prepend=offs.new_zeros(1)).nonzero().flatten()
    weights = _gather(mat2, used, _select_rows) if mat2.dim() == 3 and len(used) else None
    return None if weights is None else {"mat2": weights, "offs": offs[used]}


# Each may return None, to fall back on decoding the whole tensor.
_PACKED_OPS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten._to_copy.default: _to_copy,
    aten.clone.default: _to_copy,
    aten.embedding.default: lambda weight, indices, *_: _gather(weight, indices, _select_rows),
    aten.index.Tensor: _index,
}
