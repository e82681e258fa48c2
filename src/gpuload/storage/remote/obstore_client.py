"""Make obstore clients, and requests through them.

The requests are obstore's asynchronous ones, since its blocking ones can never be cancelled. A real event loop would
cost each reader three descriptors, or all readers a shared thread to wait for. obstore asks a loop only for a future,
and to run the callback that completes it, which a `Waiter` can do.
"""

import asyncio
import atexit
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from http import HTTPStatus
from typing import Any

from gpuload.storage.remote.backend import SMALL_BYTES, ByteRange, Listing, ObjectRequest, ObjectResponse, ObjectVersion
from gpuload.storage.remote.failures import (
    GATE_CANNOT_CONNECT,
    GATE_REFUSES,
    IGNORES_RANGE,
    KEEPS_BREAKING,
    TIMED_OUT,
    RangeIgnoredError,
    RedirectedError,
    TransientError,
    error_for_status,
    make_error,
)
from gpuload.storage.store import CannotListError
from gpuload.storage.waiting import Waiter

# obstore's own default is 30 s for a whole body, which a slow link shared by many requests would miss.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "30m"}
_SHORTEST_SECRET = 4  # blanking out a shorter value would only garble a message
_MOST_EXIT_SECONDS = 1.0
_EXIT_GRACE_SECONDS = 0.02

# obstore has one class for most failures, and tells them apart only in its text.
_STATUS = re.compile(r"status code: (\d{3})")
_INSTANCE_METADATA = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")
_CONNECTION_FAILURE = re.compile(r"ConnectionRefused|ConnectionReset|dns error|InvalidCertificate|MissingContentLength")
_PROVIDER_FAILURE = re.compile(r"External \w+ credential provider: (\w+)")
_LASTING_FAILURES: dict[str, tuple[type[OSError], str]] = {
    "RangeNotSupported|NotPartial|UnexpectedRange|ContentRange": (RangeIgnoredError, IGNORES_RANGE),
    f"ProxyAuthRequired|status code: {GATE_REFUSES}": (
        RedirectedError,
        "the server redirects to another host or port, which must not see the credentials; make that the endpoint",
    ),
    r"InvalidPath \{|EmptySegment|BadSegment": (
        CannotListError,
        "a key below it holds '//', '/./' or a control character, so it cannot be listed; name a file or an index",
    ),
}

_owner_pid: int | None = None  # the process that started obstore's threads
_waiters: set[Waiter] = set()  # those with a call in progress
_unsettled: set[object] = set()  # the loops that obstore's threads have yet to call back, even after a cancel
_is_exiting = False


def refuse_forked_child() -> None:
    """A fork leaves obstore's threads behind. A request would hang, and take its parent's next one with it."""
    global _owner_pid
    if _owner_pid not in (None, os.getpid()):
        cause = "this process was forked from one that had read a URL, so it cannot read one itself"
        raise RuntimeError(f"{cause}; start it with multiprocessing's 'spawn' or 'forkserver' method")
    _owner_pid = os.getpid()


