"""The spans of scaled formats. `tensor_cores` says what a span is, and `scaled_tiles` what the short names mean.

Rows must be whole spans, and a scale must serve a multiple of 16 columns. The kernel applies any global scale.
"""

import triton
import triton.language as tl

from gpuload_kernels.bit_fields import TOP_BIT_OF_EACH_BYTE, centre_bytes, own_byte, pick_bytes
from gpuload_kernels.floats import INTERPRETED, e4m3, e5m2, round_to
from gpuload_kernels.matmul.registers import affine_map, decode_nibbles, fma_pairs, join, load_words, pair_of, unpair
from gpuload_kernels.matmul.spec import MatmulSpec
from gpuload_kernels.scaled_tiles import block_of, load_packed_zero, widen_scale


@triton.jit
def _awq_nibble(n: tl.tensor) -> tl.tensor:
    """Where row `n` is in its word, whose nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7."""
    return ((n & 7) >> 1) + (n & 1) * 4


@triton.jit
def _zero_and_scale(weight: tl.tuple, n: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The zero point and the scale at row `n` and column `k`, in float32. The zero point is for an unsigned code."""
    BITS: tl.constexpr = FORMAT.bits
    MIDDLE: tl.constexpr = 1 << (BITS - 1)
    g = block_of(k, FORMAT.block_k)
    if weight.groups is not None:
        g = tl.load(weight.groups + weight.matrix * weight.K + k)

    if FORMAT.packing == "rows":
        scale_row = block_of(n, FORMAT.block_n)
        scale_rows = block_of(weight.N - 1, FORMAT.block_n) + 1
        first = (weight.matrix * scale_rows + scale_row) * weight.G
        scale = tl.load(weight.scales + first + g)
        if weight.zeros is None:
            zero = tl.full(scale.shape, MIDDLE, tl.int32)
        elif weight.zeros.dtype.element_ty == tl.int8:
            zero = tl.load(weight.zeros + first + g).to(tl.int32) + MIDDLE
        else:
            zeros = weight.zeros + weight.matrix * tl.cdiv(scale_rows, 32 // BITS) * weight.G
            zero = load_packed_zero(zeros, scale_row, g, weight.G, True, BITS) + MIDDLE
    else:
        scale = tl.load(weight.scales + weight.matrix * weight.G * weight.N + (g * weight.N + n))
        if weight.zeros is None:
            zero = tl.full(scale.shape, MIDDLE, tl.int32)
        else:
            FIELD_MASK: tl.constexpr = (1 << BITS) - 1
            n_words = tl.cdiv(weight.N, 32 // BITS)
            word = tl.load(weight.zeros + weight.matrix * weight.G * n_words + (g * n_words + block_of(n, 32 // BITS)))
            if FORMAT.zeros_minus_one:  # it was taken from the whole word, so borrows cross fields
                word += 0xFFFFFFFF // FIELD_MASK
            start = _awq_nibble(n) * 4 if FORMAT.packing == "awq" else (n * BITS) & 31
            zero = (word >> start) & FIELD_MASK
    return zero.to(tl.float32), widen_scale(scale, None, 0, False)


@triton.jit
def _decode_e2m1(word: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Eight FP4 codes. Their three low bits pick the bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 from registers."""
    scales = pair_of(scale, dtype)
    pairs: tl.tuple = ()
    for half in tl.static_range(2):
        magnitudes = (word >> (16 * half)) & 0x7777
        if dtype == tl.float16:
            tops = pick_bytes(0x3E3C3800, 0x46444240, magnitudes)
            bottoms = 0
        else:
            tops = pick_bytes(0x3F3F3F00, 0x40404040, magnitudes)
            bottoms = pick_bytes(0xC0800000 - (1 << 32), 0xC0804000 - (1 << 32), magnitudes)
        tops |= pick_bytes(word << 4, word, 0x5140 + half * 0x2222) & TOP_BIT_OF_EACH_BYTE  # the signs
        for i in tl.static_range(2):
            pair = pick_bytes(bottoms, tops, 0x5140 + i * 0x2222)
            pairs += (unpair(fma_pairs(pair, scales, scales * 0, dtype), dtype),)
    return join(pairs)


@triton.jit
def _decode_word(
    word: tl.tensor, zero: tl.tensor, scale: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """The weights of the adjacent columns whose codes fill a word."""
    lane = tl.arange(0, 4)[None, :]
    if FORMAT.code == "e2m1":
        result = _decode_e2m1(word, scale, dtype)
    elif FORMAT.bits == 4:
        map = affine_map(zero, scale, 0, 4, dtype)
        pairs: tl.tuple = ()
        for byte in tl.static_range(4):
            pairs += (decode_nibbles(pick_bytes(word, word >> 4, 0x0400 + byte * 0x0101), map, dtype),)
        result = join(pairs)
    else:
        if FORMAT.code == "uint":
            values = centre_bytes(word, lane, zero)
        elif FORMAT.code == "int8":
            values = centre_bytes(word ^ TOP_BIT_OF_EACH_BYTE, lane, zero)
        elif FORMAT.code == "e5m2":
            values = e5m2(own_byte(word, lane))
        elif not INTERPRETED and tl.target_info.cuda_capability_geq(8, 9):
            values = own_byte(word, lane).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
        else:
            values = e4m3(own_byte(word, lane).to(tl.int8))
        result = round_to(values * scale, dtype)
    return result


@triton.jit
def _word_address(weight: tl.tuple, n: tl.tensor, index: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The address of word number `index` of row `n`'s codes. GPTQ's words of one row lie N apart."""
    codes = weight.codes.to(tl.pointer_type(tl.int32))
    k_words = weight.K // (32 // FORMAT.bits)
    if FORMAT.packing == "rows":
        address = codes + (weight.matrix * weight.N + n) * k_words + index
    else:
        address = codes + (weight.matrix * k_words + index) * weight.N + n
    return address


@triton.jit
def along_rows(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The span for codes whose words each hold adjacent columns of one row: every packing but AWQ's."""
    PER_WORD: tl.constexpr = 32 // FORMAT.bits
    k = tl.minimum(step * 256 + quarter * 64, weight.K - 64)
    start = _word_address(weight, n, block_of(k, PER_WORD), FORMAT)
    if FORMAT.packing == "rows":
        words = load_words(start, 64 // PER_WORD, ALIGN=16)
    else:
        words = ()
        for i in tl.static_range(64 // PER_WORD):
            words += (tl.load(start + i * weight.N),)

    pieces: tl.tuple = ()
    SHARED: tl.constexpr = FORMAT.span_block
    for first in tl.static_range(0, 64, SHARED):
        zero, scale = _zero_and_scale(weight, n, k + first, FORMAT)
        for column in tl.static_range(first, first + SHARED, PER_WORD):
            pieces += (_decode_word(words[column // PER_WORD], zero, scale, dtype, FORMAT),)
    return join(pieces)


@triton.jit
def awq(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A word holds one column of eight rows. The kernel gives a thread adjacent rows, which share loads and picks."""
    k = tl.minimum(step * 256 + quarter * 64, weight.K - 64)
    n_words = weight.N >> 3
    start = weight.codes.to(tl.pointer_type(tl.int32)) + (weight.matrix * weight.K + k) * n_words + (n >> 3)
    # Bytes 0 and 2 hold the first four rows, and bytes 1 and 3 the last.
    four_rows = 0x6420 + ((n >> 2) & 1) * 0x1111
    own_nibble = (n & 1) * 8 + (n & 2) * 2
    pairs: tl.tuple = ()
    SHARED: tl.constexpr = FORMAT.span_block
    for first in tl.static_range(0, 64, SHARED):
        zero, scale = _zero_and_scale(weight, n, k + first, FORMAT)
        map = affine_map(zero, scale, 0, 4, dtype)
        for column in tl.static_range(first, first + SHARED, 2):
            left = tl.load(start + column * n_words)
            right = tl.load(start + (column + 1) * n_words)
            pairs += (decode_nibbles(pick_bytes(left, right, four_rows) >> own_nibble, map, dtype),)
    return join(pairs)


@triton.jit
def act_order(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The span for integer codes whose columns each have their own group. That takes registers, so it is one run."""
    PER_WORD: tl.constexpr = 32 // FORMAT.bits
    first = tl.minimum(step * 32 + quarter * 8, weight.K - 8)
    values: tl.tuple = ()
    for i in tl.static_range(8):
        word = tl.load(_word_address(weight, n, block_of(first, PER_WORD) + i // PER_WORD, FORMAT))
        code = (word >> ((i % PER_WORD) * FORMAT.bits)) & ((1 << FORMAT.bits) - 1)
        zero, scale = _zero_and_scale(weight, n, first + i, FORMAT)
        values += (round_to((code.to(tl.float32) - zero) * scale, dtype),)
    return join(values)


@triton.jit
def has_runs_of_groups(weight: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """Whether adjacent columns share their group, as the other spans assume. Most GPTQ files store such an index."""
    groups = weight.groups + weight.matrix * weight.K
    runs = weight.K // FORMAT.span_block
    RUNS: tl.constexpr = 4096 // FORMAT.span_block
    differences = tl.full([RUNS, FORMAT.span_block], 0, tl.int32)
    first_run = tl.full([], 0, tl.int32)
    while first_run < runs:
        start = groups + tl.minimum(first_run + tl.arange(0, RUNS)[:, None], runs - 1) * FORMAT.span_block
        differences |= tl.load(start + tl.arange(0, FORMAT.span_block)[None, :]) ^ tl.load(start)
        first_run += RUNS
    return tl.sum((differences != 0).to(tl.int32)) == 0


def has_span(spec: MatmulSpec) -> bool:
    """Whether a span here can decode this scaled weight."""
    scheme = spec.format
    assert not isinstance(scheme, str)
    _, block_k = scheme.block
    if scheme.code not in ("uint", "int8", "e4m3", "e5m2", "e2m1") or scheme.bits not in (4, 8):
        return False
    if spec.columns % 64 or block_k % 16 or "column_scales" in spec.roles:
        return False
    if "zeros" in spec.roles and scheme.code not in ("uint", "int8"):
        return False
    if "groups" in spec.roles and (scheme.code != "uint" or scheme.packing == "awq"):
        return False
    return scheme.packing != "awq" or spec.rows % (8 * spec.pieces) == 0
