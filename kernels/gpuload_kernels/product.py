"""A few tokens times GGUF blocks, which are decoded in registers and never written out."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from gpuload_kernels.blocks import DECODERS, SIZES, device_codebook
from gpuload_kernels.launching import launching
from gpuload_kernels.rounding import INTERPRETED, rounded
from gpuload_kernels.widening import widened

# A program's rows share each load of the tokens. Chosen from the machine code, not from timings.
ROWS = 4


@triton.jit
def _find_expert(ends: tl.tensor, experts: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The first expert whose tokens end after this one, by bisection. It is `experts` if there is none."""
    low = experts * 0
    high = experts
    while low < high:
        middle = (low + high) // 2
        is_after = tl.load(ends + middle) <= token
        low = tl.where(is_after, middle + 1, low)
        high = tl.where(is_after, high, middle)
    return low


@triton.jit(
    do_not_specialize=["tokens", "matrices", "rows", "row_blocks"],
    do_not_specialize_on_alignment=["blocks", "bias", "ends"],
)
def product_kernel(
    x: tl.tensor,
    blocks: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    codebook: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    matrices: tl.int32,
    rows: tl.int32,
    row_blocks: tl.int32,
    DECODER: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[batch, token, row] = x[batch, token, :] . matrix[row, :] + bias[row]

    A program takes ROWS rows for one batch, and walks along them COLUMNS at a time. A thread takes the columns of 16
    bytes of x. Spare rows, tokens and columns repeat the last one, so that no load needs a mask.
    """
    LANES: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    THREADS: tl.constexpr = COLUMNS // LANES
    tiles = (rows + ROWS - 1) // ROWS
    batch = tl.program_id(0) // tiles
    first_row = (tl.program_id(0) % tiles) * ROWS
    matrix = batch if ends is None else _find_expert(ends, matrices, batch)
    has_matrix = matrix < matrices

    # Only these bases need 64 bits.
    rows_before = tl.minimum(matrix, matrices - 1).to(tl.int64) * rows + first_row
    blocks += rows_before * row_blocks * BLOCK_BYTES
    x += batch.to(tl.int64) * tokens * row_blocks * BLOCK
    out += batch.to(tl.int64) * tokens * rows + first_row

    start = tl.arange(0, THREADS)[:, None] * LANES
    at = start % BLOCK
    lane = tl.arange(0, LANES)[None, :]
    sums = ()  # for each token and row, every thread's share
    for _ in tl.static_range(TOKENS * ROWS):
        sums += (tl.zeros([THREADS, 1], tl.float32),)

    first_block = row_blocks * 0
    while first_block < row_blocks:
        is_inside = first_block + start // BLOCK < row_blocks
        block = tl.minimum(first_block + start // BLOCK, row_blocks - 1)
        weights = ()
        for row in tl.static_range(ROWS):
            row_start = blocks + tl.minimum(row, rows - 1 - first_row) * row_blocks * BLOCK_BYTES
            weights += (DECODER(row_start + block * BLOCK_BYTES, at, lane, codebook),)
        new_sums = ()
        for token in tl.static_range(TOKENS):
            token_start = x + tl.minimum(token, tokens - 1) * row_blocks * BLOCK
            values = widened(tl.load(token_start + (block * BLOCK + at + lane)))
            for row in tl.static_range(ROWS):
                share = tl.sum(weights[row] * values, axis=1, keep_dims=True)
                new_sums += (sums[token * ROWS + row] + tl.where(is_inside, share, 0.0),)
        sums = new_sums
        first_block += COLUMNS // BLOCK

    for token in tl.static_range(TOKENS):
        for row in tl.static_range(ROWS):
            total = tl.where(has_matrix, tl.sum(sums[token * ROWS + row]), 0.0)
            if bias is not None:
                total += widened(tl.load(bias + tl.minimum(first_row + row, rows - 1)))
            is_wanted = (token < tokens) & (first_row + row < rows)
            tl.store(out + token * rows + row, rounded(total, out.dtype.element_ty), mask=is_wanted)


def multiply(
    format: str,
    x: torch.Tensor,
    blocks: torch.Tensor,
    bias: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ weight.mT + bias`, summed in float32 and rounded once, on the current stream.

    The caller has checked that shapes, dtypes and devices agree, and that nothing is empty.

    Args:
        format: A key of `DECODERS`.
        x: [..., K] for one matrix, [matrices, tokens, K] for a stack, or [tokens, K] with `ends`. It is float32,
            float16 or bfloat16. Without `ends`, a matrix should have few tokens, since each takes registers.
        blocks: uint8, [N, bytes of a row] or [matrices, N, bytes of a row].
        bias: [N], in the dtype of `x`.
        ends: int32, [matrices]: where each matrix's tokens end, as in `grouped_mm`. Tokens after the last give zero.
    """
    plan = _plan(format, x.dtype, x.device, x.shape, blocks.shape, bias is not None, ends is not None)
    x = _aligned(x, 16)
    blocks = _aligned(blocks, plan.alignment)
    if bias is not None:
        bias = bias.contiguous()
    if ends is not None:
        ends = ends.contiguous()
    out = x.new_empty(plan.out_shape)
    plan.launch(x, blocks, bias, ends, plan.codebook, out)
    return out


def _aligned(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % nbytes == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(slots=True)
class _Plan:
    """All of a launch that follows from shapes. A model asks for the same few at every token."""

    variant: tuple[object, ...]  # what the compiled kernel depends on
    alignment: int  # of the words that the decoder loads
    out_shape: tuple[int, ...]
    codebook: torch.Tensor | None
    programs: int
    warps: int
    arguments: tuple[object, ...]  # the kernel's, after the tensors
    compiled: Any = None

    def launch(self, x: torch.Tensor, *others: torch.Tensor | None) -> None:
        if self.compiled is None:
            kernel = product_kernel[(self.programs,)]
            with launching(self.variant, x):
                compiled = kernel(x, *others, *self.arguments, num_warps=self.warps, enable_fp_fusion=True)
            if x.is_cuda and not INTERPRETED:
                self.compiled = compiled
            return
        device = x.get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(x, *others)

        # `product_kernel[grid](...)` would look the variant up again, which takes longer than the product does. These
        # arguments are Triton's own: the grid, the stream, the function, its metadata, and three that profilers use.
        compiled = self.compiled
        stream = torch._C._cuda_getCurrentRawStream(device)
        head = (self.programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in others]
        compiled.run(*head, x.data_ptr(), *addresses, *self.arguments)


@functools.lru_cache(4096)
def _plan(
    format: str,
    dtype: torch.dtype,
    device: torch.device,
    x_shape: torch.Size,
    blocks_shape: torch.Size,
    has_bias: bool,
    has_ends: bool,
) -> _Plan:
    block, block_bytes = SIZES[format]
    *token_shape, columns = x_shape
    *stack_shape, rows, _ = blocks_shape
    matrices = math.prod(stack_shape)
    batches = token_shape[0] if has_ends else matrices
    tokens = math.prod(token_shape) // batches

    step = _columns_at_once(columns)
    sizes = (tokens, matrices, rows, columns // block)
    constants = (DECODERS[format], block, block_bytes, triton.next_power_of_2(tokens), ROWS, step)
    return _Plan(
        variant=(format, dtype, has_bias, has_ends, *constants[1:]),
        alignment=math.gcd(block_bytes, 4),
        out_shape=(*token_shape, rows),
        codebook=device_codebook(format, device),
        programs=batches * triton.cdiv(rows, ROWS),
        warps=step * dtype.itemsize // (16 * 32),
        arguments=(*sizes, *constants),
    )


def _columns_at_once(columns: int) -> int:
    """As many as leave at most an eighth of the work spare. The least is the largest block."""
    for step in (1024, 512):
        spare = -columns % step
        if spare <= columns // 8:
            return step
    return 256
