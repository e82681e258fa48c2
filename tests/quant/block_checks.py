"""What the tests of the torch decoders share with those of the kernels."""

import math

import numpy as np
import torch

from gpuload.benchmarks.synthetic_blocks import reference_values
from gpuload.formats import DECODABLE
from gpuload.quant.blocks import decode_blocks

POISON = 0x5A
GUARD = 256  # bytes on each side of a result


def hard_blocks(name, values=4096 + 3 * 256):
    """Any bytes at all, so huge, subnormal and NaN scales too. The default fills a tile and part of the next."""
    format = DECODABLE[name]
    blocks = np.random.default_rng(0).integers(0, 256, (values // format.block, format.block_bytes), np.uint8)
    # Scales sit at one end or the other. Zero ones show the sign of zero, and 0x7F is NVFP4's NaN.
    for row, pair in zip(blocks, [(0, 0), (0, 0x80), (1, 0), (0x7F, 0xFF), (0xFF, 0x7B)], strict=False):
        row[:4] = row[-4:] = pair * 2
    return blocks


def reference(name, blocks, dtype):
    return torch.from_numpy(reference_values(name, blocks)).to(dtype)


def assert_same_bits(got, expected):
    torch.testing.assert_close(_bits(got), _bits(expected), rtol=0, atol=0)


def _bits(values):
    """With every NaN alike, since a payload means nothing."""
    values = values.cpu()
    return values.masked_fill(values.isnan(), math.nan).view(torch.int32 if values.itemsize == 4 else torch.int16)


def check(decode, name, blocks, dtype, device="cpu", source_offset=0, out_offset=0):
    """Decode between poisoned guards, and compare."""
    expected = reference(name, blocks, dtype)
    source = torch.zeros(source_offset + blocks.size, dtype=torch.uint8, device=device)[source_offset:]
    source.copy_(torch.from_numpy(blocks).view(-1))
    start = GUARD + out_offset * dtype.itemsize
    memory = torch.full((start + expected.nbytes + GUARD,), POISON, dtype=torch.uint8, device=device)
    out = memory[start:-GUARD].view(dtype).view(expected.shape)
    decode(name, source, out)
    assert_same_bits(out, expected)
    assert (memory[:start] == POISON).all() and (memory[-GUARD:] == POISON).all()
    assert np.array_equal(source.cpu().numpy(), blocks.ravel())


def by_torch(name, blocks, out):
    decode_blocks(DECODABLE[name], blocks, out)
