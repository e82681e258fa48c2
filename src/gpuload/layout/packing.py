"""The stored bytes of a quantized weight as dense tensors, for a weight that stays packed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuload import lazy
from gpuload.formats import DENSE, Format
from gpuload.lazy import Axis, LazyTensor, Piece


class Packed(NamedTuple):
    format: Format
    parts: dict[str, LazyTensor]
    shape: tuple[int, ...]  # what the parts decode to
    transposed: bool  # the weight is that, with its last two dimensions swapped


def packed(tensor: LazyTensor) -> Packed | None:
    """None if the tensor is dense, or if its conversion broke up blocks or mixed formats."""
    pieces = tensor.pieces
    if not pieces or any(p.format.dtype or p.minus_one or p.format != pieces[0].format for p in pieces):
        return None
    transposed = pieces[0].axes[-1].dim != len(tensor.shape) - 1
    upright = lazy.transpose(tensor) if transposed else tensor
    found = _scaled(upright) if pieces[0].parts else _blocks(upright)
    if found is None or (transposed and found[1] != upright.shape):
        return None
    return Packed(pieces[0].format, *found, transposed)


def _blocks(tensor: LazyTensor) -> tuple[dict[str, LazyTensor], tuple[int, ...]] | None:
    format, last = tensor.pieces[0].format, len(tensor.shape) - 1

    def in_bytes(values: int) -> int:
        return values // format.block * format.block_bytes

    pieces = []
    for piece in tensor.pieces:
        *outer, inside = piece.axes
        along_rows = [axis.step for axis in piece.axes if axis.dim == last]
        if along_rows != [format.block, 1] or inside.dim != last or tensor.shape[last] % format.block:
            return None
        axes = [axis._replace(step=format.block_bytes) if axis.dim == last else axis for axis in outer]
        corner = (*piece.corner[:-1], in_bytes(piece.corner[-1]))
        pieces.append(piece._replace(format=DENSE["U8"]).moved([*axes, Axis(format.block_bytes, 1, last)], corner))
    shape = (*tensor.shape[:-1], in_bytes(tensor.shape[-1]))
    return {"blocks": LazyTensor(shape, DENSE["U8"], tuple(pieces))}, tensor.shape


def kinship(piece: Piece) -> object:
    """Scaled pieces with equal results can have their parts stacked."""
    parts = [(part.name, part.tensor.shape, part.tensor.format) for part in piece.parts]
    return piece.format.scheme, parts, [axis.size for axis in piece.axes]


def stacked_parts(pieces: Sequence[Piece], batch: Sequence[int]) -> dict[str, LazyTensor]:
    parts = {}
    for index, part in enumerate(pieces[0].parts):
        tensors = [piece.parts[index].tensor for piece in pieces]
        for size in reversed(batch):
            tensors = [lazy.stack(tensors[i : i + size]) for i in range(0, len(tensors), size)]
        parts[part.name] = tensors[0]
    return parts


def _scaled(tensor: LazyTensor) -> tuple[dict[str, LazyTensor], tuple[int, ...]] | None:
    """A batch of like matrices. Fused gate and up are two of them, so each keeps its own scales and group index."""
    pieces, last = sorted(tensor.pieces, key=lambda piece: piece.corner), len(tensor.shape) - 1
    rows, columns = (axis.size for axis in pieces[0].axes)
    upright = (Axis(rows, 0, last - 1), Axis(columns, 0, last))
    if columns != tensor.shape[-1] or any(p.axes != upright or kinship(p) != kinship(pieces[0]) for p in pieces):
        return None
    batch = tensor.shape[:-2] + ((tensor.shape[-2] // rows,) if rows != tensor.shape[-2] else ())
    return (stacked_parts(pieces, batch), (*batch, rows, columns)) if math.prod(batch) == len(pieces) else None
