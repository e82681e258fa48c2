"""One rank's part in a load: the windows that it fetches for itself, and what it gives and takes in each round."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuload.lazy import Stored
from gpuload.storage.collector import pause_collector
from gpuload.transfer.group.agreement import agree
from gpuload.transfer.group.ranks import Ranks
from gpuload.transfer.plan import pacing, schedule, sharing
from gpuload.transfer.plan.budget import Budget
from gpuload.transfer.plan.schedule import Phase, Plan
from gpuload.transfer.plan.sharing import FILE_BITS, Delivery, Range, Segment, Wants
from gpuload.transfer.plan.targets import Target
from gpuload.transfer.plan.windows import MOST_JOBS, Read, Window

_UNSHARED = -1 << FILE_BITS  # the origin of the files that no other rank reads


@dataclass
class Round:
    """Segments that are broadcast together, as one rank sees them."""

    segments: list[Segment]
    given: list[tuple[Segment, Window]] = field(default_factory=list)  # its own, and the windows that fetch them
    begun: list[Window] = field(default_factory=list)  # its windows that get their first bytes
    deliveries: list[tuple[Window, Delivery]] = field(default_factory=list)
    finished: list[Window] = field(default_factory=list)  # and their last
    flights: int = 0  # so many must have started, to free the buffers that it needs


class Division(NamedTuple):
    """One rank's part in a load. For a group of one, there are only own windows."""

    own: Iterator[Window]
    rounds: list[Round]
    rounds_needed: dict[int, int]  # by batch: so many bring its last window
    # Ranks meet before each of these tensors of the user's, from 0, once they have run so many rounds. A caller may run
    # collectives between two tensors of a stream, so no rank may be left waiting there for another's round.
    stops: dict[int, int]
    budget: Budget
    io: str


class _SharedPhase(NamedTuple):
    """A phase with only its shared boxes, and the runs that hold them."""

    phase: Phase
    runs: Wants


def divide(
    plan: Plan, targets: Sequence[Target], streaming: bool, ranks: Ranks, meanwhile: Callable[[], None]
) -> Division:
    """Divide the reading among the ranks. Raises if they disagree, or if the load does not fit."""
    if ranks.size == 1:
        own = (window for phase in schedule.phases(plan) for window in schedule.windows_to_fetch(plan, phase))
        return Division(own, [], {}, {}, schedule.fit(plan, targets, streaming), schedule.io_alone(plan))

    agreement = agree(plan, streaming, ranks, meanwhile)
    origins = {location: number << FILE_BITS for location, number in agreement.numbers.items()}
    counts = [sum(result.reaches_the_user for result in batch.finished) for batch in plan.batches]
    results_before = [0, *itertools.accumulate(counts)]
    small_bytes = agreement.limits.row_gap
    with pause_collector():
        phases = list(schedule.phases(plan))
        wants = [_list_wants(phase, origins, results_before[phase.batch], small_bytes) for phase in phases]
    private, shared = _split(phases, wants, small_bytes, ranks, meanwhile)
    everyones = ranks.gather(sharing.concatenate([runs for _, runs in shared]), meanwhile)
    segments = sharing.cut_segments(sharing.union(everyones), agreement.holders, ranks.size, agreement.limits)
    rounds = [Round(grouped) for grouped in sharing.group_rounds(segments)]
    _add_given(rounds, phases, origins, ranks.rank)

    round_bytes = max((segment.round_offset + segment.nbytes for segment in segments), default=0)
    with_rounds = plan._replace(budget=plan.budget._replace(round=round_bytes, exchange_device=ranks.device))
    budget = schedule.fit(with_rounds, targets, streaming)

    most_received = pacing.divide_buffers(budget.host_buffers, has_rounds=True).received
    too_early = _add_taken(rounds, plan, shared, sharing.Index(segments), origins, most_received)
    needed = {window.batch: number + 1 for number, round in enumerate(rounds) for window in round.finished}
    stops = _place_stops(needed, results_before, ranks, meanwhile) if streaming else {0: len(rounds)}
    io = plan.io if rounds else schedule.io_alone(plan)
    return Division(_own_windows(plan, private, too_early), rounds, needed, stops, budget, io)


def _list_wants(phase: Phase, origins: dict[str, int], results_before: int, small_bytes: int) -> Wants:
    """A phase's boxes on the line. A part of a small tensor stands for all of it, so that such tensors make one run."""
    starts = []
    stops = []
    for location, offset, stored, transfer, _, _ in phase.boxes:
        nbytes = stored.nbytes
        if nbytes < small_bytes:
            offset = stored.offset
        else:
            nbytes = transfer.form.box_span
        start = origins.get(location, _UNSHARED) + offset
        starts.append(start)
        stops.append(start + nbytes)
    turn = 2 * results_before + (not phase.has_scales)
    return Wants(np.array(starts, np.int64), np.array(stops, np.int64), np.full(len(starts), turn, np.int64))


