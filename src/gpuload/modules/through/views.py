"""Strided views of a tensor that has not been read, and the stored bytes behind each."""

import functools
import math
from contextlib import suppress
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.errors import CheckpointError
from gpuload.lazy import Axis, Lazy, Piece
from gpuload.quant.geometry import contiguous_strides, reach
from gpuload.runtime.devices import FORMATS


class View(NamedTuple):
    """The arguments of `as_strided`, in elements. `w[2:, 1]` of a [4, 8] matrix is `View((2,), (8,), 17, dtype)`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """How many elements of its storage lie from its first to its last."""
        return 0 if 0 in self.shape else 1 + reach(self.shape, self.strides)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)

    def on_meta(self) -> torch.Tensor:
        memory = torch.empty(self.offset + self.span, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)

    def narrow(self, dim: int, start: int, stop: int) -> "View":
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[dim])

    def dims_by_stride(self) -> list[int]:
        """The dimensions of more than one element, outermost first."""
        dims = [dim for dim, size in enumerate(self.shape) if size > 1]
        return sorted(dims, key=lambda dim: -self.strides[dim])


def view_of(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


@functools.lru_cache(maxsize=1024)
def contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> View:
    return View(shape, contiguous_strides(shape), 0, dtype)


def is_verbatim(tensor: Lazy) -> bool:
    """Whether a tensor is one range of a file, with the bytes that it will have in memory."""
    if len(tensor.pieces) != 1:
        return False
    piece = tensor.pieces[0]
    if piece.format.kind != "dense" or piece.fixup:
        return False
    return _is_row_major(piece.axes, tensor.shape, piece.format.block_bytes)


@functools.lru_cache(maxsize=1024)
def _is_row_major(axes: tuple[Axis, ...], shape: tuple[int, ...], itemsize: int) -> bool:
    strides = contiguous(shape, torch.uint8).strides
    moving = [axis for axis in axes if axis.size > 1 or axis.pitch == lazy.LISTED]
    return all(axis.pitch == axis.step * strides[axis.dim] * itemsize for axis in moving)


class Selection(NamedTuple):
    """What to read for a view, and where the view lies in that once it is in contiguous memory."""

    tensor: Lazy
    view: View

    def dims(self) -> list[int | None] | None:
        """For each dimension of the tensor, the view's own, or None where the size is 1.

        None in all, unless the view is the whole tensor with its dimensions in some order.
        """
        shape = self.tensor.shape
        if math.prod(shape) != math.prod(self.view.shape):
            return None
        own = self.view.dims_by_stride()
        if [self.view.shape[dim] for dim in own] != [size for size in shape if size > 1]:
            return None
        remaining = iter(own)
        return [next(remaining) if size > 1 else None for size in shape]


def cut(tensor: Lazy, view: View) -> Selection:
    """As little of the tensor as holds a view that is not empty."""
    if is_verbatim(tensor):
        return _cut_bytes(tensor.pieces[0], view)
    return _cut_box(tensor, view) or _cut_rows(tensor, view)


def _cut_bytes(piece: Piece, view: View) -> Selection:
    """Exactly the view's bytes, in the order in which the file has them."""
    format = FORMATS[view.dtype]
    itemsize = view.dtype.itemsize
    dims = view.dims_by_stride()
    axes = [Axis(view.shape[dim], view.strides[dim] * itemsize, number) for number, dim in enumerate(dims)]
    shape = tuple([axis.size for axis in axes])
    taken = Piece(piece.stored, format, tuple(axes), (0,) * len(axes), piece.offset + view.offset * itemsize)

    stride_of = dict(zip(dims, contiguous(shape, view.dtype).strides, strict=True))
    strides = tuple([stride_of.get(dim, 1) for dim in range(len(view.shape))])
    return Selection(Lazy(shape, format, (taken,)), View(view.shape, strides, 0, view.dtype))


def _cut_box(tensor: Lazy, view: View) -> Selection | None:
    """Select a view that takes a range of each dimension. A range that would divide a block is widened to all."""
    shape = tensor.shape
    strides = contiguous(shape, view.dtype).strides
    dim_with_stride = {strides[dim]: dim for dim, size in enumerate(shape) if size > 1}
    corner = [view.offset // stride % size for size, stride in zip(shape, strides, strict=True)]
    sizes = [1] * len(shape)
    tensor_dims = {}
    for own in view.dims_by_stride():
        dim = dim_with_stride.pop(view.strides[own], None)
        if dim is None or corner[dim] + view.shape[own] > shape[dim]:
            return None
        sizes[dim] = view.shape[own]
        tensor_dims[own] = dim

    for dim, size in enumerate(sizes):
        if size < shape[dim]:
            with suppress(CheckpointError):
                tensor = lazy.narrow(tensor, dim, corner[dim], corner[dim] + size)
                corner[dim] = 0
    strides = contiguous(tensor.shape, view.dtype).strides
    own_strides = [strides[tensor_dims[own]] if own in tensor_dims else 1 for own in range(len(view.shape))]
    offset = sum(start * stride for start, stride in zip(corner, strides, strict=True))
    return Selection(tensor, View(view.shape, tuple(own_strides), offset, view.dtype))


def _cut_rows(tensor: Lazy, view: View) -> Selection:
    """The whole rows from a view's first element to its last."""
    row = math.prod(tensor.shape[1:])
    first = view.offset // row
    last = (view.offset + view.span - 1) // row
    try:
        rows = lazy.narrow(tensor, 0, first, last + 1)
    except CheckpointError:
        return Selection(tensor, view)
    return Selection(rows, view._replace(offset=view.offset - first * row))


def copy_of(tensor: Lazy, view: View, result: View) -> Lazy | None:
    """The memory of a new tensor that holds the view's values in the layout of `result`, if the algebra can say it.

    `result` has the view's shape, or else is contiguous.
    """
    if 0 in view.shape:
        return None
    is_reshaped = result.shape != view.shape
    in_order = contiguous(view.shape, view.dtype) if is_reshaped else result
    taken = cut(tensor, view)
    dims = taken.dims()
    if dims is None:
        return None
    strides = [math.inf if dim is None else in_order.strides[dim] for dim in dims]
    order = sorted(range(len(dims)), key=lambda number: -strides[number])
    try:
        ordered = lazy.permute(taken.tensor, order)
        return lazy.reshape(ordered, result.shape) if is_reshaped else ordered
    except CheckpointError:
        return None
