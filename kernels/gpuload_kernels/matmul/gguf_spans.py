"""The spans of GGUF types. `tensor_cores` says what a span is, and `affine_decoders` lists each type's fields.

`any_type` serves them all. The tuned spans load 16 bytes at a time, and decode two weights in each instruction. They
need rows of whole spans, and blocks that start and end on multiples of 16 bytes, or `load_words` would reach outside.
"""

import triton
import triton.language as tl

from gpuload_kernels.bit_fields import TOP_BIT_OF_EACH_BYTE, centre_bytes, f16, f16_from_bits, pick_bytes
from gpuload_kernels.floats import round_to
from gpuload_kernels.matmul.registers import LOW_NIBBLES, affine_map, decode_bytes, join, load_words


@triton.jit
def in_order(quarter: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Each quarter has 64 adjacent columns."""
    return (quarter * 8 + run) * 8


@triton.jit
def in_turn(quarter: tl.tensor, run: tl.tensor) -> tl.tensor:
    """The quarters take turns, so that a narrow load touches one cache line for each row."""
    return (run * 4 + quarter) * 8


@triton.jit
def _block(weight: tl.tuple, n: tl.tensor, index: tl.tensor, VALUES: tl.constexpr, BYTES: tl.constexpr) -> tl.tensor:
    """The address of a block of row `n`, or of the row's last if `index` is past that."""
    row_blocks = weight.K // VALUES
    row = weight.codes + (weight.matrix * weight.N + n) * (row_blocks * BYTES)
    return row + (tl.minimum(index, row_blocks - 1) * BYTES).to(tl.uint32)


@triton.jit
def any_type(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Eight calls of the type's own decoder. ptxas merges the loads that they share."""
    lane = tl.arange(0, 8)[None, :]
    runs: tl.tuple = ()
    for run in tl.static_range(8):
        column = in_turn(quarter, run)
        index = step * (256 // FORMAT.values) + run * 32 // FORMAT.values
        block = _block(weight, n, index, FORMAT.values, FORMAT.nbytes)
        runs += (round_to(DECODER(block, column % FORMAT.values, lane, weight.codebook), dtype),)
    return join(runs)


@triton.jit
def _two_blocks(words: tl.tuple, WORDS: tl.constexpr) -> tl.tuple:
    """Take apart two blocks of a half `d` and WORDS words of `qs`: their two scales, and their two tuples of words."""
    first_qs: tl.tuple = ()
    second_qs: tl.tuple = ()
    for i in tl.static_range(WORDS):
        first_qs += (pick_bytes(words[i], words[i + 1], 0x5432),)
        second_qs += (words[WORDS + 1 + i],)
    return (f16_from_bits(words[0]), f16_from_bits(words[WORDS] >> 16)), (first_qs, second_qs)


@triton.jit
def q4_0(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    words = load_words(_block(weight, n, step * 4 + quarter, VALUES=64, BYTES=36), COUNT=9, ALIGN=4)
    d, qs = _two_blocks(words, WORDS=4)
    pieces: tl.tuple = ()
    for block in tl.static_range(2):
        map = affine_map(8, d[block], 0, 1, dtype)  # 1 bit: a float16 scale needs no help
        for shift in tl.static_range(0, 8, 4):
            for i in tl.static_range(4):
                pieces += (decode_bytes((qs[block][i] >> shift) & LOW_NIBBLES, map, dtype),)
    return join(pieces)


@triton.jit
def q8_0(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A bfloat16 is too narrow for these codes and a base, so they go through float32."""
    words = load_words(_block(weight, n, step * 4 + quarter, VALUES=64, BYTES=68), COUNT=17, ALIGN=4)
    d, qs = _two_blocks(words, WORDS=8)
    lane = tl.arange(0, 4)[None, :]
    pieces: tl.tuple = ()
    for block in tl.static_range(2):
        for i in tl.static_range(8):
            # In the second byte of 2^15, a code is worth itself. Both products are exact, so one FMA does it all.
            unsigned = qs[block][i] ^ TOP_BIT_OF_EACH_BYTE
            based = pick_bytes(0x47000000, unsigned, 0x3040 + lane * 16).to(tl.float32, bitcast=True)
            pieces += (round_to(tl.fma(based, d[block], d[block] * -(32768.0 + 128)), dtype),)
    return join(pieces)


@triton.jit
def _k_quant_map(head: tl.tuple, group: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """The `affine_map` of one of the eight groups of Q4_K or Q5_K, from the block's first four words."""
    # Four 6-bit scales at once, and four mins.
    is_early = group < 4
    scales = tl.where(is_early, head[1] & 0x3F3F3F3F, (head[3] & LOW_NIBBLES) | ((head[1] >> 2) & 0x30303030))
    mins = tl.where(is_early, head[2] & 0x3F3F3F3F, ((head[3] >> 4) & LOW_NIBBLES) | ((head[2] >> 2) & 0x30303030))
    scale = f16_from_bits(head[0]) * centre_bytes(scales, group & 3, ZERO=0)
    minimum = f16_from_bits(head[0] >> 16) * centre_bytes(mins, group & 3, ZERO=0)
    # Codes count from the one whose value is nearest to zero. From any other, the scale's term and the offset could
    # cancel, and leave their rounding errors in a small weight.
    zero = tl.minimum(tl.maximum(_roughly_divide(minimum, scale), 0.0), (1 << BITS) - 1.0)
    zero = (zero + 8388608.0) - 8388608.0  # beside 2^23, a float32 is a whole number
    return affine_map(zero, scale, zero * scale - minimum, BITS, dtype)


@triton.jit
def _roughly_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a / b` to within 5%, with no NaN for 0 / 0. Subtracting a float's bits from a constant nearly inverts it."""
    return a * (0x7EF311C7 - b.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def q4_k_or_q5_k(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Q4_K, or Q5_K, which has 32 more bytes before its `qs`: the codes' fifth bits."""
    QH_BYTES: tl.constexpr = FORMAT.nbytes - 144
    block = _block(weight, n, step, VALUES=256, BYTES=FORMAT.nbytes)
    head = load_words(block, COUNT=4, ALIGN=16)
    if QH_BYTES:
        qh = load_words(block + 16, COUNT=8, ALIGN=16)
    qs = load_words(block + (16 + QH_BYTES) + quarter * 32, COUNT=8, ALIGN=16)
    pieces: tl.tuple = ()
    for plane in tl.static_range(2):
        group = quarter * 2 + plane
        map = _k_quant_map(head, group, 5 if QH_BYTES else 4, dtype)
        for i in tl.static_range(8):
            fifth_bits = ((qh[i] >> group) << 4) & 0x10101010 if QH_BYTES else 0
            pieces += (decode_bytes(((qs[i] >> (4 * plane)) & LOW_NIBBLES) | fifth_bits, map, dtype),)
    return join(pieces)


@triton.jit
def q6_k_order(quarter: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Each quarter has four groups of 16 columns that lie 32 apart, since those share their bytes."""
    return ((quarter // 2) * 16 + (run // 2) * 4 + (quarter % 2) * 2 + run % 2) * 8


@triton.jit
def q6_k(
    weight: tl.tuple, n: tl.tensor, step: tl.tensor, quarter: tl.tensor,
    dtype: tl.constexpr, FORMAT: tl.constexpr, DECODER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    block = _block(weight, n, step, VALUES=256, BYTES=210)
    half = quarter // 2
    start = block + (quarter % 2) * 16
    ql = (load_words(start + half * 64, COUNT=4, ALIGN=2), load_words(start + half * 64 + 32, COUNT=4, ALIGN=2))
    qh = load_words(start + 128 + half * 32, COUNT=4, ALIGN=2)
    scales = block + 192 + half * 8 + quarter % 2
    d = f16(block + 208)
    pieces: tl.tuple = ()
    for group in tl.static_range(4):
        scale = d * tl.load(scales + group * 2).to(tl.int8).to(tl.float32)
        map = affine_map(32, scale, 0, 6, dtype)
        for i in tl.static_range(4):
            low = (ql[group % 2][i] >> ((group // 2) * 4)) & LOW_NIBBLES
            high = qh[i] << (4 - 2 * group) if group < 3 else qh[i] >> 2
            pieces += (decode_bytes(low | (high & 0x30303030), map, dtype),)
    return join(pieces)


# Each tuned span, and the order of its columns.
TUNED = {
    "Q4_0": (q4_0, in_order),
    "Q8_0": (q8_0, in_order),
    "Q4_K": (q4_k_or_q5_k, in_order),
    "Q5_K": (q4_k_or_q5_k, in_order),
    "Q6_K": (q6_k, q6_k_order),
}
