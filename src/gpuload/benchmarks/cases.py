"""The weights that the kernels' benchmarks work on, each with the values that it must decode to."""

import math
from typing import NamedTuple

import torch

from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import DECODABLE, Format

Shape = tuple[int, int]  # rows and columns
Parts = dict[str, torch.Tensor]

TYPES = [*DECODABLE, *SCALED_CASES]
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Blocks repeat after this many, so that the reference is cheap at any size. As it is prime, a misplaced tile shows.
_PERIOD = 4099


class Case(NamedTuple):
    """One packed matrix, on the device."""

    format: Format
    parts: Parts  # by stored name; a GGUF type has only "blocks", which is flat
    reference: torch.Tensor  # float32, [1, rows, cols]

    def bytes_moved(self, dtype: torch.dtype) -> int:
        """What one decode to that dtype reads and writes."""
        bytes_read = sum(part.nbytes for part in self.parts.values())
        return bytes_read + self.reference.numel() * dtype.itemsize


def make_case(name: str, shape: Shape, device: torch.device) -> Case:
    """A seeded weight in one of `TYPES`."""
    if name in SCALED_CASES:
        return _scaled_case(name, shape, device)
    return _block_case(name, shape, device)


def _scaled_case(name: str, shape: Shape, device: torch.device) -> Case:
    rows, cols = shape
    scaled = SCALED_CASES[name](rows, cols, torch.Generator().manual_seed(0))
    parts = {key: part.to(device) for key, part in scaled.parts.items()}
    return Case(scaled.format, parts, scaled.weight.to(device))


def _block_case(name: str, shape: Shape, device: torch.device) -> Case:
    format = DECODABLE[name]
    count = math.prod(shape) // format.block
    distinct = random_blocks(name, min(count, _PERIOD))

    def repeated(one_period: torch.Tensor) -> torch.Tensor:
        return one_period.to(device).repeat(math.ceil(count / _PERIOD), 1)[:count]

    blocks = repeated(torch.from_numpy(distinct))
    values = repeated(torch.from_numpy(reference_values(name, distinct)))
    return Case(format, {"blocks": blocks.view(-1)}, values.view(1, *shape))
