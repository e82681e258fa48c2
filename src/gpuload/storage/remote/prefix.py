"""Objects behind ranged requests, as a `Store`. Every response is checked against the version that was first seen."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from gpuload.errors import file_error
from gpuload.storage.mounts import boot_id
from gpuload.storage.remote.backend import (
    SMALL_BYTES,
    Backend,
    Body,
    ByteRange,
    Listing,
    ObjectRequest,
    ObjectResponse,
    ObjectVersion,
)
from gpuload.storage.remote.failures import IGNORES_RANGE, ChangedError, RangeIgnoredError, TransientError, make_error
from gpuload.storage.remote.retrying import Retrier
from gpuload.storage.store import PAGE, Blob, CannotListError, Tuning, visible_from
from gpuload.storage.waiting import REQUESTS_AT_ONCE, Waiter, map_concurrently

_LEAST_BULK_BYTES = 1 << 20  # of a range that no `RangeReader` asks for

_DIGEST = re.compile(r"[0-9a-f]{32}", re.IGNORECASE)  # in an ETag: MD5 or better, as S3 and GCS give
_THIS_MACHINE = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0")
# The parts of a query that grant access, and do not say which object is meant.
_SIGNING = re.compile(
    r"""
      x-amz-.* | x-goog-.* | awsaccesskeyid | googleaccessid | signature | expires | policy | key-pair-id
    | sig | s[teprv] | s(ip|pr|rt|s|i) | sk(oid|tid|t|e|s|v)  # Azure's SAS
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Pin:
    """A remote blob's `version`, with the bytes of that version that are kept to save requests."""

    version: ObjectVersion
    head: bytes = field(repr=False, compare=False)  # what the first request brought
    pages: dict[int, bytes] = field(default_factory=dict, repr=False, compare=False)  # of small reads, by offset
    nonce: bytes = field(default_factory=lambda: os.urandom(16), repr=False, compare=False)  # tells this opening apart


@dataclass(eq=False, repr=False)  # a backend holds secrets
class Service:
    """One bucket, web folder or Hub commit, with what has been learnt of it so far. All its folders share it."""

    label: str  # how messages name it, as in "s3://models"
    backend: Backend
    retrier: Retrier
    commit_keys: frozenset[str] | None = None  # the files of a Hub commit
    suffix: str = ""  # ends each of its locations, if another service has the same label
    pins: dict[str, Pin] = field(default_factory=dict)  # by key; an object keeps the version that was first seen
    listings: dict[str, Listing] = field(default_factory=dict)  # by folder

    @property
    def is_immutable(self) -> bool:
        """A Hub commit's files cannot change, whatever ETags the servers behind its redirects give."""
        return self.commit_keys is not None

    def location(self, key: str) -> str:
        """How messages name an object or a folder."""
        path = f"{self.label}/{key}" if key else self.label
        return path + self.suffix

    def list(self, folder: str) -> Listing:
        """List one level of a bucket. Each folder is requested only once."""
        if folder not in self.listings:
            waiter = Waiter()
            location = self.location(folder)
            self.listings[folder] = self.retrier.run(lambda _: self.backend.list(folder, location, waiter), waiter)
        return self.listings[folder]

    def known_keys(self, key: str) -> frozenset[str] | None:
        """A set that holds the key if its object exists. None if only a request can tell."""
        folder, _, _ = key.rpartition("/")
        return self.listings[folder].files if folder in self.listings else self.commit_keys

    def pin(self, key: str) -> Pin:
        """Fix an object's version. Each object is requested only once."""
        known = self.known_keys(key)
        if known is not None and key not in known:
            raise make_error(FileNotFoundError, self.location(key), "there is no such object")
        if key not in self.pins:
            waiter = Waiter()
            pin = self.retrier.run(lambda _: self._request_head(key, waiter), waiter)
            self.pins.setdefault(key, pin)  # if another thread was quicker, its version counts
        return self.pins[key]

    def _request_head(self, key: str, waiter: Waiter) -> Pin:
        """GET an object's first bytes. A HEAD would cost one more request, and a presigned URL does not allow one."""
        location = self.location(key)
        try:
            response = self.backend.get(ObjectRequest(key, location, ByteRange(0, SMALL_BYTES)), waiter)
        except (ChangedError, RangeIgnoredError):  # an empty object has no range, and a small one may come whole
            response = self.backend.get(ObjectRequest(key, location, None), waiter)
        version = response.version
        if response.range != ByteRange(0, min(version.size, SMALL_BYTES)):
            raise make_error(RangeIgnoredError, location, IGNORES_RANGE)

        shows_changes = version.etag or version.modified
        if version.size > SMALL_BYTES and not shows_changes and not self.is_immutable:
            cause = "the server gives neither ETag nor Last-Modified, so two versions could be mixed unnoticed"
            raise make_error(OSError, location, f"{cause}; download the file, and load that")
        return Pin(version, bytes(_whole_body(location, response)))


