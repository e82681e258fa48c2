"""Requests through obstore. They are its asynchronous ones, since its blocking ones can never be cancelled.

A real event loop would cost each reader three descriptors, or all of them a shared thread to pass every chunk through.
obstore asks a loop only for a future, and to run the callback that completes it, which a `Waiter` can do.
"""

import asyncio
import atexit
import functools
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from gpuload.storage import failures
from gpuload.storage.messages import Chunks, Listing, Request, Response, Span, Version
from gpuload.storage.waiting import Waiter

_MOST_EXIT_SECONDS = 1.0
_EXIT_GRACE_SECONDS = 0.02

_waiters: set[Waiter] = set()  # those with a call in progress
_unsettled: set[object] = set()  # the loops that obstore's threads have yet to call back, even after a cancel
_is_exiting = False


def get(client: Any, path: str, request: Request, waiter: Waiter) -> Response:
    """The body is read only once it is asked for."""
    import obstore

    options: Any = {}
    if request.span:
        options["range"] = tuple(request.span)
    if request.if_match:
        options["if_match"] = request.if_match
    result = _call(lambda: obstore.get_async(client, path, options=options), request.location, waiter)

    meta = result.meta
    modified = 0 if meta["e_tag"] else meta["last_modified"].timestamp()
    version = Version(meta["size"], meta["e_tag"], modified)
    return Response(version, Span(*result.range), _body(result, request.location, waiter))


def _body(result: Any, location: str, waiter: Waiter) -> Chunks:
    """In one piece, which obstore gathers without the GIL. It would copy each chunk of a stream while holding it."""
    yield _call(result.bytes_async, location, waiter)


def list_folder(client: Any, folder: str, location: str, waiter: Waiter) -> Listing:
    import obstore

    result = _call(lambda: obstore.list_with_delimiter_async(client, folder or None), location, waiter)
    files = {entry["path"] for entry in result["objects"]}
    files.discard(folder)  # some tools mark a folder with an empty object of its name
    return Listing(frozenset(files), tuple(result["common_prefixes"]))


def presign(client: Any, request: Request, lifetime: timedelta, waiter: Waiter) -> str:
    import obstore

    return str(_call(lambda: obstore.sign_async(client, "GET", request.key, lifetime), request.location, waiter))


def _call(start: Callable[[], Any], location: str, waiter: Waiter) -> Any:
    """Our own errors stand in for obstore's, which quote signed URLs."""
    future = _finish(start, waiter)
    if error := future.exception():
        raise failures.from_obstore(location, error)
    return future.result()


class _Future(asyncio.Future[Any]):
    def cancelled(self) -> bool:
        """obstore's thread asks this at the end of a call. Of one that was cancelled, it asks nothing more."""
        is_cancelled = super().cancelled()
        loop: Any = self.get_loop()
        if is_cancelled and threading.get_native_id() != loop.thread:
            _unsettled.discard(loop)
        return is_cancelled


class _Loop:
    """The part of an event loop that a future needs."""

    def __init__(self, waiter: Waiter) -> None:
        self.waiter = waiter
        self.thread = threading.get_native_id()

    def create_future(self) -> asyncio.Future[Any]:
        _unsettled.add(self)
        return _Future(loop=self)  # type: ignore[arg-type]

    def call_soon_threadsafe(self, callback: Callable[..., object], *arguments: object, context: object = None) -> None:
        self.waiter.post(functools.partial(callback, *arguments))
        _unsettled.discard(self)

    def call_soon(self, callback: Callable[..., object], *arguments: object, context: object = None) -> None:
        callback(*arguments)  # a future's own callback, by which obstore learns that it was cancelled

    def call_exception_handler(self, context: object) -> None:
        """An error that nobody waits for any more is dropped. Its text may hold a signed URL."""

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False


def _finish(start: Callable[[], Any], waiter: Waiter) -> asyncio.Future[Any]:
    """Start a call, and return its future once that is done. A wait that ends early drops the call's connection."""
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
        if future is not None:
            future.cancel()
        _waiters.discard(waiter)


def _start(start: Callable[[], Any], waiter: Waiter) -> asyncio.Future[Any]:
    own_loop = asyncio._get_running_loop()  # a notebook's, or a server's
    try:
        asyncio._set_running_loop(_Loop(waiter))  # type: ignore[arg-type]
        future: asyncio.Future[Any] = start()
        return future
    except ValueError as error:  # a key that obstore cannot spell
        future = asyncio.Future(loop=asyncio.get_running_loop())
        future.set_exception(error)
        return future
    finally:
        asyncio._set_running_loop(own_loop)


@atexit.register
def _cancel_all() -> None:
    """The interpreter's end kills a thread that is in Python code. If obstore called that code, the process aborts."""
    global _is_exiting
    _is_exiting = True
    if not _waiters and not _unsettled:
        return
    for waiter in list(_waiters):
        waiter.cancel()
    deadline = time.monotonic() + _MOST_EXIT_SECONDS
    while (_waiters or _unsettled) and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(_EXIT_GRACE_SECONDS)  # for the last callback to return


os.register_at_fork(after_in_child=_waiters.clear)
os.register_at_fork(after_in_child=_unsettled.clear)
