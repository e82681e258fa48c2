"""A piece's way from its file to its destination, as integers. Like pieces share one form, which is worked out once."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.formats import DENSE, Format, Span
from gpuload.lazy import LISTED, Axis, Fixup, Piece
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.runtime.devices import DTYPES
from gpuload.storage.store import PAGE

SMALL_BYTES = 256 << 10  # a copy of less costs more in calls than in bandwidth
VECTOR = 16  # kernels are fast at addresses that are multiples of this
_MOST_LOOPS = 4  # a table kernel's run, and the three loops around it
_BITS = {1: DENSE["U8"], 2: DENSE["I16"], 4: DENSE["I32"], 8: DENSE["I64"]}  # to move values of each size unchanged


class Limits(NamedTuple):
    """What a plan is cut to."""

    window: int  # bytes of the file in one window
    gap: int  # as in a store's Tuning
    row_gap: int


class Loop(NamedTuple):
    """Each iteration moves `pitch` bytes in the file, and `stride` bytes in the destination."""

    size: int
    pitch: int
    stride: int


@dataclass(frozen=True, eq=False)
class Decoding:
    """How staged bytes become values. A window's jobs of one decoding share a launch.

    `decoding_of` gives the same object for the same fields, so a lookup costs no more than its address.
    """

    format: Format
    dtype: torch.dtype
    kernel: str  # the module of gpuload_kernels that can do it from a table, or "" if only torch can
    aligned: bool = False  # the kernel's variant with wide stores will do
    fixup: Fixup | None = None


decoding_of = functools.cache(Decoding)
GATHER = decoding_of(DENSE["U8"], torch.uint8, "stack")  # many small copies, as one launch


class Side(NamedTuple):
    """A part of a scaled weight other than its codes. It is whole on the device before they are decoded."""

    matrix_bytes: int
    span: Span | None  # how it follows the side along which the codes are cut, if it does
    entry_bytes: int  # for each index of that span


@dataclass(frozen=True, eq=False)  # found by its address, as a Decoding is
class Matrix:
    """A scaled weight's geometry. Its codes are cut between their stored rows: along N, or for AWQ and GPTQ along K."""

    rows: int
    columns: int
    row_stride: int  # in the destination, in elements
    column_stride: int
    cut_by_rows: bool
    codes: Span  # how their stored rows follow that side
    groups: int  # in a row of scales
    sides: tuple[Side, ...]  # as the format's parts after the codes


class Tile(NamedTuple):
    """Some of a matrix's rows or columns."""

    rows: int
    columns: int
    target: int  # in elements from the matrix's corner
    sides: tuple[range, ...]  # its bytes of each of the matrix's sides


@functools.lru_cache(maxsize=4096)
def tile_of(matrix: Matrix, start: int, count: int) -> Tile:
    """What `count` stored rows of codes, from number `start`, decode to."""
    first = start * matrix.codes.values // matrix.codes.indices
    beyond = (start + count) * matrix.codes.values // matrix.codes.indices
    if not matrix.cut_by_rows:
        beyond = min(beyond, matrix.columns)  # the last word may be part padding
    sides = []
    for side in matrix.sides:
        if side.span:
            sides.append(
                range(side.span.entries(first) * side.entry_bytes, side.span.entries(beyond) * side.entry_bytes)
            )
        else:
            sides.append(range(side.matrix_bytes))
    if matrix.cut_by_rows:
        return Tile(beyond - first, matrix.columns, first * matrix.row_stride, tuple(sides))
    return Tile(matrix.rows, beyond - first, first * matrix.column_stride, tuple(sides))


@dataclass(frozen=True, eq=False)
class Form:
    """A piece is some equal *boxes* in each of its stored tensors. A box is one range of the file, perhaps with gaps.

    A window takes a whole box, or some iterations of its outer loop.
    """

    decoding: Decoding | None  # None if the file's bytes, less the gaps, are the result
    boxes: tuple[tuple[int, int], ...]  # the offset of each in the file and in the destination
    outer: Loop
    granule: int  # it is cut at multiples of this
    nbytes: int  # what one iteration holds, less the gaps
    row_bytes: int  # the bytes between two gaps
    gap: int  # 0 if there are none
    alignment: int  # that its bytes need when staged
    inner: tuple[Loop, ...] = ()  # the other loops, outermost first; the last loop of all is over blocks or values
    step: int = 1  # from one value of a block or a run to the next in the destination, in elements
    matrix: Matrix | None = None
    in_block: tuple[Loop, ...] = ()  # over a block's values; there are several if a conversion reordered them

    @functools.cached_property
    def least_span(self) -> int:
        """The bytes of the file under the smallest cut."""
        return min(self.granule, self.outer.size) * self.outer.pitch

    @functools.cached_property
    def is_small_copy(self) -> bool:
        return self.decoding is None and self.outer.size * self.nbytes < SMALL_BYTES


