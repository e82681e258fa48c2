"""QuantTensor: a weight that stays packed, and decodes when an operation needs its values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, Format
from gpuload.quant import products, saved, views
from gpuload.quant.backends import check_backend
from gpuload.quant.decode import undecodable
from gpuload.quant.packed import Packed, contiguous_strides, decode_into, is_whole, part_names, values
from gpuload.quant.saved import Layout, format_of
from gpuload.runtime import devices

_REMEDY = "use its .dequantize(), or make a module's weights dense with gpuload.unpack(module)"
_READ_ONLY = "a QuantTensor is read-only, so {} cannot write to it; " + _REMEDY
_NO_MEMORY = "a QuantTensor has no dense memory to save, export or put in another tensor's .data; " + _REMEDY


class QuantTensor(torch.Tensor):
    """A read-only tensor of packed values. `shape` and `dtype` are those that it decodes to."""

    _layout: Layout
    _origin: int | None  # see `Packed`

    def __new__(cls, parts: Mapping[str, torch.Tensor], layout: Layout, origin: int | None = 0) -> QuantTensor:
        device = next(iter(parts.values())).device
        offset = layout.offset + (origin or 0)
        tensor = cls._make_wrapper_subclass(cls, layout.size, layout.stride, offset, dtype=layout.dtype, device=device)
        # Some of torch goes straight to the storage, past dispatch. This makes it raise rather than read address 0.
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, _NO_MEMORY)
        return tensor

    def __init__(self, parts: Mapping[str, torch.Tensor], layout: Layout, origin: int | None = 0) -> None:
        attributes = self.__dict__
        attributes["_layout"] = layout
        attributes["_origin"] = origin
        for name, part in parts.items():  # torch.compile finds inner tensors as attributes
            attributes[f"_part_{name}"] = part

    @classmethod
    def from_blocks(cls, data: torch.Tensor, format: str, shape: Sequence[int]) -> QuantTensor:
        """Wrap GGUF blocks. The result decodes to bfloat16 until `.to(dtype)` says otherwise.

        Args:
            data: The blocks, as a uint8 tensor of any shape.
            format: The name of their type, such as "Q4_K".
            shape: That of the values. Each row is whole blocks.
        """
        if format not in BLOCKS:
            raise ValueError(f"{format!r} is not a GGUF block type; they are {', '.join(BLOCKS)}")
        if not isinstance(data, torch.Tensor):
            kind = f"{type(data).__module__}.{type(data).__qualname__}"
            raise ValueError(f"the blocks must be a torch tensor of uint8, not {kind}; torch.tensor(array) makes one")
        if data.dtype != torch.uint8:
            raise ValueError(f"the blocks must be a uint8 tensor, not {data.dtype}")
        known = BLOCKS[format]
        shape = tuple(map(int, shape))
        if not shape or min(shape) < 0 or shape[-1] % known.block:
            raise ValueError(f"the rows of shape {list(shape)} are not whole {known} blocks of {known.block} values")
        in_bytes = (*shape[:-1], shape[-1] // known.block * known.block_bytes)
        if data.numel() != math.prod(in_bytes):
            raise ValueError(f"{known} of shape {list(shape)} takes {math.prod(in_bytes)} bytes, not {data.numel()}")
        return wrap(known, {"blocks": data.contiguous().view(in_bytes)}, shape, shape, torch.bfloat16)

    @property
    def format(self) -> str:
        """The name of its block type or scaled format."""
        return format_of(self._layout.format).name

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The packed tensors, by their stored names. GGUF types have one, "blocks"."""
        return {name: getattr(self, f"_part_{name}") for name in part_names(self._layout.format)}

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of its parts."""
        return sum(part.nbytes for part in self.parts.values())

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Its values as a new dense tensor, in `dtype` or else its own."""
        return dequantize(self, dtype)

    def _packed(self) -> Packed:
        return Packed(self.parts, self._layout, self._origin)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantTensor({self.format}, {list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    # Methods of torch's that go to a tensor's memory without dispatch.

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A decoded copy. It is read-only, since a write would not reach the weight."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def record_stream(self, stream: Any) -> None:
        """As for any tensor: its memory is not reused until the work now queued on `stream` is done."""
        for part in self.parts.values():
            part.record_stream(stream)

    def share_memory_(self) -> QuantTensor:
        for part in self.parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts.values())

    def is_pinned(self) -> bool:  # type: ignore[override]
        return all(part.is_pinned() for part in self.parts.values())

    def data_ptr(self) -> int:
        # accelerate tells tied weights by address. The high bit makes a kernel fault rather than read packed bytes.
        return next(iter(self.parts.values())).data_ptr() | 1 << 62

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError(_NO_MEMORY)

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(_NO_MEMORY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
            return
        if not isinstance(value, QuantTensor):
            raise RuntimeError(_READ_ONLY.format("assigning dense .data"))
        packed = value._packed()
        super().__setattr__("data", value)  # torch changes only the wrapper
        for old_name in self.parts:
            delattr(self, f"_part_{old_name}")
        QuantTensor.__init__(self, packed.parts, packed.layout, packed.origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _restore, (saved.version_of(self._layout), self.parts, saved.write(self._layout), is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        parts = {name: part.clone() for name, part in self.parts.items()}
        copy = QuantTensor(parts, self._layout, self._origin)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)

    # For torch.compile.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return [f"_part_{name}" for name in part_names(self._layout.format)], (*self._layout, self._origin)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Any, size: Any, stride: Any) -> QuantTensor:
        *fields, origin = context
        parts = {name.removeprefix("_part_"): part for name, part in inner.items()}
        return QuantTensor(parts, Layout(*fields)._replace(size=tuple(size), stride=tuple(stride)), origin)

    def _stable_hash_for_caching(self) -> str:
        parts = [(part.shape, part.stride(), part.dtype) for part in self.parts.values()]
        return repr((self._layout, self._origin, self.device, self.requires_grad, parts))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only to take `linear` before torch splits it into three operations, which cost more than the product."""
        if func is F.linear and not torch.compiler.is_compiling():
            result = _direct_linear(*args, **kwargs or {})
            if result is not None:
                return result
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        operation = _OPERATIONS.get(func)
        if operation is not None:
            result = operation(*[arg._packed() if isinstance(arg, QuantTensor) else arg for arg in args], **kwargs)
            if isinstance(result, Packed):
                return _view_of(args[0], result) if func.is_view else _wrapped(result)
            if result is not None:
                return result
        return _any_operation(func, args, kwargs)


_OPERATIONS = views.OPERATIONS | products.OPERATIONS


def _direct_linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    if not isinstance(weight, QuantTensor) or products.is_observed(input, weight, bias):
        return None
    return products.linear(input, weight._packed(), bias)


def _any_operation(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A write raises, a view stays packed, and anything else gets decoded values."""
    if func is torch.ops.aten.record_stream.default:  # its schema calls it a write
        return args[0].record_stream(args[1])
    # Inference mode hands over composite operations whole, and `.to()` would fall through to a dense result.
    result = func.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result

    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in arguments if argument.is_write]
    if any(isinstance(tensor, QuantTensor) for tensor in tree_leaves(written)):
        raise RuntimeError(_READ_ONLY.format(func))

    if func.is_view and isinstance(args[0], QuantTensor):
        source = args[0]
        result = views.view(func, source._packed(), *args[1:], **kwargs)
        return tree_map_only(Packed, lambda view: _view_of(source, view), result)
    args, kwargs = tree_map_only(QuantTensor, lambda tensor: values(tensor._packed()), (args, kwargs))
    return func(*args, **kwargs)


def _wrapped(packed: Packed) -> QuantTensor:
    return QuantTensor(packed.parts, packed.layout, packed.origin)


def _view_of(base: QuantTensor, view: Packed) -> QuantTensor:
    """A view and its base must agree on being inference tensors."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return _wrapped(view)
    with torch.inference_mode(base.is_inference()):
        return _wrapped(view)


def wrap(
    format: Format,
    parts: Mapping[str, torch.Tensor],
    base: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool = False,
) -> QuantTensor:
    """A new weight of that shape, from parts that decode to `base` or, if `transposed`, to its transpose."""
    layout = Layout(
        format=saved.spelled(format),
        base=tuple(base),
        transposed=transposed,
        size=tuple(shape),
        stride=contiguous_strides(shape),
        offset=0,
        dtype=dtype,
    )
    tensor = QuantTensor(parts, layout)
    products.prepare(tensor._packed())
    return tensor


def _restore(version: int, parts: dict[str, torch.Tensor], layout: Sequence[Any], is_parameter: bool) -> torch.Tensor:
    """Saved files name this function: it keeps its module, its name, and every version that was ever written."""
    read = saved.read(version, layout)
    tensor = QuantTensor(parts, read, 0 if is_whole(read) else None)
    products.prepare(tensor._packed())
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([_restore])


def dequantize(
    quantized: QuantTensor, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None, backend: str = "auto"
) -> torch.Tensor:
    """Decode in float32 and round once.

    Args:
        quantized: A packed weight, or a view of one.
        dtype: That of the result. By default it is `out`'s, or else the weight's own.
        out: A dense tensor to fill and return, of the same shape and on the same device.
        backend: "triton", "torch", or "auto" for Triton on CUDA.
    """
    if not isinstance(quantized, QuantTensor):
        raise TypeError(f"dequantize takes a QuantTensor, not {type(quantized).__name__}; see QuantTensor.from_blocks")
    dtype = dtype or (quantized if out is None else out).dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"a weight decodes to a floating dtype, not {dtype}")
    if out is not None:
        _check_out(out, quantized.shape, dtype, quantized.device)
    if cause := undecodable(format_of(quantized._layout.format)):
        raise CheckpointError(cause)
    if out is None and (torch.compiler.is_compiling() or quantized.is_meta):
        return values(Packed(quantized.parts, quantized._layout._replace(dtype=dtype))).contiguous()

    check_backend(backend, quantized.device)
    if out is None:
        out = devices.empty(quantized.shape, dtype, quantized.device)
    decode_into(quantized._packed(), out, backend)
    return out


def _check_out(out: torch.Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
    if isinstance(out, QuantTensor) or out.shape != shape or out.dtype != dtype or out.device != device:
        given = f"a {type(out).__name__} of shape {list(out.shape)}, {out.dtype}, on {out.device}"
        raise ValueError(f"out must be a dense tensor of shape {list(shape)}, {dtype}, on {device}, not {given}")
