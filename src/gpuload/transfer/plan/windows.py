"""A batch's transfers as windows: ranges of the files that fill one buffer, and what becomes of their bytes.

This runs for every stored tensor while the lanes wait for the GIL, so its records have slots and are built by position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from gpuload.lazy import Stored
from gpuload.runtime.limits import ceil_div, round_up
from gpuload.storage.collector import pause_collector
from gpuload.storage.store import PAGE
from gpuload.transfer.plan.batches import Transfer
from gpuload.transfer.plan.forms import STACKED_COPY, VECTOR, Decoding, Form, WindowLimits

MOST_JOBS = 512  # in one window
SLACK = 3 * PAGE  # what a buffer needs beyond its window: to align itself, its first read's start, and its last's end
STAGED = -2  # the destination that is the lane's own buffer on the device


@dataclass(slots=True)
class Copy:
    """Bytes that go unchanged from the window's host buffer to a destination."""

    buffer_offset: int
    nbytes: int  # that arrive
    destination: int
    destination_offset: int
    row_bytes: int  # with a gap, the source is rows of this size that lie that far apart
    gap: int


@dataclass(slots=True)
class Read:
    """A range of a blob. It lies in the host buffer at the same place in a page as in the blob, for O_DIRECT."""

    first: Stored  # the tensor that it begins with
    file_offset: int
    buffer_offset: int
    nbytes: int
    copies: list[Copy]


@dataclass(slots=True)
class Job:
    """Some iterations of a box's outer loop, to be decoded from the lane's buffer on the device."""

    transfer: Transfer
    box: int  # its number among all the transfer's
    destination_offset: int  # of the whole box
    start: int  # the first iteration
    iterations: int
    staged_offset: int


class CheckedRange(NamedTuple):
    """A box in the host buffer, whose transfer has a check."""

    transfer: Transfer
    stored: Stored
    buffer_offset: int
    nbytes: int


@dataclass(slots=True, eq=False)
class Window:
    """One filling of a host buffer, and all that a lane does with it.

    For a dense tensor of 40 MB and two small Q4_K ones behind it, the last of three windows has one read of 8 MB and a
    little more. That has two copies: the tensor's tail to its place, and the blocks to STAGED, for two jobs.
    """

    batch: int = 0  # the number of the batch that it belongs to
    has_scales: bool = False  # it fills that batch's SCALES
    reads: list[Read] = field(default_factory=list)
    jobs: dict[Decoding, list[Job]] = field(default_factory=dict)
    checked: list[CheckedRange] = field(default_factory=list)
    nbytes: int = 0  # that are wanted
    has_gaps: bool = False  # between rows
    boxes: int = 0  # whole or in part
    staged_bytes: int = 0


# A box in its place: its file, its offset there, its stored tensor, its transfer, its number in the transfer,
# and where it lands. This is a plain tuple, since there is one for every stored tensor.
PlacedBox = tuple[str, int, Stored, Transfer, int, int]


def windows(
    boxes: Sequence[PlacedBox], batch: int, has_scales: bool, limits: WindowLimits, stack_copies: bool
) -> Iterator[Window]:
    """Cut boxes into windows, in order. With `stack_copies`, one kernel places the small copies of a window."""
    window = Window(batch, has_scales)
    for _, box_offset, stored, transfer, box, destination_offset in boxes:
        form = transfer.form
        decoding = STACKED_COPY if stack_copies and form.is_small_copy else form.decoding
        size, pitch, _ = form.outer
        start = 0
        while start < size:
            file_offset = box_offset + start * pitch
            buffer_offset, iterations = _add_read(window, limits, form, stored, file_offset, size - start)
            if not iterations:
                yield window
                window = Window(batch, has_scales)
                continue

            nbytes = iterations * form.nbytes
            window.nbytes += nbytes
            if transfer.check:
                window.checked.append(CheckedRange(transfer, stored, buffer_offset, iterations * pitch - form.gap))
            if decoding is None:
                lands_at = destination_offset + start * form.nbytes
                copy = Copy(buffer_offset, nbytes, transfer.destination, lands_at, form.row_bytes, form.gap)
                window.reads[-1].copies.append(copy)
            else:
                staged_offset = _add_staging_copy(window, buffer_offset, nbytes, form)
                job = Job(transfer, box, destination_offset, start, iterations, staged_offset)
                window.jobs.setdefault(decoding, []).append(job)
            start += iterations
    if window.reads:
        yield window


