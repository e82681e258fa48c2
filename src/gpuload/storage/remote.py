"""Objects behind ranged requests, as a `Store`. Every response is checked against the version that was first seen."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuload.errors import file_error
from gpuload.storage.failures import IGNORES_RANGE, ChangedError, RangeIgnoredError, TransientError, failure
from gpuload.storage.identity import identify
from gpuload.storage.messages import Chunks, Request, Span, Version
from gpuload.storage.service import Service
from gpuload.storage.store import PAGE, Blob, CannotListError, Reader, Tuning, visible_from
from gpuload.storage.waiting import REQUESTS_AT_ONCE, Result, Waiter, concurrently

_FIRST_REQUEST_BYTES = 64 << 10  # enough for most safetensors headers
_LEAST_BULK_BYTES = 1 << 20  # of a range that no `Reader` asks for


@dataclass(frozen=True)
class Pin:
    """A remote blob's `version`, with the bytes of that version that are kept to save requests."""

    version: Version
    head: bytes = field(repr=False, compare=False)  # what the first request brought
    pages: dict[int, bytes] = field(default_factory=dict, repr=False, compare=False)  # of small reads, by offset
    nonce: bytes = field(default_factory=lambda: os.urandom(16), repr=False, compare=False)  # tells this opening apart


@dataclass(frozen=True)
class Prefix:
    """A `Store`: one folder of a service."""

    service: Service
    path: str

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

    # Finding objects

    def names(self) -> list[str]:
        keys = self.service.commit_keys
        if keys is None:
            keys = self._list_two_levels()
        names = visible_from(self.path, sorted(keys))
        if not names:
            raise failure(FileNotFoundError, self, "there is no such object, and none below it")
        return names

    def _list_two_levels(self) -> frozenset[str]:
        top = self.service.listing(self.path)
        in_subfolders = concurrently(self._files_if_readable, top.folders, REQUESTS_AT_ONCE)
        return top.files.union(*in_subfolders)

    def _files_if_readable(self, folder: str) -> frozenset[str]:
        try:
            return self.service.listing(folder).files
        except (PermissionError, CannotListError):
            return frozenset()

    def _known_keys(self, key: str) -> frozenset[str] | None:
        """A set that holds the key if its object exists. None if only a request can tell."""
        folder, _, _ = key.rpartition("/")
        if folder in self.service.listings:
            return self.service.listings[folder].files
        return self.service.commit_keys

    def lists(self, name: str) -> bool:
        key = self._key(name)
        known = self._known_keys(key)
        if known is not None:
            return key in known
        try:
            self.blob(name)
        except (FileNotFoundError, PermissionError):  # to one who may not list, S3 says "forbidden" for "absent"
            return False
        return True

    def blob(self, name: str) -> Blob:
        key = self._key(name)
        known = self._known_keys(key)
        if known is not None and key not in known:
            raise failure(FileNotFoundError, self.location(name), "there is no such object")
        pin = self.service.pins.get(key)
        if pin is None:
            waiter = Waiter()
            pin = self.service.retrier.run(lambda _: self._first_request(key, waiter), waiter)
            pin = self.service.pins.setdefault(key, pin)  # if another thread was quicker, its version counts
        return Blob(self.location(name), pin.version.size, pin, self, name)

    def _first_request(self, key: str, waiter: Waiter) -> Pin:
        """A GET rather than a HEAD: it saves a request, and a presigned URL allows nothing else."""
        location = self.service.location(key)
        try:
            response = self.service.backend.get(Request(key, location, Span(0, _FIRST_REQUEST_BYTES)), waiter)
        except (ChangedError, RangeIgnoredError):  # an empty object has no range, and a small one may come whole
            response = self.service.backend.get(Request(key, location, None), waiter)
        version = response.version
        head_bytes = min(version.size, _FIRST_REQUEST_BYTES)
        if response.span != Span(0, head_bytes):
            raise failure(RangeIgnoredError, location, IGNORES_RANGE)

        needs_more_requests = version.size > head_bytes
        shows_changes = version.etag or version.modified
        if needs_more_requests and not shows_changes and not self.service.is_immutable:
            cause = "the server gives neither ETag nor Last-Modified, so two versions could be mixed unnoticed"
            raise failure(OSError, location, f"{cause}; download the file, and load that")
        return Pin(version, b"".join(_counted(location, response.chunks, head_bytes)))

    # Reading them

    def fetch(
        self,
        blob: Blob,
        start: int,
        stop: int,
        take: Callable[[Chunks], Result],
        tensor: str | None,
        waiter: Waiter | None = None,
    ) -> Result:
        """Give `take` the range's bytes. After a failure it is called again, from the range's start."""
        is_bulk = waiter is not None or stop - start >= _LEAST_BULK_BYTES
        waiter = waiter or Waiter()
        if_match = None if self.service.is_immutable else _pin_of(blob).version.strong_etag
        request = Request(self._key(blob.name), blob.location, Span(start, stop), if_match)

        def attempt(retries: int) -> Result:
            return take(self._pinned_range(blob, request._replace(is_bulk=is_bulk and not retries), waiter))

        try:
            return self.service.retrier.run(attempt, waiter)
        except ChangedError:
            cause = "the object changed after its header was read; open it again once it is complete"
            raise file_error(blob, cause, tensor) from None

    def _pinned_range(self, blob: Blob, request: Request, waiter: Waiter) -> Chunks:
        """Exactly these bytes, of the version that the blob was opened at."""
        pinned = _pin_of(blob).version
        response = self.service.backend.get(request, waiter)
        has_changed = response.version.size != pinned.size
        if not self.service.is_immutable:
            has_changed = response.version != pinned  # not every server heeds If-Match
        if has_changed:
            raise ChangedError(blob.location)
        if response.span != request.span:
            raise failure(RangeIgnoredError, blob, "the server sent another range than the one asked for")
        return _counted(blob.location, response.chunks, response.span.stop - response.span.start)

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        stop = min(offset + nbytes, blob.size)
        held = _pin_of(blob).head[offset:stop]
        start = offset + len(held)
        if start >= stop:
            return held
        if stop - start > PAGE:
            return held + self.fetch(blob, start, stop, b"".join, None)
        return held + self._from_pages(blob, start, stop)

    def _from_pages(self, blob: Blob, start: int, stop: int) -> bytes:
        """Small reads fetch whole pages and keep them, so that they can be made ahead, many at once."""
        pages = _pin_of(blob).pages
        page_starts = range(start - start % PAGE, stop, PAGE)
        for page_start in page_starts:
            if page_start not in pages:
                page_stop = min(page_start + PAGE, blob.size)
                pages[page_start] = self.fetch(blob, page_start, page_stop, b"".join, None)
        data = b"".join(pages[page_start] for page_start in page_starts)
        return data[start - page_starts.start : stop - page_starts.start]

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        """Each response was checked as it came."""

    @property
    def is_local(self) -> bool:
        return False

    def identity(self, blob: Blob) -> str:
        pin = _pin_of(blob)
        url = self.service.backend.url(self._key(blob.name))
        return identify(url, pin.version, pin.head, self.service.is_immutable) or pin.nonce.hex()

    def is_cached(self, blob: Blob) -> bool:
        return False

    def open(self, blob: Blob, direct: bool) -> Reader:
        from gpuload.storage.ranges import RangeReader  # it imports NumPy, which headers do not need

        return RangeReader(self, blob)


def _pin_of(blob: Blob) -> Pin:
    assert isinstance(blob.version, Pin)
    return blob.version


def _counted(location: str, chunks: Chunks, nbytes: int) -> Chunks:
    """Pass the chunks on, and raise unless they come to `nbytes`."""
    remaining = nbytes
    for chunk in chunks:
        remaining -= len(chunk)
        if remaining < 0:
            raise failure(RangeIgnoredError, location, "the server sent more than the range asked for")
        yield chunk
    if remaining:
        cause = "the server keeps sending less than the range asked for; try again later"
        raise TransientError(failure(ConnectionError, location, cause))
