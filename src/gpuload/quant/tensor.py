"""QuantTensor: a weight that stays packed, and decodes when an operation needs its values."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from gpuload.errors import CheckpointError, warn
from gpuload.formats import BLOCKS, Format, Part
from gpuload.quant import matmul, saved, views
from gpuload.quant.backends import check_backend
from gpuload.quant.decode import why_undecodable
from gpuload.quant.geometry import Layout, contiguous_strides, is_whole
from gpuload.quant.packed import Packed, decode_into, dense_twin, stored_parts
from gpuload.quant.writes import Trainable, is_idle_copy, written_arguments
from gpuload.runtime import devices

_REMEDY = "use its .dequantize(), or make a module's weights dense with gpuload.unpack(module)"
_READ_ONLY = "a QuantTensor is read-only, so {} cannot write to it; " + _REMEDY
_NO_MEMORY = "a QuantTensor has no dense memory to save, export or put in another tensor's .data; " + _REMEDY

_PART_PREFIX = "_part_"  # each part is an attribute, because that is where torch.compile looks for inner tensors
_UNMAPPED_BIT = 1 << 62  # no real address has it
_OPERATIONS = views.OPERATIONS | matmul.OPERATIONS


class QuantTensor(Trainable):
    """A read-only tensor of packed values. `shape` and `dtype` are those that it decodes to.

    Loading with `dequantize=False` gives these, and so does `QuantTensor.from_blocks`. An operation on one gives what
    it would give for the dense weight, or raises. Views, copies and casts stay packed.

        weight = gpuload.quantize(torch.randn(64, 256), "Q4_K")  # float32 [64, 256], in 64 blocks of 144 bytes
        y = torch.randn(3, 256) @ weight.T  # an ordinary tensor
        rows = weight[:8].half()  # still packed
    """

    # These and the parts are the fields of a `Packed`.
    _layout: Layout
    _origin: int | None

    def __new__(cls, packed: Packed | QuantTensor, requires_grad: bool = False) -> QuantTensor:
        if isinstance(packed, QuantTensor):
            packed = packed._packed()
        layout = packed.layout
        offset = layout.offset + (packed.origin or 0)
        tensor = cls._make_wrapper_subclass(
            cls, layout.size, layout.stride, offset, dtype=layout.dtype, device=packed.device
        )
        # Some of torch goes straight to the storage, past dispatch. This makes it raise rather than read address 0.
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, _NO_MEMORY)
        return tensor

    def __init__(self, packed: Packed | QuantTensor, requires_grad: bool = False) -> None:
        attributes = self.__dict__  # every view comes here, and this is faster than `__setattr__`
        if isinstance(packed, QuantTensor):  # accelerate moves a parameter by calling its class as `nn.Parameter`
            attributes["_is_param"] = True
            packed = packed._packed()
        attributes["_layout"] = packed.layout
        attributes["_origin"] = packed.origin
        for name, part in packed.parts.items():
            attributes[_PART_PREFIX + name] = part

    @classmethod
    def from_blocks(cls, data: torch.Tensor, format: str, shape: Sequence[int]) -> QuantTensor:
        """Wrap GGUF blocks. The result decodes to bfloat16 until `.to(dtype)` says otherwise.

        Args:
            data: The blocks, as a uint8 tensor of any shape.
            format: The name of their type, such as "Q4_K".
            shape: The shape of the values. Each row is whole blocks.
        """
        if format not in BLOCKS:
            raise ValueError(f"{format!r} is not a GGUF block type; they are {', '.join(BLOCKS)}")
        if not isinstance(data, torch.Tensor):
            given = f"{type(data).__module__}.{type(data).__qualname__}"
            raise ValueError(f"the blocks must be a torch tensor of uint8, not {given}; torch.tensor(array) makes one")
        if data.dtype != torch.uint8:
            raise ValueError(f"the blocks must be a uint8 tensor, not {data.dtype}")

        kind = BLOCKS[format]
        shape = tuple(map(int, shape))
        if not shape or min(shape) < 0 or shape[-1] % kind.block:
            raise ValueError(f"the rows of shape {list(shape)} are not whole {kind} blocks of {kind.block} values")
        row_bytes = (shape[-1] // kind.block) * kind.block_bytes
        blocks_shape = (*shape[:-1], row_bytes)
        nbytes = math.prod(blocks_shape)
        if data.numel() != nbytes:
            raise ValueError(f"{kind} of shape {list(shape)} takes {nbytes} bytes, not {data.numel()}")

        blocks = data.contiguous().view(blocks_shape)
        return wrap(kind, {"blocks": blocks}, base=shape, shape=shape, dtype=torch.bfloat16)

    @property
    def format(self) -> str:
        """The name of the weight's block type or scaled format, such as "Q4_K" or "AWQ"."""
        return self._layout.format.name

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The packed tensors, by their stored names. GGUF types have one, "blocks"."""
        parts = {}
        for part in stored_parts(self._layout.format):  # every matmul comes here, and a comprehension is slower
            parts[part.name] = getattr(self, _PART_PREFIX + part.name)
        return parts

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of the packed parts, in bytes."""
        return sum(part.nbytes for part in self.parts.values())

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weight's values as a new dense tensor, decoded in float32 and rounded once.

        Args:
            dtype: The dtype of the result. By default it is the weight's own.
        """
        return dequantize(self, dtype)

    def _format(self) -> Format:
        return self._layout.format

    def _packed(self) -> Packed:
        return Packed(self.parts, self._layout, self._origin)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantTensor({self.format}, {list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    # Torch's own versions of these go to a tensor's memory without dispatch.

    def tolist(self) -> Any:
        """The decoded values, as nested lists."""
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
        """Move the packed parts to shared memory."""
        for part in self.parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts.values())

    def is_pinned(self) -> bool:  # type: ignore[override]
        return all(part.is_pinned() for part in self.parts.values())

    def data_ptr(self) -> int:
        """A number that tells weights apart, which is how accelerate finds ties. It is not an address to read."""
        first_part = next(iter(self.parts.values()))
        return first_part.data_ptr() | _UNMAPPED_BIT  # so that a kernel faults, rather than take bytes for floats

    def new_zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As for any tensor, but with a warning under FSDP, which makes its dense shards this way and has no hook."""
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            warn("FSDP decodes packed weights, so its shards take their dense size; DDP keeps them packed")
        return super().new_zeros(*args, **kwargs)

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
        super().__setattr__("data", value)  # torch changes the shape, dtype and device, but not our attributes
        for old_name in self.parts:
            delattr(self, _PART_PREFIX + old_name)
        QuantTensor.__init__(self, packed)

    # Saving and copying.

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _restore, (saved.VERSION, self.parts, saved.write(self._layout), is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        parts = {name: part.clone() for name, part in self.parts.items()}
        copy = QuantTensor(Packed(parts, self._layout, self._origin))
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)

    # torch.compile takes a subclass apart, traces its inner tensors, and puts it together again.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        attributes = [_PART_PREFIX + name for name in self.parts]
        context = (tuple(self._layout), self._origin)
        return attributes, context

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Any, size: Any, stride: Any) -> QuantTensor:
        layout_fields, origin = context
        layout = Layout(*layout_fields)._replace(size=tuple(size), stride=tuple(stride))
        parts = {attribute.removeprefix(_PART_PREFIX): part for attribute, part in inner.items()}
        return QuantTensor(Packed(parts, layout, origin))

    def _stable_hash_for_caching(self) -> str:
        parts = [(part.shape, part.stride(), part.dtype) for part in self.parts.values()]
        return repr((self._layout, self._origin, self.device, self.requires_grad, parts))

    # Dispatch.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Take `linear` before torch splits it into three operations, which cost more than the matmul."""
        kwargs = kwargs or {}
        if func is F.linear and not torch.compiler.is_compiling():
            result = _direct_linear(*args, **kwargs)
            if result is not None:
                return result
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            # A cast shares the parts, and dispatch is not told whether a copy was asked for.
            if func is torch.Tensor.to and kwargs.get("copy") and _shares_parts(result, args[0]):
                return result.clone()
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Try the function that is registered for the operation, if there is one, and then the fallback."""
        kwargs = kwargs or {}
        registered = _OPERATIONS.get(func)
        if registered is None:
            return _fallback(func, args, kwargs)

        if func is torch.ops.aten.cat.default:
            operands = [tree_map_only(QuantTensor, QuantTensor._packed, args[0]), *args[1:]]
        else:
            operands = [arg._packed() if isinstance(arg, QuantTensor) else arg for arg in args]
        result = registered(*operands, **kwargs)
        if result is None:
            return _fallback(func, args, kwargs)
        if not isinstance(result, Packed):
            return result
        return _view_of(args[0], result) if func.is_view else QuantTensor(result)


def _shares_parts(first: Any, second: Any) -> bool:
    if not (isinstance(first, QuantTensor) and isinstance(second, QuantTensor)):
        return False
    return all(part is second.parts[name] for name, part in first.parts.items())


def _direct_linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    """`F.linear` as a fused matmul with no dispatch, or None if it must go the usual way."""
    if not isinstance(weight, QuantTensor) or matmul.needs_dispatch(input, weight, bias):
        return None
    return matmul.linear(input, weight._packed(), bias)


def _fallback(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run any operation: a write raises, a view stays packed, and anything else gets decoded values."""
    if func is torch.ops.aten.record_stream.default:  # its schema calls it a write
        tensor, stream = args
        return tensor.record_stream(stream)

    # Inference mode hands over composite operations whole, and `.to()` would fall through to a dense result.
    result = func.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result

    if any(isinstance(tensor, QuantTensor) for tensor in written_arguments(func, args, kwargs)):
        if is_idle_copy(func, args):
            return args[0]
        raise RuntimeError(_READ_ONLY.format(func))

    if func.is_view and isinstance(args[0], QuantTensor):
        source, *other_args = args
        result = views.view(func, source._packed(), *other_args, **kwargs)
        return tree_map_only(Packed, lambda view: _view_of(source, view), result)

    args, kwargs = tree_map_only(QuantTensor, _values_for_this_pass, (args, kwargs))
    return func(*args, **kwargs)


