"""A few tokens times GGUF blocks, which are decoded in registers and never written out."""

import functools
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from gpuload_kernels.blocks import ROW_BYTES, TYPES, device_codebook, lanes_of
from gpuload_kernels.launching import DirectLaunch, launching
from gpuload_kernels.rounding import INTERPRETED, rounded
from gpuload_kernels.widening import widened

# A program's rows share each load of the tokens. Chosen from the machine code, not from timings.
ROWS = 4
# How many columns one iteration may take, best first. Each is whole blocks of every type.
_COLUMN_STEPS = (1024, 512, 256)
_WARP_THREADS = 32
_X_ALIGNMENT = 16  # Triton compiles another variant for an address that is no multiple of this


@triton.jit
def _find_expert(ends: tl.tensor, experts: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The first expert whose tokens end after this one, by bisection. It is `experts` if there is none."""
    low = tl.full([], 0, tl.int32)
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

    `blocks` is [matrices, rows, row_blocks, BLOCK_BYTES]. Without `ends`, each batch has the matrix of its own number.
    With them, each batch is one token, and has the matrix of that token's expert.

    A program takes ROWS rows for one batch, and walks along them COLUMNS at a time, of which each thread takes 16
    bytes of x. TOKENS is `tokens` rounded up. Spare rows, tokens and columns repeat the last one, so that no load needs
    a mask.
    """
    programs_in_batch = (rows + ROWS - 1) // ROWS
    batch = tl.program_id(0) // programs_in_batch
    first_row = (tl.program_id(0) % programs_in_batch) * ROWS
    matrix = batch if ends is None else _find_expert(ends, matrices, batch)
    has_matrix = matrix < matrices

    # Only these bases need 64 bits.
    rows_before = tl.minimum(matrix, matrices - 1).to(tl.int64) * rows + first_row
    tokens_before = batch.to(tl.int64) * tokens
    blocks += rows_before * row_blocks * BLOCK_BYTES
    x += tokens_before * row_blocks * BLOCK
    out += tokens_before * rows + first_row

    lane = lanes_of(x.dtype.element_ty)
    LANES: tl.constexpr = lane.shape[1]
    THREADS: tl.constexpr = COLUMNS // LANES
    THREADS_IN_BLOCK: tl.constexpr = BLOCK // LANES
    thread = tl.arange(0, THREADS)[:, None]
    # Multiplying last shows Triton 3.6 that a thread's columns are aligned, so that it loads x 16 bytes at a time.
    at = (thread % THREADS_IN_BLOCK) * LANES

    # Triton has no lists, so these are tuples. `sums[token * ROWS + row]` holds each thread's share of a result.
    sums = ()
    for _ in tl.static_range(TOKENS * ROWS):
        sums += (tl.zeros([THREADS, 1], tl.float32),)  # type: ignore[assignment]

    first_block = tl.full([], 0, tl.int32)
    while first_block < row_blocks:
        block = first_block + thread // THREADS_IN_BLOCK
        is_inside = block < row_blocks
        block = tl.minimum(block, row_blocks - 1)

        weights = ()
        for row in tl.static_range(ROWS):
            row_start = blocks + tl.minimum(row, rows - 1 - first_row) * row_blocks * BLOCK_BYTES
            weights += (DECODER(row_start + block * BLOCK_BYTES, at, lane, codebook),)  # type: ignore[assignment]

        new_sums = ()
        for token in tl.static_range(TOKENS):
            token_start = x + tl.minimum(token, tokens - 1) * row_blocks * BLOCK
            inputs = widened(tl.load(token_start + (block * BLOCK + at + lane)))
            for row in tl.static_range(ROWS):
                share = tl.sum(weights[row] * inputs, axis=1, keep_dims=True)
                share = tl.where(is_inside, share, 0.0)
                new_sums += (sums[token * ROWS + row] + share,)  # type: ignore[assignment]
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
        format: A key of `TYPES`.
        x: [..., K] for one matrix, [matrices, tokens, K] for a stack, or [tokens, K] with `ends`. It is float32,
            float16 or bfloat16. Without `ends`, a matrix should have few tokens, since each takes registers.
        blocks: uint8, [N, bytes of a row] or [matrices, N, bytes of a row].
        bias: [N], in the dtype of `x`.
        ends: int32, [matrices]: where each matrix's tokens end, as in `grouped_mm`. Tokens after the last give zero.
    """
    plan = _plan(format, x.dtype, x.device, x.shape, blocks.shape, bias is not None, ends is not None)
    x = _aligned(x, _X_ALIGNMENT)
    blocks = _aligned(blocks, plan.alignment)
    if bias is not None:
        bias = bias.contiguous()
    if ends is not None:
        ends = ends.contiguous()
    out = x.new_empty(plan.out_shape)
    plan.launch(x, blocks, bias, ends, out)
    return out


def _aligned(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    """The tensor, or a copy, that is contiguous and starts on a multiple of `nbytes`."""
    if tensor.is_contiguous() and tensor.data_ptr() % nbytes == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(slots=True)
class _Plan:
    """All of a launch that follows from shapes. A model asks for the same few at every token."""

    variant: tuple[object, ...]  # what the compiled kernel depends on
    alignment: int  # of the blocks
    out_shape: tuple[int, ...]
    codebook: torch.Tensor | None
    programs: int
    warps: int
    arguments: tuple[object, ...]  # the kernel's, after the tensors
    direct: DirectLaunch | None = None  # set by the first launch on CUDA

    def launch(
        self,
        x: torch.Tensor,
        blocks: torch.Tensor,
        bias: torch.Tensor | None,
        ends: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        tensors = (x, blocks, bias, ends, self.codebook, out)
        if self.direct is None:
            kernel = product_kernel[(self.programs,)]
            with launching(self.variant, x):
                compiled = kernel(*tensors, *self.arguments, num_warps=self.warps, enable_fp_fusion=True)
                if x.is_cuda and not INTERPRETED:
                    self.direct = DirectLaunch(compiled)
            return

        # This runs for every layer of every token, so it avoids torch.cuda's slower public functions.
        device = x.get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(x, blocks, bias, ends, out)
        stream = torch._C._cuda_getCurrentRawStream(device)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        self.direct.launch(self.programs, stream, *addresses, *self.arguments)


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
    """The plan for operands of these shapes, which `multiply` describes."""
    kind = TYPES[format]
    *token_shape, columns = x_shape
    *stack_shape, rows, _ = blocks_shape
    matrices = math.prod(stack_shape)
    all_tokens = math.prod(token_shape)
    batches = all_tokens if has_ends else matrices
    tokens = all_tokens // batches

    padded_tokens = triton.next_power_of_2(tokens)
    column_step = _column_step(columns)
    threads = column_step * dtype.itemsize // ROW_BYTES.value
    sizes = (tokens, matrices, rows, columns // kind.values)
    constants = (kind.decoder, kind.values, kind.nbytes, padded_tokens, ROWS, column_step)
    return _Plan(
        variant=(format, dtype, has_bias, has_ends, padded_tokens, column_step),
        alignment=kind.alignment,
        out_shape=(*token_shape, rows),
        codebook=device_codebook(format, device),
        programs=batches * triton.cdiv(rows, ROWS),
        warps=threads // _WARP_THREADS,
        arguments=(*sizes, *constants),
    )


def _column_step(columns: int) -> int:
    """The longest step whose last iteration adds at most an eighth to the work, or else the shortest."""
    for step in _COLUMN_STEPS:
        spare = -columns % step
        if spare <= columns // 8:
            return step
    return min(_COLUMN_STEPS)
