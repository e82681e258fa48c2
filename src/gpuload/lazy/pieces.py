"""What a lazy tensor is, and how its pieces are cut."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpuload.errors import CheckpointError, fault
from gpuload.formats import Format, Span, mixed_format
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
    corner = replaced(piece.corner, axis.dim, piece.corner[axis.dim] + start * axis.step)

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


def replaced(values: Sequence[int], dim: int, *new: int) -> tuple[int, ...]:
    return (*values[:dim], *new, *values[dim + 1 :])


def shifted(piece: Piece, dim: int, by: int) -> Piece:
    return piece.moved(piece.axes, replaced(piece.corner, dim, piece.corner[dim] + by))


def narrow(tensor: LazyTensor, dim: int, start: int, stop: int) -> LazyTensor:
    """`tensor[..., start:stop]` along `dim`."""
    require_whole_rows(tensor)
    pieces: list[Piece] = []
    if start < stop:
        for piece in tensor.pieces:
            pieces += [shifted(kept, dim, -start) for kept in _within(piece, dim, start, stop)]
    format = tensor.stored_as
    if format.kind == "mixed" and len({piece.format.name for piece in pieces}) == 1:
        format = mixed_format({piece.format for piece in pieces})
    return LazyTensor(replaced(tensor.shape, dim, stop - start), format, tuple(pieces))
