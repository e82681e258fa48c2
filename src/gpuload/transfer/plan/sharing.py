"""Which bytes several ranks want, who reads them, and in which round the others get them. Integers alone.

The files that ranks share lie far apart on one line, so a range of any of them is a start and a stop. A rank's box
that overlaps another rank's is *shared*. The shared boxes of all ranks are cut into *segments*, which the ranks read in
turn. Every rank works out the same segments from the same `Wants`. A rank may have 500,000 boxes, so it tells the
others only of their *runs*, in which neighbours are joined.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuload.runtime.limits import MIB, ceil_div, round_up
from gpuload.storage.store import PAGE
from gpuload.transfer.plan.forms import WindowLimits

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

FILE_BITS = 44  # file number n starts at n << FILE_BITS
ROUND_BYTES = 64 * MIB
SEGMENTS_OF_A_READER = 4  # in one round. It holds a buffer for each.


class Wants(NamedTuple):
    """One rank's boxes or runs, with an entry in each array for each."""

    starts: Integers
    stops: Integers
    turns: Integers  # when the rank needs it. Ranks that load the same names number their turns alike.

    def select(self, chosen: Mask | Integers) -> "Wants":
        return Wants(self.starts[chosen], self.stops[chosen], self.turns[chosen])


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
        """How much of its buffer it takes, up to its last byte."""
        last = self.reads[-1]
        return last.buffer_offset + last.stop - last.start


class Delivery(NamedTuple):
    """A copy from a round's buffer to that of one of this rank's windows."""

    round: int
    round_offset: int
    buffer_offset: int
    nbytes: int


def concatenate(several: Sequence[Wants]) -> Wants:
    return Wants(*np.concatenate([np.empty((3, 0), np.int64), *several], axis=1))


def join(wants: Wants) -> Wants:
    """The same bytes as runs. An entry joins the one before it if it has the same turn, and leaves no gap."""
    starts, stops, turns = wants
    continues = np.zeros(len(starts), bool)
    continues[1:] = (starts[:-1] <= starts[1:]) & (starts[1:] <= stops[:-1]) & (turns[1:] == turns[:-1])
    firsts = np.flatnonzero(~continues)
    return Wants(starts[firsts], np.maximum.reduceat(stops, firsts), turns[firsts])


def _clusters(several: Sequence[Wants]) -> Wants:
    """One entry for each group that overlaps, with its earliest turn. They are in order along the line."""
    wants = concatenate(several)
    starts, stops, turns = wants.select(np.argsort(wants.starts, kind="stable"))  # the fastest on sorted stretches
    overlaps = np.zeros(len(starts), bool)
    overlaps[1:] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    firsts = np.flatnonzero(~overlaps)
    return Wants(starts[firsts], np.maximum.reduceat(stops, firsts), np.minimum.reduceat(turns, firsts))


def shared_boxes(own: Wants, others: Sequence[Wants], small_bytes: int) -> Mask:
    """Which of a rank's boxes overlap what the others want.

    A small box need only touch that, as the row shards of a tensor do. It is not worth a request of its own.
    """
    theirs = _clusters(others)
    margins = own.stops - own.starts < small_bytes
    begun = np.searchsorted(theirs.starts, own.stops + margins, side="left")
    ended = np.searchsorted(theirs.stops, own.starts - margins, side="right")
    return begun > ended


def union(everyones: Sequence[Wants]) -> list[tuple[int, int]]:
    """The start and the stop of each run of the ranks' bytes, in the order in which they are first needed."""
    clusters = _clusters(everyones)
    in_turn = clusters.select(np.argsort(clusters.turns, kind="stable"))
    runs = join(in_turn._replace(turns=np.zeros_like(in_turn.turns)))  # the order now says all that the turns did
    return list(zip(runs.starts.tolist(), runs.stops.tolist(), strict=True))


def cut_segments(
    runs: Sequence[tuple[int, int]], holders: Sequence[Sequence[int]], ranks: int, limits: WindowLimits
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


def _add(segment: Segment, start: int, stop: int, limits: WindowLimits) -> bool:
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


def group_rounds(cut: Sequence[Segment]) -> list[list[Segment]]:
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
        self._starts = np.array([wanted.start for wanted, _ in self._ranges], np.int64)
        self._stops = np.array([wanted.stop for wanted, _ in self._ranges], np.int64)

    def deliveries(self, runs: Wants, windows: Iterable[Sequence[Range]]) -> Iterator[list[Delivery]]:
        """For the reads of each window, the copies that bring all that they hold of these shared runs.

        A small gap between two runs comes with them where that spares a copy. No window waits for a gap's own round.
        """
        firsts = np.searchsorted(self._stops, runs.starts, side="right").tolist()
        ends = np.searchsorted(self._starts, runs.stops, side="left").tolist()
        needed = sorted({number for numbers in map(range, firsts, ends) for number in numbers})
        starts = self._starts[needed].tolist()
        stops = self._stops[needed].tolist()
        for reads in windows:
            found = []
            for read in reads:
                for number in needed[bisect.bisect_right(stops, read.start) : bisect.bisect_left(starts, read.stop)]:
                    wanted, segment = self._ranges[number]
                    start = max(read.start, wanted.start)
                    nbytes = min(read.stop, wanted.stop) - start
                    round_offset = segment.round_offset + wanted.buffer_offset + start - wanted.start
                    buffer_offset = read.buffer_offset + start - read.start
                    found.append(Delivery(segment.round, round_offset, buffer_offset, nbytes))
            yield found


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
