"""The stored bytes of a quantized weight as dense tensors, for a weight that stays packed."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from gpuload import lazy
from gpuload.formats import DENSE, SCALED_NVFP4, Format, Part, Scheme, scaled_format
from gpuload.lazy import Axis, Fixup, LazyTensor, Piece

_SCALED_FP8 = scaled_format(
    "FP8", Scheme("e4m3", 8, "rows", (0, 0)), [Part("codes", "weight", "F8_E4M3"), Part("scales", "scale", "F32")]
)


class Packed(NamedTuple):
    format: Format
    parts: dict[str, LazyTensor]
    shape: tuple[int, ...]  # what the parts decode to
    transposed: bool = False  # the weight is that, with its last two dimensions swapped


def packed(tensor: LazyTensor) -> Packed | None:
    """None if the tensor is dense, or if its conversion broke up blocks or mixed formats."""
    if not tensor.pieces:
        return None
    first = tensor.pieces[0]
    if first.fixup and first.fixup.kind == "scale":
        return _with_scales(tensor)
    if first.format.kind not in ("blocks", "scaled"):
        return None
    if any(piece.fixup or piece.format != first.format for piece in tensor.pieces):
        return None
    pack = _scaled if first.parts else _blocks
    if first.axes[-1].dim == len(tensor.shape) - 1:
        return pack(tensor)
    upright = lazy.transpose(tensor)
    found = pack(upright)
    if found is None or found.shape != upright.shape:
        return None
    return found._replace(transposed=True)


def _with_scales(tensor: LazyTensor) -> Packed | None:
    """GGUF's FP8 and NVFP4 weights. Fused gate and up are two matrices, since each has its own scale."""
    first = tensor.pieces[0]
    if len(tensor.shape) < 2 or any(piece.format != first.format or not piece.fixup for piece in tensor.pieces):
        return None
    codes: LazyTensor | None = None
    if first.format.name == "NVFP4":
        format = SCALED_NVFP4
        codes = blocks.parts["blocks"] if (blocks := _blocks(_unscaled(tensor, first.format))) else None
    elif first.format.name == "FP8":
        format = _SCALED_FP8
        codes = _unscaled(tensor, DENSE["F8_E4M3"])
    if codes is None:
        return None

    *batch, rows, columns = tensor.shape
    for *matrices, height in (*batch, rows), (*batch, 2, rows // 2):
        if height and rows % height == 0 and (scales := _scale_of_each_matrix(tensor, height)):
            parts = lazy.reshape(codes, [*matrices, height, codes.shape[-1]]), lazy.reshape(scales, [*matrices, 1])
            named = {part.name: values for part, values in zip(format.parts, parts, strict=True)}
            return Packed(format, named, (*matrices, height, columns))
    return None


def _unscaled(tensor: LazyTensor, format: Format) -> LazyTensor:
    return LazyTensor(tensor.shape, format, tuple(piece._replace(format=format, fixup=None) for piece in tensor.pieces))


def _scale_of_each_matrix(tensor: LazyTensor, rows: int) -> LazyTensor | None:
    """Seeing it as matrices of so many rows. None if one of them would have two scales."""
    fixups: dict[tuple[int, ...], Fixup | None] = {}
    for piece in tensor.pieces:
        *leading, own_rows = (lazy.extent_of(piece, dim) for dim in range(len(tensor.shape) - 1))
        for matrix in itertools.product(*leading, range(own_rows[0] // rows, own_rows[-1] // rows + 1)):
            if fixups.setdefault(matrix, piece.fixup) != piece.fixup:
                return None
    return lazy.stack([fixup.source for _, fixup in sorted(fixups.items()) if fixup and fixup.source])


def _blocks(tensor: LazyTensor) -> Packed | None:
    format = tensor.pieces[0].format
    last = len(tensor.shape) - 1

    def in_bytes(values: int) -> int:
        return values // format.block * format.block_bytes

    pieces = []
    for piece in tensor.pieces:
        *outer, inside = piece.axes
        along_rows = [axis.step for axis in outer if axis.dim == last and axis.size > 1]
        places = [*along_rows, piece.corner[last], tensor.shape[last]]
        if inside != Axis(format.block, 0, last) or any(place % format.block for place in places):
            return None
        axes = [axis._replace(step=in_bytes(axis.step) or 1) if axis.dim == last else axis for axis in outer]
        axes.append(Axis(format.block_bytes, 1, last))
        corner = (*piece.corner[:-1], in_bytes(piece.corner[-1]))
        pieces.append(piece._replace(format=DENSE["U8"], axes=tuple(axes), corner=corner))
    shape = (*tensor.shape[:-1], in_bytes(tensor.shape[-1]))
    return Packed(format, {"blocks": LazyTensor(shape, DENSE["U8"], tuple(pieces))}, tensor.shape)


def _scaled(tensor: LazyTensor) -> Packed | None:
    """A batch of like matrices. Fused gate and up are two of them, so each keeps its own scales and group index."""
    first = tensor.pieces[0]
    names = [part.name for part in first.format.parts]
    rank = len(tensor.shape)
    if rank > 3:
        return _stacked([_scaled(row) for row in lazy.unbind(tensor)])
    if rank == 2 and len(tensor.pieces) == 1 and [axis.dim for axis in first.axes] == [0, 1]:  # a plain matrix
        return Packed(first.format, dict(zip(names, first.parts, strict=True)), tensor.shape)

    rows = first.axes[-2].size
    columns = tensor.shape[-1]
    halves: dict[int, list[Piece]] = defaultdict(list)  # by their first row
    for piece in sorted(tensor.pieces, key=lambda piece: piece.corner):
        if not _is_upright(piece, rank, rows, columns) or _part_shapes(piece) != _part_shapes(first):
            return None
        halves[piece.corner[-2]].append(piece)
    if len(halves) * rows != tensor.shape[-2]:
        return None

    parts = {}
    for number, name in enumerate(names):
        batches = [lazy.cat([_by_matrix(piece, number) for piece in half], 0) for half in halves.values()]
        part = batches[0] if len(halves) == 1 else lazy.stack(batches, 1)
        parts[name] = part if rank == 3 else lazy.unbind(part)[0]
    batch = tensor.shape[:-2] if len(halves) == 1 else (*tensor.shape[:-2], len(halves))
    return Packed(first.format, parts, (*batch, rows, columns))


def _stacked(rows: list[Packed | None]) -> Packed | None:
    found = [row for row in rows if row is not None]
    if len(found) < len(rows) or len({row.shape for row in found}) > 1:
        return None
    parts = {name: lazy.stack([row.parts[name] for row in found]) for name in found[0].parts}
    return Packed(found[0].format, parts, (len(found), *found[0].shape))


def _is_upright(piece: Piece, rank: int, rows: int, columns: int) -> bool:
    """Whether its matrices have this size, and land unchanged one after another."""
    counting = [(axis.dim, axis.step) for axis in piece.axes[:-2] if axis.size > 1]
    if counting and (rank != 3 or counting != [(0, 1)]):
        return False
    return piece.axes[-2:] == (Axis(rows, 0, rank - 2), Axis(columns, 0, rank - 1))


def _part_shapes(piece: Piece) -> list[tuple[int, ...]]:
    return [part.shape[len(piece.axes) - 2 :] for part in piece.parts]


def _by_matrix(piece: Piece, number: int) -> LazyTensor:
    """One of a scaled piece's parts, with exactly one leading dimension that counts matrices."""
    part = piece.parts[number]
    leading = len(piece.axes) - 2
    if not leading:
        return lazy.stack([part])
    for _ in range(leading - 1):
        part = lazy.flatten(part, 0)
    return part
