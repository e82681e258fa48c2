"""Decoders for the GGUF types whose codes index an int8 codebook. `linear` explains the arguments and comments."""

import triton
import triton.language as tl

from gpuload_kernels.linear import plane
from gpuload_kernels.words import f16, own_byte, u8, u16, word


@triton.jit
def levels(codebook: tl.tensor, codes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The values of a codebook with one in each entry."""
    return tl.load(codebook + own_byte(codes, lane)).to(tl.float32)


@triton.jit
def points(codebook: tl.tensor, index: tl.tensor, at: tl.tensor, lane: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The values of a codebook with SIZE in each entry."""
    return tl.load(codebook + (index * SIZE + (at + lane) % SIZE)).to(tl.float32)


@triton.jit
def signed(values: tl.tensor, signs: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Negate where a byte of signs, for 8 values, has a bit set."""
    flip = signs << 31 - (at % 8 + lane) & ~0x7FFFFFFF
    return (values.to(tl.int32, bitcast=True) ^ flip).to(tl.float32, bitcast=True)


@triton.jit
def with_parity(bits: tl.tensor) -> tl.tensor:
    """Seven stored signs, and the eighth that makes the number of negatives even."""
    seven = bits & 127
    return seven | 0x6996 >> ((seven ^ seven >> 4) & 15) << 7


@triton.jit
def nibble(start: tl.tensor, index: tl.tensor) -> tl.tensor:
    return u8(start + index // 2) >> index % 2 * 4 & 15


@triton.jit
def odd(number: tl.tensor) -> tl.tensor:
    return (2 * number + 1).to(tl.float32)


@triton.jit
def quad_indices(start: tl.tensor, at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """For each lane, its byte of an array with one for 4 values."""
    return u16(start + at // 8 * 2) >> (at % 8 + lane) // 4 * 8 & 255


@triton.jit
def iq4_nl(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: nibbles, planes of 16
    return f16(block) * levels(codebook, plane(block + 2, at, lane, 4, 16, 2), lane)


@triton.jit
def iq4_xs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | a 6-bit scale for 32 values: 2: top 2 bits, 4: low nibbles | 8: nibbles, planes of 16
    scale = (nibble(block + 4, at // 32) | (u16(block + 2) >> at // 32 * 2 & 3) << 4) - 32
    return f16(block) * scale.to(tl.float32) * levels(codebook, plane(block + 8, at, lane, 4, 16, 4), lane)


@triton.jit
def mxfp4(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: exponent | 1: nibbles, planes of 16
    # The codebook is E2M1 doubled, so the scale is 2^(exponent - 128): subnormal for 0 and 1.
    exponent = u8(block)
    scale = tl.where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).to(tl.float32, bitcast=True)
    return scale * levels(codebook, plane(block + 1, at, lane, 4, 16, 1), lane)


@triton.jit
def nvfp4(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: an unsigned E4M3 scale for 16 values, with NaN read as zero | 4: nibbles, planes of 8
    # Read as float16, E4M3's bits are 256 times too small. The codebook is E2M1 doubled.
    bits = u8(block + at // 16)
    half = tl.where(bits == 127, 0, (bits & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 128.0 * levels(codebook, plane(block + 4, at, lane, 4, 8, 4), lane)


@triton.jit
def iq3_xxs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: an index for 4 values | 66: a word for 32 values: 4 x 7 signs, then a 4-bit scale
    packed = word(block + 66 + at // 32 * 4, 2)
    scale = f16(block) * odd(packed >> 28 & 15) * 0.25
    values = scale * points(codebook, quad_indices(block + 2, at, lane), at, lane, 4)
    return signed(values, with_parity(packed >> at // 8 % 4 * 7), at, lane)


@triton.jit
def iq3_s(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: an index for 4 values | 66: their ninth bits | 74: signs | 106: a 4-bit scale for 32 values
    ninth = u8(block + 66 + at // 32) >> (at % 32 + lane) // 4 & 1
    index = quad_indices(block + 2, at, lane) | ninth << 8
    values = f16(block) * odd(nibble(block + 106, at // 32)) * points(codebook, index, at, lane, 4)
    return signed(values, u8(block + 74 + at // 8), at, lane)


@triton.jit
def iq2_xxs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: 8 bytes for 32 values: 4 indices, 4 x 7 signs, then a 4-bit scale
    group = block + 2 + at // 32 * 8
    packed = word(group + 4, 2)
    values = f16(block) * odd(packed >> 28 & 15) * 0.125 * points(codebook, u8(group + at // 8 % 4), at, lane, 8)
    return signed(values, with_parity(packed >> at // 8 % 4 * 7), at, lane)


@triton.jit
def iq2_xs(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: 16 bits for 8 values: a 9-bit index, then 7 signs | 66: a 4-bit scale for 16 values
    packed = u16(block + 2 + at // 8 * 2)
    values = f16(block) * odd(nibble(block + 66, at // 16)) * 0.125 * points(codebook, packed & 511, at, lane, 8)
    return signed(values, with_parity(packed >> 9), at, lane)


@triton.jit
def iq2_s(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: an index for 8 values | 34: signs | 66: each index's top 2 bits | 74: a 4-bit scale for 16 values
    index = u8(block + 2 + at // 8) | (u8(block + 66 + at // 32) >> at // 8 % 4 * 2 & 3) << 8
    values = f16(block) * odd(nibble(block + 74, at // 16)) * 0.125 * points(codebook, index, at, lane, 8)
    return signed(values, u8(block + 34 + at // 8), at, lane)


@triton.jit
def iq1_s(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: d | 2: an index for 8 values | 34: 16 bits for 32 values: 4 x 3 top index bits, a 3-bit scale, delta's sign
    packed = u16(block + 34 + at // 32 * 2)
    index = u8(block + 2 + at // 8) | (packed >> at // 8 % 4 * 3 & 7) << 8
    delta = tl.where(packed < 0x8000, 0.125, -0.125)
    return f16(block) * odd(packed >> 12 & 7) * (points(codebook, index, at, lane, 8) + delta)


@triton.jit
def iq1_m(block: tl.tensor, at: tl.tensor, lane: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    # 0: an index for 8 values | 32: a nibble for each: 3 top index bits, delta's sign
    # 48: 16 bits for 64 values: 4 x 3-bit scales, then a nibble of d, lowest first
    first, second = word(block + 48, 4), word(block + 52, 4)
    d = first >> 12 & 0xF | first >> 24 & 0xF0 | second >> 4 & 0xF00 | second >> 16 & 0xF000
    scale = tl.where(at < 128, first, second) >> at // 64 % 2 * 16 + at // 16 % 4 * 3 & 7
    extra = nibble(block + 32, at // 8)
    values = points(codebook, u8(block + at // 8) | (extra & 7) << 8, at, lane, 8) + tl.where(extra < 8, 0.125, -0.125)
    return d.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * odd(scale) * values
