"""Which bytes several ranks want, who reads them, and in which round the others get them. Integers alone.

The files that ranks share lie far apart on one line, so a range of any of them is a start and a stop. A rank's box
that overlaps another rank's is *shared*. The shared boxes of all ranks are cut into *segments*, which the ranks read in
turn. Every rank works out the same segments from the same `Wants`.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuload.runtime.limits import MIB, ceil_div, round_up
from gpuload.storage.store import PAGE
from gpuload.transfer.plan.forms import Limits

Integers = NDArray[np.int64]

FILE_BITS = 44  # file number n starts at n << FILE_BITS
ROUND_BYTES = 64 * MIB
SEGMENTS_OF_A_READER = 4  # in one round. It holds a buffer for each.


class Wants(NamedTuple):
    """One rank's boxes, with an entry in each array for each."""

    starts: Integers
    stops: Integers
    turns: Integers  # when the rank needs it. Ranks that load the same names number their turns alike.


class Range(NamedTuple):
    """Bytes of a file in a buffer."""

    start: int  # on the line
    stop: int
    buffer_offset: int


@dataclass(slots=True)
class Segment:
    """What one rank fetches into one buffer, for all."""

    reader: int
    reads: list[Range] = field(default_factory=list)  # as in a window: each keeps its place within a page
    wanted: list[Range] = field(default_factory=list)  # the same without the gaps that are read through
    round: int = 0
    round_offset: int = 0

    @property
    def nbytes(self) -> int:
        """Of its buffer, up to its last byte."""
        last = self.reads[-1]
        return last.buffer_offset + last.stop - last.start


class Delivery(NamedTuple):
    """A copy from a round's buffer to that of one of this rank's windows."""

    round: int
    round_offset: int
    buffer_offset: int
    nbytes: int


def _clusters(starts: Integers, stops: Integers) -> tuple[Integers, Integers, Integers]:
    """Of ranges in order of their starts: the start, the stop and the first member of each group that overlaps."""
    if not len(starts):
        return starts, stops, starts
    reached = np.maximum.accumulate(stops)
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] >= reached[:-1]]))
    return starts[firsts], np.maximum.reduceat(stops, firsts), firsts


def shared_boxes(everyones: Sequence[Wants], small_bytes: int) -> list[NDArray[np.bool_]]:
    """For each rank, which of its boxes are shared.

    So are small boxes that only touch, such as the row shards of a small tensor. Each is not worth a request.
    """
    masks = _overlapping(everyones)
    are_small = [wants.stops - wants.starts < small_bytes for wants in everyones]
    widened = []
    for wants, is_small in zip(everyones, are_small, strict=True):
        widened.append(Wants(wants.starts[is_small], wants.stops[is_small] + 1, wants.turns[is_small]))
    for mask, is_small, is_touching in zip(masks, are_small, _overlapping(widened), strict=True):
        mask[is_small] |= is_touching
    return masks


def _overlapping(everyones: Sequence[Wants]) -> list[NDArray[np.bool_]]:
    """For each rank, which of its boxes overlap another rank's."""
    own_unions = []  # so that a rank which wants a byte twice does not count as two
    for wants in everyones:
        order = np.argsort(wants.starts)
        own_unions.append(_clusters(wants.starts[order], wants.stops[order]))
    all_starts = np.sort(np.concatenate([starts for starts, _, _ in own_unions]))
    all_stops = np.sort(np.concatenate([stops for _, stops, _ in own_unions]))

    masks = []
    for wants in everyones:
        begun = np.searchsorted(all_starts, wants.stops, side="left")
        ended = np.searchsorted(all_stops, wants.starts, side="right")
        masks.append(begun - ended > 1)  # one of the ranges that it meets is its own rank's
    return masks


def union(everyones: Sequence[Wants], masks: Sequence[NDArray[np.bool_]]) -> list[tuple[int, int]]:
    """The start and the stop of each run of shared bytes, in the order in which they are first needed."""
    shared = [np.stack(wants)[:, mask] for wants, mask in zip(everyones, masks, strict=True)]
    boxes = np.concatenate(shared, axis=1)
    if not boxes.size:
        return []
    starts, stops, turns = boxes[:, np.argsort(boxes[0])]
    run_starts, run_stops, firsts = _clusters(starts, stops)
    order = np.argsort(np.minimum.reduceat(turns, firsts), kind="stable")
    run_starts, run_stops = run_starts[order], run_stops[order]
    # Neighbours in the file that are also needed one after the other are one run, however many tensors they are.
    breaks = np.flatnonzero(run_starts[1:] != run_stops[:-1])
    joined_starts = run_starts[np.append(0, breaks + 1)]
    joined_stops = run_stops[np.append(breaks, -1)]
    return list(zip(joined_starts.tolist(), joined_stops.tolist(), strict=True))


