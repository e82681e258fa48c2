"""Keep the garbage collector from searching the whole heap again and again while a header's records are made.

Its switch belongs to the program, which may turn it on another thread at any time, and that could not be told from our
own turning. So only its first threshold is raised, to a value that is known to be ours, and never during a wait.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OUR_THRESHOLD = 2_000_000_011

_lock = threading.RLock()
_pausers = 0  # threads
_programs_threshold = 0
_is_pausing = ContextVar("is_pausing", default=False)


@contextmanager
def pause_collector(is_paused: bool = True) -> Iterator[None]:
    """Pause the garbage collector during the block. With False, lift this thread's pause instead."""
    change = is_paused - _is_pausing.get()
    token = _is_pausing.set(is_paused)
    try:
        _count_pausers(change)
        yield
    finally:
        _count_pausers(-change)
        _is_pausing.reset(token)


def is_collector_paused() -> bool:
    """Whether this thread has paused the garbage collector."""
    return _is_pausing.get()


def _count_pausers(change: int) -> None:
    global _pausers, _programs_threshold
    if not change:
        return
    with _lock:
        _pausers += change
        threshold, *_ = gc.get_threshold()
        if _pausers and threshold not in (0, _OUR_THRESHOLD):
            _programs_threshold = threshold
            gc.set_threshold(_OUR_THRESHOLD)
        elif not _pausers and threshold == _OUR_THRESHOLD:
            gc.set_threshold(_programs_threshold)
