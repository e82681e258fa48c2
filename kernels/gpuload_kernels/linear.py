"""Decoders for the GGUF types whose values are a scale times an integer code, perhaps plus an offset.

A decoder returns, in float32, values `at + lane` of the block that starts at `block`. Its comment gives the block's
fields as `offset: name`; d and dmin are float16. "Planes of n" means that n bytes hold n values in their lowest bits,
the next n values in the bits above, and so on.

Every product that feeds a sum is exact in float32, so fusing the two changes no result.
"""

import triton
import triton.language as tl

from gpuload_kernels.words import centred, f16, own_byte, u8, u16, words


@triton.jit
def plane(
    start: tl.tensor, at: tl.tensor, lane: tl.tensor, BITS: tl.constexpr, SIZE: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """Codes of BITS bits stored in planes of SIZE, as one byte for each value."""
    per_byte: tl.constexpr = 8 // BITS
    packed = words(start + (at // (SIZE * per_byte) * SIZE + at % SIZE), lane, ALIGN)
    return packed >> at // SIZE % per_byte * BITS & 0x01010101 * ((1 << BITS) - 1)


@triton.jit
def fifth_bits(start: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """One bit for each value, in order, moved to bit 4 of that value's byte."""
    four = u8(start + at // 8) >> at % 8 + lane // 4 * 4 & 15
    return four * 0x02040810 & 0x10101010


@triton.jit
def scale_and_min(block: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # 0: d | 2: dmin | 4: scales 0-3 | 8: mins 0-3 | 12: low nibbles of scales 4-7, under those of mins 4-7
    # Each has 6 bits. The top two of numbers 4-7 sit above numbers 0-3.
    column = block + at // 32 % 4
    scale, minimum, nibbles = u8(column + 4), u8(column + 8), u8(column + 12)
    scale = tl.where(at < 128, scale & 63, nibbles & 15 | scale >> 2 & 48)
    minimum = tl.where(at < 128, minimum & 63, nibbles >> 4 | minimum >> 2 & 48)
    return f16(block) * scale.to(tl.float32), f16(block + 2) * minimum.to(tl.float32)


@triton.jit
def q1_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: a bit for each value, in order: set for d, and clear for -d
    bit = (u8(block + 2 + at // 8) >> (at % 8 + lane)) & 1
    return f16(block) * tl.where(bit == 1, 1.0, -1.0)


@triton.jit
def q2_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: 2-bit codes, in order
    eight = u16(block + 2 + (at // 8) * 2)
    code = (eight >> ((at % 8 + lane) * 2)) & 3
    return f16(block) * (code - 1).to(tl.float32)


@triton.jit
def q4_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: nibbles, planes of 16
    return f16(block) * centred(plane(block + 2, at, lane, 4, 16, 2), lane, 8)


@triton.jit
def q4_1(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: float16 offset | 4: nibbles, planes of 16
    return f16(block) * centred(plane(block + 4, at, lane, 4, 16, 4), lane, 0) + f16(block + 2)


@triton.jit
def q5_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: fifth bits | 6: nibbles, planes of 16
    codes = plane(block + 6, at, lane, 4, 16, 2) | fifth_bits(block + 2, at, lane)
    return f16(block) * centred(codes, lane, 16)


@triton.jit
def q5_1(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: float16 offset | 4: fifth bits | 8: nibbles, planes of 16
    codes = plane(block + 8, at, lane, 4, 16, 4) | fifth_bits(block + 4, at, lane)
    return f16(block) * centred(codes, lane, 0) + f16(block + 2)


@triton.jit
def q8_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: d | 2: int8 codes
    return f16(block) * centred(words(block + 2 + at, lane, 2) ^ ~0x7F7F7F7F, lane, 128)


@triton.jit
def q2_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: a byte for 16 values, min over scale | 16: 2-bit codes, planes of 32 | 80: d | 82: dmin
    both = u8(block + at // 16)
    scale, minimum = f16(block + 80) * (both & 15).to(tl.float32), f16(block + 82) * (both >> 4).to(tl.float32)
    return scale * centred(plane(block + 16, at, lane, 2, 32, 4), lane, 0) - minimum


@triton.jit
def q3_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: third bits, planes of 32 | 32: low 2 bits, planes of 32 | 108: d
    # A 6-bit scale for 16 values: 96: low nibbles, planes of 8 | 104: top 2 bits, planes of 4
    group = at // 16
    low, high = u8(block + 96 + group % 8) >> group // 8 * 4 & 15, u8(block + 104 + group % 4) >> group // 4 * 2 & 3
    codes = plane(block + 32, at, lane, 2, 32, 2) | plane(block, at, lane, 1, 32, 2) << 2
    return f16(block + 108) * ((low | high << 4) - 32).to(tl.float32) * centred(codes, lane, 4)


@triton.jit
def q4_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: a scale and a min for 32 values | 16: nibbles, planes of 32
    scale, minimum = scale_and_min(block, at)
    return scale * centred(plane(block + 16, at, lane, 4, 32, 4), lane, 0) - minimum


@triton.jit
def q5_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: a scale and a min for 32 values | 16: fifth bits, planes of 32 | 48: nibbles, planes of 32
    scale, minimum = scale_and_min(block, at)
    codes = plane(block + 48, at, lane, 4, 32, 4) | plane(block + 16, at, lane, 1, 32, 4) << 4
    return scale * centred(codes, lane, 0) - minimum


@triton.jit
def q6_k(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: nibbles, planes of 64 | 128: top 2 bits, planes of 32 | 192: an int8 scale for 16 values | 208: d
    scale = tl.load(block + 192 + at // 16).to(tl.int8).to(tl.float32)
    codes = plane(block, at, lane, 4, 64, 2) | plane(block + 128, at, lane, 2, 32, 2) << 4
    return f16(block + 208) * scale * centred(codes, lane, 32)


@triton.jit
def tq1_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # A byte is a fraction of 256 whose base-3 digits are codes.
    # 0: five planes of 32 | 32: five planes of 16 | 48: four planes of 4 | 52: d
    offset = tl.where(at < 160, at % 32, tl.where(at < 240, 32 + at % 16, 48))
    fractions = own_byte(words(block + offset, lane, 2, tl.where(at < 240, 4, 0)), lane)
    digit = tl.where(at < 160, at // 32, tl.where(at < 240, at // 16 - 10, at // 4 - 60 + lane // 4))
    power = tl.where(digit == 4, 81, 0x1B090301 >> digit % 4 * 8 & 255)
    return f16(block + 52) * (((fractions * power & 255) * 3 >> 8) - 1).to(tl.float32)


@triton.jit
def tq2_0(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: None) -> tl.tensor:
    # 0: 2-bit codes, planes of 32 | 64: d
    return f16(block + 64) * centred(plane(block, at, lane, 2, 32, 2), lane, 1)
