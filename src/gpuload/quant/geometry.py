"""The arithmetic of strided views, and the layout of a packed weight, which is one."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpuload.formats import Format


class Layout(NamedTuple):
    """A strided view of the values that some packed parts decode to.

    The parts decode to the shape `base`. If `transposed`, its last two dimensions are then swapped. `size`, `stride`
    and `offset` view a contiguous copy of the result, as in `torch.as_strided`.

    For example, `weight[:, 32:].T` of a Q8_0 weight [8, 96] has `base=(8, 96)`, `size=(64, 8)`, `stride=(1, 96)` and
    `offset=32`. It is not `transposed`: only a loader sets that, for a weight whose file holds its transpose.
    """

    format: Format  # its parts have only their roles and names, so that weights that decode alike compare equal
    base: tuple[int, ...]
    transposed: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides that torch gives a new tensor of that shape."""
    sizes = [max(size, 1) for size in shape]
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def same_order(size: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides reach the same elements. The stride of a dimension of length 1 is never used."""
    return all(length == 1 or a == b for length, a, b in zip(size, first, second, strict=True))


def reach(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements a view's last element lies after its first."""
    return sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def has_distinct_elements(size: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether each element has its own memory: every stride steps past all that the smaller ones cover."""
    covered = 1
    for step, length in sorted(zip(stride, size, strict=True)):
        if length > 1 and step < covered:
            return False
        covered += (length - 1) * step
    return True


def footprint(address: int, size: Sequence[int], stride: Sequence[int], itemsize: int) -> NDArray[np.void]:
    """An array over a view's addresses, for `np.shares_memory` to reason about. It must never be read."""
    strides = tuple([step * itemsize for step in stride])
    interface = {"data": (address, True), "shape": tuple(size), "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def is_whole(layout: Layout) -> bool:
    """Whether the view is all that the parts decode to, in the same order."""
    if layout.transposed or math.prod(layout.size) != math.prod(layout.base):
        return False
    return same_order(layout.size, layout.stride, contiguous_strides(layout.size))


def meta_tensor(layout: Layout) -> torch.Tensor:
    """A meta tensor of that layout, on which torch can work out what an operation does to sizes and strides."""
    base = torch.empty(layout.base, dtype=layout.dtype, device="meta")
    return base.as_strided(layout.size, layout.stride, layout.offset)
