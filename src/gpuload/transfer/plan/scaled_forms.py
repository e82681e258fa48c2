"""The form of a scaled piece's codes. Each matrix is a box, and any gaps in it are read through."""

import math

import torch

from gpuload import lazy
from gpuload.formats import Part, Span
from gpuload.lazy import LISTED, Piece
from gpuload.transfer.plan.forms import VECTOR, Form, Loop, boxes_of, decoding_for
from gpuload.transfer.plan.matrices import Matrix, ScalePart, cut_axis, group_count

_MOST_CACHED = 4096
_cache: dict[object, Form] = {}  # `functools` would key on the whole piece, whose files differ from layer to layer


def codes_of(piece: Piece) -> Piece:
    (codes,) = piece.parts[0].pieces
    return codes


def scaled_form(piece: Piece, dtype: torch.dtype, strides: tuple[int, ...], aligned: bool) -> Form:
    """`dtype` and `strides` are the destination's. `aligned` says whether the piece lands at multiples of VECTOR."""
    part_shapes = [part.shape for part in piece.parts]
    key = (piece.axes, codes_of(piece).axes, piece.format, *part_shapes, dtype, strides, aligned)
    form = _cache.get(key)
    if form is None:
        if len(_cache) > _MOST_CACHED:
            _cache.clear()
        form = _new_form(piece, dtype, strides, aligned)
        _cache[key] = form
    return form


def _new_form(piece: Piece, dtype: torch.dtype, strides: tuple[int, ...], aligned: bool) -> Form:
    codes = codes_of(piece)
    matrix = _matrix(piece, strides)
    leading = len(piece.axes) - 2  # the axes that count matrices

    over_matrices = []
    for axis, codes_axis in zip(piece.axes[:leading], codes.axes[:leading], strict=True):
        if codes_axis.pitch != LISTED:
            stride = axis.step * strides[axis.dim] * dtype.itemsize
            over_matrices.append(Loop(codes_axis.size, codes_axis.pitch, stride))
    stored_rows, *along_a_row = codes.axes[leading:]
    row_bytes = codes.format.block_bytes * math.prod(axis.size for axis in along_a_row)

    # The kernel's wide loads and stores need every one of these to be a multiple of VECTOR.
    multiples = [matrix.columns, matrix.row_stride, *(loop.stride for loop in over_matrices)]
    values_in_a_cut = lazy.granule(piece, cut_axis(piece))
    if matrix.cut_by_rows:
        multiples.append(row_bytes)
    else:
        multiples.append(matrix.rows)
        values_in_a_cut = math.lcm(values_in_a_cut, VECTOR)  # and so the columns of each tile too
    stays_aligned = matrix.column_stride == 1 and all(number % VECTOR == 0 for number in multiples)

    return Form(
        decoding=decoding_for(piece.format, dtype, aligned and stays_aligned),
        boxes=boxes_of(over_matrices),
        outer=Loop(stored_rows.size, stored_rows.pitch, stride=0),  # `tile_of` says where an iteration lands
        granule=matrix.codes.entries(values_in_a_cut),
        nbytes=row_bytes,
        row_bytes=row_bytes,
        gap=stored_rows.pitch - row_bytes,
        alignment=VECTOR,
        matrix=matrix,
    )


def _matrix(piece: Piece, strides: tuple[int, ...]) -> Matrix:
    *leading_axes, row_axis, column_axis = piece.axes
    cut_by_rows = cut_axis(piece) == len(leading_axes)

    def along_the_cut(part: Part) -> Span | None:
        return part.rows if cut_by_rows else part.columns

    codes_part, *scale_parts = piece.format.parts
    scales = []
    for part, tensor in zip(scale_parts, piece.parts[1:], strict=True):
        shape = tensor.shape[len(leading_axes) :]
        itemsize = tensor.stored_as.block_bytes
        scales.append(ScalePart(math.prod(shape) * itemsize, along_the_cut(part), math.prod(shape[1:]) * itemsize))

    codes_span = along_the_cut(codes_part)
    assert codes_span
    return Matrix(
        rows=row_axis.size,
        columns=column_axis.size,
        row_stride=row_axis.step * strides[row_axis.dim],
        column_stride=column_axis.step * strides[column_axis.dim],
        cut_by_rows=cut_by_rows,
        codes=codes_span,
        groups=group_count(piece),
        scales=tuple(scales),
    )
