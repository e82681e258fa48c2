"""Matrix products with a packed weight. On CUDA, a few tokens are multiplied by GGUF blocks with no decoded copy.

Each registered function takes its operation's arguments, with a `Packed` for each QuantTensor. It may return None, to
fall back on decoding the whole weight. So it does when the arguments do not fit each other, and torch then says why.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from gpuload.formats import DECODABLE
from gpuload.quant import backends
from gpuload.quant.decode import decode
from gpuload.quant.packed import Packed, contiguous_strides, picked, same_order, values
from gpuload.quant.saved import Layout

aten = torch.ops.aten

# For one matrix. With more, decoding first and using the tensor cores should be faster.
MOST_TOKENS = 8
# Any other tensor may be a compiler's stand-in, with no memory.
_REAL = {torch.Tensor, torch.nn.Parameter, type(None)}


def can_fuse(weight: Packed) -> bool:
    """Whether the kernel takes that format and dtype, on that device."""
    layout = weight.layout
    return layout.format in DECODABLE and layout.dtype in backends.KERNEL_DTYPES and weight.parts["blocks"].is_cuda


def prepare(weight: Packed) -> None:
    """Upload a new weight's codebook. At its first use a CUDA graph may be recording, and could hold no upload."""
    if weight.layout.format in DECODABLE and type(weight.parts["blocks"]) in _REAL and weight.device.type == "cuda":
        with contextlib.suppress(ImportError):  # torch will decode it, and say so then
            backends.kernels("product").device_codebook(weight.layout.format, weight.device)


def is_observed(*operands: Any) -> bool:
    """Whether autograd, autocast, a tracer or a transform has a part in an operation, which must then be dispatched."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
        return True
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def _blocks_shape(layout: Layout, summed: int) -> tuple[int, ...] | None:
    """The blocks' shape, [..., N, bytes of a row], if the view is whole matrices whose rows run along `summed`."""
    size = list(layout.size)
    stride = list(layout.stride)
    if len(size) not in (2, 3):
        return None
    if summed == -2:
        size[-2:] = size[-1], size[-2]
        stride[-2:] = stride[-1], stride[-2]
    if len(size) == 3 and stride[0] == 0:  # `matmul` expands one matrix over a batch that it cannot fold
        del size[0], stride[0]

    *stack, rows, columns = size
    format = DECODABLE[layout.format]
    if math.prod(size) != math.prod(layout.base) or 0 in size or columns % format.block:
        return None
    stored_stride = contiguous_strides(size)
    if layout.transposed:
        if (rows, columns) != layout.base[-2:]:
            return None
        stored_stride = (*stored_stride[:-2], 1, rows)
    if not same_order(size, stride, stored_stride):
        return None
    return (*stack, rows, columns // format.block * format.block_bytes)


# For real tensors. A compiler's symbolic sizes cannot be hashed.
_known_blocks_shape = functools.lru_cache(4096)(_blocks_shape)


def _fused(x: Any, weight: Any, summed: int, bias: Any = None, ends: Any = None) -> torch.Tensor | None:
    """Sum over the last dimension of `x` and dimension `summed` of the weight, which is -1 or -2."""
    if not isinstance(weight, Packed) or not can_fuse(weight):
        return None
    layout = weight.layout
    blocks = weight.parts["blocks"]
    shape = (_known_blocks_shape if type(blocks) in _REAL else _blocks_shape)(layout, summed)
    if shape is None or (ends is not None and len(shape) != 3):
        return None

    device = blocks.device
    if not _is_operand(x, layout.dtype, device) or x.shape[-1] != layout.size[summed]:
        return None
    if bias is not None and not (_is_operand(bias, layout.dtype, device) and bias.shape == (shape[-2],)):
        return None

    if blocks.shape != shape:
        blocks = blocks.reshape(shape)
    if {type(x), type(blocks), type(bias), type(ends)} <= _REAL:
        return _by_kernel(layout.format, x, blocks, bias, ends)
    is_traced = torch._guards.detect_fake_mode() is not None
    return _traced(layout.format, x, blocks, bias, ends) if is_traced else None


def _is_operand(tensor: Any, dtype: torch.dtype, device: torch.device) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return False
    return tensor.dtype == dtype and tensor.device == device and tensor.dim() > 0


def _by_kernel(
    format: str, x: torch.Tensor, blocks: torch.Tensor, bias: torch.Tensor | None, ends: torch.Tensor | None
) -> torch.Tensor | None:
    """None if there are too many tokens, or if Triton cannot run."""
    matrices = blocks.shape[0] if blocks.dim() == 3 else 1
    if not 0 < x.numel() <= MOST_TOKENS * matrices * x.shape[-1]:
        return None
    return backends.with_triton(
        "auto", x.device, lambda: backends.kernels("product").multiply(format, x, blocks, bias, ends)
    )


@torch.library.custom_op("gpuload::product", mutates_args=())
def _traced(
    format: str, x: torch.Tensor, blocks: torch.Tensor, bias: torch.Tensor | None, ends: torch.Tensor | None
) -> torch.Tensor:
    """What `torch.compile` calls. It chooses its way when it runs, so that one graph serves any number of tokens."""
    result = _by_kernel(format, x, blocks, bias, ends)
    if result is not None:
        return result
    weight = x.new_empty((*blocks.shape[:-1], x.shape[-1]))
    decode(DECODABLE[format], {"blocks": blocks}, weight, "auto")
    with torch.autocast(x.device.type, enabled=False):  # the graph has made its casts
        if ends is not None:
            return F.grouped_mm(x, weight.mT, offs=ends).contiguous()
        if weight.dim() == 3:
            return torch.bmm(x, weight.mT)
        return F.linear(x, weight, bias).contiguous()


@_traced.register_fake
def _(
    format: str, x: torch.Tensor, blocks: torch.Tensor, bias: torch.Tensor | None, ends: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], blocks.shape[-2]))


