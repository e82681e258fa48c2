"""Targets as batches of tasks. A plan holds no tensors and no addresses, so every rank would make the same one."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.lazy import LISTED, LazyTensor, Piece, Stored
from gpuload.runtime.devices import DTYPES
from gpuload.runtime.limits import round_up
from gpuload.transfer import forms
from gpuload.transfer.checks import Check, check_for
from gpuload.transfer.forms import VECTOR, Form, Limits
from gpuload.transfer.targets import Target

STREAM_BATCH = 64 << 20  # the results of one batch of a stream
LOAD_BATCH = 512 << 20  # of a load's first batch, which is allocated before any reading; each next one is twice that
SIDE_BYTES = 16 << 20  # the scales, zero points and group indices of one batch

SIDES = -1  # the destination that holds those


class Destination(NamedTuple):
    """A tensor to fill, as far as a plan knows it."""

    number: int  # among the load's destinations, or SIDES
    dtype: torch.dtype
    strides: tuple[int, ...]
    aligned: bool = True  # its address is a multiple of VECTOR
    start: int = 0  # in bytes from that address


class Task(NamedTuple):
    """A piece, bound for a destination."""

    form: Form
    stored: tuple[Stored, ...]
    offset: int  # of the piece in each of them
    destination: int
    target: int  # the byte of the destination at which the first one's piece lands
    stride: int  # from there to the next one's
    sides: tuple[int, ...] = ()  # a scaled piece: where its other parts lie in SIDES
    check: Check | None = None


class Result(NamedTuple):
    """A target, by its place in the load, and the numbers of its destinations: one, or one for each packed part."""

    target: int
    destinations: range
    nbytes: int  # the memory that it takes


@dataclass
class Batch:
    """Work for one device. It is allocated at once, and its results are handed over at once."""

    device: torch.device
    tasks: list[Task] = field(default_factory=list)
    side_tasks: list[Task] = field(default_factory=list)  # these fill SIDES, and are done before `tasks` decode
    side_bytes: int = 0
    begun: list[Result] = field(default_factory=list)  # to allocate before it
    finished: list[Result] = field(default_factory=list)  # complete after it; only a huge scaled one was begun earlier
    nbytes: int = 0  # of its results
    reach: tuple[str, int] = ("", 0)  # the place of its last stored tensor


def _places(tensor: LazyTensor) -> list[tuple[str, int]]:
    return [(s.blob.location, s.offset + piece.offset) for piece in tensor.pieces for s in piece.stored]


def batches(targets: Sequence[Target], limits: Limits, bounded: bool) -> list[Batch]:
    """In file order. With `bounded`, batches are small, since a stream's results count against its read-ahead."""
    extents = []
    for index, target in enumerate(targets):
        # A shard takes the place of its whole, so that every rank has the same order.
        places = _places(target.tensor._share_of or target.tensor) or [("", 0)]
        extents.append((min(places), index, max(places)))

    planned: list[Batch] = []
    destinations = 0
    for first, index, last in sorted(extents):
        target = targets[index]
        nbytes = sum(target.allocations)
        if not planned or planned[-1].device != target.device or _is_full(planned, nbytes, first, bounded):
            planned.append(Batch(target.device))
        count = len(target.packed.parts) if target.packed else 1
        result = Result(index, range(destinations, destinations + count), nbytes)
        destinations += count

        batch = planned[-1]
        batch.begun.append(result)
        batch.nbytes += nbytes or target.tensor.nbytes
        if target.packed:
            _add_packed(batch, target, result, limits)
        else:
            _add_decoded(planned, target, result, limits)
        planned[-1].finished.append(result)
        planned[-1].reach = max(planned[-1].reach, last)
    return planned


def _is_full(planned: list[Batch], nbytes: int, first: tuple[str, int], bounded: bool) -> bool:
    batch = planned[-1]
    if bounded:
        return batch.nbytes + nbytes > STREAM_BATCH
    # Stacked experts interleave in the file. Kept together, they are read in one sweep.
    return batch.nbytes > LOAD_BATCH << (len(planned) - 1) and first > batch.reach


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _add_packed(batch: Batch, target: Target, result: Result, limits: Limits) -> None:
    assert target.packed
    declared = {part.name: part for part in target.packed.format.parts}
    for number, (name, part) in zip(result.destinations, target.packed.parts.items(), strict=True):
        check = check_for(declared[name], target.tensor.pieces[0]) if declared else None
        batch.tasks += _part_tasks(part, number, 0, limits, check)


