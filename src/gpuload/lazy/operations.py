"""torch's operations on shapes, for lazy tensors. They move pieces about, and read nothing."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuload.formats import WIDE_FLOATS, Format, mixed_format
from gpuload.lazy.cutting import narrow, require_whole_rows
from gpuload.lazy.pieces import (
    LISTED,
    Axis,
    Fixup,
    Lazy,
    Piece,
    Stored,
    extent_of,
    replace_dim,
    shift_piece,
    tensor_error,
)

# Joining


def cat(tensors: Sequence[Lazy], dim: int) -> Lazy:
    """`torch.cat(tensors, dim)`."""
    first = tensors[0]
    other_sizes = replace_dim(first.shape, dim)
    length = 0
    pieces: list[Piece] = []
    for tensor in tensors:
        if len(tensor.shape) != len(first.shape) or replace_dim(tensor.shape, dim) != other_sizes:
            raise tensor_error(tensor, f"its shape {list(tensor.shape)} cannot be joined to {list(first.shape)}")
        pieces += [shift_piece(piece, dim, length) for piece in tensor.pieces]
        length += tensor.shape[dim]
    return Lazy(replace_dim(first.shape, dim, length), _join_formats(tensors), tuple(pieces))


def stack(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    """`torch.stack(tensors, dim)`."""
    shape = tensors[0].shape
    pieces = []
    for position, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise tensor_error(tensor, f"its shape {list(tensor.shape)} cannot be stacked with {list(shape)}")
        for piece in tensor.pieces:
            corner = (*piece.corner[:dim], position, *piece.corner[dim:])
            pieces.append(piece.move_to(_with_new_dim(piece.axes, dim), corner))
    stacked_shape = (*shape[:dim], len(tensors), *shape[dim:])
    return Lazy(stacked_shape, _join_formats(tensors), tuple(pieces))


def stack_alike(first: Lazy, alike: Mapping[str, tuple[Stored, ...]]) -> Lazy:
    """`stack` along dimension 0, for tensors that differ only in where they are stored.

    The result has no more pieces than `first`, however many tensors there are.

    Args:
        first: The first of the tensors.
        alike: For the name of each stored tensor in `first`, that tensor and then its counterpart in each other one.
    """
    pieces = []
    for piece in first.pieces:
        stored = alike[piece.name]
        axes = (Axis(len(stored), LISTED, dim=0), *_with_new_dim(piece.axes, 0))
        parts = tuple(stack_alike(part, alike) for part in piece.parts)
        pieces.append(piece._replace(stored=stored, axes=axes, corner=(0, *piece.corner), parts=parts))
    count = len(pieces[0].stored)
    return Lazy((count, *first.shape), first.stored_as, tuple(pieces))


def _join_formats(tensors: Sequence[Lazy]) -> Format:
    """Different formats can share a tensor only if all of them load as ordinary floats."""
    joined = mixed_format({tensor.stored_as for tensor in tensors})
    names = sorted({format.name for format in joined.ingredients})
    if len(names) > 1:
        for tensor in tensors:
            if tensor.stored_as.kind == "dense" and tensor.format not in WIDE_FLOATS:
                remedy = "experts='separate' keeps them apart"
                raise tensor_error(tensor, f"cannot join {' and '.join(names)} in one tensor; {remedy}")
    return joined


@functools.lru_cache(maxsize=1024)  # every expert of a model has the same axes
def _with_new_dim(axes: tuple[Axis, ...], dim: int) -> tuple[Axis, ...]:
    """The axes of a piece, once a dimension has been inserted at `dim`."""
    return tuple(axis._replace(dim=axis.dim + 1) if axis.dim >= dim else axis for axis in axes)


# Taking apart


def split(tensor: Lazy, dim: int, sizes: Sequence[int]) -> list[Lazy]:
    """`tensor.split(sizes, dim)`."""
    if dim >= len(tensor.shape) or sum(sizes) != tensor.shape[dim] or min(sizes) < 0:
        raise tensor_error(
            tensor, f"its shape {list(tensor.shape)} does not split into {list(sizes)} along dimension {dim}"
        )
    bounds = itertools.accumulate(sizes, initial=0)
    return [narrow(tensor, dim, start, stop) for start, stop in itertools.pairwise(bounds)]


def unbind(tensor: Lazy) -> list[Lazy]:
    """`tensor.unbind(0)`."""
    # Each row is cut from only the pieces that reach it, or the time would grow with rows times pieces.
    pieces_by_row: list[list[Piece]] = [[] for _ in range(tensor.shape[0])]
    for piece in tensor.pieces:
        for row in extent_of(piece, 0):
            pieces_by_row[row].append(piece)

    rows = []
    for row, pieces in enumerate(pieces_by_row):
        reaching = Lazy(tensor.shape, tensor.stored_as, tuple(pieces))
        rows.append(_squeeze_first(narrow(reaching, 0, row, row + 1)))
    return rows


def _squeeze_first(tensor: Lazy) -> Lazy:
    """`tensor.squeeze(0)`, for a tensor whose first size is 1."""
    if len(tensor.shape) > 1:
        return flatten(tensor, 0)
    pieces = tuple(piece.move_to(axes=(), corner=()) for piece in tensor.pieces)
    return Lazy((), tensor.stored_as, pieces)


# Reordering and reshaping


def _remap(
    tensor: Lazy,
    new_axis: Callable[[Axis], Axis],
    new_position: Callable[[Sequence[int]], Sequence[int]],
    shape: Sequence[int],
) -> Lazy:
    """Move every element by one linear rule, which is given both for an axis and for a position."""
    require_whole_rows(tensor)
    pieces = []
    for piece in tensor.pieces:
        axes = [new_axis(axis) for axis in piece.axes]
        pieces.append(piece.move_to(axes, new_position(piece.corner)))
    return Lazy(tuple(shape), tensor.stored_as, tuple(pieces))


def permute(tensor: Lazy, order: Sequence[int]) -> Lazy:
    """`tensor.permute(order)`."""

    def new_axis(axis: Axis) -> Axis:
        return axis._replace(dim=order.index(axis.dim))

    def reordered(values: Sequence[int]) -> list[int]:
        return [values[dim] for dim in order]

    return _remap(tensor, new_axis, reordered, reordered(tensor.shape))


def transpose(tensor: Lazy) -> Lazy:
    """`tensor.mT`: swap the last two dimensions."""
    rank = len(tensor.shape)
    if rank < 2:
        raise tensor_error(tensor, f"its shape {list(tensor.shape)} is not a matrix's")
    return _swap_with_next(tensor, rank - 2)


def _swap_with_next(tensor: Lazy, dim: int) -> Lazy:
    """`tensor.transpose(dim, dim + 1)`."""
    order = list(range(len(tensor.shape)))
    order[dim] = dim + 1
    order[dim + 1] = dim
    return permute(tensor, order)


def flatten(tensor: Lazy, dim: int) -> Lazy:
    """`tensor.flatten(dim, dim + 1)`: merge `dim` with the next one."""
    inner_size = tensor.shape[dim + 1]

    def new_axis(axis: Axis) -> Axis:
        if axis.dim < dim:
            return axis
        if axis.dim == dim:
            return axis._replace(step=axis.step * inner_size)
        return axis._replace(dim=axis.dim - 1)

    def new_position(position: Sequence[int]) -> tuple[int, ...]:
        merged = position[dim] * inner_size + position[dim + 1]
        return (*position[:dim], merged, *position[dim + 2 :])

    shape = (*tensor.shape[:dim], tensor.shape[dim] * inner_size, *tensor.shape[dim + 2 :])
    return _remap(tensor, new_axis, new_position, shape)


def unflatten(tensor: Lazy, dim: int, sizes: Sequence[int]) -> Lazy:
    """`tensor.unflatten(dim, sizes)`. It may divide a block, whose values are then moved after decoding."""
    if dim >= len(tensor.shape) or math.prod(sizes) != tensor.shape[dim] or min(sizes) < 1:
        raise tensor_error(
            tensor, f"its shape {list(tensor.shape)} does not unfold into {list(sizes)} along dimension {dim}"
        )
    require_whole_rows(tensor)
    for outer_dim, size in enumerate(sizes[:-1], start=dim):
        tensor = _in_runs(tensor, outer_dim, size)
    return tensor


def _in_runs(tensor: Lazy, dim: int, runs: int) -> Lazy:
    """`tensor.unflatten(dim, [runs, -1])`."""
    run_length = tensor.shape[dim] // runs
    pieces = []
    for piece in tensor.pieces:
        unflattened = _piece_in_runs(piece, dim, run_length)
        if unflattened is None:  # this way always works, but makes a piece for each run
            return stack(split(tensor, dim, [run_length] * runs), dim)
        pieces.append(unflattened)
    return Lazy(replace_dim(tensor.shape, dim, runs, run_length), tensor.stored_as, tuple(pieces))


def _piece_in_runs(piece: Piece, dim: int, run_length: int) -> Piece | None:
    """The piece, once `dim` counts runs and `dim + 1` the places in a run. None if it is then no longer one box."""
    axes = []
    for axis in piece.axes:
        if axis.dim < dim:
            axes.append(axis)
        elif axis.dim > dim:
            axes.append(axis._replace(dim=axis.dim + 1))
        elif axis.size == 1 or axis.size * axis.step <= run_length:  # it stays within a run
            axes.append(axis._replace(dim=dim + 1))
        elif axis.step % run_length == 0:  # it steps by whole runs
            axes.append(axis._replace(step=axis.step // run_length))
        else:  # it does both, and so must become two axes
            iterations_per_run, remainder = divmod(run_length, axis.step)
            if remainder or axis.size % iterations_per_run:
                return None
            if piece.parts or axis.pitch == LISTED:  # parts and lists of stored tensors follow a single axis
                return None
            axes.append(Axis(axis.size // iterations_per_run, axis.pitch * iterations_per_run, dim))
            axes.append(Axis(iterations_per_run, axis.pitch, dim + 1, axis.step))

    first_run, first_place = divmod(piece.corner[dim], run_length)
    unflattened = piece.move_to(axes, replace_dim(piece.corner, dim, first_run, first_place))
    if extent_of(unflattened, dim + 1).stop > run_length:  # it starts within one run and spills into the next
        return None
    return unflattened


def reshape(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    """`tensor.reshape(shape)`, with every size given."""
    shape = tuple(shape)
    if math.prod(shape) != math.prod(tensor.shape):
        raise tensor_error(tensor, f"its shape {list(tensor.shape)} cannot become {list(shape)}")
    if shape == tensor.shape:
        return tensor
    if 0 in shape:
        return Lazy(shape, tensor.stored_as, ())
    if shape == ():
        return unbind(reshape(tensor, [1]))[0]
    if tensor.shape == ():
        tensor = stack([tensor])

    # The last dimensions that both shapes share are left alone, and so are their blocks.
    most_shared = min(len(shape), len(tensor.shape)) - 1
    shared = 0
    while shared < most_shared and shape[-1 - shared] == tensor.shape[-1 - shared]:
        shared += 1
    while len(tensor.shape) > shared + 1:
        tensor = flatten(tensor, 0)
    return unflatten(tensor, 0, shape[: len(shape) - shared])


def transpose_runs(tensor: Lazy, dim: int, sizes: tuple[int, int, int, int]) -> Lazy:
    """`tensor.unflatten(dim, sizes).transpose(dim + 1, dim + 2).flatten(dim, dim + 3)`."""
    tensor = unflatten(tensor, dim, sizes)
    tensor = _swap_with_next(tensor, dim + 1)
    for _ in range(len(sizes) - 1):
        tensor = flatten(tensor, dim)
    return tensor


def unzip_rows(tensor: Lazy, heads: int) -> Lazy:
    """Within each of `heads` equal runs of rows, put the even rows before the odd."""
    pairs, remainder = divmod(tensor.shape[0], 2 * heads)
    if remainder:
        raise tensor_error(tensor, f"its {tensor.shape[0]} rows do not make {heads} heads of paired rows")
    return transpose_runs(tensor, 0, (heads, pairs, 2, 1))


# Changing values


def apply_fixup(tensor: Lazy, fixup: Fixup) -> Lazy:
    """The tensor with one change to each of its values."""
    if any(piece.fixup or piece.parts for piece in tensor.pieces):
        raise tensor_error(tensor, "it has a scale, and its values need a second change; try names='stored'")
    pieces = tuple(piece._replace(fixup=fixup) for piece in tensor.pieces)
    return replace(tensor, pieces=pieces)
