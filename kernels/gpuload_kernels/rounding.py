"""The one rounding from float32 to an output dtype."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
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
