"""The weights that the kernels' benchmarks work on, each with the values that it must decode to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.checkpoint import Checkpoint, tensors_of
from gpuload.formats import DECODABLE, Format
from gpuload.quant.decode import decode, why_undecodable
from gpuload.quant.tensor import QuantTensor
from gpuload.weights import load

Shape = tuple[int, int]  # rows and columns
Parts = dict[str, torch.Tensor]

TYPES = [*DECODABLE, *SCALED_CASES]
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Blocks repeat after this many, so that the reference is cheap at any size. As it is prime, a misplaced tile shows.
_PERIOD = 4099
_MOST_VALUES = 1 << 28  # of a checkpoint's matrix of blocks, whose check takes some ten bytes for each


class Case(NamedTuple):
    """One packed matrix on the device, and the values that it must decode to.

    For Q4_K at 256x512, `parts` is `{"blocks": 73,728 bytes}`, and `reference` has the shape [1, 256, 512].
    """

    name: str
    format: Format
    parts: Parts  # by stored name; a GGUF type has only "blocks", which is flat
    reference: torch.Tensor  # float32, [1, rows, cols]

    @property
    def shape(self) -> Shape:
        _, rows, cols = self.reference.shape
        return rows, cols

    def bytes_moved(self, dtype: torch.dtype) -> int:
        """What one decode to that dtype reads and writes."""
        bytes_read = sum(part.nbytes for part in self.parts.values())
        return bytes_read + self.reference.numel() * dtype.itemsize


def type_name(text: str) -> str:
    """A type's name as `TYPES` spells it, or "all", from that name in any case."""
    return "all" if text.lower() == "all" else text.upper()


def make_case(name: str, shape: Shape, device: torch.device) -> Case:
    """A seeded weight in one of `TYPES`."""
    if name in SCALED_CASES:
        return _scaled_case(name, shape, device)
    return _block_case(name, shape, device)


def cases_of(checkpoint: Checkpoint, device: torch.device) -> Iterator[Case]:
    """A case for each quantized format and shape of matrix in a checkpoint.

    Blocks are made up, so only the headers are read. Scaled formats vary too much, so a weight is read.
    """
    first_names: dict[tuple[Format, tuple[int, ...]], str] = {}
    for name, tensor in tensors_of(checkpoint).items():
        format = tensor.stored_as
        is_quantized = format.kind in ("blocks", "scaled") and not why_undecodable(format)
        if is_quantized and len(tensor.shape) >= 2 and 0 not in tensor.shape:
            first_names.setdefault((format, tensor.shape[-2:]), name)
    if not first_names:
        raise ValueError("the checkpoint has no quantized matrix to decode")

    for (format, (rows, cols)), name in first_names.items():
        if format.kind == "blocks":
            if (rows * cols) % format.block == 0:
                yield _block_case(format.name, (min(rows, _MOST_VALUES // cols), cols), device)
            continue
        weight = load(checkpoint.select(name.__eq__), "cpu", dequantize=False, progress=False)[name]
        if isinstance(weight, QuantTensor):  # a few weights cannot stay packed
            yield _stored_case(weight, device)


def _stored_case(weight: QuantTensor, device: torch.device) -> Case:
    """A case of the weight's first matrix, with a reference from the torch decoder on the CPU."""
    format = weight._format()
    *stack_shape, rows, cols = weight._packed().layout.base
    first = (0,) * len(stack_shape)
    parts = {name: part[first][None].clone() for name, part in weight.parts.items()}
    reference = torch.empty(1, rows, cols, dtype=torch.float32)
    decode(format, parts, reference, "torch")
    return Case(format.name, format, {name: part.to(device) for name, part in parts.items()}, reference.to(device))


def _scaled_case(name: str, shape: Shape, device: torch.device) -> Case:
    rows, cols = shape
    scaled = SCALED_CASES[name](rows, cols, torch.Generator().manual_seed(0))
    parts = {key: part.to(device) for key, part in scaled.parts.items()}
    return Case(name, scaled.format, parts, scaled.weight.to(device))


def _block_case(name: str, shape: Shape, device: torch.device) -> Case:
    format = DECODABLE[name]
    count = math.prod(shape) // format.block
    distinct = random_blocks(name, min(count, _PERIOD))

    def repeat(one_period: torch.Tensor) -> torch.Tensor:
        return one_period.to(device).repeat(math.ceil(count / _PERIOD), 1)[:count]

    blocks = repeat(torch.from_numpy(distinct))
    values = repeat(torch.from_numpy(reference_values(name, distinct)))
    return Case(name, format, {"blocks": blocks.view(-1)}, values.view(1, *shape))
