"""Random GGUF blocks and their values, for the benchmarks, the demo and the tests.

Any bytes are valid as a block's codes, but random bytes as its scale may be NaN, infinite or huge. So `random_blocks`
masks the scales, and the two tables below tell it where each type keeps them. For a new block type:

- If its only scale is a float16 at byte 0, it needs no entry.
- If it has float16 scales anywhere else, list the byte offsets of all of them in `_SCALE_OFFSETS`.
- If a scale is not a plain float16, give its bytes and a mask in `_ODD_SCALES`.
- If the gguf package cannot decode it yet, add its definition to `reference_values`.
"""

import math
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from gpuload.formats import DECODABLE

# For a float16's high byte. It clears the top two bits of the exponent, which leaves a magnitude under 2^-7.
_SMALL_FLOAT16 = 0x9F

# The byte offsets of a block's float16 scales. A type that is in neither table has one, at byte 0.
_SCALE_OFFSETS = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


class _Mask(NamedTuple):
    """Each of the bytes `where` of a block becomes `(byte & keep) | force`."""

    where: slice
    keep: int
    force: int = 0


# The scales that are not a float16 in two bytes of their own.
_ODD_SCALES = {
    "MXFP4": _Mask(slice(0, 1), keep=0x07, force=0x70),  # an E8M0 exponent, from 2^-15 to 2^-8
    "NVFP4": _Mask(slice(0, 4), keep=0x0F),  # four E4M3 scales, each under 2^-5
    "IQ1_M": _Mask(slice(55, 56), keep=_SMALL_FLOAT16),  # the top nibble of a float16 that is spread over four words
}


def random_blocks(format: str, count: int, seed: int = 0) -> NDArray[np.uint8]:
    """Random bytes, [count, block_bytes], except that the scales are finite and small."""
    block_bytes = DECODABLE[format].block_bytes
    nbytes = count * block_bytes
    words = np.random.default_rng(seed).bit_generator.random_raw(math.ceil(nbytes / 8))  # of 64 bits
    blocks = words.view(np.uint8)[:nbytes].reshape(count, block_bytes)
    if format in _ODD_SCALES:
        mask = _ODD_SCALES[format]
        blocks[:, mask.where] = (blocks[:, mask.where] & mask.keep) | mask.force
    else:
        for offset in _SCALE_OFFSETS.get(format, (0,)):
            blocks[:, offset + 1] &= _SMALL_FLOAT16
    return blocks


def reference_values(format: str, data: NDArray[np.uint8]) -> NDArray[np.float32]:
    """What `data`, whose last dimension is whole blocks, must decode to. It owes nothing to gpuload's decoders."""
    if format not in ("Q1_0", "Q2_0"):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[format])

    # These are newer than gguf 0.19, so they follow ggml's definitions: a float16 scale, then codes, lowest bits first.
    blocks = data.reshape(-1, DECODABLE[format].block_bytes)
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    if format == "Q1_0":
        levels = 2 * bits - 1  # -1 or 1
    else:
        codes = bits[:, 0::2] + 2 * bits[:, 1::2]
        levels = codes - 1  # -1 to 2
    return np.reshape(scale * levels, (*data.shape[:-1], -1))
