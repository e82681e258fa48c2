"""The stored bytes of a quantized weight as dense tensors, for a weight that stays packed."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from gpuload import lazy
from gpuload.formats import DENSE, SCALED_NVFP4, Format, Part, Scheme, scaled_format
from gpuload.lazy import Axis, Fixup, Lazy, Piece

# How a GGUF's FP8 weight stays packed.
_SCALED_FP8 = scaled_format(
    "FP8",
    Scheme(code="e4m3", bits=8, packing="rows", block=(0, 0)),
    [Part("codes", "weight", "F8_E4M3"), Part("scales", "scale", "F32")],
)


class PackedParts(NamedTuple):
    """What a QuantTensor is made from: dense tensors by name, which are loaded like any others.

    A [4, 64] matrix of Q8_0 has one part, "blocks", of [4, 68] bytes. An AWQ weight has "qweight", "scales" and
    "qzeros", as its file has them.
    """

    format: Format
    parts: dict[str, Lazy]
    shape: tuple[int, ...]  # what the parts decode to
    transposed: bool = False  # the weight is that, with its last two dimensions swapped


def packed_parts(tensor: Lazy) -> PackedParts | None:
    """Return a quantized tensor's parts. None if it is dense, or if its conversion broke up blocks or mixed formats."""
    if not tensor.pieces:
        return None
    first = tensor.pieces[0]
    if first.fixup and first.fixup.kind == "scale":
        return _pack_gguf_scaled(tensor)
    if first.format.kind not in ("blocks", "scaled"):
        return None
    if any(piece.fixup or piece.format != first.format for piece in tensor.pieces):
        return None

    pack = _pack_scaled if first.parts else _pack_blocks
    lands_as_stored = first.axes[-1].dim == len(tensor.shape) - 1
    if lands_as_stored:
        return pack(tensor)
    as_stored = lazy.transpose(tensor)
    found = pack(as_stored)
    if found is None or found.shape != as_stored.shape:
        return None
    return found._replace(transposed=True)


# GGUF's block types.


def _pack_blocks(tensor: Lazy) -> PackedParts | None:
    """View [..., K] values in blocks as one part of [..., bytes of K values]."""
    format = tensor.pieces[0].format
    *leading, columns = tensor.shape
    if columns % format.block or not all(_has_whole_blocks(piece) for piece in tensor.pieces):
        return None
    pieces = tuple(_as_bytes(piece) for piece in tensor.pieces)
    blocks = Lazy((*leading, _bytes_of(columns, format)), DENSE["U8"], pieces)
    return PackedParts(format, {"blocks": blocks}, tensor.shape)


def _bytes_of(values: int, format: Format) -> int:
    return values // format.block * format.block_bytes


def _has_whole_blocks(piece: Piece) -> bool:
    """Whether each block lands unbroken in a row, at a multiple of its size."""
    block = piece.format.block
    last_dim = len(piece.corner) - 1
    *outer_axes, block_axis = piece.axes
    if block_axis != Axis(size=block, pitch=0, dim=last_dim) or piece.corner[last_dim] % block:
        return False
    return all(axis.step % block == 0 for axis in outer_axes if axis.dim == last_dim and axis.size > 1)


def _as_bytes(piece: Piece) -> Piece:
    """View a piece of whole blocks as bytes, with its last dimension counted in them."""
    format = piece.format
    *leading, column = piece.corner
    last_dim = len(leading)
    axes = []
    for axis in piece.axes[:-1]:
        if axis.dim == last_dim:
            step = max(_bytes_of(axis.step, format), 1)  # an axis of size 1 may have a step of less than a block
            axis = axis._replace(step=step)
        axes.append(axis)
    axes.append(Axis(size=format.block_bytes, pitch=1, dim=last_dim))
    return piece._replace(format=DENSE["U8"], axes=tuple(axes), corner=(*leading, _bytes_of(column, format)))


# GGUF's FP8 and NVFP4 weights, whose `.scale` is a fix-up of each piece.


def _pack_gguf_scaled(tensor: Lazy) -> PackedParts | None:
    """View the weight as codes [..., rows, bytes], and a scale [..., 1] for each matrix."""
    stored_as = tensor.pieces[0].format
    if len(tensor.shape) < 2 or any(piece.format != stored_as or not piece.fixup for piece in tensor.pieces):
        return None
    if stored_as.name == "FP8":
        return _attach_matrix_scales(tensor, _SCALED_FP8, _drop_fixups(tensor, DENSE["F8_E4M3"]))
    if stored_as.name != "NVFP4":
        return None
    unscaled = _pack_blocks(_drop_fixups(tensor, stored_as))
    if unscaled is None:
        return None
    return _attach_matrix_scales(tensor, SCALED_NVFP4, unscaled.parts["blocks"])


def _drop_fixups(tensor: Lazy, format: Format) -> Lazy:
    pieces = tuple(piece._replace(format=format, fixup=None) for piece in tensor.pieces)
    return Lazy(tensor.shape, format, pieces)


