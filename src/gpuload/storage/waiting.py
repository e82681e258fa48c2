"""Waiting for a store, so that Ctrl-C, a deadline or another rank's failure ends the wait at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TICK_SECONDS = 0.1

_watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watched(watcher: Callable[[], None]) -> Iterator[None]:
    """While this thread waits for a store, it calls `watcher` every TICK_SECONDS. What that raises ends the wait."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