@dataclass(frozen=True)
class Prefix:
    """A `Store` that is one folder of a service: s3://models/llama is the `path` "llama" of the bucket's service."""

    service: Service
    path: str

    is_local = False
    # A request waits about 30 ms, and a connection then gives 50 to 100 MB/s. So requests are large and many, and each
    # has a window to itself. `row_gap` is above the longest rows, and below what lies between two experts' shards.
    tuning = Tuning(
        window=8 << 20,
        cpu_window=8 << 20,
        gap=16 << 10,
        row_gap=256 << 10,
        least_depth=64,
        least_window=4 << 20,
        windows_for_a_thread=1,
        most_reads=1,
    )

    def __str__(self) -> str:
        return self.location("")

    def _key(self, name: str) -> str:
        return f"{self.path}/{name}".strip("/")

    def location(self, name: str) -> str:
        return self.service.location(self._key(name))

    def below(self, folder: str) -> Prefix:
        return Prefix(self.service, self._key(folder))

    def names(self) -> list[str]:
        keys = self.service.commit_keys
        if keys is None:
            top = self.service.list(self.path)
            keys = top.files.union(*map_concurrently(self._list_if_allowed, top.folders, REQUESTS_AT_ONCE))
        names = visible_from(self.path, sorted(keys))
        if not names:
            raise make_error(FileNotFoundError, self, "there is no such object, and none below it")
        return names

    def _list_if_allowed(self, folder: str) -> frozenset[str]:
        try:
            return self.service.list(folder).files
        except (PermissionError, CannotListError):
            return frozenset()

    def lists(self, name: str) -> bool:
        key = self._key(name)
        known = self.service.known_keys(key)
        if known is not None:
            return key in known
        try:
            self.service.pin(key)
        except (FileNotFoundError, PermissionError):  # to one who may not list, S3 says "forbidden" for "absent"
            return False
        return True

    def blob(self, name: str) -> Blob:
        pin = self.service.pin(self._key(name))
        return Blob(self.location(name), pin.version.size, pin, self, name)

    def get_range(
        self, blob: Blob, start: int, stop: int, tensor: str | None = None, waiter: Waiter | None = None
    ) -> Body:
        """Request exactly these bytes, of the version that the blob was opened at, with retries."""
        is_bulk = waiter is not None or stop - start >= _LEAST_BULK_BYTES
        waiter = waiter or Waiter()
        pinned = _pin_of(blob).version
        is_immutable = self.service.is_immutable
        if_match = None if is_immutable else pinned.strong_etag

        def attempt(retries: int) -> Body:
            wanted = ByteRange(start, stop)
            request = ObjectRequest(self._key(blob.name), blob.location, wanted, if_match, is_bulk and not retries)
            response = self.service.backend.get(request, waiter)
            has_changed = response.version.size != pinned.size if is_immutable else response.version != pinned
            if has_changed:  # not every server heeds If-Match
                raise ChangedError(blob.location)
            if response.range != wanted:
                raise make_error(RangeIgnoredError, blob, "the server sent another range than the one asked for")
            return _whole_body(blob.location, response)

        try:
            return self.service.retrier.run(attempt, waiter)
        except ChangedError:
            cause = "the object changed after its header was read; open it again once it is complete"
            raise file_error(blob, cause, tensor) from None

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        stop = min(offset + nbytes, blob.size)
        held = _pin_of(blob).head[offset:stop]
        start = offset + len(held)
        if start >= stop:
            return held
        rest = self.get_range(blob, start, stop) if stop - start > PAGE else self._read_from_pages(blob, start, stop)
        return b"".join([held, rest])

    def _read_from_pages(self, blob: Blob, start: int, stop: int) -> bytes:
        """Small reads fetch whole pages and keep them, so that they can be made ahead, many at once."""
        pages = _pin_of(blob).pages
        page_starts = range(start - start % PAGE, stop, PAGE)
        for page_start in page_starts:
            if page_start not in pages:
                pages[page_start] = bytes(self.get_range(blob, page_start, min(page_start + PAGE, blob.size)))
        data = b"".join(pages[page_start] for page_start in page_starts)
        return data[start - page_starts.start : stop - page_starts.start]

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        """Each response was checked as it came."""

    def identity(self, blob: Blob) -> str:
        """A digest that shows no secret. Ranks may each have a presigned URL of their own for one object."""
        pin = _pin_of(blob)
        url = urlsplit(self.service.backend.url(self._key(blob.name)))
        facts: list[object] = [url.netloc, url.path, blob.size]
        if not self.service.is_immutable:  # else the path holds the commit
            etag = pin.version.strong_etag
            if etag is None:  # a weak ETag or a date does not prove the bytes
                return pin.nonce.hex()
            facts.append(etag)
            if not _DIGEST.search(etag):  # it may be a time and a size, which tell apart only one resource's versions
                query = parse_qsl(url.query, keep_blank_values=True)
                facts += [(name, value) for name, value in query if not _SIGNING.fullmatch(name)]
                facts.append(boot_id() if _THIS_MACHINE.fullmatch(url.hostname or "") else None)
        return hashlib.sha256(repr(facts).encode() + pin.head).hexdigest()

    def is_cached(self, blob: Blob) -> bool:
        return False

    def open(self, blob: Blob, direct: bool) -> RangeReader:
        return RangeReader(self, blob)


