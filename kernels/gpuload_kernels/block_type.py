"""What the kernels need to know of a GGUF block type.

A decoder is a Triton function of four arguments, which returns float32 values [rows, lanes]:

    block      [rows, 1]    the address of the block that each row is in
    at         [rows, 1]    the place of each row's first value in its block, a multiple of `lanes`
    lane       [1, lanes]   0 to 3, or 0 to 7; a lane's value is number `at + lane` of the block
    codebook                the address of the type's int8 codebook, or None

A decoder's docstring opens with the fields of ggml's struct, in order, and its code uses the same names. Every product
that feeds a sum must be exact in float32, because the compiler may fuse the two.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import ArrayLike


class BlockType(NamedTuple):
    """A block holds `values` values in `nbytes` bytes. `codebook()` gives the int8 entries that its codes index."""

    decoder: Any
    values: int
    nbytes: int
    codebook: Callable[[], ArrayLike] | None = None

    @property
    def alignment(self) -> int:
        """What every block's address must be a multiple of, since the decoder loads words of up to 4 bytes."""
        return math.gcd(self.nbytes, 4)
