"""The lanes' threads. `concurrent.futures` can lose track of a thread that Ctrl-C interrupts as it starts."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from gpuload.errors import clear_frames
from gpuload.runtime.native import run_alone
from gpuload.transfer.flight import Flight
from gpuload.transfer.lane import Lane
from gpuload.transfer.sharing import AllGather
from gpuload.transfer.windows import Window


class WorkItem(NamedTuple):
    window: Window
    flight: Flight
    is_side: bool  # the window holds the flight's sides
    all_gather: AllGather | None


class Workers:
    """Up to `most` threads, each with a lane that `make_lane` makes from its number.

    Windows are begun in the order in which they are submitted, so one may wait for an earlier one.
    """

    def __init__(self, most: int, make_lane: Callable[[int], Lane]) -> None:
        self._most = most
        self._make_lane = make_lane
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[WorkItem | None] = SimpleQueue()  # None ends a thread

    def submit(self, item: WorkItem) -> None:
        if len(self._threads) < self._most:
            # A daemon, so that a stream that was never closed does not hold up the interpreter's exit.
            thread = threading.Thread(target=self._serve, args=[len(self._threads)], name="gpuload", daemon=True)
            self._threads.append(thread)
            thread.start()
        self._queue.put(item)

    def stop(self) -> None:
        """Wait for the threads to end. They pass over the windows of abandoned flights."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            # A garbage collection can close a dropped stream from one of its own lanes.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _serve(self, number: int) -> None:
        run_alone()
        lane = None
        for window, flight, is_side, all_gather in iter(self._queue.get, None):
            if flight.failed:
                continue
            try:
                lane = lane or self._make_lane(number)  # here, so that a failure to pin its buffer reaches the caller
                lane.run(window, flight, all_gather)
            except BaseException as error:
                clear_frames(error)
                flight.abandon(error)
            else:
                flight.finish(window.nbytes, is_side)
        if lane:
            lane.close()
