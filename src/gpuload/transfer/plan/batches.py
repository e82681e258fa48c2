"""Targets as batches of transfers. A batch names its tensors by number, so it is planned before they exist."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.lazy import LISTED, Lazy, Piece, Stored
from gpuload.quant.geometry import contiguous_strides
from gpuload.runtime.devices import DTYPES
from gpuload.runtime.limits import ceil_div, round_up
from gpuload.transfer.plan.checks import Check, check_for
from gpuload.transfer.plan.forms import VECTOR, Form, WindowLimits
from gpuload.transfer.plan.matrices import cut_axis
from gpuload.transfer.plan.run_forms import runs_form
from gpuload.transfer.plan.scaled_forms import codes_of, scaled_form
from gpuload.transfer.plan.targets import Target

STREAM_BATCH = 64 << 20  # the results of one batch of a stream
LOAD_BATCH = 512 << 20  # of a load's first batch, which is allocated before any reading; each next one is twice that
SCALE_BYTES = 16 << 20  # the scales, zero points and group indices of one batch

SCALES = -1  # the destination that holds them

Position = tuple[str, int]  # a file's location and an offset in it, which sort in file order
_NOWHERE: Position = ("", 0)
_contiguous_strides = functools.lru_cache(maxsize=1024)(contiguous_strides)  # most tensors have the shape of others


class Destination(NamedTuple):
    """A tensor to fill, as far as a plan knows it."""

    number: int  # among the load's destinations, or SCALES
    dtype: torch.dtype
    strides: tuple[int, ...]
    aligned: bool = True  # its address is a multiple of VECTOR
    start: int = 0  # in bytes from that address


class Transfer(NamedTuple):
    """A piece, bound for a destination.

    The `up_proj` of 128 like experts is one of these: 128 stored tensors, which land one matrix apart in their stack.
    """

    form: Form
    stored: tuple[Stored, ...]
    file_offset: int  # of the piece, within each stored tensor
    destination: int
    destination_offset: int  # the byte at which the piece of the first stored tensor lands
    destination_stride: int  # from there to that of the next one
    scale_offsets: tuple[int, ...] = ()  # a scaled piece: where its other parts lie in SCALES
    check: Check | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that it takes from the files, without their gaps."""
        return len(self.stored) * self.form.nbytes_in_a_tensor


class Result(NamedTuple):
    """One tensor that the caller gets."""

    target: int  # its index among the load's targets
    destinations: range  # one, or one for each packed part
    nbytes: int  # the memory that it takes
    reaches_the_user: bool  # or it is a part of a tensor, and not the last to come


@dataclass
class Batch:
    """Work for one device. It is allocated at once, and its results are handed over at once.

    In a stream, a batch may be an AWQ layer's q, k and v: three results, three transfers of codes, and six more
    for their scales and zero points.
    """

    device: torch.device
    transfers: list[Transfer] = field(default_factory=list)
    scale_transfers: list[Transfer] = field(default_factory=list)  # these fill SCALES, before any codes are decoded
    scale_bytes: int = 0
    begun: list[Result] = field(default_factory=list)  # to allocate before it
    finished: list[Result] = field(default_factory=list)  # complete after it; only a huge scaled one was begun earlier
    nbytes: int = 0  # of its results
    last_position: Position = _NOWHERE  # of its stored tensors


def batches(targets: Sequence[Target], limits: WindowLimits, streaming: bool) -> list[Batch]:
    """Group the targets into batches, in file order. A stream's are small, to bound its read-ahead."""
    planned: list[Batch] = []
    next_destination = 0
    ordered = _in_file_order(targets)
    last_parts = {targets[index].part_of: index for _, index, _ in ordered}
    for first_position, index, last_position in ordered:
        target = targets[index]
        count = len(target.packed.parts) if target.packed else 1
        reaches_the_user = target.part_of is None or last_parts[target.part_of] == index
        destinations = range(next_destination, next_destination + count)
        result = Result(index, destinations, sum(target.allocations), reaches_the_user)
        next_destination += count

        if not planned or planned[-1].device != target.device or _is_full(planned, result, first_position, streaming):
            planned.append(Batch(target.device))
        batch = planned[-1]
        batch.begun.append(result)
        batch.nbytes += result.nbytes or target.tensor.nbytes  # filling a tensor in place is work too
        if target.packed:
            _add_packed(batch, target, result, limits)
        else:
            _add_decoded(planned, target, result, limits)

        batch = planned[-1]  # a later one, if the target's scales did not fit
        batch.finished.append(result)
        batch.last_position = max(batch.last_position, last_position)
    return planned


def _in_file_order(targets: Sequence[Target]) -> list[tuple[Position, int, Position]]:
    """For each target: the position of its first stored tensor, its own index, and the position of its last."""
    extents = []
    for index, target in enumerate(targets):
        # A shard takes the place of its whole, so that every rank has the same order.
        tensor = target.tensor.share_of or target.tensor
        positions = []
        for piece in tensor.pieces:
            positions += [(stored.blob.location, stored.offset + piece.offset) for stored in piece.stored]
        extents.append((min(positions, default=_NOWHERE), index, max(positions, default=_NOWHERE)))
    return sorted(extents)


def _is_full(planned: list[Batch], result: Result, first_position: Position, streaming: bool) -> bool:
    """Whether this result is to begin a new batch."""
    batch = planned[-1]
    if streaming:
        return batch.nbytes + result.nbytes > STREAM_BATCH
    capacity = LOAD_BATCH << (len(planned) - 1)
    # Stacked experts interleave in the file. Kept together, they are read in one sweep.
    return batch.nbytes > capacity and first_position > batch.last_position


