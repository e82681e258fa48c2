"""Tokens times a packed weight on the tensor cores, in float16 or bfloat16.

The weight is the left operand of `tl.dot`, since an `mma` instruction has 16 rows but only 8 columns, and tokens are
few. An `mma` wants each row from four threads, the *quarters*. So a format supplies a *span*:

    span(weight, n, step, quarter, dtype, FORMAT, DECODER) -> [threads, 64]

These are the weights that one quarter holds of row `n`, among the 256 columns of `step`. `n`, `step` and `quarter` are
[threads, 1]. Past the end of a row, a span may give any weights of that row, since x is zero there.

A sum does not care for the order of its terms, so a span takes whichever columns are cheapest to decode together, and
x is loaded to match. `order(quarter, run)` is the column, within the step, where each run of 8 weights starts.

FORMAT is a `BlockConstants` or a `SchemeConstants`, and DECODER is a GGUF type's decoder or None.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpuload_kernels.block_types import TYPES
from gpuload_kernels.floats import INTERPRETED, round_to, widen
from gpuload_kernels.matmul import gguf_spans, scaled_spans
from gpuload_kernels.matmul.gguf_spans import in_turn
from gpuload_kernels.matmul.registers import join
from gpuload_kernels.matmul.scaled_spans import act_order, has_runs_of_groups
from gpuload_kernels.matmul.spec import LaunchSpec, MatmulSpec
from gpuload_kernels.schemes import SchemeConstants, constants_of


@dataclass(frozen=True)
class Tile:
    """The work of one program. Each of its warps takes all of its rows and tokens, and a share of the columns.

    For example, with `Tile(tokens=8, rows=16, warps=4)`, 5 tokens through a layer of 1024 outputs take 64 programs.
    """

    tokens: int
    rows: int
    warps: int
    direct: bool = False  # whether each thread loads its own share of x, which then skips shared memory
    stages: int = 1  # above 1, Triton copies later steps to shared memory while it multiplies this one


@dataclass(frozen=True)
class BlockConstants:
    """The size of a GGUF type's blocks, as one `tl.constexpr`."""

    values: int
    nbytes: int
    global_divides: bool = False  # as in `SchemeConstants`; the scale of an NVFP4 matrix multiplies


class SpanSource(NamedTuple):
    """What a span reads: the parts of a stack of matrices, which of those it is to take, and their sizes."""

    codes: Any
    codebook: Any
    scales: Any
    zeros: Any
    groups: Any
    matrix: Any  # int64
    N: Any
    K: Any
    G: Any


@triton.jit
def _find_matrix(
    matrices: tl.tensor, tokens: tl.tensor, tiles: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr
) -> tl.tuple:
    """The matrix of a tile of tokens, the tile's first token, and the end of the matrix's equal share of them."""
    tiles_each = tiles // matrices
    tokens_each = tokens // matrices
    matrix = tile // tiles_each
    return matrix, matrix * tokens_each + (tile % tiles_each) * TOKENS, (matrix + 1) * tokens_each


