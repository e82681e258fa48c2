"""Tensors that are still in their files, and the ways to rearrange them without reading a byte."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuload.errors import CheckpointError, fault
from gpuload.formats import WIDE_FLOATS, Format


class File(NamedTuple):
    path: str
    identity: tuple[int, int, int]  # size, inode and modification time when the header was read


class Axis(NamedTuple):
    """One loop over a piece: each turn moves `pitch` bytes in the file and `step` places along `dim` of the result.

    The axis inside a quantized block has pitch 0, and cannot be cut.
    """

    size: int
    pitch: int
    dim: int
    step: int = 1


class Span(NamedTuple):
    """Along `dim` of a part, `indices` stored entries serve `values` rows or columns of the weight."""

    dim: int
    values: int = 1
    indices: int = 1


class Part(NamedTuple):
    """One stored tensor of a scaled weight. A span of None means that all rows, or all columns, share it."""

    name: str
    tensor: LazyTensor
    spans: tuple[Span | None, Span | None]


class Piece(NamedTuple):
    """A box of one stored tensor, and where it lands. A scaled weight has two axes, and its bytes are in `parts`."""

    file: File
    offset: int
    name: str
    format: Format
    axes: tuple[Axis, ...]  # in file order, outermost first
    corner: tuple[int, ...]
    minus_one: bool = False  # llama.cpp stores Gemma's norms with 1 added
    parts: tuple[Part, ...] = ()

    @property
    def elements(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def nbytes(self) -> int:
        if self.parts:
            return sum(part.tensor.nbytes for part in self.parts)
        return self.elements * self.format.block_bytes // self.format.block

    def moved(self, axes: Sequence[Axis], corner: Sequence[int]) -> Piece:
        return Piece(self.file, self.offset, self.name, self.format, tuple(axes), tuple(corner), *self[6:])

    def fault(self, cause: str) -> CheckpointError:
        return fault(self.file.path, cause, self.name)


@dataclass(frozen=True, slots=True, repr=False)
class LazyTensor:
    """A tensor that has not been read: its `shape`, its stored `format`, and the `nbytes` it takes on disk."""

    shape: tuple[int, ...]
    format: Format
    pieces: tuple[Piece, ...]
    fused_dim: int | None = None  # the dimension that holds gate, then up

    @property
    def nbytes(self) -> int:
        return sum([piece.nbytes for piece in self.pieces])

    def __repr__(self) -> str:
        return f"LazyTensor({self.format}, {list(self.shape)})"


@functools.lru_cache(maxsize=1024)  # most tensors have the shape of many others
def _row_major(shape: tuple[int, ...], block: int, pitch: int) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    axes, sizes = [Axis(block, 0, len(shape) - 1)] if block > 1 else [], list(enumerate(shape))
    if block > 1 and shape[-1] % block:
        # ComfyUI's blocks may cross rows. The result is contiguous, so one long row overruns into the rest.
        sizes = [(len(shape) - 1, math.prod(shape))]
    for dim, size in reversed(sizes):
        axes.append(Axis(size // block, pitch, dim, block))
        pitch, block = pitch * (size // block), 1
    return tuple(reversed(axes)), (0,) * len(shape)


def stored(file: File, offset: int, name: str, format: Format, shape: Sequence[int]) -> LazyTensor:
    """A row-major tensor as it lies in a file."""
    shape = tuple(shape)
    axes, corner = _row_major(shape, format.block if format.known else 1, format.block_bytes or 1)
    return LazyTensor(shape, format, (Piece(file, offset, name, format, axes, corner),))


def blame(tensor: LazyTensor, cause: str) -> CheckpointError:
    return tensor.pieces[0].fault(cause) if tensor.pieces else CheckpointError(cause)


def require_whole_rows(tensor: LazyTensor) -> None:
    """Refuse a tensor whose blocks cross rows: it can only be decoded whole, into contiguous memory."""
    for piece in tensor.pieces:
        blocks = piece.axes[-2] if piece.format.block > 1 and piece.format.known else None
        if blocks and blocks.size * piece.format.block > tensor.shape[blocks.dim]:
            raise piece.fault(f"its {piece.format} blocks cross rows, so it cannot be cut or reordered; load it whole")


def granule(piece: Piece, index: int) -> int:
    """Cuts along this axis fall on multiples of the result."""
    if piece.parts:
        return math.lcm(*(span.values for part in piece.parts if (span := part.spans[index])))
    return 1 if piece.axes[index].pitch else piece.axes[index].size


def cut(piece: Piece, index: int, start: int, stop: int) -> Piece:
    """Keep turns `start` to `stop` of one axis."""
    axis, unit = piece.axes[index], granule(piece, index)
    if start % unit or (stop % unit and stop != axis.size):
        raise piece.fault(
            f"a cut along dimension {axis.dim} falls inside a {piece.format} block of {unit} values; "
            "cut on whole blocks, or along another dimension"
        )
    axes, corner, parts = list(piece.axes), list(piece.corner), list(piece.parts)
    axes[index] = Axis(stop - start, *axis[1:])
    corner[axis.dim] += start * axis.step
    for i, part in enumerate(parts):
        if span := part.spans[index]:
            first, last = start * span.indices // span.values, -(-stop * span.indices // span.values)
            parts[i] = part._replace(tensor=narrow(part.tensor, span.dim, first, last))
    offset = piece.offset + start * axis.pitch
    return piece._replace(offset=offset, axes=tuple(axes), corner=tuple(corner), parts=tuple(parts))


def split(piece: Piece, most: int) -> Iterator[Piece]:
    """Cut into runs of at most `most` elements, or of the smallest size that the format allows."""
    elements = piece.elements
    cuttable = [i for i, axis in enumerate(piece.axes) if axis.size > granule(piece, i)] if elements > most else []
    if not cuttable:
        yield piece
        return
    index = cuttable[0]
    size, unit = piece.axes[index].size, granule(piece, index)
    turns = max(most // (elements // size) // unit, 1) * unit
    for start in range(0, size, turns):
        yield from split(cut(piece, index, start, min(start + turns, size)), most)


def _within(piece: Piece, dim: int, start: int, stop: int) -> Iterator[Piece]:
    along = [(axis.step, i) for i, axis in enumerate(piece.axes) if axis.dim == dim and axis.size > 1]
    first = piece.corner[dim]
    last = first + sum((piece.axes[i].size - 1) * step for step, i in along)
    if start <= first and last < stop:
        yield piece
    elif first < stop and start <= last:
        # Keep the outermost axis's whole turns, and descend into the two that the bounds may cross.
        step, index = max(along)
        size = piece.axes[index].size
        reach = last - first - (size - 1) * step
        low, high = max(0, -((first - start) // step)), min(size, (stop - 1 - reach - first) // step + 1)
        if low < high:
            yield cut(piece, index, low, high)
        for turn in {low - 1, high}:
            if 0 <= turn < size and start - reach <= first + turn * step < stop:
                yield from _within(cut(piece, index, turn, turn + 1), dim, start, stop)


def _replaced(values: Sequence[int], dim: int, *new: int) -> tuple[int, ...]:
    return (*values[:dim], *new, *values[dim + 1 :])


def _shifted(piece: Piece, dim: int, by: int) -> Piece:
    return piece.moved(piece.axes, _replaced(piece.corner, dim, piece.corner[dim] + by))


def _common_format(tensors: Sequence[LazyTensor]) -> Format:
    names = sorted({name for tensor in tensors for name in tensor.format.split("+")})
    if len(names) == 1:
        return tensors[0].format
    for tensor in tensors:
        if tensor.format.dtype and tensor.format not in WIDE_FLOATS:
            raise blame(tensor, f"cannot join {' and '.join(names)} in one tensor; experts='separate' keeps them apart")
    return Format("+".join(names))


def remap(
    tensor: LazyTensor,
    axis: Callable[[Axis], Axis],
    index: Callable[[Sequence[int]], Sequence[int]],
    shape: Sequence[int],
) -> LazyTensor:
    """Move every element: `index` maps a position to its new one, and `axis` says the same of a direction."""
    require_whole_rows(tensor)
    pieces = [piece.moved([axis(a) for a in piece.axes], index(piece.corner)) for piece in tensor.pieces]
    return LazyTensor(tuple(shape), tensor.format, tuple(pieces))


def narrow(tensor: LazyTensor, dim: int, start: int, stop: int) -> LazyTensor:
    """`tensor[..., start:stop]` along `dim`."""
    require_whole_rows(tensor)
    sources = tensor.pieces if start < stop else ()
    pieces = [_shifted(kept, dim, -start) for piece in sources for kept in _within(piece, dim, start, stop)]
    formats = {piece.format for piece in pieces}
    format = formats.pop() if len(formats) == 1 else tensor.format
    return LazyTensor(_replaced(tensor.shape, dim, stop - start), format, tuple(pieces))


def cat(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    first, at = tensors[0], 0
    pieces: list[Piece] = []
    for tensor in tensors:
        if len(tensor.shape) != len(first.shape) or _replaced(tensor.shape, dim) != _replaced(first.shape, dim):
            raise blame(tensor, f"its shape {list(tensor.shape)} cannot be joined to {list(first.shape)}")
        pieces += [_shifted(piece, dim, at) for piece in tensor.pieces]
        at += tensor.shape[dim]
    return LazyTensor(_replaced(first.shape, dim, at), _common_format(tensors), tuple(pieces))


def stack(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    shape = tensors[0].shape
    pieces = []
    moved: dict[tuple[Axis, ...], tuple[Axis, ...]] = {}  # experts are alike, so they share one tuple of axes
    for number, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise blame(tensor, f"its shape {list(tensor.shape)} cannot be stacked with {list(shape)}")
        for piece in tensor.pieces:
            if piece.axes not in moved:
                moved[piece.axes] = tuple(a._replace(dim=a.dim + (a.dim >= dim)) for a in piece.axes)
            pieces.append(piece.moved(moved[piece.axes], (*piece.corner[:dim], number, *piece.corner[dim:])))
    return LazyTensor((*shape[:dim], len(tensors), *shape[dim:]), _common_format(tensors), tuple(pieces))


def flatten(tensor: LazyTensor, dim: int) -> LazyTensor:
    """Merge `dim` with the next one."""
    inner = tensor.shape[dim + 1]
    return remap(
        tensor,
        lambda a: Axis(a.size, a.pitch, a.dim - (a.dim > dim), a.step * inner if a.dim == dim else a.step),
        lambda at: (*at[:dim], at[dim] * inner + at[dim + 1], *at[dim + 2 :]),
        (*tensor.shape[:dim], tensor.shape[dim] * inner, *tensor.shape[dim + 2 :]),
    )


def unbind(tensor: LazyTensor) -> list[LazyTensor]:
    """`list(tensor)`."""
    rows = [narrow(tensor, 0, i, i + 1) for i in range(tensor.shape[0])]
    if len(tensor.shape) > 1:
        return [flatten(row, 0) for row in rows]
    return [LazyTensor((), row.format, tuple(piece.moved((), ()) for piece in row.pieces)) for row in rows]


def transpose(tensor: LazyTensor) -> LazyTensor:
    """Swap the last two dimensions."""
    last = len(tensor.shape) - 1
    if last < 1:
        raise blame(tensor, f"its shape {list(tensor.shape)} is not a matrix's")
    other = {last: last - 1, last - 1: last}

    def swapped(at: Sequence[int]) -> tuple[int, ...]:
        return (*at[:-2], at[-1], at[-2])

    return remap(tensor, lambda a: a._replace(dim=other.get(a.dim, a.dim)), swapped, swapped(tensor.shape))


def unzip_rows(tensor: LazyTensor, groups: int) -> LazyTensor:
    """In each of `groups` runs of rows, put the even rows before the odd. Takes one stored tensor, or its rows."""
    (piece,) = tensor.pieces
    rows, *rest = piece.axes
    half, odd = divmod(rows.size, 2 * groups)
    if odd or rows.step != 1:
        raise piece.fault(f"its {tensor.shape[0]} rows do not make {groups} heads of paired rows")
    axes = [
        Axis(groups, 2 * half * rows.pitch, 0, 2 * half),
        Axis(half, 2 * rows.pitch, 0),
        Axis(2, rows.pitch, 0, half),
    ]
    return LazyTensor(tensor.shape, tensor.format, (piece.moved(axes + rest, piece.corner),))
