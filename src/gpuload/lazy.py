"""Tensors that are still in their files, and the ways to rearrange them without reading a byte."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from gpuload.errors import CheckpointError, fault
from gpuload.formats import WIDE_FLOATS, Format, Span, mixed_format
from gpuload.storage.store import Blob

LISTED = -1  # the pitch of an axis that runs through a piece's stored tensors


class Stored(NamedTuple):
    """A row-major tensor, as a header describes it."""

    blob: Blob
    offset: int
    name: str
    format: Format
    shape: tuple[int, ...]


class Axis(NamedTuple):
    """One loop over a piece: each iteration moves `pitch` bytes in the file and `step` places along the result's `dim`.

    An axis inside a quantized block has pitch 0, and cannot be cut.
    """

    size: int
    pitch: int
    dim: int
    step: int = 1


@dataclass(frozen=True, slots=True)
class Fixup:
    """A change to each value of a piece. It is made in float32, after decoding and before any cast."""

    kind: Literal["minus one", "log of minus", "scale"]
    factor: float = 1.0  # a scale's
    source: LazyTensor | None = field(default=None, compare=False)  # that factor in its file, for a packed weight


MINUS_ONE = Fixup("minus one")
LOG_OF_MINUS = Fixup("log of minus")


class Piece(NamedTuple):
    """A box of a stored tensor, and where it lands.

    Experts are alike, so one piece can take the same box from each of several. Its first axis is then LISTED.

    A scaled weight's axes are any that count matrices, then rows, then columns. Its bytes are in `parts`, which follow
    `format.parts`, and have a leading dimension for each axis that counts matrices.
    """

    stored: tuple[Stored, ...]
    format: Format
    axes: tuple[Axis, ...]  # in file order, outermost first
    corner: tuple[int, ...]  # where its first element lands
    offset: int = 0  # of that element, from the start of each stored tensor
    fixup: Fixup | None = None
    parts: tuple[LazyTensor, ...] = ()

    @property
    def name(self) -> str:
        return self.stored[0].name

    @property
    def minus_one(self) -> Fixup | None:
        return self.fixup

    @property
    def elements(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def nbytes(self) -> int:
        if self.parts:
            return sum([math.prod(part.shape) * part.stored_as.block_bytes for part in self.parts])
        return self.elements * self.format.block_bytes // self.format.block

    def moved(self, axes: Sequence[Axis], corner: Sequence[int]) -> Piece:
        return Piece(self.stored, self.format, tuple(axes), tuple(corner), self.offset, self.fixup, self.parts)

    def fault(self, cause: str) -> CheckpointError:
        return fault(self.stored[0].blob, cause, self.name)


@dataclass(frozen=True, slots=True, repr=False)
class LazyTensor:
    """A tensor that has not been read: its `shape`, its stored `format`, and the `nbytes` it takes on disk."""

    shape: tuple[int, ...]
    stored_as: Format
    pieces: tuple[Piece, ...]
    fused_dim: int | None = None  # the dimension that holds gate, then up
    _share_of: LazyTensor | None = None  # what a rank's share was cut from, so that all ranks load in one order

    @property
    def format(self) -> str:
        return self.stored_as.name

    @property
    def nbytes(self) -> int:
        return sum([piece.nbytes for piece in self.pieces])

    def __getitem__(self, index: Any) -> Any:
        """A part of it, by integers and unit-step slices. Its `load` reads only that part."""
        return importlib.import_module("gpuload.slices").whole(self)[index]

    def load(self, device: Any = None, dtype: Any = None) -> Any:
        """Read it into a dense tensor. `device` and `dtype` are as in `gpuload.load`."""
        return self[...].load(device, dtype)

    def __repr__(self) -> str:
        return f"LazyTensor({self.format}, {list(self.shape)})"


@functools.lru_cache(maxsize=1024)  # most tensors have the shape of many others
def _row_major(shape: tuple[int, ...], block: int, block_bytes: int) -> tuple[Axis, ...]:
    last = len(shape) - 1
    sizes = list(enumerate(shape))
    axes = []  # innermost first
    if block > 1:
        axes.append(Axis(block, 0, last))
        if shape[last] % block:
            # ComfyUI's blocks may cross rows. The result is contiguous, so one long row overruns into the rest.
            sizes = [(last, math.prod(shape))]
    pitch = block_bytes
    step = block
    for dim, size in reversed(sizes):
        axes.append(Axis(size // step, pitch, dim, step))
        pitch *= size // step
        step = 1
    return tuple(reversed(axes))


def whole(stored: Stored) -> LazyTensor:
    """A stored tensor, as it lies in its file."""
    format = stored.format
    if format.kind == "unknown":
        axes = _row_major(stored.shape, 1, 1)
    else:
        axes = _row_major(stored.shape, format.block, format.block_bytes)
    piece = Piece((stored,), format, axes, (0,) * len(stored.shape))
    return LazyTensor(stored.shape, format, (piece,))


def blame(tensor: LazyTensor, cause: str) -> CheckpointError:
    return tensor.pieces[0].fault(cause) if tensor.pieces else CheckpointError(cause)


def require_whole_rows(tensor: LazyTensor) -> None:
    """Refuse a tensor whose blocks cross rows: it can only be decoded whole, into contiguous memory."""
    for piece in tensor.pieces:
        if piece.format.kind == "blocks" and piece.stored[0].shape[-1] % piece.format.block:
            raise piece.fault(f"its {piece.format} blocks cross rows, so it cannot be cut or reordered; load it whole")


def _part_spans(piece: Piece, index: int) -> list[Span | None]:
    """How each part of a scaled piece follows one of the piece's axes."""
    leading = len(piece.axes) - 2
    if index < leading:
        return [Span(index)] * len(piece.parts)
    spans = [part.rows if index == leading else part.columns for part in piece.format.parts]
    return [span and span._replace(dim=span.dim + leading) for span in spans]


