"""Requests through obstore. They are its asynchronous ones, since its blocking ones can never be cancelled.

A real event loop would cost each reader three descriptors, or all of them a shared thread to pass every chunk through.
obstore asks a loop only for a future, and to run the callback that completes it, which a `Waiter` can do.
"""

import asyncio
import atexit
import functools
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from gpuload.storage import failures
from gpuload.storage.messages import Chunks, Listing, Request, Response, Span, Version
from gpuload.storage.waiting import Waiter

_CHUNK_BYTES = 1 << 20  # each costs some Python, and larger ones leave the CPU's cache before they are copied out
_EXIT_GRACE_SECONDS = 0.05

_waiters: set[Waiter] = set()  # those with a call in progress
_is_exiting = False
_last_cancel = -float("inf")


def get(client: Any, path: str, request: Request, waiter: Waiter) -> Response:
    """The body is read as its chunks are asked for."""
    import obstore

    options: Any = {}
    if request.span:
        options["range"] = tuple(request.span)
    if request.if_match:
        options["if_match"] = request.if_match
    result = _call(lambda: obstore.get_async(client, path, options=options), request.location, waiter)

    meta = result.meta
    modified = 0 if meta["e_tag"] else meta["last_modified"].timestamp()
    span = Span(*result.range)
    chunks = _chunks(result.stream(_CHUNK_BYTES), span.stop - span.start, request.location, waiter)
    return Response(Version(meta["size"], meta["e_tag"], modified), span, chunks)


def _chunks(stream: Any, nbytes: int, location: str, waiter: Waiter) -> Chunks:
    while nbytes > 0 and (chunk := _call(stream.__anext__, location, waiter)) is not None:
        nbytes -= len(chunk)
        yield chunk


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
    """The result, or None at a stream's end. Our own errors stand in for obstore's, which quote signed URLs."""
    future = _finish(start, waiter)
    error = future.exception()
    if isinstance(error, StopAsyncIteration):
        return None
    if error:
        raise failures.from_obstore(location, error)
    return future.result()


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


def _finish(start: Callable[[], Any], waiter: Waiter) -> asyncio.Future[Any]:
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
    except ValueError as error:  # a key that obstore cannot spell
        future = _Loop(waiter).create_future()
        future.set_exception(error)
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
