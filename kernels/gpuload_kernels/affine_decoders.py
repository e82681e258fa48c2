"""Decoders for the GGUF types whose values are a scale times an integer code, perhaps plus an offset.

`bit_fields` explains their arguments.
"""

import triton
import triton.language as tl

from gpuload_kernels.bit_fields import TOP_BIT_OF_EACH_BYTE, centre_bytes, f16, own_byte, planar, u8, u16, words


@triton.jit
def _fifth_bits(qh: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Words in which bit 4 of each lane's byte is the lane's bit of `qh`, an array with a bit for each value."""
    four_bits = (u8(qh + at // 8) >> (at % 8 + (lane // 4) * 4)) & 0xF
    # The factor shifts by 4, 11, 18 and 25 at once, which puts bit k at bit 4 of byte k.
    return (four_bits * 0x02040810) & 0x10101010


@triton.jit
def _scale_and_min(block: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """half d; half dmin; uint8 scales[12]: the start of Q4_K and Q5_K, as in ggml's get_scale_min_k4.

    Each of eight groups of 32 values has a 6-bit scale and a 6-bit min.
    """
    scales = block + 4
    j = (at // 32) % 4  # groups j and j + 4 share these three bytes
    scale_byte = u8(scales + j)
    min_byte = u8(scales + j + 4)
    nibbles = u8(scales + j + 8)
    is_first_half = at < 128
    # `(byte >> 2) & 0x30` moves a byte's top two bits to just above a nibble.
    scale = tl.where(is_first_half, scale_byte & 63, (nibbles & 0xF) | ((scale_byte >> 2) & 0x30))
    minimum = tl.where(is_first_half, min_byte & 63, (nibbles >> 4) | ((min_byte >> 2) & 0x30))
    d = f16(block)
    dmin = f16(block + 2)
    return d * scale.to(tl.float32), dmin * minimum.to(tl.float32)


@triton.jit
def q1_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; uint8 qs[16]. A value's bit is set for d, and clear for -d."""
    d = f16(block)
    qs = block + 2
    bit = (u8(qs + at // 8) >> (at % 8 + lane)) & 1
    return d * tl.where(bit == 1, 1.0, -1.0)


@triton.jit
def q2_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; uint8 qs[16]. The codes are in order."""
    d = f16(block)
    qs = block + 2
    eight_codes = u16(qs + (at // 8) * 2)
    code = (eight_codes >> ((at % 8 + lane) * 2)) & 3
    return d * (code - 1).to(tl.float32)


@triton.jit
def q4_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; uint8 qs[16]"""
    d = f16(block)
    qs = planar(block + 2, at, lane, BITS=4, PLANE=16, ALIGN=2)
    return d * centre_bytes(qs, lane, ZERO=8)


@triton.jit
def q4_1(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; half m; uint8 qs[16]"""
    d = f16(block)
    m = f16(block + 2)
    qs = planar(block + 4, at, lane, BITS=4, PLANE=16, ALIGN=4)
    return d * centre_bytes(qs, lane, ZERO=0) + m


@triton.jit
def q5_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; uint8 qh[4]; uint8 qs[16]"""
    d = f16(block)
    qh = _fifth_bits(block + 2, at, lane)
    qs = planar(block + 6, at, lane, BITS=4, PLANE=16, ALIGN=2)
    return d * centre_bytes(qs | qh, lane, ZERO=16)


@triton.jit
def q5_1(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; half m; uint8 qh[4]; uint8 qs[16]"""
    d = f16(block)
    m = f16(block + 2)
    qh = _fifth_bits(block + 4, at, lane)
    qs = planar(block + 8, at, lane, BITS=4, PLANE=16, ALIGN=4)
    return d * centre_bytes(qs | qh, lane, ZERO=0) + m


@triton.jit
def q8_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; int8 qs[32]"""
    d = f16(block)
    qs = words(block + 2 + at, lane, ALIGN=2)
    unsigned = qs ^ TOP_BIT_OF_EACH_BYTE  # each code plus 128
    return d * centre_bytes(unsigned, lane, ZERO=128)


@triton.jit
def q2_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """uint8 scales[16]; uint8 qs[64]; half d; half dmin. Each 16 values have a 4-bit scale, under a 4-bit min."""
    scale_and_min = u8(block + at // 16)
    qs = planar(block + 16, at, lane, BITS=2, PLANE=32, ALIGN=4)
    d = f16(block + 80)
    dmin = f16(block + 82)
    scale = d * (scale_and_min & 0xF).to(tl.float32)
    minimum = dmin * (scale_and_min >> 4).to(tl.float32)
    return scale * centre_bytes(qs, lane, ZERO=0) - minimum


@triton.jit
def q3_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """uint8 hmask[32]; uint8 qs[64]; uint8 scales[12]; half d

    Each 16 values have a 6-bit scale. The low nibbles are in planes of 8, and the top two bits follow in planes of 4.
    """
    scales = block + 96
    group = at // 16
    scale_low = (u8(scales + group % 8) >> ((group // 8) * 4)) & 0xF
    scale_high = (u8(scales + 8 + group % 4) >> ((group // 4) * 2)) & 3
    scale = (scale_low | (scale_high << 4)) - 32

    hmask = planar(block, at, lane, BITS=1, PLANE=32, ALIGN=2)
    qs = planar(block + 32, at, lane, BITS=2, PLANE=32, ALIGN=2)
    d = f16(block + 108)
    return d * scale.to(tl.float32) * centre_bytes(qs | (hmask << 2), lane, ZERO=4)


@triton.jit
def q4_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; half dmin; uint8 scales[12]; uint8 qs[128]"""
    scale, minimum = _scale_and_min(block, at)
    qs = planar(block + 16, at, lane, BITS=4, PLANE=32, ALIGN=4)
    return scale * centre_bytes(qs, lane, ZERO=0) - minimum


@triton.jit
def q5_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """half d; half dmin; uint8 scales[12]; uint8 qh[32]; uint8 qs[128]"""
    scale, minimum = _scale_and_min(block, at)
    qh = planar(block + 16, at, lane, BITS=1, PLANE=32, ALIGN=4)
    qs = planar(block + 48, at, lane, BITS=4, PLANE=32, ALIGN=4)
    return scale * centre_bytes(qs | (qh << 4), lane, ZERO=0) - minimum


@triton.jit
def q6_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """uint8 ql[128]; uint8 qh[64]; int8 scales[16]; half d"""
    scale = tl.load(block + 192 + at // 16).to(tl.int8).to(tl.float32)
    ql = planar(block, at, lane, BITS=4, PLANE=64, ALIGN=2)
    qh = planar(block + 128, at, lane, BITS=2, PLANE=32, ALIGN=2)
    d = f16(block + 208)
    return d * scale * centre_bytes(ql | (qh << 4), lane, ZERO=32)


@triton.jit
def tq1_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """uint8 qs[48]; uint8 qh[4]; half d

    A byte is a fraction of 256, and its base-3 digits are codes. The digits make planes:

        values   0 to 159    qs[0:32]     five planes of 32
        values 160 to 239    qs[32:48]    five planes of 16
        values 240 to 255    qh           four planes of 4
    """
    in_qs = at < 240
    offset = tl.where(in_qs, 32 + at % 16, 48)
    offset = tl.where(at < 160, at % 32, offset)
    step = tl.where(in_qs, 4, 0)  # qh is a single word, so lanes 4 to 7 take its next digit instead
    fraction = own_byte(words(block + offset, lane, 2, step), lane)

    digit = tl.where(in_qs, at // 16 - 160 // 16, at // 4 - 240 // 4 + lane // 4)
    digit = tl.where(at < 160, at // 32, digit)
    four_powers = 1 | (3 << 8) | (9 << 16) | (27 << 24)
    power = tl.where(digit == 4, 81, own_byte(four_powers, digit))
    remainder = (fraction * power) & 0xFF  # without the digits before this one
    code = (remainder * 3) >> 8
    d = f16(block + 52)
    return d * (code - 1).to(tl.float32)


@triton.jit
def tq2_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    """uint8 qs[64]; half d"""
    d = f16(block + 64)
    qs = planar(block, at, lane, BITS=2, PLANE=32, ALIGN=2)
    return d * centre_bytes(qs, lane, ZERO=1)