def granule(piece: Piece, index: int) -> int:
    """Cuts along this axis fall on multiples of the result."""
    if piece.parts:
        return math.lcm(*(span.values for span in _part_spans(piece, index) if span))
    axis = piece.axes[index]
    return 1 if axis.pitch else axis.size


def cut(piece: Piece, index: int, start: int, stop: int) -> Piece:
    """Keep iterations `start` to `stop` of one axis."""
    axis = piece.axes[index]
    unit = granule(piece, index)
    if start % unit or (stop % unit and stop != axis.size):
        raise piece.fault(
            f"a cut along dimension {axis.dim} falls inside a {piece.format} block of {unit} values; "
            "cut on whole blocks, or along another dimension"
        )
    axes = (*piece.axes[:index], axis._replace(size=stop - start), *piece.axes[index + 1 :])
    corner = _replaced(piece.corner, axis.dim, piece.corner[axis.dim] + start * axis.step)

    parts = list(piece.parts)
    for number, span in enumerate(_part_spans(piece, index) if parts else ()):
        if span:
            parts[number] = narrow(parts[number], span.dim, span.entries(start), span.entries(stop))

    kept = piece._replace(axes=axes, corner=corner, parts=tuple(parts))
    if axis.pitch == LISTED:
        return kept._replace(stored=piece.stored[start:stop])
    return kept._replace(offset=piece.offset + start * axis.pitch)


def extent_of(piece: Piece, dim: int) -> range:
    """From the first position that the piece fills along `dim` to the last."""
    reach = sum((axis.size - 1) * axis.step for axis in piece.axes if axis.dim == dim and axis.size > 1)
    return range(piece.corner[dim], piece.corner[dim] + reach + 1)


def _within(piece: Piece, dim: int, start: int, stop: int) -> Iterator[Piece]:
    """The boxes of the piece that land from `start` to `stop` along `dim`."""
    extent = extent_of(piece, dim)
    if extent.stop <= start or stop <= extent.start:
        return
    if start <= extent.start and extent.stop <= stop:
        yield piece
        return

    step, index = max((axis.step, i) for i, axis in enumerate(piece.axes) if axis.dim == dim and axis.size > 1)
    size = piece.axes[index].size
    width = len(extent) - (size - 1) * step  # the extent of one iteration of that outermost axis
    first_inside = max(0, -((extent.start - start) // step))
    first_beyond = min(size, (stop - width - extent.start) // step + 1)
    if first_inside < first_beyond:
        yield cut(piece, index, first_inside, first_beyond)
    # The bounds may fall within the iteration on either side.
    for edge in {first_inside - 1, first_beyond}:
        position = extent.start + edge * step
        if 0 <= edge < size and start < position + width and position < stop:
            yield from _within(cut(piece, index, edge, edge + 1), dim, start, stop)


def _replaced(values: Sequence[int], dim: int, *new: int) -> tuple[int, ...]:
    return (*values[:dim], *new, *values[dim + 1 :])


def _shifted(piece: Piece, dim: int, by: int) -> Piece:
    return piece.moved(piece.axes, _replaced(piece.corner, dim, piece.corner[dim] + by))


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


def narrow(tensor: LazyTensor, dim: int, start: int, stop: int) -> LazyTensor:
    """`tensor[..., start:stop]` along `dim`."""
    require_whole_rows(tensor)
    pieces: list[Piece] = []
    if start < stop:
        for piece in tensor.pieces:
            pieces += [_shifted(kept, dim, -start) for kept in _within(piece, dim, start, stop)]
    format = tensor.stored_as
    if format.kind == "mixed" and len({piece.format.name for piece in pieces}) == 1:
        format = mixed_format({piece.format for piece in pieces})
    return LazyTensor(_replaced(tensor.shape, dim, stop - start), format, tuple(pieces))


def cat(tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
    first = tensors[0]
    size = 0
    pieces: list[Piece] = []
    for tensor in tensors:
        if len(tensor.shape) != len(first.shape) or _replaced(tensor.shape, dim) != _replaced(first.shape, dim):
            raise blame(tensor, f"its shape {list(tensor.shape)} cannot be joined to {list(first.shape)}")
        pieces += [_shifted(piece, dim, size) for piece in tensor.pieces]
        size += tensor.shape[dim]
    return LazyTensor(_replaced(first.shape, dim, size), _common_format(tensors), tuple(pieces))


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
    moved = piece.moved(axes, _replaced(piece.corner, dim, *divmod(piece.corner[dim], run)))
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
            tensor = LazyTensor(_replaced(tensor.shape, dim, count, run), tensor.stored_as, tuple(pieces))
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
