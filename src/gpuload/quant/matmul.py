"""Matmuls with a packed weight. On CUDA, a few tokens are multiplied by it with no decoded copy.

Each function in `OPERATIONS` takes its operation's arguments, with a `Packed` for each QuantTensor. It may return None,
to fall back on decoding the whole weight. It does so too when the arguments do not fit each other, so that torch raises
its usual error.

In shapes, a weight has N outputs and K inputs, and its blocks run along K.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from gpuload.formats import Format
from gpuload.quant import backends
from gpuload.quant.decode import decode, why_undecodable
from gpuload.quant.geometry import Layout, contiguous_strides, same_order
from gpuload.quant.packed import (
    Packed,
    dense_twin,
    format_from_json,
    format_to_json,
    name_parts,
    pick_entries,
    stored_parts,
)

aten = torch.ops.aten

# The types of operands that a kernel can take. Any other tensor may be a compiler's stand-in, which has no memory.
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter, type(None)}


def can_fuse(weight: Packed) -> bool:
    """Whether a kernel may take a weight of that dtype, on that device. Its format and shape may yet rule it out."""
    return weight.layout.dtype in backends.KERNEL_DTYPES and next(iter(weight.parts.values())).is_cuda


def upload_codebook(weight: Packed) -> None:
    """Upload any codebook as a weight reaches a device. At its first use, a CUDA graph's capture may bar uploads."""
    format = weight.layout.format
    if format.scheme or why_undecodable(format):
        return
    blocks = weight.parts["blocks"]
    if type(blocks) in _PLAIN_TYPES and blocks.is_cuda and not torch.cuda.is_current_stream_capturing():
        with contextlib.suppress(ImportError):  # without Triton, torch will decode it, and warn then
            from gpuload_kernels.block_types import device_codebook

            device_codebook(format.name, blocks.device)


