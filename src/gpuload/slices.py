"""`checkpoint[name][2:9, :64].load()`: a look at a part of one tensor."""

from __future__ import annotations

import importlib
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

from gpuload import lazy
from gpuload.errors import CheckpointError
from gpuload.lazy import Lazy


@dataclass(frozen=True, repr=False)
class Slice:
    """A part of a tensor that has not been read. It has a `shape`, can be indexed again, and can `load`."""

    _tensor: Lazy
    _ranges: tuple[range, ...]  # along each dimension of the tensor
    _dims: tuple[int, ...]  # those that no integer has removed

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self._ranges[dim]) for dim in self._dims)

    def __repr__(self) -> str:
        return f"{self._tensor!r}, sliced to {list(self.shape)}"

    def __getitem__(self, index: Any) -> Slice:
        ranges = list(self._ranges)
        dims = []
        for dim, item in zip(self._dims, _spelled_out(index, len(self._dims)), strict=True):
            if isinstance(item, slice):
                ranges[dim] = ranges[dim][item]
                dims.append(dim)
            elif -len(ranges[dim]) <= item < len(ranges[dim]):
                position = ranges[dim][item]
                ranges[dim] = range(position, position + 1)
            else:
                raise IndexError(f"index {item} is out of range for a dimension of size {len(ranges[dim])}")
        return replace(self, _ranges=tuple(ranges), _dims=tuple(dims))

    def load(self, device: Any = None, dtype: Any = None) -> Any:
        """Read it into a dense tensor.

        Args:
            device: None is CUDA if there is one, and otherwise the CPU.
            dtype: What floating values are cast to. None is the dtype that `gpuload.load` would give.
        """
        tensor = self._tensor
        trimming = []
        for dim, wanted in enumerate(self._ranges):
            tensor, start = _covering(tensor, dim, wanted)
            skipped = wanted.start - start
            trimming.append(slice(skipped, skipped + len(wanted)))
        weights = importlib.import_module("gpuload.weights")  # it imports torch, and lies above this module
        return weights.load_part(tensor, self._tensor, tuple(trimming), self.shape, device, dtype)


def whole(tensor: Lazy) -> Slice:
    ranges = tuple(range(size) for size in tensor.shape)
    return Slice(tensor, ranges, tuple(range(len(ranges))))


def _spelled_out(index: Any, rank: int) -> list[int | slice]:
    """An integer or a slice for each of `rank` dimensions."""
    if not isinstance(index, tuple):
        index = (index,)
    items = [_checked(item) for item in index]
    if ... not in items:
        items.append(...)
    given = len(items) - 1
    if items.count(...) > 1 or given > rank:
        raise IndexError(f"too many indices for {rank} dimensions")
    ellipsis = items.index(...)
    items[ellipsis : ellipsis + 1] = [slice(None)] * (rank - given)
    return items


def _checked(item: Any) -> Any:
    if item is ... or (isinstance(item, slice) and item.step in (None, 1)):
        return item
    dimensions: int = getattr(item, "ndim", 0)  # an array of one element has `__index__` too
    if isinstance(item, bool) or not hasattr(item, "__index__") or dimensions:
        raise TypeError(f"a tensor in a file takes integers and slices of step 1, not {item!r}; load it first")
    return operator.index(item)


def _covering(tensor: Lazy, dim: int, wanted: range) -> tuple[Lazy, int]:
    """The whole blocks that hold these positions of a dimension, and the position at which they start."""
    if len(wanted) == tensor.shape[dim]:
        return tensor, 0
    unit = 1  # every piece can be cut at multiples of this
    for piece in tensor.pieces:
        for index, axis in enumerate(piece.axes):
            granule = lazy.granule(piece, index)
            if axis.dim == dim and granule > 1:
                unit = math.lcm(unit, granule * axis.step)
    start = wanted.start - wanted.start % unit
    stop = wanted.start + len(wanted)  # an empty range may have its own stop before its start
    stop = min(math.ceil(stop / unit) * unit, tensor.shape[dim])
    try:
        return lazy.narrow(tensor, dim, start, stop), start
    except CheckpointError:  # its blocks cross rows, or do not line up from one piece to the next
        return tensor, 0
