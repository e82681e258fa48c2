"""Packed weights for the tests."""

import io

import torch

from files import Blocks
from gpuload import QuantTensor


def pair(device, *shape, format="Q4_K"):
    """A random packed float32 weight, and its dense twin."""
    blocks = Blocks.random(format, *shape)
    packed = QuantTensor.from_blocks(torch.from_numpy(blocks.data).to(device), format, shape)
    return packed.float(), blocks.values.to(device)


def saved_and_loaded(value, **options):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), **options)