def needs_dispatch(*operands: Any) -> bool:
    """Whether autograd, autocast, a tracer or a transform must see an operation on these operands."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
        return True
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


class _Matrices(NamedTuple):
    """The shape of a weight as the kernels take it."""

    shape: tuple[int, ...]  # [N, K], or a stack of those
    pieces: int  # how many stored matrices make each, as a scaled gate and up projection do


def _as_matrices(layout: Layout, summed_dim: int) -> _Matrices | None:
    """A view as matrices with K along `summed_dim`. None unless it shows all of its values in their stored order."""
    format = layout.format
    if len(layout.size) not in (2, 3) or why_undecodable(format):
        return None

    size = layout.size
    stride = layout.stride
    if summed_dim == -2:
        size = (*size[:-2], size[-1], size[-2])
        stride = (*stride[:-2], stride[-1], stride[-2])
    if len(size) == 3 and stride[0] == 0:  # `matmul` expands one matrix over a batch that it cannot fold
        size = size[1:]
        stride = stride[1:]

    *_, rows, columns = size
    if math.prod(size) != math.prod(layout.base) or 0 in size or columns % format.block:
        return None
    pieces = 1
    if format.kind != "blocks" and not layout.transposed:  # scales belong to the matrices that were stored
        stored_rows, stored_columns = layout.base[-2:]
        if rows % stored_rows or columns != stored_columns:
            return None
        pieces = rows // stored_rows

    stored_stride = contiguous_strides(size)
    if layout.transposed:  # the strides count in the transpose of each stored matrix
        if (rows, columns) != layout.base[-2:]:
            return None
        stored_stride = (*stored_stride[:-2], 1, rows)
    return _Matrices(size, pieces) if same_order(size, stride, stored_stride) else None


_cached_as_matrices = functools.lru_cache(4096)(_as_matrices)


def _try_kernel(x: Any, weight: Any, summed_dim: int, bias: Any = None, ends: Any = None) -> torch.Tensor | None:
    """Sum over the last dimension of `x` and dimension `summed_dim` of the weight, which is -1 or -2.

    `ends` is `grouped_mm`'s `offs`. The result is None if no kernel takes these operands.
    """
    if not isinstance(weight, Packed) or not can_fuse(weight):
        return None
    layout = weight.layout
    part = next(iter(weight.parts.values()))
    if type(part) in _PLAIN_TYPES:
        matrices = _cached_as_matrices(layout, summed_dim)
    else:  # a compiler's symbolic sizes cannot be hashed
        matrices = _as_matrices(layout, summed_dim)
    if matrices is None or (ends is not None and len(matrices.shape) != 3):
        return None

    device = part.device
    outputs, inputs = matrices.shape[-2:]
    if not _is_operand(x, layout.dtype, device) or x.shape[-1] != inputs:
        return None
    if bias is not None and not (_is_operand(bias, layout.dtype, device) and bias.shape == (outputs,)):
        return None

    if {type(x), type(part), type(bias), type(ends)} <= _PLAIN_TYPES:
        return _launch(layout.format, matrices, weight.parts, x, bias, ends)
    if torch._guards.detect_fake_mode() is not None:  # a compiler is tracing
        parts = list(weight.parts.values())
        return _matmul_op(format_to_json(layout.format), *matrices, parts, x, bias, ends)  # type: ignore[no-any-return]
    return None


def _is_operand(tensor: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `tensor` is an ordinary dense tensor of that dtype, on that device."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return False
    return tensor.dtype == dtype and tensor.device == device and tensor.dim() > 0


def _launch(
    format: Format,
    matrices: _Matrices,
    parts: dict[str, torch.Tensor],
    x: torch.Tensor,
    bias: torch.Tensor | None,
    ends: torch.Tensor | None,
) -> torch.Tensor | None:
    """The fused matmul. None if there are no tokens, if it is better to decode first, or if Triton cannot run."""
    if not x.numel():
        return None
    by_role = {}
    for part in stored_parts(format):
        by_role[part.role] = parts[part.name]

    arguments = (format.scheme or format.name, matrices.shape, by_role, x, bias, ends, "auto", matrices.pieces)
    return backends.with_triton("auto", x.device, lambda: _import_multiply()(*arguments))


@functools.cache
def _import_multiply() -> Callable[..., torch.Tensor | None]:
    """Import the kernels at their first use. An import statement for each matmul would slow the host."""
    from gpuload_kernels.matmul.plans import multiply

    return multiply


@torch.library.custom_op("gpuload::matmul", mutates_args=())
def _matmul_op(
    format_json: str,
    shape: list[int],
    pieces: int,
    parts: list[torch.Tensor],
    x: torch.Tensor,
    bias: torch.Tensor | None,
    ends: torch.Tensor | None,
) -> torch.Tensor:
    """What `torch.compile` calls. It decides whether to fuse as it runs, so one graph serves any number of tokens."""
    format = format_from_json(format_json)
    named_parts = name_parts(format, parts)
    result = _launch(format, _Matrices(tuple(shape), pieces), named_parts, x, bias, ends)
    if result is not None:
        return result

    weight = x.new_empty(shape)
    decode(format, named_parts, weight.unflatten(-2, (pieces, -1)), "auto")
    with torch.autocast(x.device.type, enabled=False):  # the graph has made its casts
        if ends is not None:
            return F.grouped_mm(x, weight.mT, offs=ends).contiguous()
        if weight.dim() == 3:
            return torch.bmm(x, weight.mT)
        return F.linear(x, weight, bias).contiguous()


@_matmul_op.register_fake
def _(format_json: str, shape: list[int], pieces: int, parts: Any, x: torch.Tensor, *_: Any) -> torch.Tensor:
    outputs = shape[-2]
    return x.new_empty((*x.shape[:-1], outputs))


def _shape(operand: Any) -> tuple[int, ...]:
    return operand.layout.size if isinstance(operand, Packed) else tuple(operand.shape)


def _dims(operand: Any) -> int:
    return len(_shape(operand))


def _matmul(left: Any, right: Any) -> torch.Tensor | None:
    """`left @ right`, where either may be the packed one."""
    if not (isinstance(left, Packed) and isinstance(right, torch.Tensor)):
        return _try_kernel(left, right, summed_dim=-2)
    transposed = _try_kernel(right.mT, left, summed_dim=-1)
    if transposed is None:
        return None
    result = transposed.mT
    # Unlike `contiguous`, this gives the dense matmul's strides even for a single column.
    return result.flatten().view(result.shape)


def linear(x: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    """x [..., K], weight [N, K]. Outside inference mode, dispatch splits it into `t` and then `mm` or `addmm`."""
    if not isinstance(weight, Packed) or len(weight.layout.size) != 2:
        return None
    return _try_kernel(x, weight, summed_dim=-1, bias=bias)


def _mm(left: Any, right: Any) -> torch.Tensor | None:
    if _dims(left) != 2 or _dims(right) != 2:
        return None
    return _matmul(left, right)


def _addmm(bias: Any, x: Any, weight: Any, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor | None:
    """bias [N], x [tokens, K], weight [K, N]"""
    if beta != 1 or alpha != 1 or _dims(x) != 2 or _dims(weight) != 2:
        return None
    return _try_kernel(x, weight, summed_dim=-2, bias=bias)


def _mv(weight: Any, x: Any) -> torch.Tensor | None:
    """weight [N, K], x [K]"""
    if _dims(weight) != 2 or _dims(x) != 1:
        return None
    return _try_kernel(x, weight, summed_dim=-1)


def _bmm(left: Any, right: Any) -> torch.Tensor | None:
    if _dims(left) != 3 or _dims(right) != 3 or _shape(left)[0] != _shape(right)[0]:
        return None
    return _matmul(left, right)


def _grouped_mm(x: Any, experts: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor | None:
    """x [tokens, K], sorted by expert; experts [E, K, N]; offs [E], where each expert's tokens end."""
    if not isinstance(x, torch.Tensor) or not isinstance(experts, Packed):
        return None
    if x.dim() != 2 or _dims(experts) != 3 or bias is not None or out_dtype not in (None, x.dtype):
        return None
    if not _is_operand(offs, torch.int32, experts.device) or offs.shape != experts.layout.size[:1]:
        return None

    result = _try_kernel(x, experts, summed_dim=-2, ends=offs)
    if result is not None:
        return result
    return _multiply_used_experts(x, experts, offs)


def _multiply_used_experts(x: torch.Tensor, experts: Packed, ends: torch.Tensor) -> torch.Tensor | None:
    """`grouped_mm`, decoding only the experts that have tokens."""
    # Finding them reads `ends` on the host, which neither a compiler nor a CUDA graph can do.
    if type(ends) not in _PLAIN_TYPES or type(x) not in _PLAIN_TYPES or ends.is_meta:
        return None
    if ends.is_cuda and torch.cuda.is_current_stream_capturing():
        return None

    token_counts = ends.diff(prepend=ends.new_zeros(1))
    used = token_counts.nonzero().flatten()
    if len(used) == 0:
        return None
    used_experts = pick_entries(experts, used)
    if used_experts is None:
        return None
    return F.grouped_mm(x, dense_twin(used_experts), offs=ends[used])


OPERATIONS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten.linear.default: linear,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.mv.default: _mv,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
}
