"""Conversions between floats: exactly from each stored kind to float32, and with one rounding to an output dtype."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def round_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of `dtype`, with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own cast truncates. A bfloat16 is the top half of a float32.
        bits = values.to(tl.uint32, bitcast=True)
        is_odd = (bits >> 16) & 1
        nearest = (bits + 0x7FFF + is_odd) >> 16  # a tie carries only if the top half is odd
        is_nan = values != values
        result = tl.where(is_nan, 0x7FFF, nearest).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Convert float16, bfloat16 or float32 values to float32, exactly."""
    if values.dtype == tl.bfloat16:
        # The interpreter's own cast gets subnormals wrong. A bfloat16 is the top half of a float32.
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        result = (bits << 16).to(tl.float32, bitcast=True)
    else:
        result = values.to(tl.float32)
    return result


# Small floats. Moved into the fields of a float32, normal and subnormal codes alike come out too small by the
# difference of the two exponent biases, so one multiplication finishes them.


@triton.jit
def e4m3(byte: tl.tensor) -> tl.tensor:
    """An FP8 E4M3 byte as float32. sm_80 has no instruction for this."""
    SIGN: tl.constexpr = 1 << 31
    MAGNITUDE: tl.constexpr = 0x7F << 20  # with its three bits of mantissa at the top of float32's 23
    sign_extended = byte.to(tl.int8, bitcast=True).to(tl.int32)
    bits = (sign_extended << 20).to(tl.uint32, bitcast=True) & (SIGN | MAGNITUDE)
    value = bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - 7)
    return tl.where(tl.abs(value) == 480.0, float("nan"), value)  # the code after the largest value, 448


@triton.jit
def e5m2(byte: tl.tensor) -> tl.tensor:
    """An FP8 E5M2 byte as float32. The byte is the upper half of a float16."""
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def e2m1(nibble: tl.tensor) -> tl.tensor:
    """An FP4 code as float32."""
    sign = (nibble & 0b1000) << 28
    magnitude = (nibble & 0b0111) << 22  # with its one bit of mantissa at the top of float32's 23
    return (sign | magnitude).to(tl.float32, bitcast=True) * 2.0 ** (127 - 1)


@triton.jit
def e8m0(byte: tl.tensor) -> tl.tensor:
    """An E8M0 scale as float32. The byte is the exponent field of a float32, except at its two ends."""
    SMALLEST: tl.constexpr = 1 << 22  # byte 0 means 2^-127, which is subnormal
    bits = tl.maximum(byte.to(tl.int32) << 23, SMALLEST)
    return tl.where(byte == 0xFF, float("nan"), bits.to(tl.float32, bitcast=True))
