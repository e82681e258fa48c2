"""A tile of a weight that is stored as codes, scales and zero points: W[n, k] = (code - zero) * scale, in float32.

Three functions cover every scheme: for codes that lie as the output does, across it, and as one flat run.
Each decodes the tile at (`n0`, `k0`) of matrix `batch`, and returns the values, their rows and columns, and a mask.
"""

import triton
import triton.language as tl

from gpuload_kernels.widening import widened


@triton.jit
def _e4m3(byte: tl.tensor) -> tl.tensor:
    # sm_80 has no such conversion. Laid into a float32, normal and subnormal codes alike come out 2^120 too small.
    bits = (byte.to(tl.int8, bitcast=True).to(tl.int32) << 20).to(tl.uint32, bitcast=True) & 0x87F00000
    value = bits.to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(tl.abs(value) == 480.0, float("nan"), value)


@triton.jit
def _e5m2(byte: tl.tensor) -> tl.tensor:
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e2m1(nibble: tl.tensor) -> tl.tensor:
    return ((nibble & 8) << 28 | (nibble & 7) << 22).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _scale(stored: tl.tensor, global_scale: tl.tensor, batch: tl.tensor, DIVIDES: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.int8:
        scale = _e4m3(stored)
    elif stored.dtype == tl.uint8:
        power = tl.maximum(stored.to(tl.int32) << 23, 1 << 22)  # 2^-127 is subnormal
        scale = tl.where(stored == 255, float("nan"), power.to(tl.float32, bitcast=True))
    else:
        scale = widened(stored)
    if global_scale is not None:
        factor = tl.load(global_scale + batch)
        scale = tl.div_rn(scale, factor) if DIVIDES else scale * factor
    return scale


@triton.jit
def _block_of(index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (index.to(tl.uint32) // BLOCK).to(tl.int32) if BLOCK else index * 0


@triton.jit
def scaled_by_column(
    values: tl.tensor, column_scales: tl.tensor, batch: tl.tensor, k: tl.tensor, K: tl.tensor, DIVIDE: tl.constexpr
) -> tl.tensor:
    """The last step for any tile, if the weight has a scale for each input. `k` counts from 0."""
    if column_scales is not None:
        factor = widened(tl.load(column_scales + batch * K + k, k < K, other=1.0))
        values = tl.div_rn(values, factor) if DIVIDE else values * factor
    return values


@triton.jit
def rows_tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor, global_scale: tl.tensor,
    batch: tl.tensor, n0: tl.tensor, k0: tl.tensor,
    N: tl.tensor, K: tl.tensor, pitch: tl.tensor, scale_rows: tl.tensor, G: tl.tensor, zero_rows: tl.tensor,
    CODE: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DIVIDES: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Codes lie as the output does, `pitch` bytes to a row. A thread decodes RUN values, which fill a 16-byte store.

    The rows that it returns count from `n0`, and the columns from 0.
    """
    RUN_BYTES: tl.constexpr = RUN if CODE == "int4" else RUN * BITS // 8
    MIDDLE: tl.constexpr = 1 << (BITS - 1)
    index = tl.arange(0, TILE_N * TILE_K // RUN)[:, None]
    n, run = index // (TILE_K // RUN), k0 // RUN + index % (TILE_K // RUN)
    k = run * RUN + tl.arange(0, RUN)[None, :]
    n_inside = n < N - n0
    inside = n_inside & (k < K)

    byte = run * RUN_BYTES + tl.arange(0, RUN_BYTES)[None, :]
    if CODE == "int4":  # N and n0 are even
        codes += ((batch * N + n0) // 2) * pitch
        code = tl.load(codes + byte + (n // 2).to(tl.int64) * pitch, n_inside & (byte < pitch))
    else:
        codes += (batch * N + n0) * pitch
        code = tl.load(codes + byte + n.to(tl.int64) * pitch, n_inside & (byte < pitch))
        if BITS == 4:
            code = tl.interleave(code.to(tl.int32) & 15, code.to(tl.int32) >> 4)
    if CODE == "int4":  # move the nibble to the top of the word, so that shifting back extends its sign
        value = ((code.to(tl.int32) << (28 - (n % 2) * 4)) >> 28).to(tl.float32)
    elif CODE == "e4m3":
        value = _e4m3(code)
    elif CODE == "e5m2":
        value = _e5m2(code)
    elif CODE == "e2m1":
        value = _e2m1(code)
    elif CODE == "int8":
        value = code.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        value = code.to(tl.int32).to(tl.float32) - MIDDLE

    if groups is not None:
        g, wanted = tl.load(groups + batch * K + k, inside), inside
    elif BLOCK_K % RUN:
        g, wanted = _block_of(k, BLOCK_K), inside
    else:  # one scale serves the whole run
        g, wanted = _block_of(run, BLOCK_K // RUN), n_inside & (run * RUN < K)
    scale_row = _block_of(n0 + n, BLOCK_N)
    cell = batch * scale_rows * G + g + scale_row.to(tl.int64) * G
    if zeros is not None:
        if zeros.dtype.element_ty == tl.int8:
            zero = tl.load(zeros + cell, wanted)
        else:
            zero_row = _block_of(scale_row, 32 // BITS)
            word = tl.load(zeros + batch * zero_rows * G + g + zero_row.to(tl.int64) * G, wanted)
            zero = ((word >> (scale_row * BITS & 31)) & (2 * MIDDLE - 1)) - MIDDLE
        value -= zero.to(tl.float32)
    value *= _scale(tl.load(scales + cell, wanted), global_scale, batch, DIVIDES)
    return value, n, k, inside


@triton.jit
def _flat_scale(
    scales: tl.tensor, scale_codebook: tl.tensor, scale_scales: tl.tensor, scale_offset: tl.tensor,
    batch: tl.tensor, blocks: tl.tensor, block: tl.tensor, mask: tl.tensor, NESTED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scale of `block`, in a matrix that has `blocks` of them."""
    stored = tl.load(scales + batch * blocks + block, mask, other=0)
    if NESTED:
        entry = tl.load(scale_codebook + batch * 256 + stored.to(tl.int32))
        factor = tl.load(scale_scales + batch * ((blocks + NESTED - 1) // NESTED) + block // NESTED, mask)
        scale = entry * factor + tl.load(scale_offset + batch)
    else:
        scale = stored
    return scale


@triton.jit
def flat_tile(
    codes: tl.tensor, scales: tl.tensor, codebook: tl.tensor,
    scale_codebook: tl.tensor, scale_scales: tl.tensor, scale_offset: tl.tensor,
    batch: tl.tensor, n0: tl.tensor, k0: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK: tl.constexpr, NESTED: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Nibbles index a codebook, and blocks run on from one row into the next. K is even, and BLOCK at least RUN.

    The rows that it returns count from `n0`, and the columns from 0.
    """
    index = tl.arange(0, TILE_N * TILE_K // RUN)[:, None]
    n = index // (TILE_K // RUN)
    start = k0 + (index % (TILE_K // RUN)) * RUN
    lane = tl.arange(0, RUN)[None, :]
    n_inside = n < N - n0
    run_inside = n_inside & (start < K)

    pitch = K // 2
    byte = start // 2 + tl.arange(0, RUN // 2)[None, :]
    codes += (batch * N + n0) * pitch
    pair = tl.load(codes + byte + n.to(tl.int64) * pitch, n_inside & (byte < pitch), other=0).to(tl.int32)
    value = tl.load(codebook + batch * 16 + tl.interleave(pair >> 4, pair & 15))

    # A run begins in one block, and may end in the next.
    position = ((n0 + n).to(tl.int64) * K + start).to(tl.uint64)
    block = (position // BLOCK).to(tl.int64)
    left = BLOCK - (position % BLOCK).to(tl.int32)
    blocks = (tl.cast(N, tl.int64) * K + BLOCK - 1) // BLOCK
    crosses = run_inside & (left < RUN) & (block + 1 < blocks)
    first = _flat_scale(scales, scale_codebook, scale_scales, scale_offset, batch, blocks, block, run_inside, NESTED)
    second = _flat_scale(scales, scale_codebook, scale_scales, scale_offset, batch, blocks, block + 1, crosses, NESTED)
    k = start + lane
    return value * tl.where(lane < left, first, second), n, k, n_inside & (k < K)


@triton.jit
def _words(fields: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return ((tl.cast(fields, tl.int64) * BITS + 31) >> 5).to(tl.int32)


@triton.jit
def _runs(
    words: tl.tensor, step: tl.tensor, count: tl.tensor, run: tl.tensor, mask: tl.tensor,
    BITS: tl.constexpr, RUN: tl.constexpr, ADD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load runs of RUN fields, each moved to bit 0, from `count` words that lie `step` apart. Words gain ADD first."""
    byte = run * (RUN * BITS // 8)
    word = run if RUN * BITS == 32 else byte >> 2  # the shift would hide from the compiler that words are adjacent
    words += word.to(tl.int64) * step
    bits = (tl.load(words, mask & (word < count)) + ADD).to(tl.uint32, bitcast=True)
    if BITS == 3:  # a run may end in the next word
        rest = tl.load(words + step, mask & (word + 1 < count))
        bits = rest.to(tl.int64) << 32 | bits.to(tl.int64)
    if RUN * BITS < 32:
        bits >>= ((byte & 3) * 8).to(bits.dtype)
    return bits.to(tl.int32)


@triton.jit
def columns_tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor, global_scale: tl.tensor,
    batch: tl.tensor, n0: tl.tensor, k0: tl.tensor, N: tl.tensor, K: tl.tensor, G: tl.tensor,
    AWQ: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr, MINUS_ONE: tl.constexpr, DIVIDES: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Every part runs along the outputs. A tile is loaded that way round, and the compiler transposes it to store.

    Each input's scales and zeros are then adjacent, so loads stay wide in whatever order the groups come. The rows
    that it returns count from `n0`, and the columns from `k0`.
    """
    RUN: tl.constexpr = 4 if BITS == 8 else 8
    MASK: tl.constexpr = (1 << BITS) - 1
    n, k = tl.arange(0, TILE_N)[None, :], tl.arange(0, TILE_K)[:, None]
    n_inside, k_inside = n < N - n0, k < K - k0
    n_run = n0 // RUN + tl.arange(0, TILE_N // RUN)[None, :]
    n_words = _words(N, BITS)
    field = tl.arange(0, RUN)
    shift = (field // 2 + field % 2 * 4) * 4 if AWQ else field * BITS  # AWQ's nibbles hold 0, 2, 4, 6, 1, 3, 5, 7

    if AWQ:
        codes += (batch * K + k0) * n_words
        code = _runs(codes + k.to(tl.int64) * n_words, 1, n_words, n_run, k_inside, BITS, RUN, 0)
        code = code[:, :, None] >> shift[None, None, :]
    else:
        k_run = k0 // RUN + tl.arange(0, TILE_K // RUN)[:, None]
        k_words = _words(K, BITS)
        codes += batch * k_words * N + n0
        code = _runs(codes + n, N, k_words, k_run, n_inside, BITS, RUN, 0)
        code = code[:, None, :] >> shift[None, :, None]
    code = tl.reshape(code & MASK, TILE_K, TILE_N)

    # Inputs past the edge get a group that exists, which spares the next loads a mask.
    if groups is not None:
        g = tl.load(groups + (batch * K + k0) + k, k_inside, other=0)
    elif BLOCK_K % TILE_K:
        g = _block_of(tl.minimum(k0 + k, K - 1), BLOCK_K)
    else:  # one group serves the whole tile
        g = _block_of(k0 + tl.zeros((1, 1), tl.int32), BLOCK_K)
    if zeros is not None:
        # GPTQ v1 took 1 from every field by one subtraction on the whole word, so borrows cross fields. Not at 3 bits.
        ONES: tl.constexpr = 0xFFFFFFFF // MASK if MINUS_ONE and BITS != 3 else 0
        zeros += batch * G * n_words
        zero = _runs(zeros + g.to(tl.int64) * n_words, 1, n_words, n_run, True, BITS, RUN, ONES)
        zero = zero[:, :, None] >> shift[None, None, :]
        if MINUS_ONE and BITS == 3:
            zero += 1
        zero = tl.reshape(zero & MASK, g.shape[0], TILE_N)
    else:
        zero = 1 << (BITS - 1)
    scales += batch * G * N + n0
    scale = _scale(tl.load(scales + n + g.to(tl.int64) * N, n_inside), global_scale, batch, DIVIDES)
    return (code - zero).to(tl.float32) * scale, n, k, n_inside & k_inside