def _attach_matrix_scales(tensor: Lazy, format: Format, codes: Lazy) -> PackedParts | None:
    *batch, rows, columns = tensor.shape
    scales = _scale_of_each_matrix(tensor, rows)
    if scales is None and rows % 2 == 0:  # fused gate and up are two matrices, since each has its own scale
        batch.append(2)
        rows //= 2
        scales = _scale_of_each_matrix(tensor, rows)
    if scales is None:
        return None
    codes_part, scales_part = format.parts
    parts = {
        codes_part.name: lazy.reshape(codes, [*batch, rows, codes.shape[-1]]),
        scales_part.name: lazy.reshape(scales, [*batch, 1]),
    }
    return PackedParts(format, parts, (*batch, rows, columns))


def _scale_of_each_matrix(tensor: Lazy, rows: int) -> Lazy | None:
    """Stack one scale for each `rows` rows of the tensor. None if any such matrix would have two scales."""
    if not rows:
        return None
    row_dim = len(tensor.shape) - 2
    fixups: dict[tuple[int, ...], Fixup | None] = {}  # by the index of the matrix
    for piece in tensor.pieces:
        batch_ranges = [lazy.extent_of(piece, dim) for dim in range(row_dim)]
        own_rows = lazy.extent_of(piece, row_dim)
        matrices_down = range(own_rows[0] // rows, own_rows[-1] // rows + 1)
        for matrix in itertools.product(*batch_ranges, matrices_down):
            if fixups.setdefault(matrix, piece.fixup) != piece.fixup:
                return None
    in_order = [fixups[matrix] for matrix in sorted(fixups)]
    return lazy.stack([fixup.source for fixup in in_order if fixup and fixup.source])


# Quantized safetensors, whose pieces have parts already.


def _pack_scaled(tensor: Lazy) -> PackedParts | None:
    """Collect the parts of a scaled matrix, or of a batch of scaled matrices that are alike."""
    rank = len(tensor.shape)
    if rank > 3:  # no model stacks stacks of matrices
        return None
    first = tensor.pieces[0]
    is_one_matrix = rank == 2 and len(tensor.pieces) == 1 and [axis.dim for axis in first.axes] == [0, 1]
    if is_one_matrix:
        names = [part.name for part in first.format.parts]
        return PackedParts(first.format, dict(zip(names, first.parts, strict=True)), tensor.shape)
    return _pack_matrices(tensor)


def _pack_matrices(tensor: Lazy) -> PackedParts | None:
    """Collect the parts of a weight [N, K] or [E, N, K] that is joined from several stored matrices.

    Fused gate and up are two sections of the rows. Each keeps its own scales and group index, so the parts get a
    dimension for the sections, and decode to [E, 2, N / 2, K].
    """
    first = tensor.pieces[0]
    rank = len(tensor.shape)
    *batch, rows, columns = tensor.shape
    section_rows = first.axes[-2].size

    sections: dict[int, list[Piece]] = defaultdict(list)  # by their first row
    for piece in sorted(tensor.pieces, key=lambda piece: piece.corner):
        if not _lands_unchanged(piece, rank, section_rows, columns) or _part_shapes(piece) != _part_shapes(first):
            return None
        sections[piece.corner[-2]].append(piece)
    if len(sections) * section_rows != rows:
        return None

    parts = {}
    for number, part in enumerate(first.format.parts):
        by_section = [_join_part(pieces, number) for pieces in sections.values()]
        joined = by_section[0] if len(sections) == 1 else lazy.stack(by_section, 1)
        parts[part.name] = joined if batch else lazy.unbind(joined)[0]
    if len(sections) > 1:
        batch.append(len(sections))
    return PackedParts(first.format, parts, (*batch, section_rows, columns))


def _lands_unchanged(piece: Piece, rank: int, rows: int, columns: int) -> bool:
    """Whether the piece's matrices are [rows, columns], and land as they are, one after another."""
    *batch_axes, row_axis, column_axis = piece.axes
    if row_axis != Axis(size=rows, pitch=0, dim=rank - 2) or column_axis != Axis(size=columns, pitch=0, dim=rank - 1):
        return False
    moving = [axis for axis in batch_axes if axis.size > 1]
    if not moving:
        return True
    return rank == 3 and len(moving) == 1 and moving[0].dim == 0 and moving[0].step == 1


def _part_shapes(piece: Piece) -> list[tuple[int, ...]]:
    """Return the shape that each part has for one of the piece's matrices."""
    batch_dims = len(piece.axes) - 2
    return [part.shape[batch_dims:] for part in piece.parts]


def _join_part(pieces: list[Piece], number: int) -> Lazy:
    """Join one part of all these pieces, with exactly one leading dimension, which counts their matrices."""
    batches = []
    for piece in pieces:
        part = piece.parts[number]
        batch_dims = len(piece.axes) - 2
        if batch_dims == 0:
            part = lazy.stack([part])
        for _ in range(batch_dims - 1):
            part = lazy.flatten(part, 0)
        batches.append(part)
    return lazy.cat(batches, 0)
