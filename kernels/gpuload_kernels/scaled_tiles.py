"""A tile of a weight that is stored as codes, scales and zero points: W[n, k] = (code - zero) * scale, in float32.

Three functions cover every scheme, and `decode_tile` picks one. `_rows_tile` is for codes that lie as the output does,
`_columns_tile` for codes that lie across it, and `_flat_tile` for codes whose blocks ignore the rows.

    N, K               The rows and columns of a matrix. `n` and `k` are positions along them.
    G                  The scales in a row, and `g` is a position along those.
    SCHEME             A `SchemeConstants`.
    RUN                The adjacent values that one thread decodes together.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpuload_kernels.floats import e2m1, e4m3, e5m2, e8m0, widen
from gpuload_kernels.schemes import SchemeLike

_CODEBOOK_SIZE = tl.constexpr(16)
_SCALE_CODEBOOK_SIZE = tl.constexpr(256)


class ScaledParts(NamedTuple):
    """The addresses of a weight's parts, by role. A part that it lacks is None, so that its branch is not compiled."""

    codes: Any
    scales: Any
    zeros: Any
    groups: Any
    global_scale: Any
    column_scales: Any
    codebook: Any
    scale_codebook: Any
    scale_scales: Any
    scale_offset: Any


def warps_for(scheme: SchemeLike, has_groups: bool) -> int:
    """The warps of a program. With a group index, `_rows_tile` has an address for every value, which needs more."""
    return 8 if scheme.packing == "rows" and has_groups else 4