def _merged(innermost: Loop, outer: Sequence[Loop]) -> list[Loop]:
    """The fewest loops that visit the same places, outermost first."""
    loops = [innermost]
    for loop in reversed(outer):
        inside = loops[0]
        if loop.pitch == inside.size * inside.pitch and loop.stride == inside.size * inside.stride:
            loops[0] = inside._replace(size=loop.size * inside.size)
        else:
            loops.insert(0, loop)
    return loops


def _in_one_range(loops: Sequence[Loop], row_gap: int) -> int:
    """How many of the innermost loops make rows at one pitch, with gaps that are worth reading through."""
    reach = loops[-1].size * loops[-1].pitch
    has_gaps = False
    for count, loop in enumerate(reversed(loops[:-1]), 1):
        if loop.pitch != reach:
            if has_gaps or loop.pitch - reach >= row_gap:
                return count
            has_gaps = True
        reach = loop.size * loop.pitch
    return len(loops)


def _in_one_copy(loops: Sequence[Loop]) -> int:
    """How many of the innermost loops fill the destination back to back. 0 if that would make many small copies."""
    filled = loops[-1].pitch
    for count, loop in enumerate(reversed(loops)):
        if loop.stride != filled:
            return count if filled >= SMALL_BYTES else 0
        filled *= loop.size
    return len(loops)


def _boxes(loops: Sequence[Loop]) -> tuple[tuple[int, int], ...]:
    boxes = [(0, 0)]
    for size, pitch, stride in loops:
        boxes = [(offset + i * pitch, target + i * stride) for offset, target in boxes for i in range(size)]
    return tuple(boxes)


def _rows(loops: Sequence[Loop]) -> tuple[int, int]:
    """The bytes between two gaps, and the size of a gap."""
    row_bytes = loops[-1].pitch
    for loop in reversed(loops):
        if loop.pitch != row_bytes:
            return row_bytes, loop.pitch - row_bytes
        row_bytes *= loop.size
    return row_bytes, 0


def _alignment(format: Format, box_bytes: int) -> int:
    if format.kind == "blocks":
        return 4  # decoders load words
    return VECTOR if box_bytes >= PAGE else format.block_bytes


def _decoding(format: Format, dtype: torch.dtype, aligned: bool) -> Decoding:
    if DTYPES.get(format.name) == dtype:  # only reordered, which is not worth importing Triton for
        bits = _BITS[dtype.itemsize]
        return decoding_of(bits, DTYPES[bits.name], "")
    if dtype not in KERNEL_DTYPES:
        return decoding_of(format, dtype, "")
    if format.kind == "dense":
        return decoding_of(format, dtype, "stack" if DTYPES[format.name] in KERNEL_DTYPES else "")
    return decoding_of(format, dtype, "blocks" if format.kind == "blocks" else "scaled_table", aligned)


@functools.lru_cache(maxsize=4096)
def runs_form(
    axes: tuple[Axis, ...],
    format: Format,
    fixup: Fixup | None,
    dtype: torch.dtype,
    strides: tuple[int, ...],
    aligned: bool,
    limits: Limits,
    uncut: bool,
) -> Form:
    """For dense values or blocks. `aligned` is of the piece's corners, and `uncut` keeps each box in one window."""
    itemsize = dtype.itemsize
    moving = [axis for axis in axes if axis.size > 1 and axis.pitch != LISTED]
    step = 1
    if moving and moving[-1].pitch in (0, format.block_bytes):  # the axis inside a block, or along a dense row
        step = moving[-1].step * strides[moving[-1].dim]
    in_block = tuple(Loop(axis.size, 0, axis.step * strides[axis.dim] * itemsize) for axis in moving if not axis.pitch)
    outer = [Loop(axis.size, axis.pitch, axis.step * strides[axis.dim] * itemsize) for axis in moving if axis.pitch]
    loops = _merged(Loop(1, format.block_bytes, format.block * step * itemsize), outer)

    kept = min(_in_one_range(loops, limits.row_gap), _MOST_LOOPS)
    in_one_copy = _in_one_copy(loops) if DTYPES.get(format.name) == dtype and not fixup else 0
    if in_one_copy:
        kept = min(kept, in_one_copy)
        decoding = None
    elif fixup or len(in_block) > 1:  # no table kernel changes values, or moves them within a block
        decoding = Decoding(format, dtype, "", fixup=fixup)
    else:
        aligned = aligned and step == 1 and all(loop.stride % VECTOR == 0 for loop in loops)
        decoding = _decoding(format, dtype, aligned)
    # A large iteration would leave much of a window empty.
    while kept > 1 and loops[-kept].pitch > limits.window // 4 and not uncut:
        kept -= 1

    first, *inner = box = loops[-kept:]
    nbytes = format.block_bytes * math.prod(loop.size for loop in inner)
    granule = VECTOR if format.kind == "dense" and not inner else 1
    row_bytes, gap = _rows(box)
    return Form(
        decoding=decoding,
        boxes=_boxes(loops[:-kept]),
        outer=first,
        granule=first.size if uncut else granule,
        nbytes=nbytes,
        row_bytes=row_bytes,
        gap=gap,
        alignment=_alignment(format, first.size * nbytes),
        inner=tuple(inner),
        step=step,
        in_block=in_block,
    )