@pause_collector()
def boxes_in_file_order(transfers: Sequence[Transfer]) -> list[PlacedBox]:
    boxes = []
    for transfer in transfers:
        number = 0
        lands_at = transfer.destination_offset
        for stored in transfer.stored:
            for file_offset, destination_offset in transfer.form.boxes:
                offset = stored.offset + transfer.file_offset + file_offset
                boxes.append((stored.blob.location, offset, stored, transfer, number, lands_at + destination_offset))
                number += 1
            lands_at += transfer.destination_stride
    file_and_offset = itemgetter(0, 1)
    boxes.sort(key=file_and_offset)
    return boxes


def _add_read(
    window: Window, limits: WindowLimits, form: Form, stored: Stored, file_offset: int, iterations: int
) -> tuple[int, int]:
    """Have the window read as many of these iterations as fit. Returns where in its buffer, and how many."""
    extended = None  # the last read, if this range follows it closely enough
    if not window.reads:
        buffer_offset = file_offset % PAGE
        room = limits.window
    else:
        last = window.reads[-1]
        skipped = file_offset - (last.file_offset + last.nbytes)
        if last.first.blob is stored.blob and 0 <= skipped < limits.gap:
            extended = last
            buffer_offset = last.buffer_offset + last.nbytes + skipped
        elif len(window.reads) < limits.most_reads:
            buffer_offset = round_up(last.buffer_offset + last.nbytes, PAGE) + file_offset % PAGE
        else:
            return 0, 0
        room = limits.window - (buffer_offset - window.reads[0].buffer_offset)

    pitch = form.outer.pitch
    if iterations * pitch - form.gap > room:
        fitting = (room + form.gap) // pitch
        iterations = fitting - fitting % form.granule
    if iterations <= 0 or window.boxes == MOST_JOBS:
        return 0, 0

    span = iterations * pitch - form.gap  # the gap after the last row is not read
    if extended:
        extended.nbytes = buffer_offset + span - extended.buffer_offset
    else:
        window.reads.append(Read(stored, file_offset, buffer_offset, span, []))
    window.boxes += 1
    if form.gap:
        window.has_gaps = True
    return buffer_offset, iterations


def _add_staging_copy(window: Window, buffer_offset: int, nbytes: int, form: Form) -> int:
    """Have these bytes copied to the device's buffer, with the ones before them if they stay aligned. Returns where."""
    copies = window.reads[-1].copies
    if copies and not form.gap:
        last = copies[-1]
        distance = buffer_offset - last.buffer_offset
        staged_offset = last.destination_offset + distance
        if last.destination == STAGED and not last.gap and staged_offset % form.alignment == 0:
            last.nbytes = distance + nbytes
            window.staged_bytes = staged_offset + nbytes
            return staged_offset
    staged_offset = round_up(window.staged_bytes, VECTOR)
    copies.append(Copy(buffer_offset, nbytes, STAGED, staged_offset, form.row_bytes, form.gap))
    window.staged_bytes = staged_offset + nbytes
    return staged_offset


def spread(ordered: list[Window], lanes: int) -> list[Window]:
    """Reorder so that each lane gets a stretch of its own.

    On the CPU, neighbouring windows share huge pages, which two lanes would both fault in and clear.
    """
    stretch = ceil_div(len(ordered), lanes)
    reordered = []
    for first in range(stretch):
        reordered += ordered[first::stretch]
    return reordered
