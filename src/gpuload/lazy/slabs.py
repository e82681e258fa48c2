"""Runs of whole rows, for work that must not hold a whole tensor."""

import math
from collections.abc import Iterator, Sequence

from gpuload.errors import CheckpointError
from gpuload.lazy.cutting import granule, narrow
from gpuload.lazy.pieces import Lazy


def least_cut(tensor: Lazy, dim: int = 0) -> int:
    """The number at whose multiples a dimension can be cut. It is the whole length if the blocks cross rows."""
    unit = 1
    for piece in tensor.pieces:
        for index, axis in enumerate(piece.axes):
            if axis.dim == dim and granule(piece, index) > 1:
                unit = math.lcm(unit, granule(piece, index) * axis.step)
    try:
        narrow(tensor, dim, 0, min(unit, tensor.shape[dim]))
    except CheckpointError:
        return tensor.shape[dim]
    return unit


def slabs(tensors: Sequence[Lazy], most_values: int, dim: int = 0) -> Iterator[Sequence[Lazy]]:
    """Tensors of one shape, cut in the same places and in order. A slab is larger only if it cannot be cut."""
    shape = tensors[0].shape
    if math.prod(shape) <= most_values or dim == len(shape) - 1:
        yield tensors
        return
    unit = math.lcm(*(least_cut(tensor, dim) for tensor in tensors))
    step = unit * max(most_values // (unit * math.prod(shape[dim + 1 :])), 1)
    for start in range(0, shape[dim], step):
        stop = min(start + step, shape[dim])
        parts = tensors if step >= shape[dim] else [narrow(tensor, dim, start, stop) for tensor in tensors]
        yield from slabs(parts, most_values, dim + 1)
