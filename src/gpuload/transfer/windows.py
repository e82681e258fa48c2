"""A batch's tasks as windows: ranges of the file that fill one buffer, and what becomes of their bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from gpuload.lazy import Stored
from gpuload.storage.store import PAGE
from gpuload.transfer.forms import GATHER, VECTOR, Decoding, Form, Limits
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


@dataclass(slots=True)
class Job:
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
    most_reads: int
    reads: list[Read] = field(default_factory=list)
    jobs: dict[Decoding, list[Job]] = field(default_factory=dict)
    screenings: list[Screening] = field(default_factory=list)
    nbytes: int = 0  # that are wanted
    has_gaps: bool = False  # between rows
    boxes: int = 0
    staged_bytes: int = 0


def windows(tasks: Sequence[Task], limits: Limits, most_reads: int, gather: bool) -> Iterator[Window]:
    """In file order. With `gather`, small copies are staged and placed by a kernel, rather than sent one by one."""
    window = Window(most_reads)
    for _, offset, stored, task, box, target in _boxes(tasks):
        form = task.form
        decoding = GATHER if gather and form.is_small_copy else form.decoding
        size, pitch, _ = form.outer
        start = 0
        while start < size:
            at, iterations = _read(window, limits, form, stored, offset + start * pitch, size - start)
            if not iterations:
                yield window
                window = Window(most_reads)
                continue
            nbytes = iterations * form.nbytes
            window.nbytes += nbytes
            if task.check:
                window.screenings.append(Screening(task, stored, at, iterations * pitch - form.gap))
            if decoding is None:
                copy = Copy(at, nbytes, task.destination, target + start * form.nbytes, form.row_bytes, form.gap)
                window.reads[-1].copies.append(copy)
            else:
                staged = _stage(window, at, nbytes, form)
                window.jobs.setdefault(decoding, []).append(Job(task, box, target, start, iterations, staged))
            start += iterations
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


def _read(window: Window, limits: Limits, form: Form, stored: Stored, offset: int, iterations: int) -> tuple[int, int]:
    """Have the window read as many of these iterations as fit. Returns where in its buffer, and how many."""
    last = window.reads[-1] if window.reads else None
    if last and last.first.blob is stored.blob and 0 <= offset - last.offset - last.nbytes < limits.gap:
        at = last.at + offset - last.offset
    elif len(window.reads) == window.most_reads:
        return 0, 0
    else:  # a new read, on a page of its own
        end = last.at + last.nbytes if last else 0
        at = end + -end % PAGE + offset % PAGE
        last = None

    room = limits.window - (at - window.reads[0].at) if window.reads else limits.window
    pitch = form.outer.pitch
    if iterations * pitch - form.gap > room:
        fitting = (room + form.gap) // pitch
        iterations = fitting - fitting % form.granule
    if iterations <= 0 or window.boxes == MOST_JOBS:
        return 0, 0

    span = iterations * pitch - form.gap
    if last:
        last.nbytes = at + span - last.at
    else:
        window.reads.append(Read(stored, offset, at, span, []))
    window.boxes += 1
    if form.gap:
        window.has_gaps = True
    return at, iterations


def _stage(window: Window, at: int, nbytes: int, form: Form) -> int:
    """Have these bytes copied to the device's buffer, with the ones before them if they stay aligned. Returns where."""
    copies = window.reads[-1].copies
    if copies and not form.gap:
        last = copies[-1]
        staged = last.target + at - last.at
        if last.destination == STAGED and not last.gap and staged % form.alignment == 0:
            last.nbytes = at + nbytes - last.at
            window.staged_bytes = staged + nbytes
            return staged
    staged = window.staged_bytes + -window.staged_bytes % VECTOR
    copies.append(Copy(at, nbytes, STAGED, staged, form.row_bytes, form.gap))
    window.staged_bytes = staged + nbytes
    return staged


def spread(ordered: list[Window], lanes: int) -> list[Window]:
    """Give each lane a stretch of its own. On the CPU, neighbours share huge pages, which both lanes would clear."""
    stretch = -(-len(ordered) // lanes)
    return [window for first in range(stretch) for window in ordered[first::stretch]]
