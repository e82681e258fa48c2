"""The one loading loop. The caller's thread allocates, compiles and exchanges, and leaves the rest to a pipeline."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.errors import clear_frames
from gpuload.quant.backends import choose_backend, with_triton
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime import devices
from gpuload.runtime.devices import DTYPES
from gpuload.storage.collector import pause_collector
from gpuload.storage.waiting import TICK_SECONDS, watch
from gpuload.transfer.call import Call, Meter, every_tick
from gpuload.transfer.group.division import Round, divide
from gpuload.transfer.group.exchange import exchange
from gpuload.transfer.plan import schedule
from gpuload.transfer.plan.batches import SCALES, Result
from gpuload.transfer.plan.forms import Decoding
from gpuload.transfer.plan.targets import Target
from gpuload.transfer.report import Report, log
from gpuload.transfer.run.flight import Borrowed, Flight
from gpuload.transfer.run.lane import Lane
from gpuload.transfer.run.pipeline import Pipeline
from gpuload.transfer.run.staging import Staging

if TYPE_CHECKING:
    from gpuload.lazy import Stored
    from gpuload.transfer.run.tables import TableKernel

Named = tuple[str, torch.Tensor]

_PARTLY_WRITTEN = "The module is partly written: it mixes old and new weights. Load it again before using it."

_running: set[Pipeline] = set()
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _close_all() -> None:
    """A thread that is still in torch when the interpreter ends would abort it."""
    for pipeline in list(_running):
        pipeline.close()


class Load:
    """Gives each target, complete, in file order.

        with Load(targets, call) as load:
            weights = dict(load)
        print(load.report)

    However the block ends, nothing writes to a tensor afterwards. Unless `streaming`, everything must fit at once.
    """

    report: Report  # once every target has been given

    def __init__(self, targets: Sequence[Target], call: Call, backend: str = "auto", streaming: bool = False) -> None:
        self._began = time.perf_counter()
        self._targets = targets
        self._call = call
        self._ranks = call.ranks
        self._backend = backend
        self._streaming = streaming
        self._process = os.getpid()

        with _real_tensors(), call.opening():
            call.ranks.follow(target.device for target in targets)
            self._plan = schedule.plan(targets, backend, streaming, exchanges_on_a_gpu=call.ranks.device.type == "cuda")
            meanwhile = every_tick(call.before_the_total_is_known)
            division = divide(self._plan, targets, streaming, call.ranks, meanwhile)
        self._rounds = deque(division.rounds)
        self._round_count = len(division.rounds)
        self._rounds_needed = division.rounds_needed
        self._stops = deque(division.stops.items())
        self._flights = [Flight(batch) for batch in self._plan.batches]
        self._staging = Staging(division.budget)
        self._kernels: dict[tuple[Decoding, torch.device], TableKernel] = {}
        self._lanes = [Lane(number, self._staging, self._kernels, backend) for number in range(division.budget.lanes)]
        self._pipeline = Pipeline(self._plan, division, self._flights, self._lanes, self._staging.gpu)
        self._meter = Meter(call.progress, self._plan.nbytes)
        self._borrowed = _find_borrowed(targets, self._plan)

        self._started = 0  # how many flights have started
        self._needed = 0  # so many must start, whatever a stream's read-ahead says
        self._slot_users: deque[Flight] = deque()  # the latest flights with scales, which take the slots in turn
        self._slots_taken = 0
        self._tensors: dict[int, torch.Tensor] = {}  # by destination, from their allocation until they are given
        self._held_bytes = 0  # of `_tensors`
        self._given = 0  # how many tensors the caller has got
        self._next_tick = 0.0
        self._seconds = dict.fromkeys(("pipeline", "device", "caller"), 0.0)
        self._planned = time.perf_counter()

    def __enter__(self) -> Load:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() != self._process:  # the threads, and whatever locks they held, stayed with the parent
            return
        if threading.current_thread() in self._pipeline.workers.fetchers:
            # A garbage collection has dropped a stream on one of its own threads, which cannot wait for itself.
            threading.Thread(target=self._close, daemon=True).start()
            return
        try:
            self._close()
        finally:
            if self._pipeline.has_written:
                self._admit_writes(error)
            clear_frames(error)

    def __iter__(self) -> Iterator[Named]:
        _running.add(self._pipeline)
        with _real_tensors():
            self._begin()
        for number, flight in enumerate(self._flights):
            with _real_tensors():
                self._complete(number)
            for result in flight.batch.finished:
                with _real_tensors():
                    if result.reaches_the_user and self._stops and self._stops[0][0] == self._given:
                        self._pass_stop()
                    ready = self._take(result)
                paused_at = time.perf_counter()
                while ready:
                    yield ready.pop()  # no local, so that a tensor is freed as soon as the caller drops it
                self._seconds["caller"] += time.perf_counter() - paused_at
                if os.getpid() != self._process:
                    raise RuntimeError("a stream cannot go on in a forked child; begin a new one there")
        with _real_tensors():
            while self._stops:  # those of ranks that have more results
                self._pass_stop()
        for borrowed in self._borrowed.values():
            borrowed.require_in_place()
        self._close()
        self.report = self.report_so_far()
        if self._call.started is not None:
            log(self.report)

    def _begin(self) -> None:
        """Kernels are compiled while the first windows are fetched, so that no thread is ever inside the compiler."""
        self._show_progress()
        began = time.perf_counter()
        self._staging.allocate()
        if self._staging.gpu:
            self._pipeline.tick()
        for decoding, device in self._plan.decodings:
            if decoding.kernel:
                kernel = with_triton(self._backend, device, functools.partial(_compile, decoding, device))
                if kernel:
                    self._kernels[decoding, device] = kernel
        self._seconds["device"] += time.perf_counter() - began
        self._start_flights()
        self._pipeline.tick()

    # Flights

    def _start_flights(self) -> None:
        """Allocate and start as many flights as there is room for."""
        while self._started < len(self._flights) and self._has_room_for(self._flights[self._started]):
            began = time.perf_counter()
            self._allocate(self._flights[self._started])
            self._pipeline.start(self._started)
            self._started += 1
            self._seconds["device"] += time.perf_counter() - began

    def _has_room_for(self, flight: Flight) -> bool:
        batch = flight.batch
        are_slots_full = len(self._slot_users) == self._staging.budget.scale_slots
        if batch.scale_bytes and are_slots_full and not self._slot_users[0].is_complete:
            return False
        if self._streaming and batch.begun and self._started >= self._needed:
            return self._held_bytes + batch.nbytes <= schedule.READ_AHEAD
        return True

    def _allocate(self, flight: Flight) -> None:
        batch = flight.batch
        for result in batch.begun:
            destinations = _make_destinations(self._targets[result.target])
            self._tensors.update(zip(result.destinations, destinations, strict=True))
            self._held_bytes += result.nbytes
        flight.tensors = {transfer.destination: self._tensors[transfer.destination] for transfer in batch.transfers}
        if batch.scale_bytes:
            slots = self._staging.budget.scale_slots
            flight.tensors[SCALES] = self._staging.scale_slot(batch.device, self._slots_taken % slots)
            self._slots_taken += 1
            self._slot_users.append(flight)
            if len(self._slot_users) > slots:
                self._slot_users.popleft()
        flight.addresses = {number: tensor.data_ptr() for number, tensor in flight.tensors.items()}
        flight.allocated = devices.allocated_event(batch.device)
        flight.borrowed = {number: self._borrowed[number] for number in flight.tensors if number in self._borrowed}

    def _complete(self, number: int) -> None:
        """Wait until a flight's windows are placed, and are known to have come from unchanged files."""
        flight = self._flights[number]
        self._needed = max(self._needed, number + 1)
        self._run_rounds(self._rounds_needed.get(number, 0))
        self._wait_until(lambda: flight.is_complete)
        flight.tensors.clear()
        batch = flight.batch
        self._require_unchanged(
            [stored for transfer in batch.scale_transfers + batch.transfers for stored in transfer.stored]
        )
        if number == len(self._flights) - 1 or time.perf_counter() > self._next_tick:
            self._tick()

    def _require_unchanged(self, tensors: Sequence[Stored]) -> None:
        """Check each of these tensors' files once. On a mount, even that can hang."""
        by_file = {stored.blob.location: stored for stored in tensors}
        with watch(self._keep_going):
            for stored in by_file.values():
                stored.blob.store.require_unchanged(stored.blob, stored.name)

    def _take(self, result: Result) -> list[Named]:
        """Let go of a complete result. Returns what the caller is to get for it."""
        target = self._targets[result.target]
        tensors = [self._tensors.pop(number) for number in result.destinations]
        self._held_bytes -= result.nbytes
        self._given += result.reaches_the_user
        return [(target.name, target.wrap_parts(tensors) if target.packed else tensors[0])]

    # Rounds

    def _pass_stop(self) -> None:
        _, rounds = self._stops.popleft()
        self._run_rounds(rounds)
        self._ranks.meet(self._keep_going, is_a_stop=True)

    def _run_rounds(self, count: int) -> None:
        """Run rounds until `count` have run since the load began."""
        while self._round_count - len(self._rounds) < count:
            self._run_round(self._rounds.popleft())

    def _run_round(self, round: Round) -> None:
        given = [window for _, window in round.given]
        self._needed = max(self._needed, round.flights)
        self._wait_until(lambda: self._pipeline.can_exchange(given, round.begun))
        self._require_unchanged([window.reads[0].first for window in given])
        addresses = self._pipeline.begin_round(round.begun)
        exchange(round, addresses, *self._staging.for_exchange(), self._ranks, self._keep_going)
        self._pipeline.end_round(given, round.finished)

    # Waiting

    @pause_collector(False)
    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._keep_going()
        while not condition():
            began = time.perf_counter()
            self._pipeline.sleep(max(self._next_tick - began, 0))
            self._seconds["pipeline"] += time.perf_counter() - began
            self._keep_going()

    def _keep_going(self) -> None:
        """What the caller's thread has to do, whatever it is waiting for."""
        self._pipeline.raise_error()
        self._start_flights()
        if time.perf_counter() >= self._next_tick:
            self._tick()

    def _tick(self) -> None:
        self._pipeline.tick()
        self._ranks.check()
        self._show_progress()

    def _show_progress(self) -> None:
        began = time.perf_counter()
        if self._meter.is_watched:
            # The user's function may move or free the user's tensors, which must not happen under a write.
            with self._pipeline.pause() if self._borrowed and callable(self._call.progress) else nullcontext():
                self._meter.show(self._pipeline.placed_bytes)
        now = time.perf_counter()
        self._seconds["caller"] += now - began
        self._next_tick = now + TICK_SECONDS

    # The end

    def _close(self) -> None:
        """Stop the threads, and then let go of all memory. A traceback may keep this object for a long time."""
        try:
            self._pipeline.close()
        finally:
            _running.discard(self._pipeline)
            for flight in self._flights:
                flight.tensors.clear()
            for lane in self._lanes:
                lane.close()
            self._tensors.clear()
            self._staging.release()
            self._meter.close()

    def _admit_writes(self, error: BaseException | None) -> None:
        """The caller's tensors were written behind torch's back. Autograd must refuse graphs with their old values."""
        filled = [target.into for target in self._targets if target.into is not None]
        torch.autograd.graph.increment_version([tensor for tensor in filled if not tensor.is_inference()])
        if error is not None:
            error.add_note(_PARTLY_WRITTEN)

    def report_so_far(self) -> Report:
        """Also for a load that was ended early."""
        pipeline = self._pipeline
        fetchers = pipeline.workers.fetchers.values()
        opened = self._began - (self._call.started or self._began)
        phases = {"open": opened, "plan": self._planned - self._began, "transfer": time.perf_counter() - self._planned}

        # The caller waits for the pipeline as a whole. That wait is divided as the time of its windows was.
        reading_seconds = sum(fetcher.seconds for fetcher in fetchers)
        reading_share = reading_seconds / ((reading_seconds + pipeline.placing_seconds) or 1)
        waits = {
            "storage": self._seconds["pipeline"] * reading_share,
            "ranks": self._ranks.seconds,
            "device": self._seconds["device"] + self._seconds["pipeline"] * (1 - reading_share),
            "caller": self._seconds["caller"],
        }
        failed_requests = sum(fetcher.retries for fetcher in fetchers)
        used = sorted(self._staging.budget.devices, key=str)
        by_triton = any(choose_backend(self._backend, device) == "triton" for device in used)
        return Report(
            source=min(self._plan.files, default=""),
            tensors=self._given,
            bytes_stored=self._plan.nbytes,
            bytes_read=sum(fetcher.bytes_read for fetcher in fetchers),
            requests=sum(fetcher.requests for fetcher in fetchers) + failed_requests,
            retries=pipeline.repeats + failed_requests,
            read_mode=" and ".join(sorted({mode for fetcher in fetchers for mode in fetcher.modes})),
            seconds=sum(phases.values()),
            phases=phases,
            waits=waits,
            backend="triton" if by_triton else "torch",
            devices=tuple(map(str, used)),
            lanes=len(fetchers),
            ranks=self._ranks.size if self._round_count else 1,
        )


