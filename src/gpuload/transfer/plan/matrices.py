"""The geometry of a scaled weight: which outputs, and which of its scales, belong to some of its codes."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from gpuload.formats import Span
from gpuload.lazy import Piece
from gpuload.runtime.limits import ceil_div


class ScalePart(NamedTuple):
    """A weight's scales, zero points or the like. Each is whole on the device before the codes are decoded."""

    matrix_bytes: int  # its size for one matrix
    span: Span | None  # how it follows the dimension along which the codes are cut, if it does
    entry_bytes: int  # for each entry of that span


@dataclass(frozen=True, eq=False)  # compared by identity, which keeps `tile_of` cheap
class Matrix:
    """One scaled matrix, [rows, columns].

    Its codes are cut between their stored rows. Those follow the matrix's rows, or for AWQ and GPTQ its columns.
    """

    rows: int
    columns: int
    row_stride: int  # in the destination, in elements
    column_stride: int
    cut_by_rows: bool
    codes: Span  # how their stored rows follow the dimension that is cut
    groups: int  # the scales in a row
    scales: tuple[ScalePart, ...]  # one for each of the format's parts after the codes


class MatrixTile(NamedTuple):
    """Some of a matrix's rows or columns."""

    rows: int
    columns: int
    corner: int  # in elements from the matrix's own, in the destination
    scales: tuple[range, ...]  # its bytes of each of the matrix's scales


@functools.lru_cache(maxsize=4096)
def tile_of(matrix: Matrix, start: int, count: int) -> MatrixTile:
    """What `count` stored rows of codes, from number `start`, decode to."""
    first = start * matrix.codes.values // matrix.codes.indices
    stop = (start + count) * matrix.codes.values // matrix.codes.indices
    if not matrix.cut_by_rows:
        stop = min(stop, matrix.columns)  # the last word may be part padding
    scales = tuple(_bytes_of(part, first, stop) for part in matrix.scales)
    if matrix.cut_by_rows:
        return MatrixTile(stop - first, matrix.columns, first * matrix.row_stride, scales)
    return MatrixTile(matrix.rows, stop - first, first * matrix.column_stride, scales)


def _bytes_of(part: ScalePart, first: int, stop: int) -> range:
    """The bytes of a part that serve these rows or columns."""
    if part.span is None:
        return range(part.matrix_bytes)
    return range(part.span.entries(first) * part.entry_bytes, part.span.entries(stop) * part.entry_bytes)


def cut_axis(piece: Piece) -> int:
    """Which axis of a scaled piece follows the stored rows of its codes."""
    assert piece.format.scheme
    column_axis = len(piece.axes) - 1
    row_axis = column_axis - 1
    return row_axis if piece.format.scheme.packing == "rows" else column_axis


def group_count(piece: Piece) -> int:
    """How many scales a scaled piece has in each row."""
    assert piece.format.scheme
    *leading_axes, row_axis, _ = piece.axes
    block_rows, _ = piece.format.scheme.block
    scale_rows = ceil_div(row_axis.size, block_rows) if block_rows else 1
    roles = [part.role for part in piece.format.parts]
    scales = piece.parts[roles.index("scales")]
    return math.prod(scales.shape[len(leading_axes) :]) // scale_rows
