"""A batch's tasks as windows: ranges of the file that fill one buffer, and what becomes of their bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from gpuload.lazy import Stored
from gpuload.storage.store import PAGE
from gpuload.transfer.forms import GATHER, VECTOR, Decoding, Limits
from gpuload.transfer.plan import Task

MOST_JOBS = 512  # in one window
SLACK = 3 * PAGE  # what a buffer needs beyond its window: to align itself, its first read's start, and its last's end
STAGED = -2  # the destination that is the lane's own buffer on the device


@dataclass(slots=True)
class Copy:
    """From byte `at` of the lane's host buffer to byte `target` of a destination."""

    at: int
    nbytes: int  # that arrive
    destination: int
    target: int
    row_bytes: int  # with a gap, the source is rows of this size that lie that far apart
    gap: int


@dataclass(slots=True)
class Read:
    """A range of a blob. It lies in the host buffer at the same place in a page as in the blob, for O_DIRECT."""

    first: Stored  # the tensor that it begins with
    offset: int
    at: int
    nbytes: int
    copies: list[Copy]


class Job(NamedTuple):
    """Some iterations of a box's outer loop from `start`, whose bytes lie at `staged` in the device's buffer."""

    task: Task
    box: int  # its number among all the task's
    target: int  # where in the destination the box begins
    start: int
    iterations: int
    staged: int


class Screening(NamedTuple):
    """A box of a task that has a check, in the host buffer."""

    task: Task
    stored: Stored
    at: int
    nbytes: int


@dataclass(slots=True)
class Window:
    reads: list[Read] = field(default_factory=list)
    jobs: dict[Decoding, list[Job]] = field(default_factory=dict)
    screenings: list[Screening] = field(default_factory=list)
    nbytes: int = 0  # that are wanted
    has_gaps: bool = False  # between rows
    needs_sides: bool = False
    boxes: int = 0
    staged_bytes: int = 0


def windows(tasks: Sequence[Task], limits: Limits, gather: bool) -> Iterator[Window]:
    """In file order. With `gather`, small copies are staged and placed by a kernel, rather than sent one by one."""
    window = Window()
    for _, offset, stored, task, box, target in _boxes(tasks):
        form = task.form
        decoding = GATHER if gather and form.is_small_copy else form.decoding
        size, pitch, _ = form.outer
        start = 0
        while start < size:
            taken = _add(window, limits, decoding, stored, offset + start * pitch, task, box, target, start)
            start += taken
            if not taken:
                yield window
                window = Window()
    if window.reads:
        yield window


def _boxes(tasks: Sequence[Task]) -> list[tuple[str, int, Stored, Task, int, int]]:
    """For every box: file, offset, stored tensor, task, number within the task, and place in the destination."""
    boxes = []
    for task in tasks:
        number = 0
        target = task.target
        for stored in task.stored:
            for box_offset, box_target in task.form.boxes:
                offset = stored.offset + task.offset + box_offset
                boxes.append((stored.blob.location, offset, stored, task, number, target + box_target))
                number += 1
            target += task.stride
    boxes.sort(key=itemgetter(0, 1))
    return boxes


def _add(
    window: Window,
    limits: Limits,
    decoding: Decoding | None,
    stored: Stored,
    offset: int,
    task: Task,
    box: int,
    target: int,
    start: int,
) -> int:
    """Add as many of a box's iterations as fit, from number `start`, which is at `offset`. Returns how many."""
    form = task.form
    read = _read_to_extend(window, limits, stored, offset)
    at = read.at + offset - read.offset
    room = limits.window - (at - window.reads[0].at) if window.reads else limits.window
    iterations = form.outer.size - start
    fitting = (room + form.gap) // form.outer.pitch
    if fitting < iterations:
        iterations = fitting - fitting % form.granule
    if iterations <= 0 or window.boxes == MOST_JOBS:
        return 0

    if not read.nbytes:
        window.reads.append(read)
    span = iterations * form.outer.pitch - form.gap
    read.nbytes = offset + span - read.offset
    nbytes = iterations * form.nbytes
    window.nbytes += nbytes
    window.boxes += 1
    if form.gap:
        window.has_gaps = True
    if task.sides:
        window.needs_sides = True
    if task.check:
        window.screenings.append(Screening(task, stored, at, span))
    if decoding is None:
        read.copies.append(Copy(at, nbytes, task.destination, target + start * form.nbytes, form.row_bytes, form.gap))
    else:
        staged = _stage(window, read, at, nbytes, task)
        window.jobs.setdefault(decoding, []).append(Job(task, box, target, start, iterations, staged))
    return iterations


def _read_to_extend(window: Window, limits: Limits, stored: Stored, offset: int) -> Read:
    """The window's last read if it ends just before `offset`, or else a new one, empty and on a page of its own."""
    if not window.reads:
        return Read(stored, offset, offset % PAGE, 0, [])
    last = window.reads[-1]
    if last.first.blob is stored.blob and 0 <= offset - last.offset - last.nbytes < limits.gap:
        return last
    end = last.at + last.nbytes
    return Read(stored, offset, end + -end % PAGE + offset % PAGE, 0, [])


def _stage(window: Window, read: Read, at: int, nbytes: int, task: Task) -> int:
    """Have these bytes copied to the device's buffer, with the ones before them if they stay aligned. Returns where."""
    form = task.form
    if read.copies and not form.gap:
        last = read.copies[-1]
        staged = last.target + at - last.at
        if last.destination == STAGED and not last.gap and staged % form.alignment == 0:
            last.nbytes = at + nbytes - last.at
            window.staged_bytes = staged + nbytes
            return staged
    staged = window.staged_bytes + -window.staged_bytes % VECTOR
    read.copies.append(Copy(at, nbytes, STAGED, staged, form.row_bytes, form.gap))
    window.staged_bytes = staged + nbytes
    return staged


def spread(ordered: list[Window], lanes: int) -> list[Window]:
    """Give each lane a stretch of its own. On the CPU, neighbours share huge pages, which both lanes would clear."""
    stretch = -(-len(ordered) // lanes)
    return [window for first in range(stretch) for window in ordered[first::stretch]]


class Tile(NamedTuple):
    """The rows and columns that a scaled job decodes."""

    rows: int
    columns: int
    target: int  # in bytes from the start of the destination
    sides: list[range]  # the bytes of SIDES that hold each of its other parts


def tile_of(job: Job, itemsize: int) -> Tile:
    matrix = job.task.form.matrix
    assert matrix
    _, values, indices = matrix.codes
    first = job.start * values // indices
    beyond = (job.start + job.iterations) * values // indices
    if matrix.cut_by_rows:
        rows, columns, stride = beyond - first, matrix.columns, matrix.row_stride
    else:
        beyond = min(beyond, matrix.columns)  # the last word may be part padding
        rows, columns, stride = matrix.rows, beyond - first, matrix.column_stride

    sides = []
    for start, (matrix_bytes, span, entry_bytes) in zip(job.task.sides, matrix.sides, strict=True):
        start += job.box * matrix_bytes
        if span:
            sides.append(range(start + span.entries(first) * entry_bytes, start + span.entries(beyond) * entry_bytes))
        else:
            sides.append(range(start, start + matrix_bytes))
    return Tile(rows, columns, job.target + first * stride * itemsize, sides)
