"""Random GGUF blocks and their values, for the benchmark, the demo and the tests."""

import gguf
import numpy as np
from numpy.typing import NDArray

from gpuload.formats import DECODABLE

# Where a block keeps its float16 scales, if not at byte 0 alone.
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
# The other scales, as (bytes, bits to keep, bits to set).
_ODD_SCALES = {
    "MXFP4": (slice(0, 1), 0x07, 0x70),
    "NVFP4": (slice(0, 4), 0x0F, 0x00),
    "IQ1_M": (slice(55, 56), 0x9F, 0x00),  # the top nibble of a float16
}


def random_blocks(format: str, count: int, seed: int = 0) -> NDArray[np.uint8]:
    """Random bytes, [count, block_bytes], except that the scales are finite and small: float16 ones under 2^-7."""
    size = DECODABLE[format].block_bytes
    words = np.random.default_rng(seed).bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    if format in _ODD_SCALES:
        where, keep, add = _ODD_SCALES[format]
        blocks[:, where] = blocks[:, where] & keep | add
    else:
        for offset in _SCALE_OFFSETS.get(format, (0,)):
            blocks[:, offset + 1] &= 0x9F
    return blocks


def reference_values(format: str, data: NDArray[np.uint8]) -> NDArray[np.float32]:
    """What `data`, whose last dimension is whole blocks, must decode to. It owes nothing to gpuload's decoders."""
    if format not in ("Q1_0", "Q2_0"):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[format])
    # These are newer than gguf 0.19, so they follow ggml's definitions.
    blocks = data.reshape(-1, DECODABLE[format].block_bytes)
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    codes = 2 * bits - 1 if format == "Q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
    return np.reshape(scale * codes, (*data.shape[:-1], -1))
