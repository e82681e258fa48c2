"""Objects behind ranged requests, as a `Store`. Every response is checked against the version that was first seen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from gpuload.errors import fault
from gpuload.storage.service import ChangedError, Chunks, CutShortError, Listing, RangeIgnoredError, Service, Version
from gpuload.storage.store import PAGE, Blob, CannotListError, Reader, Result, Tuning, concurrently, visible_from

HEAD_BYTES = 64 << 10  # the request that finds an object brings this much, which is most safetensors headers
_ATTEMPTS = 3  # at a range whose body is cut. Within each, obstore resumes it if there is an ETag.


@dataclass(frozen=True)
class Pin:
    """A remote blob's `version`."""

    version: Version
    head: bytes = field(repr=False, compare=False)
    pages: dict[int, bytes] = field(default_factory=dict, repr=False, compare=False)  # of small reads, by offset


@dataclass(frozen=True)
class Prefix:
    """A folder of a service."""

    service: Service
    path: str

    # A request waits about 30 ms, and a connection then gives 50 to 100 MB/s. So requests are large and many, and each
    # has a window to itself. `row_gap` is above the longest rows, and below what lies between two experts' shards.
    tuning = Tuning(
        window=8 << 20,
        cpu_window=8 << 20,
        gap=16 << 10,
        row_gap=256 << 10,
        fewest_lanes=32,
        most_lanes=32,
        least_window=4 << 20,
        most_reads=1,
        headers_at_once=32,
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
        if self.service.committed is not None:
            keys = set(self.service.committed)
        elif self.service.is_web:
            raise CannotListError(f"{self}: HTTP cannot list a folder; name a file, an index, or a split's first part")
        else:
            top = self._listing(self.path)
            keys = set(top.files)
            for files in concurrently(self._files_if_readable, top.folders, self.tuning.headers_at_once):
                keys |= files
        names = visible_from(self.path, sorted(keys))
        if not names:
            raise FileNotFoundError(f"{self}: there is no such object, and none below it")
        return names

    def _listing(self, folder: str) -> Listing:
        if folder not in self.service.listed:
            self.service.listed[folder] = self.service.list(folder)
        return self.service.listed[folder]

    def _files_if_readable(self, folder: str) -> frozenset[str]:
        try:
            return self._listing(folder).files
        except PermissionError:
            return frozenset()

    def _is_listed(self, key: str) -> bool | None:
        """None if only a request can tell."""
        if self.service.committed is not None:
            return key in self.service.committed
        listing = self.service.listed.get(key.rpartition("/")[0])
        return None if listing is None else key in listing.files

    def lists(self, name: str) -> bool:
        is_listed = self._is_listed(self._key(name))
        if is_listed is not None:
            return is_listed
        try:
            self.blob(name)
        except (FileNotFoundError, PermissionError):  # to one who may not list, S3 says "forbidden" for "absent"
            return False
        return True

    def blob(self, name: str) -> Blob:
        key = self._key(name)
        if self._is_listed(key) is False:
            raise FileNotFoundError(f"{self.location(name)}: there is no such object")
        if key not in self.service.seen:
            self.service.seen.setdefault(key, _attempted(lambda: self._first_look(key)))
        pin = self.service.seen[key]
        return Blob(self.location(name), pin.version.size, pin, self, name)

    def _first_look(self, key: str) -> Pin:
        """A GET rather than a HEAD: it saves a request, and a presigned URL allows nothing else."""
        location = self.service.location(key)
        try:
            response = self.service.get(key, (0, HEAD_BYTES))
        except (ChangedError, RangeIgnoredError):  # an empty object has no range, and a small one may come whole
            response = self.service.get(key, None)
        version = response.version
        if response.span != (0, min(version.size, HEAD_BYTES)):
            raise RangeIgnoredError(f"{location}: the server ignores Range requests; download the file, and load that")
        can_change_unseen = self.service.committed is None and not (version.etag or version.modified)
        if can_change_unseen and version.size > HEAD_BYTES:
            cause = "the server gives neither ETag nor Last-Modified, so two versions could be mixed unnoticed"
            raise OSError(f"{location}: {cause}; download the file, and load that")
        return Pin(version, b"".join(_exactly(location, response.chunks, response.span[1])))

    def fetch(self, blob: Blob, start: int, stop: int, take: Callable[[Chunks], Result], tensor: str | None) -> Result:
        """Give `take` the range's bytes. After a cut it is called again, from the range's start."""
        try:
            return _attempted(lambda: take(self._range(blob, start, stop)))
        except ChangedError:
            cause = "the object changed after its header was read; open it again once it is complete"
            raise fault(blob, cause, tensor) from None

    def _range(self, blob: Blob, start: int, stop: int) -> Chunks:
        pinned = _pin(blob).version
        is_immutable = self.service.committed is not None
        response = self.service.get(self._key(blob.name), (start, stop), None if is_immutable else pinned.etag)
        # Not every server heeds If-Match.
        if response.version.size != pinned.size or not (is_immutable or response.version == pinned):
            raise ChangedError(blob.location)
        if response.span != (start, stop):
            raise RangeIgnoredError(f"{blob}: the server sent another range than the one asked for")
        return _exactly(blob.location, response.chunks, stop - start)

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        stop = min(offset + nbytes, blob.size)
        held = _pin(blob).head[offset:stop]
        start = offset + len(held)
        if start >= stop:
            return held
        if stop - start > PAGE:
            return held + self.fetch(blob, start, stop, b"".join, None)
        first = start - start % PAGE
        pages = b"".join(self._page(blob, at) for at in range(first, stop, PAGE))
        return held + pages[start - first : stop - first]

    def _page(self, blob: Blob, offset: int) -> bytes:
        pages = _pin(blob).pages
        if offset not in pages:
            pages[offset] = self.fetch(blob, offset, min(offset + PAGE, blob.size), b"".join, None)
        return pages[offset]

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        """Each response was checked as it came."""

    def is_cold(self, blob: Blob) -> bool:
        return False

    def open(self, blob: Blob, direct: bool) -> Reader:
        from gpuload.storage.ranges import RangeReader  # headers need no NumPy

        return RangeReader(self, blob)


def _pin(blob: Blob) -> Pin:
    assert isinstance(blob.version, Pin)
    return blob.version


def _exactly(location: str, chunks: Chunks, nbytes: int) -> Chunks:
    """The chunks, if they come to this size."""
    for chunk in chunks:
        nbytes -= len(chunk)
        if nbytes < 0:
            raise RangeIgnoredError(f"{location}: the server sent more than the range asked for")
        yield chunk
    if nbytes:
        raise CutShortError(f"{location}: the server keeps sending less than the range asked for; try again later")


def _attempted(request: Callable[[], Result]) -> Result:
    for _ in range(_ATTEMPTS - 1):
        try:
            return request()
        except CutShortError:
            continue
    return request()
