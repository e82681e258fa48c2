"""The one rounding from float32 to an output dtype."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own cast truncates.
        bits = values.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(values != values, 0x7FFF, nearest_even).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(dtype)
    return result
