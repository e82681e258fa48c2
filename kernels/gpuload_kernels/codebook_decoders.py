"""Decoders for the GGUF types whose codes index an int8 codebook. `bit_fields` explains their arguments."""

import triton
import triton.language as tl

from gpuload_kernels.bit_fields import (
    TOP_BIT_OF_EACH_BYTE,
    centre_bytes,
    f16,
    f16_from_bits,
    field,
    pick_bytes,
    planar,
    u8,
    u16,
    word,
)

_SIGN_BIT = tl.constexpr(-(1 << 31))  # of a float32, as int32
_IQ1_DELTA = tl.constexpr(0.125)


@triton.jit
def _levels(codebook: tl.tensor, codes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Look up words of codes in a codebook whose entries are single values: ggml's kvalues."""
    # The sixteen entries fit in four registers. Each is made 128 too large, so that it is unsigned.
    table = [word(codebook + 4 * i, ALIGN=4) ^ TOP_BIT_OF_EACH_BYTE for i in (0, 1, 2, 3)]
    nibbles = pick_bytes(codes | (codes >> 4), 0, 0x4420)  # the four codes, side by side
    from_first_half = pick_bytes(table[0], table[1], nibbles & 0x7777)
    from_second_half = pick_bytes(table[2], table[3], nibbles & 0x7777)
    entries = pick_bytes(from_first_half, from_second_half, 0x3210 | ((nibbles >> 1) & 0x4444))
    return centre_bytes(entries, lane, ZERO=128)


@triton.jit
def _grid(codebook: tl.tensor, index: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Look up `index` in a codebook whose entries are eight consecutive values: most of ggml's grids."""
    entry = tl.load(codebook.to(tl.pointer_type(tl.int64)) + index)
    own_word = tl.where(at % 8 + lane < 4, entry.to(tl.int32), (entry >> 32).to(tl.int32))
    return centre_bytes(own_word ^ TOP_BIT_OF_EACH_BYTE, lane, ZERO=128)


@triton.jit
def _grid_of_fours(codebook: tl.tensor, qs: tl.tensor, qh: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Look up IQ3's codebook, whose entries are four positive values. An index is a byte of `qs`, under a `qh` bit."""
    entries = codebook.to(tl.pointer_type(tl.int32))
    two_bytes = u16(qs + (at // 8) * 2)
    two_bits = qh >> ((at % 32) // 8 * 2)
    first = tl.load(entries + ((two_bytes & 0xFF) | ((two_bits & 1) << 8)))
    second = tl.load(entries + ((two_bytes >> 8) | ((two_bits & 2) << 7)))
    return centre_bytes(tl.where(at % 8 + lane < 4, first, second), lane, ZERO=0)


@triton.jit
def _apply_signs(values: tl.tensor, signs: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Negate the values whose bits are set in `signs`, a byte that serves 8 values."""
    own_bit = at % 8 + lane
    flip = (signs << (31 - own_bit)) & _SIGN_BIT
    return (values.to(tl.int32, bitcast=True) ^ flip).to(tl.float32, bitcast=True)


@triton.jit
def _with_parity(bits: tl.tensor) -> tl.tensor:
    """The low seven bits, under an eighth that makes the count of ones even: ggml's ksigns. Higher bits are junk."""
    seven = bits & 0x7F
    folded = (seven ^ (seven >> 4)) & 0xF  # a nibble of the same parity
    parity = 0x6996 >> folded  # bit n of this constant is the parity of n
    return seven | (parity << 7)


@triton.jit
def _odd_scale(scale: tl.tensor) -> tl.tensor:
    """A stored scale s stands for 2s + 1."""
    return (2 * scale + 1).to(tl.float32)


@triton.jit
def iq4_nl(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint8 qs[16]"""
    d = f16(block)
    qs = planar(block + 2, at, lane, BITS=4, PLANE=16, ALIGN=2)
    return d * _levels(codebook, qs, lane)


@triton.jit
def iq4_xs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint16 scales_h; uint8 scales_l[4]; uint8 qs[128]. Each 32 values have a 6-bit scale."""
    d = f16(block)
    group = at // 32
    scale_high = (u16(block + 2) >> (group * 2)) & 3
    scale_low = (word(block + 4, ALIGN=4) >> (group * 4)) & 0xF
    scale = (scale_low | (scale_high << 4)) - 32
    qs = planar(block + 8, at, lane, BITS=4, PLANE=16, ALIGN=4)
    return d * scale.to(tl.float32) * _levels(codebook, qs, lane)


@triton.jit
def mxfp4(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """uint8 e; uint8 qs[16]. The codebook is E2M1 doubled, so the scale is halved: 2^(e - 128)."""
    e = u8(block)
    normal_bits = (e - 1) << 23
    subnormal_bits = (e + 1) << 21  # 2^-128 for 0, and 2^-127 for 1
    scale = tl.where(e < 2, subnormal_bits, normal_bits).to(tl.float32, bitcast=True)
    qs = planar(block + 1, at, lane, BITS=4, PLANE=16, ALIGN=1)
    return scale * _levels(codebook, qs, lane)


@triton.jit
def nvfp4(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """uint8 d[4]; uint8 qs[32]. Each 16 values have an unsigned E4M3 scale, whose NaN is read as zero."""
    d = u8(block + at // 16)
    is_nan = d == 0x7F
    half_bits = tl.where(is_nan, 0, (d & 0x7F) << 7)
    # As a float16 it is 256 times too small, and the codebook is E2M1 doubled.
    scale = f16_from_bits(half_bits) * (256.0 / 2)
    qs = planar(block + 4, at, lane, BITS=4, PLANE=8, ALIGN=4)
    return scale * _levels(codebook, qs, lane)


@triton.jit
def _scale_and_signs(packed: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Unpack the word that serves 32 values of IQ2_XXS or IQ3_XXS: 7 signs for each 8 values, under a 4-bit scale."""
    scale = _odd_scale((packed >> 28) & 0xF)
    octet = (at // 8) % 4
    return scale, _with_parity(packed >> (octet * 7))


@triton.jit
def iq3_xxs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint8 qs[96]. That is an index for each 4 values, and from qs[64] a word for each 32."""
    d = f16(block)
    qs = block + 2
    packed = word(qs + 64 + (at // 32) * 4, ALIGN=2)
    scale, signs = _scale_and_signs(packed, at)
    values = d * scale * 0.25 * _grid_of_fours(codebook, qs, 0, at, lane)
    return _apply_signs(values, signs, at, lane)


@triton.jit
def iq3_s(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint8 qs[64]; uint8 qh[8]; uint8 signs[32]; uint8 scales[4]

    Each 4 values have a 9-bit index, and each 32 a 4-bit scale.
    """
    d = f16(block)
    qh = u8(block + 66 + at // 32)
    signs = u8(block + 74 + at // 8)
    scale = _odd_scale(field(block + 106, at // 32, BITS=4))
    values = d * scale * _grid_of_fours(codebook, block + 2, qh, at, lane)
    return _apply_signs(values, signs, at, lane)


@triton.jit
def iq2_xxs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint16 qs[32]. Each 32 values have 8 bytes: four indices, and then a word of signs and scale."""
    d = f16(block)
    group = block + 2 + (at // 32) * 8
    index = u8(group + (at // 8) % 4)
    scale, signs = _scale_and_signs(word(group + 4, ALIGN=2), at)
    values = d * scale * 0.125 * _grid(codebook, index, at, lane)
    return _apply_signs(values, signs, at, lane)


@triton.jit
def iq2_xs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint16 qs[32]; uint8 scales[8]

    Each 8 values have a 9-bit index under 7 signs, and each 16 a 4-bit scale.
    """
    d = f16(block)
    qs = u16(block + 2 + (at // 8) * 2)
    index = qs & 0x1FF
    signs = _with_parity(qs >> 9)
    scale = _odd_scale(field(block + 66, at // 16, BITS=4))
    values = d * scale * 0.125 * _grid(codebook, index, at, lane)
    return _apply_signs(values, signs, at, lane)


@triton.jit
def iq2_s(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint8 qs[64]; uint8 qh[8]; uint8 scales[8]

    Each 8 values have a 10-bit index, and from qs[32] a byte of signs. Each 16 have a 4-bit scale.
    """
    d = f16(block)
    octet = at // 8
    index_low = u8(block + 2 + octet)
    signs = u8(block + 34 + octet)
    index_high = field(block + 66, octet, BITS=2)
    scale = _odd_scale(field(block + 74, at // 16, BITS=4))
    values = d * scale * 0.125 * _grid(codebook, index_low | (index_high << 8), at, lane)
    return _apply_signs(values, signs, at, lane)


@triton.jit
def iq1_s(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """half d; uint8 qs[32]; uint16 qh[8]

    Each 8 values have an 11-bit index. Each 32 have a qh: their indices' top 3 bits, a 3-bit scale, and delta's sign.
    """
    d = f16(block)
    octet = at // 8
    qh = u16(block + 34 + (at // 32) * 2)
    index_low = u8(block + 2 + octet)
    index_high = (qh >> ((octet % 4) * 3)) & 7
    scale = _odd_scale((qh >> 12) & 7)
    delta = tl.where(qh < 0x8000, _IQ1_DELTA, -_IQ1_DELTA)
    grid = _grid(codebook, index_low | (index_high << 8), at, lane)
    return d * scale * (grid + delta)


@triton.jit
def iq1_m(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    """uint8 qs[32]; uint8 qh[16]; uint8 scales[8]

    Each 8 values have an 11-bit index, and a nibble of qh: the index's top 3 bits, under delta's sign. Each 64 have a
    half-word of scales: four 3-bit scales, under a nibble of the float16 d.
    """
    first = word(block + 48, ALIGN=4)
    second = word(block + 52, ALIGN=4)
    d_low = ((first >> 12) & 0x000F) | ((first >> 24) & 0x00F0)
    d_high = ((second >> 4) & 0x0F00) | ((second >> 16) & 0xF000)
    d = f16_from_bits(d_low | d_high)

    scales = tl.where(at < 128, first, second)
    half_word = (at // 64) % 2
    group = (at // 16) % 4
    scale = _odd_scale((scales >> (half_word * 16 + group * 3)) & 7)

    octet = at // 8
    qh = field(block + 32, octet, BITS=4)
    index = u8(block + octet) | ((qh & 7) << 8)
    delta = tl.where(qh < 8, _IQ1_DELTA, -_IQ1_DELTA)
    return d * scale * (_grid(codebook, index, at, lane) + delta)
