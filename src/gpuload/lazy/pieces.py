"""What a lazy tensor is: a shape, and pieces that say which stored bytes land where."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuload.errors import CheckpointError, file_error
from gpuload.formats import Format
from gpuload.storage.store import Blob

LISTED = -1  # the pitch of an axis that goes from one of a piece's stored tensors to the next


class Stored(NamedTuple):
    """A row-major tensor, as a header describes it."""

    blob: Blob
    offset: int  # of its first byte in the blob
    name: str
    format: Format
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.format.block_bytes // self.format.block


class Axis(NamedTuple):
    """One loop over a piece: each iteration moves `pitch` bytes in the file and `step` places along the result's `dim`.

    A [4, 64] matrix of Q8_0, whose blocks hold 32 values in 34 bytes, has three axes:

        Axis(size=4, pitch=68, dim=0, step=1)   the rows
        Axis(size=2, pitch=34, dim=1, step=32)  the blocks of a row
        Axis(size=32, pitch=0, dim=1, step=1)   the values of a block

    An axis inside a block has pitch 0, and cannot be cut.
    """

    size: int
    pitch: int
    dim: int
    step: int = 1


@dataclass(frozen=True, slots=True)
class Fixup:
    """A change to each value of a piece. It is made in float32, after decoding and before any cast."""

    kind: Literal["minus one", "log of minus", "scale"]
    factor: float = 1.0  # what "scale" multiplies by
    source: Lazy | None = field(default=None, compare=False)  # that factor in its file, for a packed weight


MINUS_ONE = Fixup("minus one")  # x - 1
LOG_OF_MINUS = Fixup("log of minus")  # log(-x)


class Piece(NamedTuple):
    """A box of a stored tensor, and where it lands in a lazy tensor.

    A layer's experts are alike, so one piece can take the same box from several stored tensors. Its first axis then
    has the pitch LISTED.

    The bytes of a scaled weight (AWQ, FP8 and so on) are in `parts`, one for each of `format.parts`. Its last two axes
    are its rows and its columns. Any axes before those count matrices, and each part has a leading dimension for each.
    """

    stored: tuple[Stored, ...]
    format: Format
    axes: tuple[Axis, ...]  # in file order, outermost first
    corner: tuple[int, ...]  # where its first element lands
    offset: int = 0  # the bytes from the start of each stored tensor to that element
    fixup: Fixup | None = None
    parts: tuple[Lazy, ...] = ()

    @property
    def name(self) -> str:
        """The name of its first stored tensor."""
        return self.stored[0].name

    @property
    def elements(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in its files."""
        if self.parts:
            return sum([math.prod(part.shape) * part.stored_as.block_bytes for part in self.parts])
        return self.elements * self.format.block_bytes // self.format.block

    def move_to(self, axes: Sequence[Axis], corner: Sequence[int]) -> Piece:
        """The same bytes, landing elsewhere. This runs for every stored tensor, and is faster than `_replace`."""
        return Piece(self.stored, self.format, tuple(axes), tuple(corner), self.offset, self.fixup, self.parts)

    def error(self, cause: str) -> CheckpointError:
        """An error that names its file and its stored tensor."""
        return file_error(self.stored[0].blob, cause, self.name)


@dataclass(frozen=True, slots=True)
class Lazy:
    """A lazy tensor: a shape, and the pieces that fill it once. Users hold it through a `LazyTensor`.

    Two stored [4, 64] matrices, joined along their rows, are a shape of [8, 64] and two pieces, whose corners are
    (0, 0) and (4, 0).
    """

    shape: tuple[int, ...]  # once it is loaded and decoded
    stored_as: Format
    pieces: tuple[Piece, ...]
    fused_dim: int | None = None  # the dimension that holds the gate projection and then the up projection
    share_of: Lazy | None = None  # what a rank's share was cut from, so that all ranks load in one order

    @property
    def format(self) -> str:
        """The name of the format in which it is stored, such as "BF16" or "Q4_K"."""
        return self.stored_as.name

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in its files."""
        return sum([piece.nbytes for piece in self.pieces])


def from_stored(stored: Stored) -> Lazy:
    """A stored tensor, as it lies in its file."""
    format = stored.format
    if format.kind == "unknown":  # it is never read, so any size of element will do
        axes = _row_major_axes(stored.shape, 1, 1)
    else:
        axes = _row_major_axes(stored.shape, format.block, format.block_bytes)
    origin = (0,) * len(stored.shape)
    piece = Piece((stored,), format, axes, origin)
    return Lazy(stored.shape, format, (piece,))


@functools.lru_cache(maxsize=1024)  # most tensors have the shape of many others
def _row_major_axes(shape: tuple[int, ...], block: int, block_bytes: int) -> tuple[Axis, ...]:
    """The axes of a row-major tensor whose blocks hold `block` values. A dense format has blocks of one."""
    last_dim = len(shape) - 1
    sizes = dict(enumerate(shape))
    innermost_first = []
    if block > 1:
        innermost_first.append(Axis(block, pitch=0, dim=last_dim))
        if shape[last_dim] % block:
            # ComfyUI's blocks may cross rows. The result is contiguous, so one long row overruns into the rest.
            sizes = {last_dim: math.prod(shape)}

    pitch = block_bytes
    for dim, size in reversed(sizes.items()):
        step = block if dim == last_dim else 1
        iterations = size // step
        innermost_first.append(Axis(iterations, pitch, dim, step))
        pitch *= iterations
    return tuple(reversed(innermost_first))


def tensor_error(tensor: Lazy, cause: str) -> CheckpointError:
    """An error that names the tensor's file and stored name. An empty tensor may have neither."""
    if not tensor.pieces:
        return CheckpointError(cause)
    return tensor.pieces[0].error(cause)


def extent_of(piece: Piece, dim: int) -> range:
    """From the first position that the piece fills along `dim` to the last. It may leave gaps between them."""
    first = piece.corner[dim]
    last = first
    for axis in piece.axes:
        if axis.dim == dim and axis.size > 1:
            last += (axis.size - 1) * axis.step
    return range(first, last + 1)


def replace_dim(values: Sequence[int], dim: int, *new: int) -> tuple[int, ...]:
    """A shape or a corner with `new` in place of its entry for `dim`. With nothing new, the entry is dropped."""
    return (*values[:dim], *new, *values[dim + 1 :])


def shift_piece(piece: Piece, dim: int, by: int) -> Piece:
    """The piece, landing `by` places further along `dim`."""
    return piece.move_to(piece.axes, replace_dim(piece.corner, dim, piece.corner[dim] + by))