def _add_packed(batch: Batch, target: Target, result: Result, limits: WindowLimits) -> None:
    """Each part of a weight that stays packed is a destination of its own."""
    assert target.packed
    declared = {part.name: part for part in target.packed.format.parts}  # none, for plain blocks
    for number, (name, tensor) in zip(result.destinations, target.packed.parts.items(), strict=True):
        check = check_for(declared[name], target.tensor.pieces[0]) if declared else None
        batch.transfers += _part_transfers(tensor, number, 0, limits, check)


def _part_transfers(part: Lazy, number: int, start: int, limits: WindowLimits, check: Check | None) -> list[Transfer]:
    """Load a part as it is stored, back to back from byte `start` of destination `number`."""
    if 0 in part.shape:
        return []
    destination = Destination(number, DTYPES[part.format], _contiguous_strides(part.shape), True, start)
    return [_runs_transfer(piece, destination, limits, check) for piece in part.pieces]


def _add_decoded(planned: list[Batch], target: Target, result: Result, limits: WindowLimits) -> None:
    """Add to the last batch, and begin others where a scaled weight's scales do not fit it."""
    if 0 in target.tensor.shape:
        return
    (number,) = result.destinations
    if target.into is None:
        destination = Destination(number, target.dtype, _contiguous_strides(target.tensor.shape))
    else:
        aligned = target.into.data_ptr() % VECTOR == 0
        destination = Destination(number, target.dtype, target.into.stride(), aligned)

    for piece in target.tensor.pieces:
        if not piece.parts:
            planned[-1].transfers.append(_runs_transfer(piece, destination, limits, None))
            continue
        for slab, scale_sizes in _cut_slabs(piece):
            taken = planned[-1].scale_bytes
            if taken and taken + sum(scale_sizes) > SCALE_BYTES:
                planned.append(Batch(target.device))
            _add_scaled(planned[-1], slab, scale_sizes, destination, limits)


def _find_landing(piece: Piece, destination: Destination) -> tuple[int, int, bool]:
    """A transfer's `destination_offset` and `destination_stride`, and whether all that they give is aligned."""
    itemsize = destination.dtype.itemsize
    corner = sum(map(operator.mul, piece.corner, destination.strides))
    offset = destination.start + corner * itemsize
    stride = 0
    if len(piece.stored) > 1:
        listed = piece.axes[0]
        assert listed.pitch == LISTED
        stride = listed.step * destination.strides[listed.dim] * itemsize
    aligned = destination.aligned and offset % VECTOR == 0 and stride % VECTOR == 0
    return offset, stride, aligned


def _runs_transfer(piece: Piece, destination: Destination, limits: WindowLimits, check: Check | None) -> Transfer:
    """The transfer of a piece of dense values or of blocks."""
    offset, stride, aligned = _find_landing(piece, destination)
    uncut = check is not None  # a check must see all of a matrix's part
    dtype = destination.dtype
    form = runs_form(piece.axes, piece.format, piece.fixup, dtype, destination.strides, aligned, limits, uncut)
    return Transfer(form, piece.stored, piece.offset, destination.number, offset, stride, (), check)


def _cut_slabs(piece: Piece) -> Iterator[tuple[Piece, list[int]]]:
    """Halve a scaled piece until each slab's scales fit a batch, or no axis can be cut. Gives the scales' sizes too."""
    scale_sizes = [round_up(math.prod(part.shape) * part.stored_as.block_bytes, VECTOR) for part in piece.parts[1:]]
    if sum(scale_sizes) > SCALE_BYTES:
        for index in _axes_that_divide_scales(piece):
            size = piece.axes[index].size
            half = round_up(ceil_div(size, 2), lazy.granule(piece, index))
            if half < size:
                yield from _cut_slabs(lazy.cut(piece, index, 0, half))
                yield from _cut_slabs(lazy.cut(piece, index, half, size))
                return
    yield piece, scale_sizes


def _axes_that_divide_scales(piece: Piece) -> list[int]:
    """The axes that count matrices, and the one along which the codes are cut."""
    leading = list(range(len(piece.axes) - 2))
    cuts_columns = cut_axis(piece) == len(piece.axes) - 1
    has_group_index = any(part.role == "groups" for part in piece.format.parts)
    if cuts_columns and has_group_index:  # any column may then use any scale
        return leading
    return [*leading, cut_axis(piece)]


def _add_scaled(
    batch: Batch, piece: Piece, scale_sizes: list[int], destination: Destination, limits: WindowLimits
) -> None:
    """The scales are loaded first, and then the codes stream as blocks do."""
    scale_offsets = []
    for part, tensor, nbytes in zip(piece.format.parts[1:], piece.parts[1:], scale_sizes, strict=True):
        scale_offsets.append(batch.scale_bytes)
        batch.scale_transfers += _part_transfers(tensor, SCALES, batch.scale_bytes, limits, check_for(part, piece))
        batch.scale_bytes += nbytes
    offset, stride, aligned = _find_landing(piece, destination)
    form = scaled_form(piece, destination.dtype, destination.strides, aligned)
    codes = codes_of(piece)
    batch.transfers.append(
        Transfer(form, codes.stored, codes.offset, destination.number, offset, stride, tuple(scale_offsets))
    )
