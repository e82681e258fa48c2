"""The work of a load's threads. Each fetches a window into a host buffer, and then places it through a free lane.

There are as many threads as the store is worth, and as many lanes as the machine is. A window that cannot be placed yet
waits with its buffer, and its thread goes on. One lock guards all of this state, and is never held while bytes move.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import torch

from gpuload.errors import clear_frames
from gpuload.runtime import limits, native
from gpuload.runtime.host_buffers import HostBuffer
from gpuload.transfer.group.division import Division
from gpuload.transfer.plan.pacing import MOST_DEPTH, Pacer, divide_buffers
from gpuload.transfer.plan.schedule import Plan
from gpuload.transfer.plan.windows import Window
from gpuload.transfer.run.fetch import Fetcher, Route, Routes
from gpuload.transfer.run.flight import Flight
from gpuload.transfer.run.lane import Lane
from gpuload.transfer.run.threads import BufferPool, Workers, WriteGate

_CPU = torch.device("cpu")
_CUT_AT_ONCE = 32  # windows. After a large read every cache is cold, so cutting one at a time costs more.


@dataclass(eq=False)
class _Backlog:
    """Windows of one kind, in order, and the number of buffers that they hold."""

    windows: Iterator[Window]
    held: int = 0
    cut: deque[Window] = field(default_factory=deque)

    def cut_more(self) -> bool:
        self.cut.extend(itertools.islice(self.windows, _CUT_AT_ONCE))
        return bool(self.cut)


@dataclass(slots=True, eq=False)
class _Transit:
    """A window between its backlog and its destinations."""

    window: Window
    backlog: _Backlog
    buffer: HostBuffer | None = None  # once it is fetched
    paced_route: Route | None = None  # once the pacer knows of it
    ready_at: float = 0.0


class Pipeline:
    """The state that a load's threads share. The methods without an underscore are for the caller's thread."""

    def __init__(
        self, plan: Plan, division: Division, flights: Sequence[Flight], lanes: Sequence[Lane], gpu: torch.device | None
    ) -> None:
        self.placed_bytes = 0
        self.placing_seconds = 0.0  # with the waits for a lane
        self.repeats = 0  # of requests that straggled
        self.has_written = False  # to any of the caller's own tensors
        self.workers = Workers()

        self._flights = flights
        self._gpu = gpu
        self._has_several_devices = len(division.budget.all_devices) > 1
        self._fills_the_cpu = _CPU in division.budget.devices
        self._routes = Routes(division.io)
        self._pool = BufferPool(division.budget.buffer, gpu)
        self._shares = divide_buffers(division.budget.host_buffers, has_rounds=bool(division.rounds))
        most_depth = plan.first_depth if plan.is_depth_fixed else MOST_DEPTH
        self._pacer: Pacer[_Transit] = Pacer(plan.first_depth, min(most_depth, division.budget.host_buffers))
        self._ahead = self._pacer.depth  # a cached file needs no more

        self._lock = threading.Lock()
        self._gate = WriteGate(self._lock)
        self._own = _Backlog(division.own)
        self._segments = _Backlog(window for round in division.rounds for _, window in round.given)
        self._received = _Backlog(iter(()))
        self._fetching = 0  # windows
        self._attempts: dict[Fetcher, _Transit] = {}  # a straggler has several
        self._stragglers: deque[_Transit] = deque()  # to be asked for again
        self._in_rounds: dict[Window, _Transit] = {}  # segments that are fetched, and windows that rounds are filling
        self._parked: dict[int, list[_Transit]] = {}  # by batch, until its flight can place them
        self._ready: deque[_Transit] = deque()
        self._free_lanes = list(lanes)
        self._is_closed = False
        self._error: BaseException | None = None
        # Waking the caller for each window would cost as much as the window's own calls.
        self._news: SimpleQueue[None] = SimpleQueue()

    # For the caller

    def start(self, number: int) -> None:
        """Let the windows of a flight be placed, now that it is allocated."""
        with self._lock:
            self._flights[number].has_started = True
            self._unpark(number)
            self._recruit()

    def tick(self) -> None:
        """Begin to fetch, and ask again for what straggles. A second read of a local disk would be no faster."""
        with self._lock:
            for transit in self._pacer.stragglers(time.perf_counter()):
                if transit.paced_route and not transit.paced_route.is_local:
                    self._stragglers.append(transit)
            self._recruit()

    def sleep(self, seconds: float) -> None:
        """Sleep until a flight completes, a segment arrives or a thread fails."""
        with suppress(Empty):
            self._news.get(timeout=seconds)

    def raise_error(self) -> None:
        """Raise the error of a thread, if one has failed."""
        if self._is_closed:
            raise self._error or RuntimeError("the load was ended, since the interpreter is exiting")

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Nothing is written to any destination meanwhile. Fetching goes on."""
        self._gate.shut()
        yield
        with self._lock:
            self._gate.is_open = not self._is_closed
            self._recruit()

    def can_exchange(self, given: Sequence[Window], begun: Sequence[Window]) -> bool:
        """Whether a round's own segments are fetched, and there are buffers for the windows that it begins."""
        has_room = self._received.held + len(begun) <= self._shares.received
        return has_room and all(window in self._in_rounds for window in given)

    def begin_round(self, begun: Sequence[Window]) -> dict[Window, int]:
        """The address of each window that a round may read or fill."""
        transits = {window: _Transit(window, self._received, self._pool.take()) for window in begun}
        with self._lock:
            self._received.held += len(begun)
            self._in_rounds |= transits
            return {window: transit.buffer.address for window, transit in self._in_rounds.items() if transit.buffer}

    def end_round(self, given: Sequence[Window], finished: Sequence[Window]) -> None:
        with self._lock:
            for window in given:
                self._release(self._in_rounds.pop(window))
            for window in finished:
                self._queue(self._in_rounds.pop(window), time.perf_counter())
            self._recruit()

    def close(self) -> None:
        """Once this has returned or raised, nothing writes to a destination again."""
        self._is_closed = True
        try:
            self._gate.shut()
        finally:
            with self._lock:
                reading = set(self._attempts)
                self.workers.dismiss()
        self.workers.join(reading)
        with self._lock:
            for waiting in self._in_rounds, self._parked, self._ready, self._stragglers:
                waiting.clear()
            self._error = None
        self._pool.close()

    # With the lock held

    def _backlog_to_fetch(self) -> _Backlog | None:
        if self._fetching >= self._pacer.depth:
            return None
        for kind in self._shares.choose(self._ahead, self._own.held, self._segments.held):
            backlog = self._own if kind == "own" else self._segments
            if backlog.cut or backlog.cut_more():
                return backlog
        return None

    def _recruit(self) -> None:
        """If there is work, wake a thread or start one. That thread recruits the next."""
        second_attempts = len(self._attempts) - self._fetching + len(self._stragglers)
        has_thread = self.workers.idle or len(self.workers.fetchers) < self._pacer.depth + second_attempts
        if has_thread and not self._is_closed:
            can_place = self._ready and self._free_lanes and self._gate.is_open
            if can_place or self._stragglers or self._backlog_to_fetch():
                self.workers.wake_or_start(self._serve)

    def _take_to_fetch(self, fetcher: Fetcher) -> _Transit | None:
        while self._stragglers and self._stragglers[0].buffer:  # its answer has come meanwhile
            self._stragglers.popleft()
        if self._stragglers:
            transit = self._stragglers.popleft()
            self.repeats += 1
        elif backlog := self._backlog_to_fetch():
            transit = _Transit(backlog.cut.popleft(), backlog)
            backlog.held += 1
            self._fetching += 1
        else:
            return None
        self._attempts[fetcher] = transit
        return transit

    def _queue(self, transit: _Transit, now: float) -> None:
        """Queue a fetched window for a lane, or park it until its flight can take it."""
        window = transit.window
        if self._flights[window.batch].can_place(window):
            transit.ready_at = now
            self._ready.append(transit)
        else:
            self._parked.setdefault(window.batch, []).append(transit)

    def _unpark(self, batch: int) -> None:
        for transit in self._parked.pop(batch, ()):
            self._queue(transit, time.perf_counter())

    def _release(self, transit: _Transit) -> None:
        assert transit.buffer
        transit.backlog.held -= 1
        self._pool.put(transit.buffer)

    def _count_placed(self, transit: _Transit, flight: Flight) -> None:
        window = transit.window
        self._release(transit)
        self.placed_bytes += window.nbytes
        flight.bytes_left -= window.nbytes
        if window.has_scales:
            flight.scale_bytes_left -= window.nbytes
            if not flight.scale_bytes_left:
                self._unpark(window.batch)
        if not flight.bytes_left or transit.backlog is self._received:
            self._news.put(None)

    # For the threads

    def _serve(self, fetcher: Fetcher) -> None:
        try:
            native.run_alone()
            if self._gpu:
                torch.cuda.set_device(self._gpu)  # or this thread would open a context on GPU 0
                native.ignore_captures()
            with limits.stay_near(None if self._has_several_devices else self._gpu):
                self._work(fetcher)
        except BaseException as error:
            clear_frames(error)
            with self._lock:
                if not self._is_closed:
                    self._error = error
                    self._is_closed = True
            self._news.put(None)
        finally:
            self._gate.leave(fetcher)
            fetcher.reset()

    def _work(self, fetcher: Fetcher) -> None:
        """Placing comes before fetching, since it frees a buffer."""
        while True:
            lane = None
            with self._lock:
                if self._is_closed:
                    return
                if self._ready and self._free_lanes and self._gate.is_open:
                    transit: _Transit | None = self._ready.popleft()
                    lane = self._free_lanes.pop()
                    self._gate.enter(fetcher)
                else:
                    transit = self._take_to_fetch(fetcher)
                if transit:
                    self._recruit()
                else:
                    self.workers.idle += 1
            if transit is None:
                self.workers.sleep()
            elif lane:
                self._place(transit, lane, fetcher)
            else:
                self._fetch(transit, fetcher)

    def _place(self, transit: _Transit, lane: Lane, fetcher: Fetcher) -> None:
        assert transit.buffer
        flight = self._flights[transit.window.batch]
        if self._has_several_devices and flight.device.type == "cuda":
            torch.cuda.set_device(flight.device)
        if flight.borrowed:
            self._claim_borrowed(flight, transit.window)
        lane.place(transit.window, transit.buffer, flight)
        self._gate.leave(fetcher)
        with self._lock:
            self._free_lanes.append(lane)
            self.placing_seconds += time.perf_counter() - transit.ready_at
            self._count_placed(transit, flight)

    def _claim_borrowed(self, flight: Flight, window: Window) -> None:
        flight.require_in_place(window)
        self.has_written = True

    def _fetch(self, transit: _Transit, fetcher: Fetcher) -> None:
        window = transit.window
        buffer = self._pool.take()
        route = self._routes.of(window)
        began = time.perf_counter()
        if not (route.is_cached or transit.paced_route):
            with self._lock:
                transit.paced_route = route
                self._pacer.begin(transit, window.nbytes, began)
                self._ahead = self._pacer.ahead

        flight = self._enter_to_read_in_place(transit, route, fetcher) if self._fills_the_cpu else None
        try:
            if flight:
                fetcher.into_destinations(window, buffer.view, flight.addresses)
                self._gate.leave(fetcher)
            else:
                fetcher.into_buffer(window, buffer.view, route.direct and not window.has_gaps)
        except BaseException:
            if transit.buffer is None:  # or else another attempt came first, and cancelled this one
                raise

        now = time.perf_counter()
        fetcher.seconds += now - began
        with self._lock:
            del self._attempts[fetcher]
            is_first = transit.buffer is None and not self._is_closed
            if is_first:
                transit.buffer = buffer
                self._count_fetched(transit, flight, now)
        if not is_first:
            self._pool.put(buffer)
            fetcher.reset()

    def _enter_to_read_in_place(self, transit: _Transit, route: Route, fetcher: Fetcher) -> Flight | None:
        """Returns the window's flight, if the read is to go straight into its destinations.

        That spares the CPU a copy. Only a local file may be read so, since the end of the load must wait for the read.
        """
        window = transit.window
        is_only_copied = transit.backlog is self._own and not (window.jobs or window.has_gaps or window.checked)
        if not (is_only_copied and route.is_local and not route.direct):
            return None
        flight = self._flights[window.batch]
        with self._lock:
            if not (flight.device == _CPU and flight.can_place(window) and self._gate.is_open):
                return None
            self._gate.enter(fetcher)
        if flight.borrowed:
            self._claim_borrowed(flight, window)
        return flight

    def _count_fetched(self, transit: _Transit, placed_in: Flight | None, now: float) -> None:
        """Pass a fetched window on, and cancel other attempts at it. The lock must be held."""
        self._fetching -= 1
        if transit.paced_route:
            self._pacer.finish(transit, now)
        if len(self._attempts) > self._fetching:
            for other, attempted in self._attempts.items():
                if attempted is transit:
                    other.cancel()
        if placed_in:
            self._count_placed(transit, placed_in)
        elif transit.backlog is self._segments:
            self._in_rounds[transit.window] = transit
            self._news.put(None)
        else:
            self._queue(transit, now)