def _values_for_this_pass(tensor: QuantTensor) -> torch.Tensor:
    """Decode, to another shape in the backward pass. A compiler would merge equal calls, and keep the dense weight."""
    packed = tensor._packed()
    if torch._C._current_graph_task_id() != -1:
        packed.layout = packed.layout._replace(base=(1, *packed.layout.base))
    return dense_twin(packed)


def _view_of(base: QuantTensor, view: Packed) -> QuantTensor:
    """Wrap a view. Torch requires it to be an inference tensor exactly if its base is one."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return QuantTensor(view)
    with torch.inference_mode(base.is_inference()):
        return QuantTensor(view)


def wrap(
    format: Format,
    parts: Mapping[str, torch.Tensor],
    base: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool = False,
) -> QuantTensor:
    """A new weight, from parts that decode to the shape `base`.

    The weight is those values, with their last two dimensions swapped if `transposed`, and then reshaped to `shape`.
    """
    if format.scheme:
        format = format._replace(parts=tuple(Part(part.role, part.name) for part in format.parts))
    layout = Layout(
        format=format,
        base=tuple(base),
        transposed=transposed,
        size=tuple(shape),
        stride=contiguous_strides(shape),
        offset=0,
        dtype=dtype,
    )
    packed = Packed({part.name: parts[part.name] for part in stored_parts(format)}, layout)
    matmul.upload_codebook(packed)
    return QuantTensor(packed)


def _restore(version: int, parts: dict[str, torch.Tensor], fields: Sequence[Any], is_parameter: bool) -> torch.Tensor:
    """Saved files name this function: it keeps its module, its name, and every version that was ever written."""
    layout = saved.read(version, fields)
    origin = 0 if is_whole(layout) else None  # a file does not say where a view was cut from
    packed = Packed(parts, layout, origin)
    matmul.upload_codebook(packed)
    tensor = QuantTensor(packed)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([_restore])


def dequantize(
    quantized: QuantTensor, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None, backend: str = "auto"
) -> torch.Tensor:
    """The values of a packed weight as a dense tensor, decoded in float32 and rounded once.

    Args:
        quantized: A packed weight, or a view of one.
        dtype: The dtype of the result. By default it is `out`'s, or else the weight's own.
        out: A dense tensor to fill and return, of the same shape and on the same device.
        backend: "triton", "torch", or "auto" for Triton on CUDA.
    """
    if not isinstance(quantized, QuantTensor):
        raise TypeError(f"dequantize takes a QuantTensor, not {type(quantized).__name__}; see QuantTensor.from_blocks")
    if out is not None and not isinstance(out, torch.Tensor):
        raise ValueError(f"out must be a dense tensor, not {type(out).__name__}")
    if dtype is None:
        dtype = quantized.dtype if out is None else out.dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"a weight decodes to a floating dtype, not {dtype}")
    if out is not None:
        _check_out(out, quantized.shape, dtype, quantized.device)
    if cause := why_undecodable(quantized._format()):
        raise CheckpointError(cause)

    is_traced = torch.compiler.is_compiling() or torch._guards.active_fake_mode() is not None
    if out is None and (is_traced or quantized.is_meta):  # there is no memory for a kernel to fill
        return torch.empty(quantized.shape, dtype=dtype, device=quantized.device).copy_(quantized.detach().to(dtype))

    check_backend(backend, quantized.device)
    if out is None:
        out = devices.empty(quantized.shape, dtype, quantized.device)
    decode_into(quantized._packed(), out, backend)
    return out


def _check_out(out: torch.Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
    if isinstance(out, QuantTensor) or out.shape != shape or out.dtype != dtype or out.device != device:
        given = f"a {type(out).__name__} of shape {list(out.shape)}, {out.dtype}, on {out.device}"
        raise ValueError(f"out must be a dense tensor of shape {list(shape)}, {dtype}, on {device}, not {given}")