def _shape(operand: Any) -> tuple[int, ...]:
    return operand.layout.size if isinstance(operand, Packed) else tuple(operand.shape)


def _either_side(left: Any, right: Any) -> torch.Tensor | None:
    if isinstance(left, Packed) and isinstance(right, torch.Tensor):
        transposed = _fused(right.mT, left, summed=-1)
        if transposed is None:
            return None
        result = transposed.mT
        return result.flatten().view(result.shape)  # with the dense product's strides, even along a single column
    return _fused(left, right, summed=-2)


def linear(x: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    """Dispatch hands it over whole in inference mode, and otherwise as `t` and then `mm` or `addmm`."""
    return _fused(x, weight, summed=-1, bias=bias) if len(_shape(weight)) == 2 else None


def _mm(left: Any, right: Any) -> torch.Tensor | None:
    return _either_side(left, right) if len(_shape(left)) == len(_shape(right)) == 2 else None


def _addmm(bias: Any, x: Any, weight: Any, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor | None:
    if beta != 1 or alpha != 1 or not len(_shape(x)) == len(_shape(weight)) == 2:
        return None
    return _fused(x, weight, summed=-2, bias=bias)


def _mv(weight: Any, x: Any) -> torch.Tensor | None:
    return _fused(x, weight, summed=-1) if (len(_shape(weight)), len(_shape(x))) == (2, 1) else None


def _bmm(left: Any, right: Any) -> torch.Tensor | None:
    if not len(_shape(left)) == len(_shape(right)) == 3 or _shape(left)[0] != _shape(right)[0]:
        return None
    return _either_side(left, right)


def _grouped_mm(x: Any, experts: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor | None:
    """Tokens sorted by expert, times a stack of experts. Only the experts that have tokens are read."""
    if not isinstance(x, torch.Tensor) or not isinstance(experts, Packed) or bias is not None:
        return None
    size = experts.layout.size
    if x.dim() != 2 or len(size) != 3 or out_dtype not in (None, x.dtype):
        return None
    if not _is_operand(offs, torch.int32, experts.device) or offs.shape != size[:1]:
        return None
    result = _fused(x, experts, summed=-2, ends=offs)
    if result is not None:
        return result

    # Finding the used experts reads `offs` on the host, which neither a compiler nor a CUDA graph can do.
    if type(offs) not in _REAL or type(x) not in _REAL or offs.is_meta:
        return None
    if offs.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    used = offs.diff(prepend=offs.new_zeros(1)).nonzero().flatten()
    chosen = picked(experts, used) if len(used) else None
    return None if chosen is None else F.grouped_mm(x, values(chosen), offs=offs[used])


OPERATIONS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten.linear.default: linear,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.mv.default: _mv,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
}
