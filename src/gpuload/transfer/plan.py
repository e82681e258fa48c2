"""Bind pieces to their destinations, and gather them into chunks that one read can stage."""

import functools
import math
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.formats import DENSE, Format
from gpuload.lazy import Axis, Piece
from gpuload.quant.decode import KERNEL_DTYPES
from gpuload.transfer.settings import PAGE

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, str(format.dtype)) for name, format in DENSE.items()}


class Destination:
    """A tensor to fill. Its facts are read once, as a call into torch for each of 19,000 pieces adds up."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.strides, self.dtype, self.device = tensor, tensor.stride(), tensor.dtype, tensor.device
        self.address, self.first = tensor.data_ptr(), int(tensor.storage_offset())

    def start(self, piece: Piece) -> int:
        start: int = sum(map(mul, piece.corner, self.strides))
        return start

    def view(self, piece: Piece) -> torch.Tensor:
        """Where the piece lands, shaped like its axes."""
        sizes, strides = [a.size for a in piece.axes], [a.step * self.strides[a.dim] for a in piece.axes]
        return self.tensor.as_strided(sizes, strides, self.first + self.start(piece))


Task = tuple[Piece, Destination]


class Item(NamedTuple):
    at: int  # in the chunk's staged bytes
    nbytes: int
    piece: Piece
    target: Destination
    in_place: bool  # a kernel can write the result where it belongs
    verbatim: bool  # the file's bytes are the result


class Chunk(NamedTuple):
    """Runs of one file, staged back to back: one run of many pieces, or many runs of one column slice."""

    offsets: Sequence[int]
    run: int
    items: list[Item]


class _Form(NamedTuple):
    """What follows from a piece's axes and its destination's strides, and so is the same for all like pieces."""

    elements: int
    most: int  # elements in one chunk
    run: int  # contiguous bytes in the file
    repeats: tuple[Axis, ...]  # of that run, innermost first
    in_place: bool
    verbatim: bool


def _contiguous(axes: Sequence[Axis], strides: Sequence[int]) -> bool:
    inner = [math.prod(axis.size for axis in axes[i + 1 :]) for i in range(len(axes))]
    return all(a.size == 1 or a.step * strides[a.dim] == size for a, size in zip(axes, inner, strict=True))


@functools.lru_cache(maxsize=4096)
def _form(
    axes: tuple[Axis, ...], format: Format, minus_one: bool, strides: tuple[int, ...], dtype: torch.dtype, capacity: int
) -> _Form:
    elements, most = math.prod(axis.size for axis in axes), capacity // format.block_bytes * format.block
    contiguous, plain = _contiguous(axes, strides), dtype in KERNEL_DTYPES and not minus_one
    # Fused experts are each contiguous, though not all together.
    by_expert = elements and not contiguous and len(strides) > 2 and axes[0].dim == 0 and _contiguous(axes[1:], strides)
    if by_expert:
        most = min(most, elements // axes[0].size)
    if not format.dtype and not (plain and (contiguous or by_expert)):
        most = min(most, capacity // 4)  # it passes through a scratch tensor, float32 at the widest

    run, repeats = format.block_bytes, [axis for axis in reversed(axes) if axis.size > 1 and axis.pitch]
    while repeats and repeats[0].pitch == run:
        run *= repeats.pop(0).size
    verbatim = contiguous and DTYPES.get(format) == dtype and not minus_one
    return _Form(elements, max(most, format.block), run, tuple(repeats), contiguous and plain, verbatim)


def _bounded(tasks: list[Task], capacity: int) -> Iterator[tuple[Piece, Destination, _Form]]:
    for piece, target in tasks:
        form = _form(piece.axes, piece.format, piece.minus_one, target.strides, target.dtype, capacity)
        if form.elements > form.most:
            yield from _bounded([(part, target) for part in lazy.split(piece, form.most)], capacity)
        elif form.elements:
            yield piece, target, form


def chunks(tasks: list[Task], capacity: int) -> Iterator[Chunk]:
    """In file order. Neighbours share a chunk if no page lies between them and they stay aligned in it."""
    items: list[Item] = []
    start = length = 0
    for piece, target, form in _bounded(sorted(tasks, key=lambda task: (task[0].file.path, task[0].offset)), capacity):
        if form.repeats:
            offsets = [piece.offset]
            for axis in form.repeats:
                offsets = [turn * axis.pitch + offset for turn in range(axis.size) for offset in offsets]
            item = Item(0, form.run * len(offsets), piece, target, form.in_place, form.verbatim)
            yield Chunk(offsets, form.run, [item])
            continue
        at = piece.offset - start
        if items and not (
            piece.file is items[0].piece.file
            and 0 <= at - length < PAGE
            and at + form.run <= capacity
            and at % (piece.format.block_bytes if piece.format.dtype else 4) == 0
            and target.device == items[0].target.device
        ):
            yield Chunk([start], length, items)
            items = []
        if not items:
            start, at = piece.offset, 0
        items.append(Item(at, form.run, piece, target, form.in_place, form.verbatim))
        length = at + form.run
    if items:
        yield Chunk([start], length, items)


def spread(ordered: list[Chunk], lanes: int) -> list[Chunk]:
    """Give each lane a stretch of its own. Neighbours share huge pages, which two lanes would both clear."""
    stretch = -(-len(ordered) // lanes)
    return [chunk for first in range(stretch) for chunk in ordered[first::stretch]]
