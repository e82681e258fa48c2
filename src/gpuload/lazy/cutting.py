"""Slicing a lazy tensor, by cutting its pieces. A cut never falls inside a quantized block."""

import math
from collections.abc import Iterator, Sequence

from gpuload.errors import CheckpointError
from gpuload.formats import Span, mixed_format
from gpuload.lazy.pieces import LISTED, Lazy, Piece, extent_of, replace_dim, shift_piece


def narrow(tensor: Lazy, dim: int, start: int, stop: int) -> Lazy:
    """`tensor[..., start:stop]` along `dim`."""
    require_whole_rows(tensor)
    pieces: list[Piece] = []
    if start < stop:
        for piece in tensor.pieces:
            for box in _boxes_within(piece, dim, start, stop):
                pieces.append(shift_piece(box, dim, -start))

    format = tensor.stored_as
    if format.kind == "mixed" and len({piece.format.name for piece in pieces}) == 1:
        format = mixed_format({piece.format for piece in pieces})  # only one of its formats is left
    return Lazy(replace_dim(tensor.shape, dim, stop - start), format, tuple(pieces))


def require_whole_rows(tensor: Lazy) -> None:
    """Refuse a tensor whose blocks cross rows: it can only be decoded whole, into contiguous memory."""
    for piece in tensor.pieces:
        if piece.format.kind == "blocks" and piece.stored[0].shape[-1] % piece.format.block:
            raise piece.error(f"its {piece.format} blocks cross rows, so it cannot be cut or reordered; load it whole")


def _boxes_within(piece: Piece, dim: int, start: int, stop: int) -> Iterator[Piece]:
    """The boxes of the piece that land from `start` to `stop` along `dim`.

    Several axes may move along one dimension, as heads and the rows of a head do. Of the axis with the longest step,
    the iterations that lie wholly inside the bounds make one box. The bounds may also fall within the iteration on
    either side of that box, and those two are cut further along their inner axes.
    """
    extent = extent_of(piece, dim)
    if extent.stop <= start or stop <= extent.start:
        return
    if start <= extent.start and extent.stop <= stop:
        yield piece
        return

    index = _coarsest_axis(piece, dim)
    axis = piece.axes[index]
    width = len(extent) - (axis.size - 1) * axis.step  # the extent of one iteration

    # Iteration i lands on `width` places from `extent.start + i * axis.step`.
    first_inside = max(0, (start - extent.start + axis.step - 1) // axis.step)
    last_inside = min(axis.size - 1, (stop - width - extent.start) // axis.step)
    if first_inside <= last_inside:
        yield cut(piece, index, first_inside, last_inside + 1)

    for iteration in {first_inside - 1, last_inside + 1}:  # a set, since both bounds may fall in one iteration
        lands_at = extent.start + iteration * axis.step
        overlaps = start < lands_at + width and lands_at < stop
        if overlaps and 0 <= iteration < axis.size:
            yield from _boxes_within(cut(piece, index, iteration, iteration + 1), dim, start, stop)


def _coarsest_axis(piece: Piece, dim: int) -> int:
    """The index of the axis that takes the longest steps along `dim`."""
    moving = [index for index, axis in enumerate(piece.axes) if axis.dim == dim and axis.size > 1]
    return max(moving, key=lambda index: piece.axes[index].step)


def cut(piece: Piece, index: int, start: int, stop: int) -> Piece:
    """Keep iterations `start` to `stop` of `piece.axes[index]`. They land where they did before."""
    axis = piece.axes[index]
    unit = granule(piece, index)
    stop_is_aligned = stop % unit == 0 or stop == axis.size  # a scaled weight's last group may be short
    if start % unit or not stop_is_aligned:
        raise piece.error(
            f"a cut along dimension {axis.dim} falls inside a {piece.format} block of {unit} values; "
            "cut on whole blocks, or along another dimension"
        )

    axes = list(piece.axes)
    axes[index] = axis._replace(size=stop - start)
    corner = replace_dim(piece.corner, axis.dim, piece.corner[axis.dim] + start * axis.step)
    parts = _cut_parts(piece, index, start, stop) if piece.parts else ()
    kept = piece._replace(axes=tuple(axes), corner=corner, parts=parts)
    if axis.pitch == LISTED:
        return kept._replace(stored=piece.stored[start:stop])
    return kept._replace(offset=piece.offset + start * axis.pitch)


def granule(piece: Piece, index: int) -> int:
    """The number of iterations of `piece.axes[index]` that cannot be parted. Cuts fall on its multiples."""
    if piece.parts:
        return math.lcm(*(span.values for span in _part_spans(piece, index) if span))
    axis = piece.axes[index]
    is_inside_a_block = axis.pitch == 0
    return axis.size if is_inside_a_block else 1


def _cut_parts(piece: Piece, index: int, start: int, stop: int) -> tuple[Lazy, ...]:
    """The codes, scales and other parts that serve iterations `start` to `stop` of a scaled piece's axis."""
    parts = []
    for part, span in zip(piece.parts, _part_spans(piece, index), strict=True):
        if span is None:
            parts.append(part)
        else:
            parts.append(narrow(part, span.dim, span.entries(start), span.entries(stop)))
    return tuple(parts)


def _part_spans(piece: Piece, index: int) -> list[Span | None]:
    """How each part of a scaled piece follows `piece.axes[index]`. None for a part that is the same all along it."""
    matrix_axes = len(piece.axes) - 2  # they come before the rows and the columns
    if index < matrix_axes:
        return [Span(index)] * len(piece.parts)

    spans = []
    for part in piece.format.parts:
        span = part.rows if index == matrix_axes else part.columns
        if span is not None:
            span = span._replace(dim=span.dim + matrix_axes)
        spans.append(span)
    return spans


def least_cut(tensor: Lazy, dim: int = 0) -> int:
    """The number at whose multiples a dimension can be cut. It is the whole length if the blocks cross rows."""
    unit = 1
    for piece in tensor.pieces:
        for index, axis in enumerate(piece.axes):
            if axis.dim == dim and granule(piece, index) > 1:
                unit = math.lcm(unit, granule(piece, index) * axis.step)
    try:
        narrow(tensor, dim, 0, min(unit, tensor.shape[dim]))
    except CheckpointError:
        return tensor.shape[dim]
    return unit


def slabs(tensors: Sequence[Lazy], most_values: int, dim: int = 0) -> Iterator[Sequence[Lazy]]:
    """Tensors of one shape, cut in the same places and in order. A slab is larger only if it cannot be cut."""
    shape = tensors[0].shape
    if math.prod(shape) <= most_values or dim == len(shape) - 1:
        yield tensors
        return
    unit = math.lcm(*(least_cut(tensor, dim) for tensor in tensors))
    step = unit * max(most_values // (unit * math.prod(shape[dim + 1 :])), 1)
    for start in range(0, shape[dim], step):
        stop = min(start + step, shape[dim])
        parts = tensors if step >= shape[dim] else [narrow(tensor, dim, start, stop) for tensor in tensors]
        yield from slabs(parts, most_values, dim + 1)
