"""The one loading loop: allocate a batch, hand its windows to the lanes, and yield the batches that are complete."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.errors import clear_frames, warn
from gpuload.quant.backends import choose_backend
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime import devices
from gpuload.runtime.devices import DTYPES
from gpuload.transfer import progress, schedule, sharing, tables
from gpuload.transfer.fetch import Fetcher
from gpuload.transfer.flight import Flight
from gpuload.transfer.lane import Lane
from gpuload.transfer.plan import SIDES, Batch, Result
from gpuload.transfer.progress import Meter, Progress
from gpuload.transfer.ranks import Ranks, together
from gpuload.transfer.report import Report, log
from gpuload.transfer.staging import Staging
from gpuload.transfer.targets import Target
from gpuload.transfer.windows import Window, spread, windows
from gpuload.transfer.workers import Workers, WorkItem

Named = tuple[str, torch.Tensor]

_RESULTS_BETWEEN_CHECKS = 16  # how often ranks that each load their own shards look for a failure


class Call(NamedTuple):
    """How the user asked for a load."""

    backend: str
    progress: Progress
    group: Any = None  # as `together` takes it
    opening_seconds: float | None = None  # None for a load that gpuload makes for itself, which is not logged
    streaming: bool = False  # only so much is read ahead of the caller; otherwise everything must fit


def transfer(targets: Sequence[Target], call: Call) -> Generator[Named, None, Report]:
    """Yield each target, complete, in file order. Returns the load's report."""
    with closing(_load(targets, call)) as results:
        try:
            while True:
                yield _next_outside_modes(results)
        except StopIteration as end:
            report: Report = end.value
            return report


def _next_outside_modes(results: Iterator[Named]) -> Named:
    """Lanes write by address, so they need real memory even if the caller's dispatch mode makes fake tensors."""
    if torch._C._len_torch_dispatch_stack() == 0:
        return next(results)
    with _disable_current_modes():
        return next(results)


def _load(targets: Sequence[Target], call: Call) -> Generator[Named, None, Report]:
    started = time.perf_counter()
    with together(call.group) as ranks:
        run = _Run(targets, call, ranks)
        planned = time.perf_counter()
        try:
            run.staging.allocate()
            run.show_progress()
            for batch in run.schedule.batches:
                while run.must_wait(batch):
                    yield from run.finish_oldest()
                run.submit(batch)
            while run.flights:
                yield from run.finish_oldest()
        except BaseException as error:
            clear_frames(error)
            raise
        finally:
            run.close()

    ended = time.perf_counter()
    report = run.report({"open": call.opening_seconds or 0.0, "plan": planned - started, "transfer": ended - planned})
    if call.opening_seconds is not None:
        log(report)
    return report


def _destinations(target: Target) -> list[torch.Tensor]:
    """The tensors that a target's bytes go into: new ones, or those that it is to fill."""
    if target.packed is None:
        if target.into is None:
            return [devices.empty(target.tensor.shape, target.dtype, target.device)]
        return [target.into]
    if isinstance(target.into, QuantTensor):
        return [target.into.parts[name] for name in target.packed.parts]
    return [devices.empty(part.shape, DTYPES[part.format], target.device) for part in target.packed.parts.values()]


def _require_unchanged(batch: Batch) -> None:
    """Look once at each file that the batch read from."""
    by_file = {}
    for task in batch.side_tasks + batch.tasks:
        for stored in task.stored:
            by_file[stored.blob.location] = stored
    for stored in by_file.values():
        stored.blob.store.require_unchanged(stored.blob, stored.name)


