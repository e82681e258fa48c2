"""Bring a window's bytes from storage into host memory."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuload.runtime import native
from gpuload.runtime.limits import round_up
from gpuload.storage.store import PAGE, Blob, BlobReader
from gpuload.storage.urls import is_url
from gpuload.transfer.plan.windows import Window

_MOST_READERS = 2  # that a thread keeps open. Hundreds of threads must stay within the limit on descriptors.


class Route(NamedTuple):
    """How a file is read."""

    is_local: bool  # a read never stalls
    is_cached: bool  # a read never waits, so more reads than cores would gain nothing
    direct: bool  # around the page cache


class Routes:
    """The route of each of a load's files, which is probed once."""

    def __init__(self, io: str) -> None:
        self._io = io
        self._known: dict[str, Route] = {}

    def of(self, window: Window) -> Route:
        """The route of the window's first file, or of any other that is not local."""
        chosen = None
        for read in window.reads:
            blob = read.first.blob
            route = self._known.get(blob.location) or self._probe(blob)
            if chosen is None or not route.is_local:
                chosen = route
        assert chosen
        return chosen

    def _probe(self, blob: Blob) -> Route:
        """O_DIRECT wins only for a file on a local disk that is mostly not in the page cache."""
        is_local = blob.store.is_local
        is_cached = blob.store.is_cached(blob) if self._io != "direct" else None
        direct = self._io == "direct" or (self._io == "auto" and is_local and is_cached is False)
        return self._known.setdefault(blob.location, Route(is_local, bool(is_cached), direct))


class Fetcher:
    """One thread's open blobs, and the count of what it has read."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self.requests = 0
        self.seconds = 0.0
        self.modes: set[str] = set()
        self._closed_retries = 0
        self._is_cancelled = False
        self._readers: dict[tuple[str, bool], BlobReader] = {}

    @property
    def retries(self) -> int:
        return self._closed_retries + sum(reader.retries for reader in list(self._readers.values()))

    def into_buffer(self, window: Window, buffer: memoryview, direct: bool) -> None:
        """Fill a page-aligned buffer, as the window lays it out."""
        for read in window.reads:
            start = read.buffer_offset
            stop = start + read.nbytes
            if direct:  # which takes whole pages
                start -= start % PAGE
                stop = round_up(stop, PAGE)
            file_offset = read.file_offset + (start - read.buffer_offset)
            self._reader(read.first.blob, direct).read(file_offset, [buffer[start:stop]], read.first.name)
            self.bytes_read += read.nbytes

    def into_destinations(self, window: Window, buffer: memoryview, addresses: Mapping[int, int]) -> None:
        """On the CPU, the reads themselves can do the window's copies. `buffer` takes what lies between those."""
        for read in window.reads:
            buffers = []
            reached = read.buffer_offset
            for copy in read.copies:
                if reached < copy.buffer_offset:
                    buffers.append(buffer[reached : copy.buffer_offset])
                buffers.append(native.memory_at(addresses[copy.destination] + copy.destination_offset, copy.nbytes))
                reached = copy.buffer_offset + copy.nbytes
            self._reader(read.first.blob, direct=False).read(read.file_offset, buffers, read.first.name)
            self.bytes_read += read.nbytes

    def _reader(self, blob: Blob, direct: bool) -> BlobReader:
        """The open reader of a blob, for one more request."""
        key = (blob.location, direct)
        if key not in self._readers:
            if len(self._readers) == _MOST_READERS:
                self._close_readers()
            self._readers[key] = blob.store.open(blob, direct)
        if self._is_cancelled:  # after the opening, so that `cancel` cannot miss the new reader
            raise InterruptedError
        self.requests += 1
        return self._readers[key]

    def cancel(self) -> None:
        """From any thread: end the fetch in progress with an error, as soon as its store can."""
        self._is_cancelled = True
        for reader in list(self._readers.values()):
            reader.cancel()

    def reset(self) -> None:
        """Close the readers. The fetcher can then be used again, even if it was cancelled."""
        self._close_readers()
        self._is_cancelled = False

    def _close_readers(self) -> None:
        while self._readers:
            (location, _), reader = self._readers.popitem()
            self._closed_retries += reader.retries
            self.modes.add("remote" if is_url(location) else "direct" if reader.direct else "buffered")
            reader.close()
