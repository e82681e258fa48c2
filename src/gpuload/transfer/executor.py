"""The one loading loop: allocate a batch, hand its windows to the lanes, and yield the batches that are complete."""

import sys
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from gpuload.errors import clear_frames, warn
from gpuload.quant.tensor import wrap
from gpuload.runtime import devices
from gpuload.runtime.devices import DTYPES
from gpuload.transfer import schedule as scheduling
from gpuload.transfer import settings, staging, tables
from gpuload.transfer.fetch import Fetcher
from gpuload.transfer.flight import Flight
from gpuload.transfer.lane import Lane
from gpuload.transfer.plan import SIDES, Batch, Result
from gpuload.transfer.targets import Target
from gpuload.transfer.windows import spread, windows
from gpuload.transfer.workers import Workers

Named = tuple[str, torch.Tensor]

_PROGRESS_SECONDS = 0.1


def transfer(
    targets: Sequence[Target], backend: str, progress: bool | None, bounded: bool = False
) -> Generator[Named, None, None]:
    """Yield each target, complete, in file order.

    With `bounded`, only so much is read ahead of the caller. Otherwise everything must fit, which is checked first.
    """
    run = _Run(targets, backend, progress, bounded)
    try:
        run.staging.allocate()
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


def _progress_bar(progress: bool | None, total: int) -> Any:
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not progress:
        return None
    from tqdm import tqdm

    return tqdm(total=total, desc="gpuload", unit="B", unit_scale=True)


def _require_unchanged(batch: Batch) -> None:
    by_file = {stored.blob.location: stored for task in batch.side_tasks + batch.tasks for stored in task.stored}
    for stored in by_file.values():
        stored.blob.store.require_unchanged(stored.blob, stored.name)


class _Run:
    """The caller's side of one load. It allocates, plans and compiles, and leaves every byte to the lanes."""

    def __init__(self, targets: Sequence[Target], backend: str, progress: bool | None, bounded: bool) -> None:
        chosen = settings.current()
        self.targets = targets
        self.backend = backend
        self.bounded = bounded
        self.schedule = scheduling.schedule(targets, chosen, backend, bounded)
        sizes = self.schedule.sizes
        if not bounded:
            in_order = [targets[result.target] for batch in self.schedule.batches for result in batch.begun]
            sizes = staging.fitted(sizes, [(target.device, target.allocations) for target in in_order])
        self.staging = shared = staging.Staging(sizes)
        is_cold: dict[str, bool] = {}
        self.workers = Workers(sizes.lanes, lambda number: Lane(number, shared, Fetcher(chosen.io, is_cold), backend))

        self.flying: deque[tuple[Batch, Flight]] = deque()
        self.tensors: dict[int, torch.Tensor] = {}  # by destination, from their allocation until they are yielded
        self.held = 0  # their bytes
        self.landed_bytes = 0  # as stored
        self.sides_submitted = 0  # batches that have sides; they take the slots in turn
        self.sides_landed = 0
        self.overflowed: set[int] = set()
        self.uncompiled = deque(self.schedule.decodings)
        self.bar = _progress_bar(progress, self.schedule.nbytes)

    def must_wait(self, batch: Batch) -> bool:
        if batch.side_bytes and self.sides_submitted - self.sides_landed == self.staging.sizes.side_slots:
            return True
        if not (self.bounded and self.flying and batch.begun):
            return False
        return self.held + batch.nbytes > scheduling.READ_AHEAD

    def submit(self, batch: Batch) -> None:
        for result in batch.begun:
            self.allocate(result)
        tensors = {task.destination: self.tensors[task.destination] for task in batch.tasks}
        limits = self.schedule.limits
        gather = batch.device in self.schedule.gathering
        side_windows = []
        if batch.side_bytes:
            slot = self.sides_submitted % self.staging.sizes.side_slots
            self.sides_submitted += 1
            tensors[SIDES] = self.staging.side_slot(batch.device, slot)
            side_windows = list(windows(batch.side_tasks, limits, gather))

        flight = Flight(batch.device, tensors, devices.allocated_event(batch.device), len(side_windows))
        self.flying.append((batch, flight))
        for window in side_windows:
            self.workers.submit(window, flight, is_side=True)
        main_windows: Any = windows(batch.tasks, limits, gather)
        if batch.device.type == "cpu" and batch.tasks:
            main_windows = spread(list(main_windows), self.staging.sizes.lanes)
        count = len(side_windows)
        for window in main_windows:
            self.workers.submit(window, flight, is_side=False)
            count += 1
        flight.windows = count

    def allocate(self, result: Result) -> None:
        target = self.targets[result.target]
        if target.packed:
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
            tables.kernel_for(*self.uncompiled.popleft(), self.backend)
        batch, flight = self.flying[0]
        while not flight.wait(None if self.bar is None else _PROGRESS_SECONDS):
            self.show_progress()
        _require_unchanged(batch)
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
            yield self.take(result)  # no local, so that a tensor is freed as soon as the caller drops it

    def show_progress(self) -> None:
        if self.bar is not None:
            done = self.landed_bytes + sum(sum(flight.done) for _, flight in self.flying)
            self.bar.update(min(done, self.bar.total) - self.bar.n)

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
        for _, flight in self.flying:
            flight.abandon()
        self.workers.stop()
        for _, flight in self.flying:
            flight.tensors.clear()
        self.tensors.clear()
        self.staging.release()
        if self.bar is not None:
            self.bar.close()
