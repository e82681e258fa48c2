"""The threads of a load. Each fetches a window into a host buffer, and then places it through a lane that is free.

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
from gpuload.runtime import host_buffers, limits, native
from gpuload.runtime.host_buffers import HostBuffer
from gpuload.transfer.group.division import Division
from gpuload.transfer.plan.pacing import MOST_DEPTH, Pacer, divide_buffers
from gpuload.transfer.plan.schedule import Plan
from gpuload.transfer.plan.sharing import SEGMENTS_OF_A_READER
from gpuload.transfer.plan.windows import Window
from gpuload.transfer.run.fetch import Fetcher, Route, route_to
from gpuload.transfer.run.flight import Flight
from gpuload.transfer.run.lane import Lane

_CUT_AT_ONCE = 16  # windows. After a large read every cache is cold, so cutting one at a time costs more.
_CANCEL_SECONDS = 0.5  # a read that has not ended so long after the load is left behind, with its buffer


@dataclass(eq=False)
class _Backlog:
    """Windows of one kind, in order, and the buffers that they hold."""

    windows: Iterator[Window]
    held: int = 0  # buffers
    cut: deque[Window] = field(default_factory=deque)

    def has_next(self) -> bool:
        if not self.cut:
            self.cut.extend(itertools.islice(self.windows, _CUT_AT_ONCE))
        return bool(self.cut)


@dataclass(slots=True, eq=False)
class _Transit:
    """A window between its backlog and its destinations."""

    window: Window
    backlog: _Backlog
    buffer: HostBuffer | None = None  # once it is fetched
    is_paced: bool = False
    can_stall: bool = False
    ready_at: float = 0.0


class Pipeline:
    """The methods without an underscore are for the caller's thread."""

    def __init__(
        self, plan: Plan, division: Division, flights: Sequence[Flight], lanes: Sequence[Lane], gpu: torch.device | None
    ) -> None:
        self.placed_bytes = 0
        self.placing_seconds = 0.0  # with the waits for a lane
        self.repeats = 0  # of requests that straggled
        self.has_written = False  # to any of the caller's own tensors
        self.fetchers: list[Fetcher] = []  # one for each thread

        self._flights = flights
        self._all_lanes = lanes
        self._gpu = gpu
        self._io = division.io
        self._buffer_bytes = division.budget.buffer
        self._routes: dict[str, Route] = {}

        most = division.budget.host_buffers
        self._shares = divide_buffers(most, has_rounds=bool(division.rounds))
        self._own = _Backlog(division.own)
        self._segments = _Backlog((window for round in division.rounds for _, window in round.given))
        self._received = _Backlog(iter(()))
        most_depth = plan.first_depth if plan.is_depth_fixed else MOST_DEPTH
        self._pacer: Pacer[_Transit] = Pacer(plan.first_depth, min(most_depth, most))
        self._has_waited = False  # for a store

        self._lock = threading.Lock()
        self._lanes = list(lanes)  # the free ones
        self._buffers: list[HostBuffer] = []
        self._free_buffers: list[HostBuffer] = []
        self._fetching = 0  # windows
        self._attempts: dict[Fetcher, _Transit] = {}
        self._stragglers: deque[_Transit] = deque()  # to be asked for again
        self._in_rounds: dict[Window, _Transit] = {}  # segments that are fetched, and windows that rounds are filling
        self._parked: dict[int, list[_Transit]] = {}  # by batch, until its flight can place them
        self._ready: deque[_Transit] = deque()
        self._writers = 0  # threads that may be writing to destinations
        self._may_write = True
        self._is_closed = False
        self._error: BaseException | None = None

        self._threads: dict[threading.Thread, Fetcher] = {}
        self._idle = 0
        self._wake_a_thread: SimpleQueue[None] = SimpleQueue()
        # Waking the caller for each window would cost as much as the window's own calls.
        self._wake_the_caller: SimpleQueue[None] = SimpleQueue()

    # For the caller

    def start(self, number: int) -> None:
        """A flight has been allocated."""
        with self._lock:
            self._flights[number].has_started = True
            self._unpark(number)
            self._recruit()

    def fetch_ahead(self) -> None:
        with self._lock:
            self._recruit()

    def sleep(self, seconds: float) -> None:
        """Until something that the caller may be waiting for has happened."""
        with suppress(Empty):
            self._wake_the_caller.get(timeout=seconds)

    def raise_error(self) -> None:
        """That of a thread, if one has failed."""
        if self._is_closed:
            raise self._error or RuntimeError("the load was ended, since the interpreter is exiting")

    def repeat_stragglers(self) -> None:
        with self._lock:
            late = self._pacer.stragglers(time.perf_counter())
            self._stragglers.extend(transit for transit in late if transit.can_stall)
            self._recruit()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is written to any destination meanwhile. Fetching goes on."""
        self._stop_writing()
        yield
        with self._lock:
            self._may_write = not self._is_closed
            self._recruit()

    def can_exchange(self, given: Sequence[Window], begun: Sequence[Window]) -> bool:
        """Whether a round's own segments are fetched, and there are buffers for the windows that it begins."""
        has_room = self._received.held + len(begun) <= self._shares.received
        return has_room and all(window in self._in_rounds for window in given)

    def begin_round(self, begun: Sequence[Window]) -> dict[Window, int]:
        """The address of each window that a round may read or fill."""
        for window in begun:
            with self._lock:
                self._received.held += 1
                buffer = self._free_buffers.pop() if self._free_buffers else None
            if buffer is None:
                buffer = host_buffers.take(self._buffer_bytes, self._gpu)
                self._buffers.append(buffer)
            with self._lock:
                self._in_rounds[window] = _Transit(window, self._received, buffer)
        with self._lock:
            return {window: transit.buffer.address for window, transit in self._in_rounds.items() if transit.buffer}

    def end_round(self, given: Sequence[Window], finished: Sequence[Window]) -> None:
        with self._lock:
            for window in given:
                self._release(self._in_rounds.pop(window))
            for window in finished:
                self._queue(self._in_rounds.pop(window))
            self._recruit()

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def close(self) -> None:
        """Once this has returned or raised, nothing writes to a destination again."""
        self._is_closed = True
        try:
            self._stop_writing()
        finally:
            with self._lock:
                reading = set(self._attempts)
                for fetcher in self.fetchers:
                    fetcher.cancel()
                    self._wake_a_thread.put(None)
        deadline = time.monotonic() + _CANCEL_SECONDS
        for thread, fetcher in self._threads.items():
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0) if fetcher in reading else None)
        self._give_back_buffers()

    def _stop_writing(self) -> None:
        """A second Ctrl-C is put off until the writers are done, which takes a window's time."""
        self._may_write = False
        interruption = None
        while True:
            try:
                with self._lock:
                    if not self._writers:
                        break
                self._wake_the_caller.get(timeout=0.05)
            except Empty:
                pass
            except BaseException as error:
                interruption = error
        self._wake_the_caller.put(None)  # in the place of any that this wait has taken
        if interruption:
            raise interruption

    def _give_back_buffers(self) -> None:
        with self._lock:
            buffers, self._buffers = self._buffers, []
            left_behind = [fetcher.buffer for fetcher in self._attempts]
            for waiting in self._free_buffers, self._in_rounds, self._parked, self._ready, self._stragglers:
                waiting.clear()
            self._error = None
        buffers = [buffer for buffer in buffers if buffer not in left_behind]
        for lane in self._all_lanes:
            if lane.table:
                buffers.append(lane.table)
                lane.table = None
        host_buffers.give_back(buffers)

    # With the lock held

    def _backlog_to_fetch(self) -> _Backlog | None:
        if self._fetching >= self._pacer.depth:
            return None
        ahead = self._pacer.ahead if self._has_waited else self._pacer.depth
        own = self._own
        segments = self._segments
        has_own = own.held < ahead and self._shares.allow(own.held, segments.held) and own.has_next()
        is_not_too_far = segments.held < ahead + SEGMENTS_OF_A_READER
        has_segment = is_not_too_far and self._shares.allow(segments.held, own.held) and segments.has_next()
        if has_segment and not (has_own and own.held < segments.held):
            return segments
        return own if has_own else None

    def _recruit(self) -> None:
        """If there is work, wake a thread or start one. That thread recruits the next."""
        second_attempts = len(self._attempts) - self._fetching + len(self._stragglers)
        may_start = len(self._threads) < self._pacer.depth + second_attempts
        if self._is_closed or not (self._idle or may_start):
            return
        can_place = self._ready and self._lanes and self._may_write
        if not (can_place or self._stragglers or self._backlog_to_fetch()):
            return
        if self._idle:
            self._idle -= 1
            self._wake_a_thread.put(None)
            return
        fetcher = Fetcher()
        # A daemon, so that neither a stream that was never closed nor a mount that hangs holds up the exit.
        thread = threading.Thread(target=self._serve, args=[fetcher], name="gpuload", daemon=True)
        self.fetchers.append(fetcher)
        self._threads[thread] = fetcher
        thread.start()

    def _queue(self, transit: _Transit) -> None:
        """A window is in its buffer."""
        window = transit.window
        if self._flights[window.batch].can_place(window):
            transit.ready_at = time.perf_counter()
            self._ready.append(transit)
        else:
            self._parked.setdefault(window.batch, []).append(transit)

    def _unpark(self, batch: int) -> None:
        for transit in self._parked.pop(batch, ()):
            self._queue(transit)

    def _release(self, transit: _Transit) -> None:
        assert transit.buffer
        transit.backlog.held -= 1
        self._free_buffers.append(transit.buffer)

    def _count_placed(self, transit: _Transit, flight: Flight) -> None:
        window = transit.window
        self._release(transit)
        self.placed_bytes += window.nbytes
        flight.bytes_left -= window.nbytes
        if window.is_side:
            flight.side_bytes_left -= window.nbytes
            if not flight.side_bytes_left:
                self._unpark(window.batch)
        if not flight.bytes_left or transit.backlog is self._received:
            self._wake_the_caller.put(None)

    def _begin_writing(self, flight: Flight) -> None:
        self._writers += 1
        if flight.borrowed:
            self.has_written = True

    def _end_writing(self) -> None:
        self._writers -= 1
        if not self._may_write:
            self._wake_the_caller.put(None)

    # For the threads

    def _serve(self, fetcher: Fetcher) -> None:
        try:
            native.run_alone()
            if self._gpu:
                torch.cuda.set_device(self._gpu)  # or this thread would open a context on GPU 0
                native.ignore_captures()
            is_one_gpu = self._gpu and len({flight.device for flight in self._flights}) == 1
            with limits.staying_near(self._gpu if is_one_gpu else None):
                self._work(fetcher)
        except BaseException as error:
            clear_frames(error)
            with self._lock:
                if not self._is_closed:
                    self._error = error
                    self._is_closed = True
            self._wake_the_caller.put(None)
        finally:
            fetcher.reset()

    def _work(self, fetcher: Fetcher) -> None:
        """Placing comes before fetching, since it frees a buffer."""
        current_gpu = self._gpu
        while True:
            lane = transit = None
            with self._lock:
                if self._is_closed:
                    return
                if self._ready and self._lanes and self._may_write:
                    transit = self._ready.popleft()
                    flight = self._flights[transit.window.batch]
                    lane = self._lanes.pop()
                    self._begin_writing(flight)
                else:
                    transit = self._take_to_fetch(fetcher)
                if transit is None:
                    self._idle += 1
            if transit is None:
                self._wake_a_thread.get()
            elif lane is None:
                self._fetch(transit, fetcher)
            else:
                self._place(transit, flight, lane, selects_gpu=flight.device != current_gpu)
                current_gpu = flight.device

    def _take_to_fetch(self, fetcher: Fetcher) -> _Transit | None:
        """With the lock held."""
        transit = None
        while self._stragglers and transit is None:
            straggler = self._stragglers.popleft()
            if straggler.buffer is None:
                transit = straggler
                self.repeats += 1
        if transit is None and (backlog := self._backlog_to_fetch()):
            transit = _Transit(backlog.cut.popleft(), backlog)
            backlog.held += 1
            self._fetching += 1
        if transit:
            self._attempts[fetcher] = transit
            fetcher.buffer = self._free_buffers.pop() if self._free_buffers else None
            self._recruit()
        return transit

    def _place(self, transit: _Transit, flight: Flight, lane: Lane, selects_gpu: bool) -> None:
        try:
            if self._ready:
                with self._lock:
                    self._recruit()
            if selects_gpu and flight.device.type == "cuda":
                torch.cuda.set_device(flight.device)
            assert transit.buffer
            flight.require_in_place(transit.window)
            lane.place(transit.window, transit.buffer, flight)
        except BaseException:
            with self._lock:
                self._end_writing()
            raise
        with self._lock:
            self._end_writing()
            self._lanes.append(lane)
            self.placing_seconds += time.perf_counter() - transit.ready_at
            self._count_placed(transit, flight)

    def _fetch(self, transit: _Transit, fetcher: Fetcher) -> None:
        window = transit.window
        if fetcher.buffer is None:
            fetcher.buffer = host_buffers.take(self._buffer_bytes, self._gpu)
            self._buffers.append(fetcher.buffer)
        route = self._route(window)
        began = time.perf_counter()
        flight = self._begin_fetch(transit, route, began) if not route.is_cached or not self._gpu else None
        try:
            if flight:
                flight.require_in_place(window)
                fetcher.into_destinations(window, fetcher.buffer.view, flight.addresses)
            else:
                fetcher.into_buffer(window, fetcher.buffer.view, route.direct and not window.has_gaps)
        except BaseException:
            with self._lock:
                if flight:
                    self._end_writing()
                if transit.buffer is None:  # or else another attempt came first, and cancelled this one
                    raise
        if not self._end_fetch(transit, fetcher, flight, began):
            fetcher.reset()

    def _route(self, window: Window) -> Route:
        """That of the window's first file, or of any other that is not local."""
        chosen = None
        for read in window.reads:
            blob = read.first.blob
            route = self._routes.get(blob.location)
            if route is None:
                route = self._routes[blob.location] = route_to(blob, self._io)
            if chosen is None or not route.is_local:
                chosen = route
        assert chosen
        return chosen

    def _begin_fetch(self, transit: _Transit, route: Route, now: float) -> Flight | None:
        """Returns the window's flight, if the read is to go straight into its destinations.

        That spares the CPU a copy. Only a local file may be read so, since the end of the load must wait for the read.
        """
        window = transit.window
        is_only_copied = transit.backlog is self._own and not (window.jobs or window.has_gaps or window.checked)
        with self._lock:
            if not (route.is_cached or transit.is_paced):
                transit.is_paced = self._has_waited = True
                transit.can_stall = not route.is_local
                self._pacer.begin(transit, window.nbytes, now)
            if not (is_only_copied and route.is_local and not route.direct and self._may_write):
                return None
            flight = self._flights[window.batch]
            if flight.device.type != "cpu" or not flight.can_place(window):
                return None
            self._begin_writing(flight)
            return flight

    def _end_fetch(self, transit: _Transit, fetcher: Fetcher, placed_in: Flight | None, began: float) -> bool:
        """Returns whether this attempt was the first to end."""
        now = time.perf_counter()
        fetcher.seconds += now - began
        with self._lock:
            buffer, fetcher.buffer = fetcher.buffer, None
            assert buffer
            del self._attempts[fetcher]
            if placed_in:
                self._end_writing()
            if self._is_closed:
                return True
            if transit.buffer:
                self._free_buffers.append(buffer)
                return False

            transit.buffer = buffer
            self._fetching -= 1
            if transit.is_paced:
                self._pacer.finish(transit, now)
            if transit.can_stall and self.repeats:
                for other, attempted in self._attempts.items():
                    if attempted is transit:
                        other.cancel()
            if placed_in:
                self._count_placed(transit, placed_in)
            elif transit.backlog is self._segments:
                self._in_rounds[transit.window] = transit
                self._wake_the_caller.put(None)
            else:
                self._queue(transit)
            return True
