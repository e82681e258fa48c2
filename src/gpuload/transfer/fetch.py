"""Bring a window's bytes from storage into host memory."""

from collections.abc import Mapping

from gpuload.runtime import native
from gpuload.storage.store import PAGE, Blob, Reader
from gpuload.transfer.windows import Read, Window

_MOST_READERS = 4  # that a lane keeps open


class Fetcher:
    """One lane's open blobs. `is_cold` is shared among the lanes of a load, so that each blob is probed once."""

    def __init__(self, io: str, is_cold: dict[str, bool]) -> None:
        self._io = io
        self._is_cold = is_cold
        self._readers: dict[tuple[str, bool], Reader] = {}

    def goes_direct(self, window: Window) -> bool:
        """Whether to read around the page cache. Never a column shard: other ranks want the bytes in its gaps."""
        if self._io == "buffered" or window.has_gaps:
            return False
        if self._io == "direct":
            return True
        blob = window.reads[0].first.blob
        if blob.location not in self._is_cold:
            self._is_cold[blob.location] = blob.store.is_cold(blob)
        return self._is_cold[blob.location]

    def into_buffer(self, window: Window, buffer: memoryview, direct: bool) -> None:
        """Fill a page-aligned buffer as the window lays it out."""
        pieces = []
        for read in window.reads:
            start = read.at
            end = read.at + read.nbytes
            if direct:
                start -= start % PAGE
                end += -end % PAGE
            pieces.append((read, read.offset - (read.at - start), [buffer[start:end]]))
        self._read(pieces, direct)

    def into_destinations(self, window: Window, buffer: memoryview, addresses: Mapping[int, int]) -> None:
        """On the CPU, the reads themselves can do the window's copies. `buffer` takes what lies between those."""
        pieces = []
        for read in window.reads:
            buffers = []
            reached = read.at
            for copy in read.copies:
                if reached < copy.at:
                    buffers.append(buffer[reached : copy.at])
                buffers.append(native.memory_at(addresses[copy.destination] + copy.target, copy.nbytes))
                reached = copy.at + copy.nbytes
            pieces.append((read, read.offset, buffers))
        self._read(pieces, direct=False)

    def _read(self, pieces: list[tuple[Read, int, list[memoryview]]], direct: bool) -> None:
        blob = pieces[0][0].first.blob
        reader = self._reader(blob, direct)
        name = ""
        for read, offset, buffers in pieces:
            if read.first.blob is not blob:
                reader.require_unchanged(name)
                blob = read.first.blob
                reader = self._reader(blob, direct)
            name = read.first.name
            reader.read(offset, buffers, name)
        reader.require_unchanged(name)

    def _reader(self, blob: Blob, direct: bool) -> Reader:
        key = (blob.location, direct)
        if key not in self._readers:
            if len(self._readers) == _MOST_READERS:
                self.close()
            self._readers[key] = blob.store.open(blob, direct)
        return self._readers[key]

    def close(self) -> None:
        while self._readers:
            _, reader = self._readers.popitem()
            reader.close()