@triton.jit
def _find_expert(
    ends: tl.tensor, experts: tl.tensor, tokens: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tuple:
    """The expert of a tile of tokens, the tile's first token, and the end of the expert's tokens.

    Each expert's tokens are cut into tiles, and a running sum numbers them. Tokens after the last expert's count as
    expert number `experts`. A tile that is left over gets no tokens. EXPERTS is a power of two above `experts`.
    """
    expert = tl.arange(0, EXPERTS)
    end = tl.load(ends + expert, expert < experts, other=tokens)
    start = tl.load(ends + expert - 1, (expert > 0) & (expert <= experts), other=tokens)
    # Nothing has checked `ends`, which is on the device.
    start = tl.where(expert == 0, 0, tl.maximum(start, 0))
    end = tl.minimum(end, tokens)
    tiles = tl.cdiv(tl.maximum(end, start) - start, TOKENS)
    own_tile = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = (own_tile >= 0) & (own_tile < tiles)
    first = start + own_tile * TOKENS
    return tl.sum(tl.where(is_own, expert, 0)), tl.sum(tl.where(is_own, first, 0)), tl.sum(tl.where(is_own, end, 0))


@triton.jit
def _row_at(first_row: tl.tensor, place: tl.tensor, N: tl.tensor, ADJACENT: tl.constexpr) -> tl.tensor:
    """The row at a place in the tile. A thread holds every eighth place, and gets ADJACENT rows in a run.

    Past the end of the matrix, places repeat the last run, so that no load needs a mask.
    """
    slot = place % 8
    turn = place // 8
    run = first_row // ADJACENT + (turn // ADJACENT) * 8 + slot
    return tl.minimum(run, N // ADJACENT - 1) * ADJACENT + turn % ADJACENT


@triton.jit
def _as_operand(spans: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """From [threads, a span] to [warps, rows, a step], which is how `mma` sees the very same registers."""
    ROWS: tl.constexpr = spans.shape[0] // (4 * WARPS)
    RUNS: tl.constexpr = spans.shape[1] // 8
    by_thread = tl.reshape(spans, ROWS // 8, WARPS, 8, 4, RUNS, 8)  # turn, warp, slot, quarter, run, value
    return tl.reshape(tl.permute(by_thread, 1, 0, 2, 4, 3, 5), WARPS, ROWS, RUNS * 32)


@triton.jit
def _threads(ROWS: tl.constexpr, WARPS: tl.constexpr) -> tl.tuple:
    """For each row of a tensor of spans: its warp, its place among the operand's rows, and its quarter."""
    thread = tl.arange(0, ROWS * 4 * WARPS)[:, None]
    return (thread // 32) % WARPS, (thread // (32 * WARPS)) * 8 + (thread // 4) % 8, thread % 4


@triton.jit
def _load_x(
    x: tl.tensor, tokens: tl.tensor, step: tl.tensor,
    K: tl.constexpr, ORDER: tl.constexpr, RUNS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The columns of each warp's step, in the spans' order, as [warps, a step, tokens]. Past K they are zero.

    Direct loads need no barrier, so warps do not wait for each other. But each touches four cache lines for every
    token, so they suit only one or two. The hints tell Triton that each run is one aligned load.
    """
    STEP: tl.constexpr = RUNS * 32
    EVEN: tl.constexpr = K % (STEP * TILE.warps) == 0
    if TILE.direct:
        warp, token, quarter = _threads(TILE.tokens, TILE.warps)
        row = x + tl.minimum(token, tokens - 1) * K
        runs: tl.tuple = ()
        for run in tl.static_range(RUNS):
            k = (step + warp) * STEP + ORDER(quarter, run)
            start = tl.multiple_of(row + k, [16, 16]) + tl.arange(0, 8)[None, :]
            runs += (tl.load(start) if EVEN else tl.load(start, k < K, other=0.0),)
        result = tl.permute(_as_operand(join(runs), TILE.warps), 0, 2, 1)
    else:
        place = tl.arange(0, STEP)[None, :, None]
        column = tl.arange(0, TILE.warps)[:, None, None] * STEP + ORDER((place // 8) % 4, place // 32) + place % 8
        k = step * STEP + tl.max_contiguous(tl.multiple_of(column, [1, 8, 1]), [1, 8, 1])
        token = tl.arange(0, TILE.tokens)[None, None, :]
        is_wanted = token < tokens if EVEN else (token < tokens) & (k < K)
        result = tl.load(x + token * K + k, is_wanted, other=0.0)
    return result


@triton.jit
def _sum_columns(
    x: tl.tensor, tokens: tl.tensor, weight: tl.tuple, first_row: tl.tensor, K: tl.constexpr,
    SPAN: tl.constexpr, ORDER: tl.constexpr, RUNS: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
    TILE: tl.constexpr, ADJACENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tile's results, [places, tokens]. A span has RUNS runs.

    A batched `tl.dot` has a warp for each batch. So the warps split the columns with no atomics, workspace or second
    launch, and the result is the same every time.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    warp, place, quarter = _threads(TILE.rows, TILE.warps)
    n = _row_at(first_row, place, weight.N, ADJACENT)
    # Triton gives a thread runs of 8 columns only if the operand depends on a `join` and on a load of bytes. This adds
    # zero, and leaves no machine code. Without it, weights go through shared memory: still right, but slow.
    n += tl.load(x.to(tl.pointer_type(tl.uint8)) + place * 0).to(tl.int32) >> 8

    sums = tl.full([TILE.warps, TILE.rows, TILE.tokens], 0, tl.float32)
    for step in tl.range(0, (K - 1) // (RUNS * 32) + 1, TILE.warps, num_stages=TILE.stages):
        weights = _as_operand(SPAN(weight, n, step + warp, quarter, dtype, FORMAT, DECODER), TILE.warps)
        inputs = _load_x(x, tokens, step, K, ORDER, RUNS, TILE)
        if INTERPRETED:  # its `dot` mishandles bfloat16
            weights = widen(weights)
            inputs = widen(inputs)
        sums = tl.dot(weights, inputs, sums)
    return tl.sum(sums, 0)


@triton.jit(
    do_not_specialize=["tokens", "tiles", "matrices", "N", "G"],
    do_not_specialize_on_alignment=["bias", "ends", "codes", "scales", "zeros", "groups", "global_scale"],
)
def tensor_core_matmul(
    x: tl.tensor, bias: tl.tensor, ends: tl.tensor, out: tl.tensor,
    codes: tl.tensor, codebook: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor,
    global_scale: tl.tensor,
    tokens: tl.int32, tiles: tl.int32, matrices: tl.int32, N: tl.int32, G: tl.int32,
    K: tl.constexpr, PIECES: tl.constexpr,
    SPAN: tl.constexpr, ORDER: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
    TILE: tl.constexpr, ADJACENT: tl.constexpr, EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """out[token, row] = x[token, :] . matrix[row, :] + bias[row], where each matrix has a run of the tokens.

    A matrix is PIECES stored ones, of N rows each. The tokens make `tiles` tiles, and the programs that take the same
    rows for different tiles run side by side, so that they meet in the L2 cache.

    DECODER is an argument of its own, because Triton's cache would not see an edit to a function inside FORMAT.
    """
    tile = tl.program_id(0) % tiles
    piece = (tl.program_id(0) // tiles) % PIECES
    first_row = (tl.program_id(0) // (tiles * PIECES)) * TILE.rows
    if ends is None:
        matrix, first_token, end = _find_matrix(matrices, tokens, tiles, tile, TILE.tokens)
    else:
        matrix, first_token, end = _find_expert(ends, matrices, tokens, tile, TILE.tokens, EXPERTS)
        if first_token >= end:
            return

    stored = tl.minimum(matrix, matrices - 1).to(tl.int64) * PIECES + piece
    weight = SpanSource(codes, codebook, scales, zeros, groups, stored, N, tl.full([], K, tl.int32), G)
    x += first_token.to(tl.int64) * K
    out += (first_token.to(tl.int64) * PIECES + piece) * N
    count = end - first_token
    if groups is None or has_runs_of_groups(weight, FORMAT):
        total = _sum_columns(x, count, weight, first_row, K, SPAN, ORDER, 8, FORMAT, DECODER, TILE, ADJACENT)
    else:
        total = _sum_columns(x, count, weight, first_row, K, act_order, in_turn, 1, FORMAT, DECODER, TILE, ADJACENT)

    if global_scale is not None:
        factor = tl.load(global_scale + stored)
        total *= tl.div_rn(1.0, factor) if FORMAT.global_divides else factor
    total = tl.where(matrix < matrices, total, 0.0)
    # Repeated rows hold the same sums, so it does no harm that they are stored again.
    row = _row_at(first_row, tl.arange(0, TILE.rows)[:, None], N, ADJACENT)
    token = tl.arange(0, TILE.tokens)[None, :]
    if bias is not None:
        total += widen(tl.load(bias + piece * N + row))
    tl.store(out + token.to(tl.int64) * (PIECES * N) + row, round_to(total, out.dtype.element_ty), token < count)


def is_tuned(spec: MatmulSpec) -> bool:
    """Whether this GGUF weight has a tuned span."""
    return spec.format in gguf_spans.TUNED and spec.columns % 64 == 0 and spec.is_aligned


def count_tiles(spec: MatmulSpec, tile: Tile) -> int:
    """How many tiles the tokens make, at most."""
    if spec.has_ends:  # each expert may end in a part of a tile, and so may the tokens after the last
        return min(spec.tokens, spec.tokens // tile.tokens + spec.matrices + 1)
    return spec.matrices * math.ceil(spec.tokens / spec.matrices / tile.tokens)


def prepare(spec: MatmulSpec, tile: Tile) -> LaunchSpec:
    """The launch of this kernel, for a GGUF type or for a scheme that `scaled_spans.has_span`."""
    rows = spec.rows // spec.pieces
    format: BlockConstants | SchemeConstants
    if isinstance(spec.format, str):
        kind = TYPES[spec.format]
        span, order = gguf_spans.TUNED[spec.format] if is_tuned(spec) else (gguf_spans.any_type, in_turn)
        format = BlockConstants(kind.values, kind.nbytes)
        decoder = kind.decoder
        alignment = kind.alignment
        scales_in_row = 0
    else:
        format = constants_of(spec.format)
        span = scaled_spans.awq if format.packing == "awq" else scaled_spans.along_rows
        order = gguf_spans.in_order
        decoder = None
        alignment = 16
        scales_in_row = spec.scales // triton.cdiv(rows, format.block_n or rows)
    adjacent_rows = min(tile.rows // 8, 8) if span is scaled_spans.awq else 1
    experts = triton.next_power_of_2(spec.matrices + 1) if spec.has_ends else 0
    tiles = count_tiles(spec, tile)
    return LaunchSpec(
        kernel=tensor_core_matmul,
        programs=tiles * spec.pieces * triton.cdiv(rows, tile.rows),
        warps=tile.warps,
        roles=("codes", "codebook", "scales", "zeros", "groups", "global_scale"),
        alignment=alignment,
        sizes=(spec.tokens, tiles, spec.matrices, rows, scales_in_row),
        constants=(spec.columns, spec.pieces, span, order, format, decoder, tile, adjacent_rows, experts),
    )