def cut_axis(piece: Piece) -> int:
    """Which axis of a scaled piece follows the stored rows of its codes."""
    assert piece.format.scheme
    return len(piece.axes) - (2 if piece.format.scheme.packing == "rows" else 1)


def group_count(piece: Piece) -> int:
    """How many scales a scaled piece has for each row."""
    assert piece.format.scheme
    block_rows, _ = piece.format.scheme.block
    scale_rows = -(-piece.axes[-2].size // block_rows) if block_rows else 1
    scales = next(t for part, t in zip(piece.format.parts, piece.parts, strict=True) if part.role == "scales")
    return math.prod(scales.shape[len(piece.axes) - 2 :]) // scale_rows


_scaled_forms: dict[object, Form] = {}


def scaled_form(piece: Piece, dtype: torch.dtype, strides: tuple[int, ...], aligned: bool) -> Form:
    """For the codes of a scaled piece. Each matrix is a box, and any gaps in it are read through."""
    (codes,) = piece.parts[0].pieces
    key = (piece.axes, codes.axes, piece.format, *[part.shape for part in piece.parts], dtype, strides, aligned)
    form = _scaled_forms.get(key)
    if form is None:
        if len(_scaled_forms) > 4096:
            _scaled_forms.clear()
        form = _scaled_forms[key] = _scaled_form(piece, codes, dtype, strides, aligned)
    return form


def _scaled_form(piece: Piece, codes: Piece, dtype: torch.dtype, strides: tuple[int, ...], aligned: bool) -> Form:
    leading = len(piece.axes) - 2
    *batch_strides, row_stride, column_stride = (axis.step * strides[axis.dim] for axis in piece.axes)
    batch = [
        Loop(axis.size, axis.pitch, stride * dtype.itemsize)
        for axis, stride in zip(codes.axes[:leading], batch_strides, strict=True)
        if axis.pitch != LISTED
    ]
    stored_rows, *along_a_row = codes.axes[leading:]
    row_bytes = codes.format.block_bytes * math.prod(axis.size for axis in along_a_row)

    cut_by_rows = cut_axis(piece) == leading
    codes_span, *side_spans = (part.rows if cut_by_rows else part.columns for part in piece.format.parts)
    assert codes_span
    sides = []
    for tensor, span in zip(piece.parts[1:], side_spans, strict=True):
        shape = tensor.shape[leading:]
        itemsize = tensor.stored_as.block_bytes
        sides.append(Side(math.prod(shape) * itemsize, span, math.prod(shape[1:]) * itemsize))
    rows, columns = (axis.size for axis in piece.axes[-2:])
    matrix = Matrix(rows, columns, row_stride, column_stride, cut_by_rows, codes_span, group_count(piece), tuple(sides))

    multiples = [columns, row_stride, row_bytes if cut_by_rows else rows, *(loop.stride for loop in batch)]
    aligned = aligned and column_stride == 1 and all(number % VECTOR == 0 for number in multiples)
    values = lazy.granule(piece, cut_axis(piece))
    if not cut_by_rows:  # a cut along K must keep that promise
        values = math.lcm(values, VECTOR)
    return Form(
        decoding=_decoding(piece.format, dtype, aligned),
        boxes=_boxes(batch),
        outer=Loop(stored_rows.size, stored_rows.pitch, 0),
        granule=codes_span.entries(values),
        nbytes=row_bytes,
        row_bytes=row_bytes,
        gap=stored_rows.pitch - row_bytes,
        alignment=VECTOR,
        matrix=matrix,
    )