class _Run:
    """The caller's side of one load. It allocates, plans and compiles, and leaves every byte to the lanes."""

    def __init__(self, targets: Sequence[Target], call: Call, ranks: Ranks | None) -> None:
        self.targets = targets
        self.call = call
        self.ranks = ranks
        self.process = os.getpid()
        self.schedule = schedule.schedule(targets, call.backend, call.streaming, ranks)
        self.sharing_ranks = ranks if self.schedule.shares_reads else None

        # The lanes do not refer to `self`, or only a garbage collection could free a load.
        staging = Staging(self.schedule.sizes)
        is_cold: dict[str, bool] = {}
        fetchers = [Fetcher(self.schedule.io, is_cold) for _ in range(staging.sizes.lanes)]
        self.workers = Workers(len(fetchers), lambda number: Lane(number, staging, fetchers[number], call.backend))
        self.staging = staging
        self.fetchers = fetchers

        self.flights: deque[Flight] = deque()  # the oldest first
        self.tensors: dict[int, torch.Tensor] = {}  # by destination, from their allocation until they are yielded
        self.held_bytes = 0  # of those
        self.finished_bytes = 0  # as stored
        self.yielded = 0
        self.sides_submitted = 0  # batches that have sides; they take the slots in turn
        self.sides_finished = 0
        self.overflowed: set[int] = set()  # destinations
        self.uncompiled = deque(self.schedule.decodings)
        self.meter = Meter(call.progress, self.schedule.nbytes)

    def must_wait(self, batch: Batch) -> bool:
        """Whether an earlier batch must finish first, to free a slot for sides or room in a stream's read-ahead."""
        slots_in_use = self.sides_submitted - self.sides_finished
        if batch.side_bytes and slots_in_use == self.staging.sizes.side_slots:
            return True
        if self.call.streaming and self.flights and batch.begun:
            return self.held_bytes + batch.nbytes > schedule.READ_AHEAD
        return False

    def submit(self, batch: Batch) -> None:
        """Allocate a batch, and hand its windows to the lanes."""
        for result in batch.begun:
            self.tensors.update(zip(result.destinations, _destinations(self.targets[result.target]), strict=True))
            self.held_bytes += result.nbytes
        tensors = {task.destination: self.tensors[task.destination] for task in batch.tasks}
        limits = self.schedule.limits
        stack_copies = batch.device in self.schedule.stacking_devices

        side_windows = []
        if batch.side_bytes:
            slot = self.sides_submitted % self.staging.sizes.side_slots
            self.sides_submitted += 1
            tensors[SIDES] = self.staging.side_slot(batch.device, slot)
            side_windows = list(windows(batch.side_tasks, limits, stack_copies))
        flight = Flight(batch, tensors, devices.allocated_event(batch.device), len(side_windows))
        self.flights.append(flight)
        self.hand_out(side_windows, flight, is_side=True)

        main_windows: Iterable[Window] = windows(batch.tasks, limits, stack_copies)  # lanes start on the first at once
        if batch.device.type == "cpu" and batch.tasks and not self.sharing_ranks:
            main_windows = spread(list(main_windows), self.staging.sizes.lanes)
        flight.windows = len(side_windows) + self.hand_out(main_windows, flight, is_side=False)

    def hand_out(self, ordered: Iterable[Window], flight: Flight, is_side: bool) -> int:
        """Returns how many windows there were."""
        count = 0
        for window in ordered:
            all_gather = None
            if self.sharing_ranks:
                all_gather = sharing.AllGather(window, self.sharing_ranks)
                flight.all_gathers.append(all_gather)
            self.workers.submit(WorkItem(window, flight, is_side, all_gather))
            count += 1
        return count

    def finish_oldest(self) -> Iterator[Named]:
        """Wait for the oldest batch, and yield what it completes."""
        while self.uncompiled:  # while the lanes read
            decoding, device = self.uncompiled.popleft()
            tables.kernel_for(decoding, device, self.call.backend)
        flight = self.flights[0]
        self.wait_for(flight)
        self.retire(flight)
        for result in flight.batch.finished:
            self.check_other_ranks()
            self.yielded += 1
            yield self.take(result)  # no local, so that a tensor is freed as soon as the caller drops it
            if os.getpid() != self.process:
                raise RuntimeError("a stream cannot go on in a forked child, which has no lanes; begin a new one there")

    def wait_for(self, flight: Flight) -> None:
        """Until its windows are complete, and are known to have come from unchanged files."""
        if self.sharing_ranks:
            self.run_all_gathers(flight, self.sharing_ranks)
        between_updates = progress.SECONDS if self.meter.is_watched else None
        while not flight.wait(between_updates):
            self.show_progress()
        _require_unchanged(flight.batch)
        if self.sharing_ranks:  # another rank's file may have changed under it
            self.sharing_ranks.check()

    def run_all_gathers(self, flight: Flight, ranks: Ranks) -> None:
        """For half of the lanes at a time, while the other half read."""
        at_once = max(self.staging.sizes.lanes // 2, 1)
        for first in range(0, len(flight.all_gathers), at_once):
            all_gathers = flight.all_gathers[first : first + at_once]
            for all_gather in all_gathers:
                while not all_gather.fetched.wait(progress.SECONDS):
                    flight.wait(0)  # which raises a lane's error
                    self.show_progress()
            sharing.run(all_gathers, ranks)
            self.show_progress()

    def retire(self, flight: Flight) -> None:
        """Take the oldest flight off the books, and pass on what its lanes found."""
        self.flights.popleft()
        self.finished_bytes += sum(flight.done)
        if flight.batch.side_bytes:
            self.sides_finished += 1
        flight.tensors.clear()
        self.overflowed |= flight.overflowed
        self.show_progress()
        for warning in flight.warnings:
            warn(warning)

    def check_other_ranks(self) -> None:
        """Ranks that each read their own bytes have no all-gathers at which they would learn of a failure."""
        if self.ranks is None or self.sharing_ranks:
            return
        # The caller of a stream may run collectives of its own, which a rank that has failed would never join.
        if self.call.streaming or self.yielded % _RESULTS_BETWEEN_CHECKS == 0:
            self.ranks.check()

    def show_progress(self) -> None:
        if self.meter.is_watched:
            in_flight = sum(sum(flight.done) for flight in self.flights)
            self.meter.show(self.finished_bytes + in_flight)

    def take(self, result: Result) -> Named:
        """Let go of a complete result, for the caller."""
        target = self.targets[result.target]
        tensors = [self.tensors.pop(number) for number in result.destinations]
        self.held_bytes -= result.nbytes
        packed = target.packed
        if packed:
            parts = dict(zip(packed.parts, tensors, strict=True))
            quantized = wrap(packed.format, parts, packed.shape, target.tensor.shape, target.dtype, packed.transposed)
            return target.name, quantized
        if result.destinations.start in self.overflowed:
            file = target.tensor.pieces[0].stored[0].blob
            warn(f"{file}: '{target.name}' overflows float16 and now holds infinities; use bfloat16")
        return target.name, tensors[0]

    def close(self) -> None:
        """Stop the lanes, and then let go of all memory. A traceback may keep this object for a long time."""
        if os.getpid() != self.process:  # the lanes, and whatever locks they held, stayed with the parent
            return
        for flight in self.flights:
            flight.abandon()
            for all_gather in flight.all_gathers:
                all_gather.gathered.set()
        self.workers.stop()
        for flight in self.flights:
            flight.tensors.clear()
        self.tensors.clear()
        self.staging.release()
        self.meter.close()

    def report(self, phases: dict[str, float]) -> Report:
        used = sorted(self.schedule.sizes.devices, key=str)
        by_triton = any(choose_backend(self.call.backend, device) == "triton" for device in used)
        first_task = next((batch.tasks[0] for batch in self.schedule.batches if batch.tasks), None)
        return Report(
            source=str(first_task.stored[0].blob) if first_task else "",
            tensors=len(self.targets),
            bytes_stored=self.schedule.nbytes,
            bytes_read=sum(fetcher.bytes_read for fetcher in self.fetchers),
            seconds=sum(phases.values()),
            phases=phases,
            backend="triton" if by_triton else "torch",
            devices=tuple(map(str, used)),
            lanes=len(self.fetchers),
            ranks=self.sharing_ranks.size if self.sharing_ranks else 1,
        )
