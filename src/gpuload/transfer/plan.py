"""Bind pieces to their destinations, and gather them into chunks that one read can stage."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.lazy import Piece
from gpuload.quant.decode import KERNEL_DTYPES
from gpuload.transfer.settings import PAGE

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, str(format.dtype)) for name, format in DENSE.items()}

Task = tuple[Piece, torch.Tensor]  # a piece, and the whole tensor that it is part of


class Item(NamedTuple):
    at: int  # in the chunk's staged bytes
    nbytes: int
    piece: Piece
    out: torch.Tensor  # shaped like the piece's axes
    verbatim: bool  # the file's bytes are the destination's


class Chunk(NamedTuple):
    """Runs of one file, staged back to back: one run of many pieces, or many runs of one column slice."""

    offsets: Sequence[int]
    run: int
    items: list[Item]


def destination(piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
    strides, start = tensor.stride(), tensor.storage_offset()
    for index, stride in zip(piece.corner, strides, strict=True):
        start += index * stride
    return tensor.as_strided([a.size for a in piece.axes], [a.step * strides[a.dim] for a in piece.axes], start)


def decodes_in_place(piece: Piece, out: torch.Tensor) -> bool:
    return out.dtype in KERNEL_DTYPES and not piece.minus_one and out.is_contiguous()


def _runs(piece: Piece) -> tuple[list[int], int]:
    run, offsets = piece.format.block_bytes, [piece.offset]
    for size, pitch, _, _ in reversed(piece.axes):
        if size == 1 or pitch == 0:
            continue
        if pitch == run and len(offsets) == 1:
            run *= size
        else:
            offsets = [turn * pitch + offset for turn in range(size) for offset in offsets]
    return offsets, run


def _bounded(piece: Piece, tensor: torch.Tensor, capacity: int) -> Iterable[tuple[Piece, torch.Tensor]]:
    out, format = destination(piece, tensor), piece.format
    most = capacity // format.block_bytes * format.block
    slot = out
    if not out.is_contiguous() and tensor.dim() > 2 and piece.axes[0].dim == 0 and out[0].is_contiguous():
        slot, most = out[0], min(most, out[0].numel())  # fused experts: each is contiguous, though they are not
    if not format.dtype and not decodes_in_place(piece, slot):
        most = min(most, capacity // 4)  # it passes through a scratch tensor, float32 at the widest
    if out.numel() <= most:
        return [(piece, out)] if out.numel() else []
    return ((part, destination(part, tensor)) for part in lazy.split(piece, most))


def chunks(tasks: list[Task], capacity: int) -> Iterator[Chunk]:
    """In file order. Neighbours share a chunk if no page lies between them and they stay aligned in it."""
    items: list[Item] = []
    start = length = 0
    for whole, tensor in sorted(tasks, key=lambda task: (task[0].file.path, task[0].offset)):
        for piece, out in _bounded(whole, tensor, capacity):
            offsets, run = _runs(piece)
            verbatim = DTYPES.get(piece.format) == out.dtype and not piece.minus_one and out.is_contiguous()
            if len(offsets) > 1:
                yield Chunk(offsets, run, [Item(0, run * len(offsets), piece, out, verbatim)])
                continue
            at = piece.offset - start
            if items and not (
                piece.file is items[0].piece.file
                and 0 <= at - length < PAGE
                and at + run <= capacity
                and at % (piece.format.block_bytes if piece.format.dtype else 4) == 0
                and out.device == items[0].out.device
            ):
                yield Chunk([start], length, items)
                items = []
            if not items:
                start, at = piece.offset, 0
            items.append(Item(at, run, piece, out, verbatim))
            length = at + run
    if items:
        yield Chunk([start], length, items)