@triton.jit
def corner(tile: tl.tensor, N: tl.tensor, K: tl.tensor, SCHEME: tl.constexpr) -> tl.tuple:
    """A tile's matrix, first row and first column. The grid is flat, since its other axes end at 65,535."""
    tiles_across = (K - 1) // SCHEME.tile_k + 1
    tiles_down = (N - 1) // SCHEME.tile_n + 1
    band = tile // tiles_across  # a row of tiles, counted through all the matrices
    batch = (band // tiles_down).to(tl.int64)
    n0 = (band % tiles_down) * SCHEME.tile_n
    k0 = (tile % tiles_across) * SCHEME.tile_k
    return batch, n0, k0


@triton.jit
def decode_tile(
    parts: tl.tuple, batch: tl.tensor, n0: tl.tensor, k0: tl.tensor,
    N: tl.tensor, K: tl.tensor, G: tl.tensor, pitch: tl.tensor, scale_rows: tl.tensor, zero_rows: tl.tensor,
    SCHEME: tl.constexpr, dtype: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile at (`n0`, `k0`) of matrix `batch`: its values, their rows and columns, and which are in the matrix.

    The rows count from `n0`. The columns count from 0 if the packing is "rows", and otherwise from `k0`. `dtype` is
    what the values will be stored as.
    """
    RUN: tl.constexpr = 128 // dtype.primitive_bitwidth  # the widest store has 128 bits
    if SCHEME.code == "table":
        values, n, k, inside = _flat_tile(parts, batch, n0, k0, N, K, SCHEME, RUN)
    elif SCHEME.packing == "rows":
        values, n, k, inside = _rows_tile(parts, batch, n0, k0, N, K, G, pitch, scale_rows, zero_rows, SCHEME, RUN)
    else:
        values, n, k, inside = _columns_tile(parts, batch, n0, k0, N, K, G, SCHEME)
    if parts.column_scales is not None:
        column = k if SCHEME.packing == "rows" else k0 + k
        factor = widen(tl.load(parts.column_scales + batch * K + column, column < K, other=1.0))
        values = tl.div_rn(values, factor) if SCHEME.columns_divide else values * factor
    return values, n, k, inside


@triton.jit
def widen_scale(stored: tl.tensor, global_scale: tl.tensor, batch: tl.tensor, DIVIDES: tl.constexpr) -> tl.tensor:
    """A stored scale as float32, with any global scale applied. E4M3 scales arrive as int8, and E8M0 as uint8."""
    if stored.dtype == tl.int8:
        scale = e4m3(stored)
    elif stored.dtype == tl.uint8:
        scale = e8m0(stored)
    else:
        scale = widen(stored)
    if global_scale is not None:
        factor = tl.load(global_scale + batch)
        scale = tl.div_rn(scale, factor) if DIVIDES else scale * factor
    return scale


@triton.jit
def block_of(index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`index // BLOCK`, where a BLOCK of 0 holds everything. Unsigned division takes fewer instructions."""
    return (index.to(tl.uint32) // BLOCK).to(tl.int32) if BLOCK else index * 0


# Codes that lie as the output does: FP8, FP4, and compressed-tensors' and ModelOpt's integers.


@triton.jit
def _values_in_rows(
    codes: tl.tensor, first_row: tl.tensor, n: tl.tensor, run: tl.tensor, n_inside: tl.tensor, pitch: tl.tensor,
    SCHEME: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The codes of run number `run` in row `first_row + n`, as float32."""
    CODE: tl.constexpr = SCHEME.code
    BITS: tl.constexpr = SCHEME.bits
    if CODE == "int4" or CODE == "e2m1_rows":  # two rows share each byte, and `first_row` is even
        byte = run * RUN + tl.arange(0, RUN)[None, :]
        codes += (first_row // 2) * pitch
        pair = tl.load(codes + byte + (n // 2).to(tl.int64) * pitch, n_inside & (byte < pitch)).to(tl.int32)
        nibble_start = (n % 2) * 4
        if CODE == "int4":
            at_the_top = pair << (28 - nibble_start)  # so that shifting back extends its sign
            value = (at_the_top >> 28).to(tl.float32)
        else:
            value = e2m1(pair >> nibble_start)
    elif BITS != 4 and BITS != 8:  # a field may end in the next byte
        field_start = (run * RUN + tl.arange(0, RUN)[None, :]).to(tl.int64) * BITS
        byte = field_start >> 3
        codes += first_row * pitch + n.to(tl.int64) * pitch + byte
        low = tl.load(codes, n_inside & (byte < pitch)).to(tl.int32)
        high = tl.load(codes + 1, n_inside & (byte + 1 < pitch)).to(tl.int32)
        field = (((high << 8) | low) >> (field_start & 7).to(tl.int32)) & ((1 << BITS) - 1)
        value = (field - (1 << (BITS - 1))).to(tl.float32)
    else:
        RUN_BYTES: tl.constexpr = (RUN * BITS) // 8
        byte = run * RUN_BYTES + tl.arange(0, RUN_BYTES)[None, :]
        codes += first_row * pitch
        code = tl.load(codes + byte + n.to(tl.int64) * pitch, n_inside & (byte < pitch))
        if BITS == 4:
            code = tl.interleave(code.to(tl.int32) & 0xF, code.to(tl.int32) >> 4)
        if CODE == "e4m3":
            value = e4m3(code)
        elif CODE == "e5m2":
            value = e5m2(code)
        elif CODE == "e2m1":
            value = e2m1(code)
        elif CODE == "int8":
            value = code.to(tl.int8, bitcast=True).to(tl.float32)
        else:
            MIDDLE: tl.constexpr = 1 << (BITS - 1)
            value = code.to(tl.int32).to(tl.float32) - MIDDLE
    return value


@triton.jit
def load_packed_zero(
    zeros: tl.tensor, scale_row: tl.tensor, g: tl.tensor, G: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """A signed zero point, from int32 words [rows in words, G]. It is stored with an offset, as the codes are."""
    FIELD_MASK: tl.constexpr = (1 << BITS) - 1
    MIDDLE: tl.constexpr = 1 << (BITS - 1)
    if 32 % BITS:  # a field may end in the next word
        start = scale_row.to(tl.int64) * BITS
        zeros += g + (start >> 5) * G
        low = tl.load(zeros, mask).to(tl.uint32, bitcast=True).to(tl.int64)
        high = tl.load(zeros + G, mask & ((start & 31) + BITS > 32)).to(tl.int64)
        fields = (((high << 32) | low) >> (start & 31)).to(tl.int32)
    else:
        word_row = block_of(scale_row, 32 // BITS)
        word = tl.load(zeros + g + word_row.to(tl.int64) * G, mask)
        fields = word >> ((scale_row * BITS) & 31)
    return (fields & FIELD_MASK) - MIDDLE


@triton.jit
def _rows_tile(
    parts: tl.tuple, batch: tl.tensor, n0: tl.tensor, k0: tl.tensor,
    N: tl.tensor, K: tl.tensor, G: tl.tensor, pitch: tl.tensor, scale_rows: tl.tensor, zero_rows: tl.tensor,
    SCHEME: tl.constexpr, RUN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Codes are bytes, `pitch` to a row. Scales are [scale_rows, G], and packed zero points [zero_rows, G]."""
    RUNS_ACROSS: tl.constexpr = SCHEME.tile_k // RUN
    index = tl.arange(0, SCHEME.tile_n * RUNS_ACROSS)[:, None]
    n = index // RUNS_ACROSS
    run = k0 // RUN + index % RUNS_ACROSS
    k = run * RUN + tl.arange(0, RUN)[None, :]
    n_inside = n < (N - n0)
    inside = n_inside & (k < K)
    value = _values_in_rows(parts.codes, batch * N + n0, n, run, n_inside, pitch, SCHEME, RUN)

    if parts.groups is not None:
        g = tl.load(parts.groups + batch * K + k, inside)
        g_inside = inside
    elif SCHEME.block_k % RUN:
        g = block_of(k, SCHEME.block_k)
        g_inside = inside
    else:  # one scale serves the whole run
        g = block_of(run, SCHEME.block_k // RUN)
        g_inside = n_inside & (run * RUN < K)
    scale_row = block_of(n0 + n, SCHEME.block_n)
    scale_index = batch * scale_rows * G + g + scale_row.to(tl.int64) * G
    if parts.zeros is not None:
        if parts.zeros.dtype.element_ty == tl.int8:  # they lie as the scales do
            zero = tl.load(parts.zeros + scale_index, g_inside)
        else:
            zero = load_packed_zero(parts.zeros + batch * zero_rows * G, scale_row, g, G, g_inside, SCHEME.bits)
        value -= zero.to(tl.float32)
    stored = tl.load(parts.scales + scale_index, g_inside)
    value *= widen_scale(stored, parts.global_scale, batch, SCHEME.global_divides)
    return value, n, k, inside


# Codes whose blocks run on from one row into the next: bitsandbytes.


@triton.jit
def _flat_scale(
    parts: tl.tuple, batch: tl.tensor, blocks: tl.tensor, block: tl.tensor, mask: tl.tensor, NESTED: tl.constexpr
) -> tl.tensor:
    """The scale of `block`, in a matrix that has `blocks` of them. NESTED of those share a scale of their own."""
    stored = tl.load(parts.scales + batch * blocks + block, mask, other=0)
    if NESTED:
        entry = tl.load(parts.scale_codebook + batch * _SCALE_CODEBOOK_SIZE + stored.to(tl.int32))
        outer_blocks = (blocks + NESTED - 1) // NESTED
        outer_scale = tl.load(parts.scale_scales + batch * outer_blocks + block // NESTED, mask)
        scale = entry * outer_scale + tl.load(parts.scale_offset + batch)
    else:
        scale = stored
    return scale


@triton.jit
def _flat_tile(
    parts: tl.tuple, batch: tl.tensor, n0: tl.tensor, k0: tl.tensor, N: tl.tensor, K: tl.tensor,
    SCHEME: tl.constexpr, RUN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Nibbles index a codebook, with the high one first. K is even, and a block has at least RUN values."""
    BLOCK: tl.constexpr = SCHEME.block_k
    RUNS_ACROSS: tl.constexpr = SCHEME.tile_k // RUN
    index = tl.arange(0, SCHEME.tile_n * RUNS_ACROSS)[:, None]
    n = index // RUNS_ACROSS
    run_start = k0 + (index % RUNS_ACROSS) * RUN
    in_run = tl.arange(0, RUN)[None, :]
    n_inside = n < (N - n0)
    run_inside = n_inside & (run_start < K)

    pitch = K // 2
    byte = run_start // 2 + tl.arange(0, RUN // 2)[None, :]
    codes = parts.codes + (batch * N + n0) * pitch
    pair = tl.load(codes + byte + n.to(tl.int64) * pitch, n_inside & (byte < pitch), other=0).to(tl.int32)
    value = tl.load(parts.codebook + batch * _CODEBOOK_SIZE + tl.interleave(pair >> 4, pair & 0xF))

    # A run begins in one block, and may end in the next.
    flat_start = ((n0 + n).to(tl.int64) * K + run_start).to(tl.uint64)
    block = (flat_start // BLOCK).to(tl.int64)
    left_in_block = BLOCK - (flat_start % BLOCK).to(tl.int32)
    blocks = (tl.cast(N, tl.int64) * K + BLOCK - 1) // BLOCK
    crosses = run_inside & (left_in_block < RUN) & (block + 1 < blocks)
    first = _flat_scale(parts, batch, blocks, block, run_inside, SCHEME.nested_block)
    second = _flat_scale(parts, batch, blocks, block + 1, crosses, SCHEME.nested_block)
    scale = tl.where(in_run < left_in_block, first, second)
    k = run_start + in_run
    return value * scale, n, k, n_inside & (k < K)


# Codes that lie across the output: AWQ and GPTQ.


@triton.jit
def _words_for(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """How many 32-bit words hold so many fields."""
    return ((tl.cast(fields, tl.int64) * BITS + 31) >> 5).to(tl.int32)


@triton.jit
def _load_runs(
    words: tl.tensor, stride: tl.tensor, count: tl.tensor, run: tl.tensor, mask: tl.tensor,
    BITS: tl.constexpr, RUN: tl.constexpr, ADD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The RUN fields of each `run`, moved down to bit 0, from `count` words that lie `stride` apart.

    Each word gains ADD first.
    """
    RUN_BITS: tl.constexpr = RUN * BITS
    byte = run * (RUN_BITS // 8)
    word = run if RUN_BITS == 32 else (byte >> 2)  # the shift would hide from the compiler that words are adjacent
    words += word.to(tl.int64) * stride
    bits = (tl.load(words, mask & (word < count)) + ADD).to(tl.uint32, bitcast=True)
    if BITS == 3:  # a run may end in the next word
        next_word = tl.load(words + stride, mask & (word + 1 < count))
        bits = (next_word.to(tl.int64) << 32) | bits.to(tl.int64)
    if RUN_BITS < 32:
        byte_in_word = byte & 3
        bits >>= (byte_in_word * 8).to(bits.dtype)
    return bits.to(tl.int32)


@triton.jit
def _columns_tile(
    parts: tl.tuple, batch: tl.tensor, n0: tl.tensor, k0: tl.tensor, N: tl.tensor, K: tl.tensor, G: tl.tensor,
    SCHEME: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Codes are int32 words: AWQ's [K, N in words], or GPTQ's [K in words, N]. Scales are [G, N].

    The tile is loaded that way round, as [TILE_K, TILE_N], and the compiler transposes it to store. The scales and
    zero points for each `k` are then adjacent, so loads stay wide in whatever order the groups come.
    """
    BITS: tl.constexpr = SCHEME.bits
    TILE_N: tl.constexpr = SCHEME.tile_n
    TILE_K: tl.constexpr = SCHEME.tile_k
    RUN: tl.constexpr = 4 if BITS == 8 else 8  # whole bytes, and at most a word
    FIELD_MASK: tl.constexpr = (1 << BITS) - 1
    n = tl.arange(0, TILE_N)[None, :]
    k = tl.arange(0, TILE_K)[:, None]
    n_inside = n < (N - n0)
    k_inside = k < (K - k0)
    n_run = n0 // RUN + tl.arange(0, TILE_N // RUN)[None, :]
    n_words = _words_for(N, BITS)

    in_run = tl.arange(0, RUN)
    if SCHEME.packing == "awq":
        nibble = (in_run // 2) + (in_run % 2) * 4  # a word's nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7
        field_start = nibble * 4
        codes = parts.codes + (batch * K + k0) * n_words
        runs = _load_runs(codes + k.to(tl.int64) * n_words, 1, n_words, n_run, k_inside, BITS, RUN, 0)
        fields = runs[:, :, None] >> field_start[None, None, :]
    else:
        field_start = in_run * BITS
        k_run = k0 // RUN + tl.arange(0, TILE_K // RUN)[:, None]
        k_words = _words_for(K, BITS)
        codes = parts.codes + (batch * k_words * N + n0)
        runs = _load_runs(codes + n, N, k_words, k_run, n_inside, BITS, RUN, 0)
        fields = runs[:, None, :] >> field_start[None, :, None]
    code = tl.reshape(fields & FIELD_MASK, TILE_K, TILE_N)

    # Columns past the edge get a group that exists, which spares the next loads a mask.
    if parts.groups is not None:
        g = tl.load(parts.groups + (batch * K + k0) + k, k_inside, other=0)
    elif SCHEME.block_k % TILE_K:
        g = block_of(tl.minimum(k0 + k, K - 1), SCHEME.block_k)
    else:  # one group serves the whole tile
        g = block_of(k0 + tl.zeros((1, 1), tl.int32), SCHEME.block_k)

    if parts.zeros is not None:
        # GPTQ v1 took 1 from every field by one subtraction on the whole word, so borrows cross fields. Not at 3 bits.
        ONE_IN_EACH_FIELD: tl.constexpr = 0xFFFFFFFF // FIELD_MASK
        ADD: tl.constexpr = ONE_IN_EACH_FIELD if (SCHEME.zeros_minus_one and BITS != 3) else 0
        zeros = parts.zeros + batch * G * n_words
        zero_runs = _load_runs(zeros + g.to(tl.int64) * n_words, 1, n_words, n_run, True, BITS, RUN, ADD)
        zero_fields = zero_runs[:, :, None] >> field_start[None, None, :]
        if SCHEME.zeros_minus_one and BITS == 3:
            zero_fields += 1
        zero = tl.reshape(zero_fields & FIELD_MASK, g.shape[0], TILE_N)
    else:
        zero = 1 << (BITS - 1)

    scales = parts.scales + (batch * G * N + n0)
    stored = tl.load(scales + n + g.to(tl.int64) * N, n_inside)
    scale = widen_scale(stored, parts.global_scale, batch, SCHEME.global_divides)
    return (code - zero).to(tl.float32) * scale, n, k, n_inside & k_inside
