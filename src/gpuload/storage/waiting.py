"""Waiting for a store, so that Ctrl-C, a deadline or another rank's failure ends the wait at once."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from gpuload.storage.collector import is_collector_paused, pause_collector

TICK_SECONDS = 0.1
REQUESTS_AT_ONCE = 32  # while opening

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Watch:
    watcher: Callable[[], None]
    due: float  # when it is next called. Many short waits add up to a tick too.


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watch(watcher: Callable[[], None]) -> Iterator[None]:
    """While this thread waits for a store, it calls `watcher` every TICK_SECONDS. What that raises ends the wait."""
    token = _watch.set(_Watch(watcher, time.monotonic() + TICK_SECONDS))
    try:
        yield
    finally:
        _watch.reset(token)


class Waiter:
    """The waits of one thread, which any other thread can end."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.retries = 0  # how many of the requests that it waited for were made again
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def post(self, callback: Callable[[], object] = lambda: None) -> None:
        """From any thread: wake the waiting thread, and have it call this."""
        self._inbox.put(callback)

    def cancel(self) -> None:
        """From any thread: make the wait in progress, and any later one, raise CancelledError."""
        self.is_cancelled = True
        self.post()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> None:
        """Return once `is_done()`, which is asked after each post, or after so many seconds."""
        if is_collector_paused():
            with pause_collector(False):
                return self.wait(is_done, seconds)
        end = time.monotonic() + seconds
        watch = _watch.get()
        while True:
            if watch and time.monotonic() >= watch.due:
                watch.due = time.monotonic() + TICK_SECONDS
                watch.watcher()
            self.raise_if_cancelled()
            now = time.monotonic()
            if is_done() or now >= end:
                return
            wake = min(end, watch.due if watch else now + 1)  # a signal that another thread took wakes nobody
            with suppress(queue.Empty):
                self._inbox.get(timeout=max(wake - now, 0))()

    def sleep(self, seconds: float) -> None:
        self.wait(lambda: False, seconds)


def in_background(function: Callable[[], Result], waiter: Waiter | None = None) -> Result:
    """Make a call that may block for ever on another thread, which is left behind if the wait ends early."""
    (result,) = _on_threads(lambda _: function(), [None], 1, waiter or Waiter())
    return result


def concurrently(function: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
    """Each item's result, in order. The first error in that order is raised, and ends the other items' waits."""
    if at_once == 1 or len(items) <= 1:
        return [function(item) for item in items]
    return _on_threads(function, items, at_once, Waiter())


def _on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], at_once: int, waiter: Waiter
) -> list[Result]:
    """The threads are daemons and are never joined, so that one that hangs holds up neither the caller nor the exit."""
    unstarted = iter(range(len(items)))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    is_abandoned = False

    def stop_if_abandoned() -> None:
        if is_abandoned:
            raise CancelledError

    def work() -> None:
        with watch(stop_if_abandoned):
            while not is_abandoned and not errors and (index := next(unstarted, None)) is not None:
                try:
                    results[index] = function(items[index])
                except BaseException as error:
                    errors[index] = error
                waiter.post()

    def wait_for(index: int) -> Result:
        waiter.wait(lambda: index in results or index in errors)
        if index in errors:
            raise errors[index]
        return results[index]

    try:
        for _ in range(min(at_once, len(items))):
            threading.Thread(target=work, name="gpuload-open", daemon=True).start()
        return [wait_for(index) for index in range(len(items))]
    finally:
        is_abandoned = True
        errors.clear()  # whose tracebacks lead back to this frame