def _part_tasks(part: LazyTensor, number: int, start: int, limits: Limits, check: Check | None) -> list[Task]:
    """Load a part as it is stored, back to back from byte `start` of a destination."""
    if 0 in part.shape:
        return []
    destination = Destination(number, DTYPES[part.format], _strides(part.shape), True, start)
    return [_runs_task(piece, destination, limits, check) for piece in part.pieces]


def _add_decoded(planned: list[Batch], target: Target, result: Result, limits: Limits) -> None:
    (number,) = result.destinations
    if target.into is None:
        destination = Destination(number, target.dtype, _strides(target.tensor.shape))
    else:
        destination = Destination(number, target.dtype, target.into.stride(), target.into.data_ptr() % VECTOR == 0)
    if 0 in target.tensor.shape:
        return
    for piece in target.tensor.pieces:
        if not piece.parts:
            planned[-1].tasks.append(_runs_task(piece, destination, limits, None))
            continue
        for slab, side_bytes in _slabs(piece):
            if planned[-1].side_bytes and planned[-1].side_bytes + sum(side_bytes) > SIDE_BYTES:
                planned.append(Batch(target.device))
            _add_scaled(planned[-1], slab, side_bytes, destination, limits)


def _landing(piece: Piece, destination: Destination) -> tuple[int, int, bool]:
    """A task's `target` and `stride`, and whether every address that they give is aligned."""
    itemsize = destination.dtype.itemsize
    target = destination.start + sum(map(mul, piece.corner, destination.strides)) * itemsize
    stride = 0
    if len(piece.stored) > 1:
        listed = piece.axes[0]
        assert listed.pitch == LISTED
        stride = listed.step * destination.strides[listed.dim] * itemsize
    return target, stride, destination.aligned and (target | stride) % VECTOR == 0


def _runs_task(piece: Piece, destination: Destination, limits: Limits, check: Check | None) -> Task:
    target, stride, aligned = _landing(piece, destination)
    uncut = check is not None  # a check must see all of a matrix's part
    form = forms.runs_form(
        piece.axes, piece.format, piece.fixup, destination.dtype, destination.strides, aligned, limits, uncut
    )
    return Task(form, piece.stored, piece.offset, destination.number, target, stride, (), check)


def _slabs(piece: Piece) -> Iterator[tuple[Piece, list[int]]]:
    """Halve a scaled piece until each slab's sides fit a batch, or halving gains nothing. Gives their sizes too."""
    side_bytes = [round_up(math.prod(part.shape) * part.stored_as.block_bytes, VECTOR) for part in piece.parts[1:]]
    if sum(side_bytes) > SIDE_BYTES:
        cuttable = list(range(len(piece.axes) - 2))
        if not any(part.role == "groups" for part in piece.format.parts) or forms.cut_axis(piece) < len(piece.axes) - 1:
            cuttable.append(forms.cut_axis(piece))
        for index in cuttable:
            size = piece.axes[index].size
            half = round_up(-(-size // 2), lazy.granule(piece, index))
            if half < size:
                yield from _slabs(lazy.cut(piece, index, 0, half))
                yield from _slabs(lazy.cut(piece, index, half, size))
                return
    yield piece, side_bytes


def _add_scaled(batch: Batch, piece: Piece, side_bytes: list[int], destination: Destination, limits: Limits) -> None:
    """The small parts are loaded first, and then the codes stream as blocks do."""
    sides = []
    for part, tensor, nbytes in zip(piece.format.parts[1:], piece.parts[1:], side_bytes, strict=True):
        sides.append(batch.side_bytes)
        batch.side_tasks += _part_tasks(tensor, SIDES, batch.side_bytes, limits, check_for(part, piece))
        batch.side_bytes += nbytes
    target, stride, aligned = _landing(piece, destination)
    form = forms.scaled_form(piece, destination.dtype, destination.strides, aligned)
    (codes,) = piece.parts[0].pieces
    batch.tasks.append(Task(form, codes.stored, codes.offset, destination.number, target, stride, tuple(sides)))