class RangeReader:
    """A `BlobReader` that makes one request for each read."""

    direct = False

    def __init__(self, store: Prefix, blob: Blob) -> None:
        self.store = store
        self.blob = blob
        self.waiter = Waiter()

    @property
    def retries(self) -> int:
        return self.waiter.retries

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        import numpy as np  # it copies without the GIL, which a memoryview would hold. Headers do not need it.

        stop = min(offset + sum(map(len, buffers)), self.blob.size)
        if offset >= stop:
            return
        rest = np.frombuffer(self.store.get_range(self.blob, offset, stop, tensor, self.waiter), np.uint8)
        for buffer in buffers:
            part, rest = rest[: len(buffer)], rest[len(buffer) :]
            np.frombuffer(buffer, np.uint8)[: len(part)] = part

    def cancel(self) -> None:
        self.waiter.cancel()

    def close(self) -> None:
        """Connections belong to the service, which keeps them for the next load."""


def _pin_of(blob: Blob) -> Pin:
    assert isinstance(blob.version, Pin)
    return blob.version


def _whole_body(location: str, response: ObjectResponse) -> Body:
    """A response's body, if it is as long as the response says."""
    if len(response.body) != response.range.stop - response.range.start:
        cause = "the server keeps sending more or less than the range asked for; try again later"
        raise TransientError(make_error(ConnectionError, location, cause))
    return response.body
