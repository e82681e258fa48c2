"""Waiting for a store, so that Ctrl-C, a deadline or another rank's failure ends the wait at once."""

import math
import queue
import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from gpuload.storage.collector import is_collector_paused, pause_collector
from gpuload.storage.store import Store

TICK_SECONDS = 0.1
REQUESTS_AT_ONCE = 32  # while opening
_MOST_SLEEPS = 3  # after which local files are taken to be on a disk, and not in the page cache

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Watch:
    """The function that `watch` has given this thread's waits."""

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


def call_in_background(function: Callable[[], Result], waiter: Waiter | None = None) -> Result:
    """Make a call that may block for ever on another thread, which is left behind if the wait ends early."""
    (result,) = _map_on_threads(lambda _: function(), [None], 1, waiter or Waiter())
    return result


def map_concurrently(function: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
    """Map a function over items, on threads. The earliest item's error is raised and ends the others' waits."""
    if at_once == 1 or len(items) <= 1:
        return [function(item) for item in items]
    return _map_on_threads(function, items, at_once, Waiter())


def map_files(function: Callable[[Item], Result], items: Sequence[Item], stores: Iterable[Store]) -> list[Result]:
    """Map a function over files of these stores. Threads slow cached files down, so local ones start without."""
    results = []
    if all(store.is_local for store in set(stores)):
        sleeps_before = _count_sleeps()
        for item in items:
            results.append(function(item))
            if _count_sleeps() - sleeps_before > _MOST_SLEEPS:
                break
    return results + map_concurrently(function, items[len(results) :], REQUESTS_AT_ONCE)


def _count_sleeps() -> int:
    """How often this thread has had to wait, as for a disk. A clock would also count the turns of other processes."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _map_on_threads(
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
