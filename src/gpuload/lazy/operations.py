"""torch's operations on shapes, for lazy tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuload.formats import WIDE_FLOATS, Format, mixed_format
from gpuload.lazy.pieces import (
    LISTED,
    Axis,
    Fixup,
    LazyTensor,
    Piece,
    Stored,
    blame,
    extent_of,
    narrow,
    replaced,
    require_whole_rows,
    shifted,
)


def _common_format(tensors: Sequence[LazyTensor]) -> Format:
    common = mixed_format({tensor.stored_as for tensor in tensors})
    names = sorted({format.name for format in common.ingredients})
    if len(names) > 1:
        for tensor in tensors:
            if tensor.stored_as.kind == "dense" and tensor.format not in WIDE_FLOATS:
                remedy = "experts='separate' keeps them apart"
                raise blame(tensor, f"cannot join {' and '.join(names)} in one tensor; {remedy}")
    return common


def remap(
    tensor: LazyTensor,
    axis: Callable[[Axis], Axis],
    index: Callable[[Sequence[int]], Sequence[int]],
    shape: Sequence[int],
) -> LazyTensor:
    """Move every element: `index` maps a position to its new one, and `axis` says the same of a direction."""
    require_whole_rows(tensor)
    pieces = [piece.moved([axis(a) for a in piece.axes], index(piece.corner)) for piece in tensor.pieces]
    return LazyTensor(tuple(shape), tensor.stored_as, tuple(pieces))


def cat(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    first = tensors[0]
    size = 0
    pieces: list[Piece] = []
    for tensor in tensors:
        if len(tensor.shape) != len(first.shape) or replaced(tensor.shape, dim) != replaced(first.shape, dim):
            raise blame(tensor, f"its shape {list(tensor.shape)} cannot be joined to {list(first.shape)}")
        pieces += [shifted(piece, dim, size) for piece in tensor.pieces]
        size += tensor.shape[dim]
    return LazyTensor(replaced(first.shape, dim, size), _common_format(tensors), tuple(pieces))


@functools.lru_cache(maxsize=1024)
def _with_new_dim(axes: tuple[Axis, ...], dim: int) -> tuple[Axis, ...]:
    return tuple(axis._replace(dim=axis.dim + 1) if axis.dim >= dim else axis for axis in axes)


def stack(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    shape = tensors[0].shape
    pieces = []
    for number, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise blame(tensor, f"its shape {list(tensor.shape)} cannot be stacked with {list(shape)}")
        for piece in tensor.pieces:
            corner = (*piece.corner[:dim], number, *piece.corner[dim:])
            pieces.append(piece.moved(_with_new_dim(piece.axes, dim), corner))
    return LazyTensor((*shape[:dim], len(tensors), *shape[dim:]), _common_format(tensors), tuple(pieces))


def stack_alike(first: LazyTensor, alike: Mapping[str, tuple[Stored, ...]]) -> LazyTensor:
    """`stack`, from the first tensor alone. `alike` gives each stored tensor of it along with its counterparts."""
    pieces = []
    for piece in first.pieces:
        stored = alike[piece.name]
        axes = (Axis(len(stored), LISTED, 0), *_with_new_dim(piece.axes, 0))
        parts = tuple(stack_alike(part, alike) for part in piece.parts)
        pieces.append(piece._replace(stored=stored, axes=axes, corner=(0, *piece.corner), parts=parts))
    return LazyTensor((len(pieces[0].stored), *first.shape), first.stored_as, tuple(pieces))


def flatten(tensor: LazyTensor, dim: int) -> LazyTensor:
    """Merge `dim` with the next one."""
    inner = tensor.shape[dim + 1]

    def merged_axis(axis: Axis) -> Axis:
        if axis.dim == dim:
            return axis._replace(step=axis.step * inner)
        return axis._replace(dim=axis.dim - 1) if axis.dim > dim else axis

    def merged_index(at: Sequence[int]) -> tuple[int, ...]:
        return (*at[:dim], at[dim] * inner + at[dim + 1], *at[dim + 2 :])

    shape = (*tensor.shape[:dim], tensor.shape[dim] * inner, *tensor.shape[dim + 2 :])
    return remap(tensor, merged_axis, merged_index, shape)


def unbind(tensor: LazyTensor) -> list[LazyTensor]:
    """`list(tensor)`."""
    # Each row is cut from only the pieces that reach it, or the time would grow with rows times pieces.
    reaching: list[list[Piece]] = [[] for _ in range(tensor.shape[0])]
    for piece in tensor.pieces:
        for number in extent_of(piece, 0):
            reaching[number].append(piece)
    rows = []
    for number, pieces in enumerate(reaching):
        row = narrow(LazyTensor(tensor.shape, tensor.stored_as, tuple(pieces)), 0, number, number + 1)
        if len(tensor.shape) > 1:
            rows.append(flatten(row, 0))
        else:
            rows.append(LazyTensor((), row.stored_as, tuple(piece.moved((), ()) for piece in row.pieces)))
    return rows


def permute(tensor: LazyTensor, order: Sequence[int]) -> LazyTensor:
    """`tensor.permute(order)`."""

    def reordered(at: Sequence[int]) -> list[int]:
        return [at[dim] for dim in order]

    return remap(tensor, lambda axis: axis._replace(dim=order.index(axis.dim)), reordered, reordered(tensor.shape))


def transpose(tensor: LazyTensor) -> LazyTensor:
    """Swap the last two dimensions."""
    last = len(tensor.shape) - 1
    if last < 1:
        raise blame(tensor, f"its shape {list(tensor.shape)} is not a matrix's")
    return permute(tensor, [*range(last - 1), last, last - 1])


def split(tensor: LazyTensor, dim: int, sizes: Sequence[int]) -> list[LazyTensor]:
    """`tensor.split(sizes, dim)`."""
    if dim >= len(tensor.shape) or sum(sizes) != tensor.shape[dim] or min(sizes) < 0:
        raise blame(tensor, f"its shape {list(tensor.shape)} does not split into {list(sizes)} along dimension {dim}")
    bounds = itertools.accumulate(sizes, initial=0)
    return [narrow(tensor, dim, start, stop) for start, stop in itertools.pairwise(bounds)]


def _in_runs(piece: Piece, dim: int, run: int) -> Piece | None:
    """The piece with `dim` made two, the second of size `run`. None if that is no longer one box."""
    axes = []
    for axis in piece.axes:
        per_run, rest = divmod(run, axis.step)
        if axis.dim != dim:
            axes.append(axis._replace(dim=axis.dim + 1) if axis.dim > dim else axis)
        elif axis.size == 1 or axis.size * axis.step <= run:
            axes.append(axis._replace(dim=dim + 1))
        elif axis.step % run == 0:
            axes.append(axis._replace(step=axis.step // run))
        elif rest or axis.size % per_run or piece.parts or axis.pitch == LISTED:
            return None
        else:
            axes.append(Axis(axis.size // per_run, axis.pitch * per_run, dim))
            axes.append(Axis(per_run, axis.pitch, dim + 1, axis.step))
    moved = piece.moved(axes, replaced(piece.corner, dim, *divmod(piece.corner[dim], run)))
    return moved if extent_of(moved, dim + 1).stop <= run else None


def unflatten(tensor: LazyTensor, dim: int, sizes: Sequence[int]) -> LazyTensor:
    """`tensor.unflatten(dim, sizes)`. It may divide a block, whose values are then moved after decoding."""
    if dim >= len(tensor.shape) or math.prod(sizes) != tensor.shape[dim] or min(sizes) < 1:
        raise blame(tensor, f"its shape {list(tensor.shape)} does not unfold into {list(sizes)} along dimension {dim}")
    require_whole_rows(tensor)
    for count in sizes[:-1]:
        run = tensor.shape[dim] // count
        pieces = [moved for piece in tensor.pieces if (moved := _in_runs(piece, dim, run))]
        if len(pieces) == len(tensor.pieces):
            tensor = LazyTensor(replaced(tensor.shape, dim, count, run), tensor.stored_as, tuple(pieces))
        else:
            tensor = stack(split(tensor, dim, [run] * count), dim)
        dim += 1
    return tensor


def reshape(tensor: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    """`tensor.reshape(shape)`, with every size given."""
    shape = tuple(shape)
    if math.prod(shape) != math.prod(tensor.shape):
        raise blame(tensor, f"its shape {list(tensor.shape)} cannot become {list(shape)}")
    if shape == tensor.shape:
        return tensor
    if 0 in shape:
        return LazyTensor(shape, tensor.stored_as, ())
    if not shape:
        return unbind(reshape(tensor, [1]))[0]
    if not tensor.shape:
        tensor = stack([tensor])
    # The last dimensions that both shapes share are left alone, and so are their blocks.
    kept = 0
    while kept + 1 < min(len(shape), len(tensor.shape)) and shape[-1 - kept] == tensor.shape[-1 - kept]:
        kept += 1
    while len(tensor.shape) > kept + 1:
        tensor = flatten(tensor, 0)
    return unflatten(tensor, 0, shape[: len(shape) - kept])


def transpose_runs(tensor: LazyTensor, dim: int, sizes: tuple[int, int, int, int]) -> LazyTensor:
    """See `dim` as these four dimensions, swap the middle two, and merge them again."""
    unfolded = unflatten(tensor, dim, sizes)
    order = list(range(len(unfolded.shape)))
    order[dim + 1 : dim + 3] = dim + 2, dim + 1
    return flatten(flatten(flatten(permute(unfolded, order), dim), dim), dim)


def unzip_rows(tensor: LazyTensor, groups: int) -> LazyTensor:
    """In each of `groups` runs of rows, put the even rows before the odd."""
    pairs, odd = divmod(tensor.shape[0], 2 * groups)
    if odd:
        raise blame(tensor, f"its {tensor.shape[0]} rows do not make {groups} heads of paired rows")
    return transpose_runs(tensor, 0, (groups, pairs, 2, 1))


def fixed_up(tensor: LazyTensor, fixup: Fixup) -> LazyTensor:
    """The tensor with one change to each of its values."""
    if any(piece.fixup or piece.parts for piece in tensor.pieces):
        raise blame(tensor, "it has a scale, and its values need a second change; try names='stored'")
    return replace(tensor, pieces=tuple(piece._replace(fixup=fixup) for piece in tensor.pieces))
