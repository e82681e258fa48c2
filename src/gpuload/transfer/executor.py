"""The one loading loop: allocate a batch, hand its windows to the lanes, and yield the batches that are complete."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gpuload.errors import clear_frames, warn
from gpuload.quant.backends import choose_backend
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime import devices
from gpuload.runtime.devices import DTYPES
from gpuload.transfer import progress, schedule, sharing, staging, tables
from gpuload.transfer.fetch import Fetcher
from gpuload.transfer.flight import Flight
from gpuload.transfer.lane import Lane
from gpuload.transfer.plan import SIDES, Batch, Result
from gpuload.transfer.progress import Meter, Progress
from gpuload.transfer.ranks import Ranks, together
from gpuload.transfer.report import Report, log
from gpuload.transfer.targets import Target
from gpuload.transfer.windows import Window, spread, windows
from gpuload.transfer.workers import Order, Workers

Named = tuple[str, torch.Tensor]

_RESULTS_A_CHECK = 16  # how often ranks that each load their own shards look for a failure


class Call(NamedTuple):
    """How the user asked for a load."""

    backend: str
    progress: Progress
    group: Any = None  # as `together` takes it
    opening_seconds: float | None = None  # None for a load that gpuload makes for itself, which is not logged
    bounded: bool = False  # only so much is read ahead of the caller; otherwise everything must fit


def transfer(targets: Sequence[Target], call: Call) -> Generator[Named, None, Report]:
    """Yield each target, complete, in file order."""
    started = time.perf_counter()
    with together(call.group) as ranks:
        run = _Run(targets, call, ranks)
        planned = time.perf_counter()
        try:
            run.staging.allocate()
            run.show_progress()
            for batch in run.schedule.batches:
                while run.must_wait(batch):
                    yield from run.land()
                run.submit(batch)
            while run.flying:
                yield from run.land()
        except BaseException as error:
            clear_frames(error)
            raise
        finally:
            run.close()

    phases = {"open": call.opening_seconds or 0.0, "plan": planned - started, "transfer": time.perf_counter() - planned}
    report = run.report(phases)
    if call.opening_seconds is not None:
        log(report)
    return report


def _require_unchanged(batch: Batch) -> None:
    by_file = {stored.blob.location: stored for task in batch.side_tasks + batch.tasks for stored in task.stored}
    for stored in by_file.values():
        stored.blob.store.require_unchanged(stored.blob, stored.name)


class _Run:
    """The caller's side of one load. It allocates, plans and compiles, and leaves every byte to the lanes."""

    def __init__(self, targets: Sequence[Target], call: Call, ranks: Ranks | None) -> None:
        self.targets = targets
        self.call = call
        self.ranks = ranks
        self.process = os.getpid()
        self.schedule = schedule.schedule(targets, call.backend, call.bounded, ranks)
        self.sharers = ranks if self.schedule.shared else None
        self.staging = memory = staging.Staging(self.schedule.sizes)
        is_cold: dict[str, bool] = {}
        self.fetchers = fetchers = [Fetcher(self.schedule.io, is_cold) for _ in range(memory.sizes.lanes)]
        self.workers = Workers(len(fetchers), lambda number: Lane(number, memory, fetchers[number], call.backend))

        self.flying: deque[tuple[Batch, Flight]] = deque()
        self.tensors: dict[int, torch.Tensor] = {}  # by destination, from their allocation until they are yielded
        self.held = 0  # their bytes
        self.landed_bytes = 0  # as stored
        self.yielded = 0
        self.sides_submitted = 0  # batches that have sides; they take the slots in turn
        self.sides_landed = 0
        self.overflowed: set[int] = set()
        self.uncompiled = deque(self.schedule.decodings)
        self.meter = Meter(call.progress, self.schedule.nbytes)

    def must_wait(self, batch: Batch) -> bool:
        if batch.side_bytes and self.sides_submitted - self.sides_landed == self.staging.sizes.side_slots:
            return True
        if not (self.call.bounded and self.flying and batch.begun):
            return False
        return self.held + batch.nbytes > schedule.READ_AHEAD

    def submit(self, batch: Batch) -> None:
        for result in batch.begun:
            self.allocate(result)
        tensors = {task.destination: self.tensors[task.destination] for task in batch.tasks}
        limits = self.schedule.limits
        most_reads = self.schedule.most_reads
        gather = batch.device in self.schedule.gathering
        side_windows = []
        if batch.side_bytes:
            slot = self.sides_submitted % self.staging.sizes.side_slots
            self.sides_submitted += 1
            tensors[SIDES] = self.staging.side_slot(batch.device, slot)
            side_windows = list(windows(batch.side_tasks, limits, most_reads, gather))

        flight = Flight(batch.device, tensors, devices.allocated_event(batch.device), len(side_windows))
        self.flying.append((batch, flight))
        count = self.hand_out(side_windows, flight, is_side=True)
        main_windows: Iterable[Window] = windows(batch.tasks, limits, most_reads, gather)
        if batch.device.type == "cpu" and batch.tasks and not self.sharers:
            main_windows = spread(list(main_windows), self.staging.sizes.lanes)
        flight.windows = count + self.hand_out(main_windows, flight, is_side=False)

    def hand_out(self, ordered: Iterable[Window], flight: Flight, is_side: bool) -> int:
        """Returns how many."""
        count = 0
        for window in ordered:
            turn = None
            if self.sharers:
                turn = sharing.Turn(window, self.sharers)
                flight.turns.append(turn)
            self.workers.submit(Order(window, flight, is_side, turn))
            count += 1
        return count

    def allocate(self, result: Result) -> None:
        target = self.targets[result.target]
        if target.packed and isinstance(target.into, QuantTensor):
            for number, name in zip(result.destinations, target.packed.parts, strict=True):
                self.tensors[number] = target.into.parts[name]
        elif target.packed:
            for number, part in zip(result.destinations, target.packed.parts.values(), strict=True):
                self.tensors[number] = devices.empty(part.shape, DTYPES[part.format], target.device)
        elif target.into is None:
            self.tensors[result.destinations[0]] = devices.empty(target.tensor.shape, target.dtype, target.device)
        else:
            self.tensors[result.destinations[0]] = target.into
        self.held += result.nbytes

    def land(self) -> Iterator[Named]:
        """Wait for the oldest batch, and yield what it completes."""
        while self.uncompiled:  # while the lanes read
            tables.kernel_for(*self.uncompiled.popleft(), self.call.backend)
        batch, flight = self.flying[0]
        if self.sharers:
            self.gather(flight, self.sharers)
        while not flight.wait(progress.SECONDS if self.meter.is_watched else None):
            self.show_progress()
        _require_unchanged(batch)
        if self.sharers:  # another rank's file may have changed under it
            self.sharers.check()

        self.flying.popleft()
        self.landed_bytes += sum(flight.done)
        self.show_progress()
        if batch.side_bytes:
            self.sides_landed += 1
        flight.tensors.clear()
        for warning in flight.warnings:
            warn(warning)
        self.overflowed |= flight.overflowed
        for result in batch.finished:
            # The caller of a stream may run collectives of its own, which a rank that has failed would never join.
            if self.ranks and not self.sharers and (self.call.bounded or self.yielded % _RESULTS_A_CHECK == 0):
                self.ranks.check()
            self.yielded += 1
            yield self.take(result)  # no local, so that a tensor is freed as soon as the caller drops it
            if os.getpid() != self.process:
                raise RuntimeError("a stream cannot go on in a forked child, which has no lanes; begin a new one there")

    def gather(self, flight: Flight, ranks: Ranks) -> None:
        """Half of the lanes at a time, while the other half read."""
        at_once = max(self.staging.sizes.lanes // 2, 1)
        for first in range(0, len(flight.turns), at_once):
            turns = flight.turns[first : first + at_once]
            for turn in turns:
                while not turn.fetched.wait(progress.SECONDS):
                    flight.wait(0)  # which raises a lane's error
                    self.show_progress()
            sharing.gather(turns, ranks)
            self.show_progress()

    def show_progress(self) -> None:
        if self.meter.is_watched:
            self.meter.show(self.landed_bytes + sum(sum(flight.done) for _, flight in self.flying))

    def take(self, result: Result) -> Named:
        target = self.targets[result.target]
        tensors = [self.tensors.pop(number) for number in result.destinations]
        self.held -= result.nbytes
        if target.packed:
            format, parts, base, transposed = target.packed
            loaded = dict(zip(parts, tensors, strict=True))
            return target.name, wrap(format, loaded, base, target.tensor.shape, target.dtype, transposed)
        if result.destinations[0] in self.overflowed:
            file = target.tensor.pieces[0].stored[0].blob
            warn(f"{file}: '{target.name}' overflows float16 and now holds infinities; use bfloat16")
        return target.name, tensors[0]

    def close(self) -> None:
        """Stop the lanes, and then let go of all memory. A traceback may keep this object for a long time."""
        if os.getpid() != self.process:  # the lanes, and whatever locks they held, stayed with the parent
            return
        for _, flight in self.flying:
            flight.abandon()
            for turn in flight.turns:
                turn.gathered.set()
        self.workers.stop()
        for _, flight in self.flying:
            flight.tensors.clear()
        self.tensors.clear()
        self.staging.release()
        self.meter.close()

    def report(self, phases: dict[str, float]) -> Report:
        used = sorted({batch.device for batch in self.schedule.batches}, key=str)
        by_triton = any(choose_backend(self.call.backend, device) == "triton" for device in used)
        first_file = next((task.stored[0].blob for batch in self.schedule.batches for task in batch.tasks), "")
        return Report(
            source=str(first_file),
            tensors=len(self.targets),
            bytes_stored=self.schedule.nbytes,
            bytes_read=sum(fetcher.bytes_read for fetcher in self.fetchers),
            seconds=sum(phases.values()),
            phases=phases,
            backend="triton" if by_triton else "torch",
            devices=tuple(map(str, used)),
            lanes=len(self.fetchers),
            ranks=self.sharers.size if self.sharers else 1,
        )