def _split(
    phases: Sequence[Phase], wants: Sequence[Wants], small_bytes: int, ranks: Ranks, meanwhile: Callable[[], None]
) -> tuple[list[Phase], list[_SharedPhase]]:
    """Each phase with only its private boxes, and with only its shared ones."""
    own = sharing.concatenate(wants)
    others = ranks.gather(sharing.join(own.select(own.starts >= 0)), meanwhile)
    del others[ranks.rank]
    ends = np.cumsum([len(phase.boxes) for phase in phases], dtype=np.int64)
    *masks, _ = np.split(sharing.shared_boxes(own, others, small_bytes), ends)

    private = []
    shared = []
    for phase, wanted, mask in zip(phases, wants, masks, strict=True):
        private_boxes = list(itertools.compress(phase.boxes, (~mask).tolist()))
        shared_boxes = list(itertools.compress(phase.boxes, mask.tolist()))
        private.append(phase._replace(boxes=private_boxes))
        shared.append(_SharedPhase(phase._replace(boxes=shared_boxes), sharing.join(wanted.select(mask))))
    return private, shared


def _add_given(rounds: Sequence[Round], phases: Sequence[Phase], origins: dict[str, int], rank: int) -> None:
    """Make a window with no copies for each of this rank's segments."""
    by_origin: dict[int, Stored] = {}  # any tensor of the file, for an error to name
    for phase in phases:
        by_origin |= {origins[location]: stored for location, _, stored, *_ in phase.boxes if location in origins}
    for round in rounds:
        for segment in round.segments:
            if segment.reader != rank:
                continue
            origin = segment.reads[0].start >> FILE_BITS << FILE_BITS
            window = Window(nbytes=segment.nbytes)
            for start, stop, buffer_offset in segment.reads:
                window.reads.append(Read(by_origin[origin], start - origin, buffer_offset, stop - start, []))
            round.given.append((segment, window))


@pause_collector()
def _add_taken(
    rounds: Sequence[Round],
    plan: Plan,
    shared: Sequence[_SharedPhase],
    index: sharing.Index,
    origins: dict[str, int],
    most_received: int,
) -> list[Window]:
    """Have the rounds fill the windows of the shared boxes. Returns those that would come too early to be held."""
    limits = plan.limits._replace(most_reads=MOST_JOBS)  # no request is made for them
    windows: list[Window] = []
    deliveries: list[list[Delivery]] = []
    for phase, runs in shared:
        cut = list(schedule.windows_of(plan, phase, limits))
        windows += cut
        deliveries += index.deliveries(runs, ([_on_the_line(read, origins) for read in window.reads] for window in cut))
    spans = []
    for own in deliveries:
        numbers = [delivery.round for delivery in own]
        spans.append(range(min(numbers), max(numbers) + 1))

    too_early = []
    taken: list[Window] = []
    can_wait = sharing.can_wait(spans, most_received)
    for window, own, span, is_taken in zip(windows, deliveries, spans, can_wait, strict=True):
        if not is_taken:
            too_early.append(window)
            continue
        if len(taken) >= most_received:
            rounds[span[0]].flights = taken[-most_received].batch + 1
        taken.append(window)
        rounds[span[0]].begun.append(window)
        rounds[span[-1]].finished.append(window)
        for delivery in own:
            rounds[delivery.round].deliveries.append((window, delivery))
    return too_early


def _on_the_line(read: Read, origins: dict[str, int]) -> Range:
    start = origins[read.first.blob.location] + read.file_offset
    return Range(start, start + read.nbytes, read.buffer_offset)


def _own_windows(plan: Plan, private: Iterable[Phase], too_early: Sequence[Window]) -> Iterator[Window]:
    by_phase = itertools.groupby(too_early, lambda window: (window.batch, window.has_scales))
    extra = {key: list(windows) for key, windows in by_phase}
    for phase in private:
        yield from schedule.windows_to_fetch(plan, phase)
        yield from extra.get((phase.batch, phase.has_scales), ())


def _place_stops(
    needed: dict[int, int], results_before: Sequence[int], ranks: Ranks, meanwhile: Callable[[], None]
) -> dict[int, int]:
    """A stop before the first result of any rank's batch, after the rounds that the batch needs."""
    own = dict.fromkeys(results_before[:-1], 0)
    for batch, count in needed.items():
        own[results_before[batch]] = max(own[results_before[batch]], count)
    stops: dict[int, int] = {}
    for theirs in ranks.gather(own, meanwhile):
        for result, count in theirs.items():
            stops[result] = max(stops.get(result, 0), count)
    return dict(sorted(stops.items()))
