"""Launching a matmul. A model asks for the same few at every token, so all that follows from shapes is kept."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from gpuload_kernels.block_types import TYPES, device_codebook
from gpuload_kernels.floats import INTERPRETED
from gpuload_kernels.launching import DirectLaunch, launch_guard
from gpuload_kernels.matmul import cuda_cores, tensor_cores
from gpuload_kernels.matmul.heuristics import Choice, choose, describe_gpu
from gpuload_kernels.matmul.spec import LaunchSpec, MatmulSpec
from gpuload_kernels.schemes import SCALE_VIEWS, SchemeLike

_WIDEST_LOAD = 16  # bytes


def multiply(
    format: str | SchemeLike,
    shape: tuple[int, ...],
    parts: Mapping[str, torch.Tensor],
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    choice: Choice | Literal["auto"] = "auto",
    pieces: int = 1,
) -> torch.Tensor | None:
    """`x @ weight.mT + bias`, summed in float32, on the current stream. None if it is better to decode first.

    The caller has checked that shapes, dtypes and devices agree, and that nothing is empty.

    Args:
        format: A GGUF type's name, or a scaled format's scheme.
        shape: The shape of the weight's values: [N, K], or [matrices, N, K].
        parts: The weight's parts by role, in their stored dtype and orientation. GGUF blocks are "codes".
        x: [..., K] for one matrix, [matrices, tokens, K] for a stack, or [tokens, K] with `ends`. It is float32,
            float16 or bfloat16.
        bias: [N], in the dtype of `x`.
        ends: int32, [matrices]: where each matrix's tokens end, as in `grouped_mm`. Tokens after the last give zero.
        choice: For tests and sweeps, what to use in place of the table's choice. It must suit the weight.
        pieces: How many stored matrices, one below the other, make each matrix of a scaled weight.
    """
    codes = parts["codes"]
    address = codes.data_ptr()
    # GGUF blocks are the only part, so they save the host this time.
    part_sizes = () if len(parts) == 1 else tuple([(role, part.dtype, part.numel()) for role, part in parts.items()])
    stored = (format, shape, pieces, codes.nbytes, address % _WIDEST_LOAD == 0, part_sizes)
    plan = _plan(*stored, x.dtype, x.device, x.shape, bias is not None, ends is not None, choice)
    if plan is None or not address:  # no address: its storage was freed, which decoding will say
        return None

    tensors = plan.other_parts.copy()
    for role, part in parts.items():
        tensors[role] = part.contiguous()
    if address % plan.call.alignment:
        tensors["codes"] = codes.clone(memory_format=torch.contiguous_format)
    if not x.is_contiguous() or x.data_ptr() % _WIDEST_LOAD:
        x = x.clone(memory_format=torch.contiguous_format)
    if bias is not None:
        bias = bias.contiguous()
    if ends is not None:
        ends = ends.contiguous()
    out = x.new_empty(*plan.out_shape)  # torch parses separate sizes faster than a tuple
    plan.launch(x, bias, ends, out, tensors)
    return out


@dataclass(slots=True)
class _MatmulPlan:
    """All that a matmul of known shapes needs at launch, except its tensors."""

    call: LaunchSpec
    out_shape: tuple[int, ...]
    other_parts: dict[str, torch.Tensor | None]  # for each of the call's roles, in order: a codebook, or None
    arguments: tuple[object, ...]  # the call's sizes and constants
    direct: DirectLaunch | None = None  # set by the first launch on CUDA

    def launch(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        ends: torch.Tensor | None,
        out: torch.Tensor,
        parts: dict[str, torch.Tensor | None],
    ) -> None:
        call = self.call
        if self.direct is None:
            views = [_as_kernels_take(role, part) for role, part in parts.items()]
            with launch_guard((call.constants, x.dtype), x):
                compiled = call.kernel[(call.programs,)](
                    x, bias, ends, out, *views, *self.arguments, num_warps=call.warps
                )
                if x.is_cuda and not INTERPRETED:
                    self.direct = DirectLaunch(compiled)
            return

        # This runs for every layer of every token, so it avoids torch.cuda's slower public functions.
        device = x.get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(x, bias, ends, out, parts)
        stream = torch._C._cuda_getCurrentRawStream(device)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in (x, bias, ends, out, *parts.values())]
        self.direct.launch(call.programs, stream, *addresses, *self.arguments)


def _as_kernels_take(role: str, part: torch.Tensor | None) -> torch.Tensor | None:
    if part is not None and role == "codes":
        return part.view(-1).view(torch.uint8)
    if part is not None and role == "scales":
        return part.view(SCALE_VIEWS[part.dtype])
    return part


def _code_bytes(format: str | SchemeLike, values: int) -> int:
    if isinstance(format, str):
        return values // TYPES[format].values * TYPES[format].nbytes
    return values * format.bits // 8


@functools.lru_cache(4096)
def _plan(
    format: str | SchemeLike,
    shape: tuple[int, ...],
    pieces: int,
    code_bytes: int,
    starts_aligned: bool,
    part_sizes: tuple[tuple[str, torch.dtype, int], ...],
    dtype: torch.dtype,
    device: torch.device,
    x_shape: torch.Size,
    has_bias: bool,  # the compiled kernel depends on it
    has_ends: bool,
    choice: Choice | Literal["auto"],
) -> _MatmulPlan | None:
    """The plan for the operands that `multiply` describes. Each part has its role, dtype and number of elements."""
    *stack_shape, rows, columns = shape
    matrices = math.prod(stack_shape)
    if code_bytes != _code_bytes(format, math.prod(shape)):  # padded rows or damage, which only decoding knows about
        return None
    counts = {role: count for role, _, count in part_sizes}
    spec = MatmulSpec(
        format=format,
        roles=frozenset(["codes", *counts]),
        dtype=dtype,
        tokens=math.prod(x_shape[:-1]),
        matrices=matrices,
        rows=rows,
        columns=columns,
        has_ends=has_ends,
        pieces=pieces,
        scales=counts.get("scales", 0) // (matrices * pieces),
        is_aligned=starts_aligned and code_bytes % _WIDEST_LOAD == 0,
    )
    if choice == "auto":
        choice = choose(spec, describe_gpu(device))
    if choice is None:
        return None

    call = cuda_cores.prepare(spec) if choice == "cuda cores" else tensor_cores.prepare(spec, choice)
    other_parts: dict[str, torch.Tensor | None] = dict.fromkeys(call.roles)
    if isinstance(format, str):
        other_parts["codebook"] = device_codebook(format, device)
    return _MatmulPlan(call, (*x_shape[:-1], rows), other_parts, call.sizes + call.constants)