def segments(
    runs: Sequence[tuple[int, int]], holders: Sequence[Sequence[int]], ranks: int, limits: Limits
) -> list[Segment]:
    """Cut the runs into equal shares of up to a window, and deal them out. `holders` has each file's ranks."""
    total = sum(stop - start for start, stop in runs)
    shares = round_up(ceil_div(total, limits.window), ranks)
    share_bytes = ceil_div(total, max(shares, 1))

    cut: list[Segment] = []
    dealt = 0
    current = None  # the share and the file of the last segment
    for start, run_stop in runs:
        file = start >> FILE_BITS
        while start < run_stop:
            share, taken = divmod(dealt, share_bytes)
            stop = min(run_stop, start + share_bytes - taken)
            if (share, file) != current or not _add(cut[-1], start, stop, limits):
                cut.append(Segment(reader=holders[file][share % len(holders[file])]))
                _add(cut[-1], start, stop, limits)
                current = (share, file)
            dealt += stop - start
            start = stop
    return cut


def _add(segment: Segment, start: int, stop: int, limits: Limits) -> bool:
    """Have the segment read this range too. False if it cannot."""
    last = segment.reads[-1] if segment.reads else None
    follows = last is not None and 0 <= start - last.stop < limits.gap
    if last and follows:
        buffer_offset = last.buffer_offset + start - last.start
    elif len(segment.reads) < limits.most_reads:
        buffer_offset = round_up(segment.nbytes if last else 0, PAGE) + start % PAGE
    else:
        return False
    if buffer_offset + stop - start > limits.window + PAGE:
        return False

    added = Range(start, stop, buffer_offset)
    segment.wanted.append(added)
    if last and follows:
        segment.reads[-1] = last._replace(stop=stop)
    else:
        segment.reads.append(added)
    return True


def rounds(cut: Sequence[Segment]) -> list[list[Segment]]:
    """Group the segments in order, and tell each its place."""
    grouped: list[list[Segment]] = []
    filled = 0
    by_reader: Counter[int] = Counter()
    for segment in cut:
        if not grouped or filled + segment.nbytes > ROUND_BYTES or by_reader[segment.reader] == SEGMENTS_OF_A_READER:
            grouped.append([])
            filled = 0
            by_reader.clear()
        segment.round = len(grouped) - 1
        segment.round_offset = filled
        grouped[-1].append(segment)
        filled += round_up(segment.nbytes, PAGE)
        by_reader[segment.reader] += 1
    return grouped


class Index:
    """Finds the shared bytes in the rounds."""

    def __init__(self, cut: Sequence[Segment]) -> None:
        self._ranges = [(wanted, segment) for segment in cut for wanted in segment.wanted]
        self._ranges.sort(key=lambda entry: entry[0].start)
        self._stops = [wanted.stop for wanted, _ in self._ranges]

    def deliveries(self, reads: Sequence[Range]) -> list[Delivery]:
        """The copies that fill a window's buffer. Every byte of its reads must be shared."""
        found: list[Delivery] = []
        for read in reads:
            start = read.start
            index = bisect.bisect_right(self._stops, start)
            while start < read.stop:
                wanted, segment = self._ranges[index]
                assert wanted.start <= start
                stop = min(read.stop, wanted.stop)
                round_offset = segment.round_offset + wanted.buffer_offset + start - wanted.start
                buffer_offset = read.buffer_offset + start - read.start
                _append(found, Delivery(segment.round, round_offset, buffer_offset, stop - start))
                start = stop
                index += 1
        return found


def _append(deliveries: list[Delivery], new: Delivery) -> None:
    """As a part of the last delivery, if it continues that in both buffers."""
    if deliveries:
        last = deliveries[-1]
        if new[:3] == (last.round, last.round_offset + last.nbytes, last.buffer_offset + last.nbytes):
            deliveries[-1] = last._replace(nbytes=last.nbytes + new.nbytes)
            return
    deliveries.append(new)


def can_wait(spans: Sequence[range], most_held: int) -> list[bool]:
    """Which of a rank's windows it can take from the rounds, with so many buffers for them.

    `spans` has the rounds that bring each window, in the order in which the rank places them. A window holds a buffer
    from its first round until all before it are complete. So a rank reads for itself what would come much too early.
    """
    complete_after: list[int] = []  # for each window that is taken: the round that completes it and all before it
    taken = []
    for span in spans:
        complete_before = bisect.bisect_left(complete_after, span.start)
        taken.append(len(complete_after) - complete_before < most_held)
        if taken[-1]:
            complete_after.append(max([span[-1], *complete_after[-1:]]))
    return taken
