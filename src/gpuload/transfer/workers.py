"""The lanes' threads. `concurrent.futures` can lose track of a thread that Ctrl-C interrupts as it starts."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from gpuload.errors import clear_frames
from gpuload.runtime.native import run_alone
from gpuload.transfer.flight import Flight
from gpuload.transfer.lane import Lane
from gpuload.transfer.sharing import Turn
from gpuload.transfer.windows import Window


class Order(NamedTuple):
    window: Window
    flight: Flight
    is_side: bool
    turn: Turn | None


class Workers:
    """Windows are begun in the order in which they are submitted, so one may wait for an earlier one."""

    def __init__(self, most: int, make_lane: Callable[[int], Lane]) -> None:
        self._most = most
        self._make_lane = make_lane
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[Order | None] = SimpleQueue()

    def submit(self, order: Order) -> None:
        if len(self._threads) < self._most:
            # A daemon, so that a stream that was never closed does not hold up the interpreter's exit.
            thread = threading.Thread(target=self._serve, args=[len(self._threads)], name="gpuload", daemon=True)
            self._threads.append(thread)
            thread.start()
        self._queue.put(order)

    def stop(self) -> None:
        """Wait for the threads to end. They pass over the windows of abandoned flights."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _serve(self, number: int) -> None:
        run_alone()
        lane = None
        while order := self._queue.get():
            window, flight, is_side, turn = order
            if flight.failed:
                continue
            try:
                lane = lane or self._make_lane(number)
                lane.run(window, flight, turn)
            except BaseException as error:
                clear_frames(error)
                flight.abandon(error)
            else:
                flight.finish(window.nbytes, is_side)
        if lane:
            lane.close()