def _real_tensors() -> AbstractContextManager[object]:
    """Lanes write by address, so they need real memory even if the caller's dispatch mode makes fake tensors."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def _compile(decoding: Decoding, device: torch.device) -> TableKernel | None:
    from gpuload.transfer.run import tables  # it imports Triton, which a plain load does without

    return tables.kernel_for(decoding, device)


def _make_destinations(target: Target) -> list[torch.Tensor]:
    """The tensors that a target's bytes go into: new ones, or those that it is to fill."""
    if target.packed is None:
        if target.into is None:
            return [devices.empty(target.tensor.shape, target.dtype, target.device)]
        return [target.into]
    if isinstance(target.into, QuantTensor):
        return [target.into.parts[name] for name in target.packed.parts]
    return [devices.empty(part.shape, DTYPES[part.format], target.device) for part in target.packed.parts.values()]


def _find_borrowed(targets: Sequence[Target], plan: schedule.Plan) -> dict[int, Borrowed]:
    """The destinations that are the caller's own, by their numbers."""
    borrowed = {}
    for batch in plan.batches:
        for result in batch.begun:
            target = targets[result.target]
            if target.fills_callers_tensor:
                for number, tensor in zip(result.destinations, _make_destinations(target), strict=True):
                    borrowed[number] = Borrowed(target.name, tensor, tensor.untyped_storage().data_ptr())
    return borrowed
