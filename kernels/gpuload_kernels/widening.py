"""The exact conversion from a stored float to float32."""

import triton
import triton.language as tl


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """The same values, in float32."""
    if values.dtype == tl.bfloat16:
        # The interpreter's own cast gets subnormals wrong. A bfloat16 is the top half of a float32.
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        result = (bits << 16).to(tl.float32, bitcast=True)
    else:
        result = values.to(tl.float32)
    return result
