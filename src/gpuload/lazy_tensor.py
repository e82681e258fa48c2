"""`LazyTensor`, the user's handle on one tensor of a checkpoint. The rest of gpuload works on the `Lazy` behind it."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpuload import lazy
from gpuload.errors import CheckpointError
from gpuload.lazy import Lazy

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, repr=False)
class LazyTensor:
    """A tensor that has not been read, or a slice of one. A `Checkpoint` maps names to these.

    Index it with integers, slices of step 1 and `...`, and `load` reads only the blocks that hold those values:

        rows = checkpoint["model.embed_tokens.weight"][2:9, :16].load("cpu")
    """

    _whole: Lazy
    _ranges: tuple[range, ...]  # the slice, along each dimension of the whole
    _dims: tuple[int, ...]  # those that no integer index has removed

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it has once it is loaded and decoded."""
        return tuple(len(self._ranges[dim]) for dim in self._dims)

    @property
    def format(self) -> str:
        """The name of the format in which it is stored, such as "BF16" or "Q4_K"."""
        return self._whole.format

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in its files."""
        blocks, _ = self._covering_blocks()
        return blocks.nbytes

    def __repr__(self) -> str:
        return f"LazyTensor({self.format}, {list(self.shape)})"

    def __getitem__(self, index: Any) -> LazyTensor:
        ranges = list(self._ranges)
        dims = []
        for dim, item in zip(self._dims, _expand_index(index, len(self._dims)), strict=True):
            if isinstance(item, slice):
                ranges[dim] = ranges[dim][item]
                dims.append(dim)
            elif -len(ranges[dim]) <= item < len(ranges[dim]):
                position = ranges[dim][item]
                ranges[dim] = range(position, position + 1)
            else:
                raise IndexError(f"index {item} is out of range for a dimension of size {len(ranges[dim])}")
        return LazyTensor(self._whole, tuple(ranges), tuple(dims))

    def load(self, device: torch.device | str | int | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Read it into a dense tensor.

        Args:
            device: None is CUDA if there is one, and otherwise the CPU.
            dtype: What floating values are cast to. None is the dtype that `gpuload.load` would give.
        """
        from gpuload.weights import load_part  # the one import that goes upward, as pyproject.toml declares

        blocks, index = self._covering_blocks()
        return load_part(blocks, self._whole, index, self.shape, device, dtype)

    def _covering_blocks(self) -> tuple[Lazy, tuple[slice, ...]]:
        """The whole blocks that hold its values, and the index that picks those values out of them."""
        blocks = self._whole
        index = []
        for dim, wanted in enumerate(self._ranges):
            blocks, start = _narrow_to_blocks(blocks, dim, wanted)
            skipped = wanted.start - start
            index.append(slice(skipped, skipped + len(wanted)))
        return blocks, tuple(index)


def make_handle(tensor: Lazy) -> LazyTensor:
    """The handle on all of a tensor."""
    ranges = tuple(range(size) for size in tensor.shape)
    return LazyTensor(tensor, ranges, tuple(range(len(ranges))))


def _expand_index(index: Any, rank: int) -> list[int | slice]:
    """An integer or a slice for each of `rank` dimensions."""
    if not isinstance(index, tuple):
        index = (index,)
    items = [_check_item(item) for item in index]
    if ... not in items:
        items.append(...)
    given = len(items) - 1
    if items.count(...) > 1 or given > rank:
        raise IndexError(f"too many indices for {rank} dimensions")
    ellipsis = items.index(...)
    items[ellipsis : ellipsis + 1] = [slice(None)] * (rank - given)
    return items


def _check_item(item: Any) -> Any:
    if item is ... or (isinstance(item, slice) and item.step in (None, 1)):
        return item
    dimensions: int = getattr(item, "ndim", 0)  # an array of one element has `__index__` too
    if isinstance(item, bool) or not hasattr(item, "__index__") or dimensions:
        raise TypeError(f"a tensor in a file takes integers and slices of step 1, not {item!r}; load it first")
    return operator.index(item)


def _narrow_to_blocks(tensor: Lazy, dim: int, wanted: range) -> tuple[Lazy, int]:
    """The whole blocks that hold these positions of a dimension, and the position at which they start."""
    if len(wanted) == tensor.shape[dim]:
        return tensor, 0
    unit = lazy.least_cut(tensor, dim)
    start = wanted.start - wanted.start % unit
    stop = wanted.start + len(wanted)  # an empty range may have its own stop before its start
    stop = min(math.ceil(stop / unit) * unit, tensor.shape[dim])
    try:
        return lazy.narrow(tensor, dim, start, stop), start
    except CheckpointError:  # its blocks do not line up from one piece to the next
        return tensor, 0