def client_options(url: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `client_options`, over our defaults."""
    allow_http = not url.startswith("https://")  # a bucket's endpoint is plain HTTP only if the user sets one that is
    return {"allow_http": allow_http} | _TIMEOUTS | dict(storage_options.get("client_options") or {})


def connect(label: str, url: str, options: Mapping[str, Any]) -> Any:
    """Make a client for a bucket or a web address. Messages show `label`, as the URL and options may hold secrets."""
    try:
        from obstore import store as stores
    except ImportError as error:
        raise ImportError("reading a URL needs obstore: pip install 'gpuload[remote]'") from error

    keywords: dict[str, Any] = {**options, "retry_config": {"max_retries": 0}}  # ours can be counted and cancelled
    try:
        if url.startswith(("http://", "https://")):  # `from_url` would take a cloud's host for a bucket
            return stores.HTTPStore.from_url(url, **keywords)
        return stores.from_url(url, **keywords)
    except Exception as error:
        reported = settings_error(label, error, [url, options])
    raise reported  # out here, so that it does not carry obstore's error as its context


def settings_error(label: str, error: Exception, secrets: Iterable[object]) -> ValueError:
    """Our own error for a library's complaint about its settings, with the secrets blanked out."""
    cause, _, _ = str(error).partition("\n")
    for secret in _strings_in(secrets):
        if len(secret) >= _SHORTEST_SECRET:
            cause = cause.replace(secret, "...")
    cause = re.sub(r"\?\S+", "?...", cause)
    return ValueError(f"{label}: check storage_options and the environment: {cause}")


def _strings_in(values: Iterable[object]) -> list[str]:
    strings = []
    for value in values:
        if isinstance(value, Mapping):
            strings += _strings_in(value.values())
        elif isinstance(value, str):
            strings.append(value)
    return strings


def get(client: Any, path: str, request: ObjectRequest, waiter: Waiter) -> ObjectResponse:
    """GET the object at `path` below the client's URL."""
    import obstore

    options: Any = {}
    if request.range:
        options["range"] = tuple(request.range)
    if request.if_match:
        options["if_match"] = request.if_match
    result = _call(lambda: obstore.get_async(client, path, options=options), request.location, waiter)

    meta = result.meta
    modified = 0 if meta["e_tag"] else meta["last_modified"].timestamp()
    version = ObjectVersion(meta["size"], meta["e_tag"], modified)
    sent = ByteRange(*result.range)
    if request.range is None and version.size > SMALL_BYTES:
        return ObjectResponse(version, sent, b"")
    # obstore gathers a whole body without the GIL. It would copy each chunk of a stream while holding it.
    return ObjectResponse(version, sent, _call(result.bytes_async, request.location, waiter))


def list_folder(client: Any, folder: str, location: str, waiter: Waiter) -> Listing:
    import obstore

    result = _call(lambda: obstore.list_with_delimiter_async(client, folder or None), location, waiter)
    files = {entry["path"] for entry in result["objects"]}
    files.discard(folder)  # some tools mark a folder with an empty object of its name
    return Listing(frozenset(files), tuple(result["common_prefixes"]))


def presign(client: Any, request: ObjectRequest, lifetime: timedelta, waiter: Waiter) -> str:
    import obstore

    return str(_call(lambda: obstore.sign_async(client, "GET", request.key, lifetime), request.location, waiter))


def _call(start: Callable[[], Any], location: str, waiter: Waiter) -> Any:
    """Start an asynchronous call, and wait for its result. A wait that ends early drops the call's connection."""
    _waiters.add(waiter)
    future = None
    try:
        if _is_exiting:
            waiter.cancel()
        waiter.raise_if_cancelled()
        future = _start(start, waiter)
        waiter.wait(future.done)
        if error := future.exception():
            raise _translate_error(location, error)
        return future.result()
    finally:
        if future is not None:
            future.cancel()
        _waiters.discard(waiter)


def _start(start: Callable[[], Any], waiter: Waiter) -> asyncio.Future[Any]:
    own_loop = asyncio._get_running_loop()  # a notebook's, or a server's
    try:
        asyncio._set_running_loop(_WaiterLoop(waiter))  # type: ignore[arg-type]
        future: asyncio.Future[Any] = start()
        return future
    finally:
        asyncio._set_running_loop(own_loop)


def _translate_error(subject: str, error: BaseException) -> OSError | TransientError:
    """Our own error for one of obstore's, whose text quotes signed URLs."""
    text = str(error)
    if _INSTANCE_METADATA.search(text):  # the last place where a client looks for credentials
        remedy = "set the cloud's environment variables or storage_options, or skip_signature for a public bucket"
        reported = make_error(PermissionError, subject, f"no credentials were found; {remedy}")
        return TransientError(reported, is_unreachable=True)
    if provider := _PROVIDER_FAILURE.search(text):
        reported = make_error(
            PermissionError, subject, f"fetching the credentials failed ({provider[1]}); log in again"
        )
        return TransientError(reported, is_unreachable=True)

    if re.search(f"TunnelUnsuccessful|status code: {GATE_CANNOT_CONNECT}", text):
        cause = "no connection could be made; check the URL or endpoint, and any proxy and its login"
        return TransientError(make_error(ConnectionError, subject, cause), is_unreachable=True)
    if (status := _STATUS.search(text)) and int(status[1]) != GATE_REFUSES:
        return error_for_status(subject, int(status[1]), {})
    if "BareRedirect" in text:
        return error_for_status(subject, HTTPStatus.MOVED_PERMANENTLY, {})
    for pattern, (kind, cause) in _LASTING_FAILURES.items():
        if re.search(pattern, text):
            return make_error(kind, subject, cause)

    if "kind: Timeout" in text:
        return TransientError(make_error(TimeoutError, subject, TIMED_OUT), is_unreachable=True)
    if "kind: Body" in text:
        return TransientError(make_error(ConnectionError, subject, KEEPS_BREAKING))
    known = _CONNECTION_FAILURE.search(text)
    reported = make_error(
        ConnectionError, subject, f"the request failed ({known[0] if known else type(error).__name__})"
    )
    return TransientError(reported, is_unreachable=not re.search("ConnectionReset|IncompleteMessage", text))


class _Future(asyncio.Future[Any]):
    def cancelled(self) -> bool:
        """obstore's thread asks this at the end of a call. Of one that was cancelled, it asks nothing more."""
        is_cancelled = super().cancelled()
        loop: Any = self.get_loop()
        if is_cancelled and threading.get_native_id() != loop.thread:
            _unsettled.discard(loop)
        return is_cancelled


class _WaiterLoop:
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
