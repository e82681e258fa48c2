"""Wait for obstore's asynchronous calls from an ordinary thread. Its blocking calls can be neither cancelled nor
interrupted.

A real event loop would cost each reader three descriptors, or all of them a shared thread to pass every chunk through.
obstore asks a loop only for a future, and to run the callback that completes it, which a `Waiter` can do.
"""

import asyncio
import atexit
import functools
import time
from collections.abc import Callable
from typing import Any

from gpuload.storage.waiting import Waiter

_EXIT_GRACE_SECONDS = 0.05

_waiters: set[Waiter] = set()  # those with a call in progress
_is_exiting = False
_last_cancel = -float("inf")


class _Loop:
    """The part of an event loop that a future needs."""

    def __init__(self, waiter: Waiter) -> None:
        self.waiter = waiter

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)  # type: ignore[arg-type]

    def call_soon_threadsafe(self, callback: Callable[..., object], *arguments: object, context: object = None) -> None:
        self.waiter.post(functools.partial(callback, *arguments))

    def call_soon(self, callback: Callable[..., object], *arguments: object, context: object = None) -> None:
        callback(*arguments)  # a future's own callback, by which obstore learns that it was cancelled

    def call_exception_handler(self, context: object) -> None:
        """An error that nobody waits for any more is dropped. Its text may hold a signed URL."""

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False


def finish(start: Callable[[], Any], waiter: Waiter) -> asyncio.Future[Any]:
    """Start a call, and return its future once that is done. A wait that ends early drops the call's connection."""
    global _last_cancel
    _waiters.add(waiter)
    future = None
    try:
        if _is_exiting:
            waiter.cancel()
        waiter.raise_if_cancelled()
        future = _start(start, waiter)
        waiter.wait(future.done)
        return future
    finally:
        if future is not None and future.cancel():
            _last_cancel = time.monotonic()
        _waiters.discard(waiter)


def _start(start: Callable[[], Any], waiter: Waiter) -> asyncio.Future[Any]:
    own_loop = asyncio._get_running_loop()  # a notebook's, or a server's
    try:
        asyncio._set_running_loop(_Loop(waiter))  # type: ignore[arg-type]
        future: asyncio.Future[Any] = start()
        return future
    finally:
        asyncio._set_running_loop(own_loop)


@atexit.register
def _cancel_all() -> None:
    """obstore's threads enter the interpreter at the end of each call, and must be through before it is torn down."""
    global _is_exiting
    _is_exiting = True
    in_progress = list(_waiters)
    for waiter in in_progress:
        waiter.cancel()
    if in_progress or time.monotonic() - _last_cancel < _EXIT_GRACE_SECONDS:
        time.sleep(_EXIT_GRACE_SECONDS)
