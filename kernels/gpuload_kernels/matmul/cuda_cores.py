"""A few tokens times GGUF blocks, in float32 on the CUDA cores. It runs on any GPU, and rounds only its result."""

import triton
import triton.language as tl

from gpuload_kernels.block_types import TYPES
from gpuload_kernels.blocks import ROW_BYTES, lanes_of
from gpuload_kernels.floats import round_to, widen
from gpuload_kernels.matmul.spec import LaunchSpec, MatmulSpec

# A program's rows share each load of the tokens. Chosen from the machine code, not from timings.
ROWS = 4
# How many columns one iteration may take, best first. Each is whole blocks of every type.
_COLUMN_STEPS = (1024, 512, 256)
_WARP_THREADS = 32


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
def cuda_core_matmul(
    x: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    codebook: tl.tensor,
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
    bytes of x. TOKENS is `tokens` rounded up. Rows, tokens and columns past the end repeat the last one, so that no
    load needs a mask.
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
    sums: tl.tuple = ()
    for _ in tl.static_range(TOKENS * ROWS):
        sums += (tl.zeros([THREADS, 1], tl.float32),)

    first_block = tl.full([], 0, tl.int32)
    while first_block < row_blocks:
        block = first_block + thread // THREADS_IN_BLOCK
        is_inside = block < row_blocks
        block = tl.minimum(block, row_blocks - 1)

        weights: tl.tuple = ()
        for row in tl.static_range(ROWS):
            row_start = blocks + tl.minimum(row, rows - 1 - first_row) * row_blocks * BLOCK_BYTES
            weights += (DECODER(row_start + block * BLOCK_BYTES, at, lane, codebook),)

        new_sums: tl.tuple = ()
        for token in tl.static_range(TOKENS):
            token_start = x + tl.minimum(token, tokens - 1) * row_blocks * BLOCK
            inputs = widen(tl.load(token_start + (block * BLOCK + at + lane)))
            for row in tl.static_range(ROWS):
                share = tl.sum(weights[row] * inputs, axis=1, keep_dims=True)
                share = tl.where(is_inside, share, 0.0)
                new_sums += (sums[token * ROWS + row] + share,)
        sums = new_sums
        first_block += COLUMNS // BLOCK

    for token in tl.static_range(TOKENS):
        for row in tl.static_range(ROWS):
            total = tl.where(has_matrix, tl.sum(sums[token * ROWS + row]), 0.0)
            if bias is not None:
                total += widen(tl.load(bias + tl.minimum(first_row + row, rows - 1)))
            is_wanted = (token < tokens) & (first_row + row < rows)
            tl.store(out + token * rows + row, round_to(total, out.dtype.element_ty), mask=is_wanted)


def _column_step(columns: int) -> int:
    """The longest step whose last iteration adds at most an eighth to the work, or else the shortest."""
    for step in _COLUMN_STEPS:
        padding = -columns % step
        if padding <= columns // 8:
            return step
    return min(_COLUMN_STEPS)


def prepare(spec: MatmulSpec) -> LaunchSpec:
    """The launch of this kernel for a GGUF type. Each token of a matrix takes registers, so there should be few."""
    assert isinstance(spec.format, str)
    kind = TYPES[spec.format]
    batches = spec.tokens if spec.has_ends else spec.matrices
    tokens = spec.tokens // batches
    columns = _column_step(spec.columns)
    threads = columns * spec.dtype.itemsize // ROW_BYTES.value
    return LaunchSpec(
        kernel=cuda_core_matmul,
        programs=batches * triton.cdiv(spec.rows, ROWS),
        warps=threads // _WARP_THREADS,
        roles=("codes", "codebook"),
        alignment=kind.alignment,
        sizes=(tokens, spec.matrices, spec.rows, spec.columns // kind.values),
        constants=(kind.decoder, kind.values, kind.nbytes, triton.next_power_of_2(tokens), ROWS, columns),
    )
