"""Bring a window's bytes from storage into host memory."""

from collections.abc import Mapping

from gpuload.runtime import native
from gpuload.runtime.limits import round_up
from gpuload.storage.store import PAGE, Blob, Reader
from gpuload.transfer.windows import Window

_MOST_READERS = 4  # that a lane keeps open


class Fetcher:
    """One lane's open blobs. `is_cold` is shared among the lanes of a load, so that each blob is probed once."""

    def __init__(self, io: str, is_cold: dict[str, bool]) -> None:
        self.bytes_read = 0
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
            self._is_cold[blob.location] = blob.store.is_local and blob.store.is_cached(blob) is False
        return self._is_cold[blob.location]

    def into_buffer(self, window: Window, buffer: memoryview, direct: bool, share: range) -> None:
        """Fill the bytes `share` of a page-aligned buffer, as the window lays it out."""
        for read in window.reads:
            start = max(read.buffer_offset, share.start)
            stop = min(read.buffer_offset + read.nbytes, share.stop)
            if start >= stop:
                continue
            self.bytes_read += stop - start
            if direct:  # which takes whole pages
                start -= start % PAGE
                stop = round_up(stop, PAGE)
            file_offset = read.file_offset + (start - read.buffer_offset)
            self._reader(read.first.blob, direct).read(file_offset, [buffer[start:stop]], read.first.name)

    def into_destinations(self, window: Window, buffer: memoryview, addresses: Mapping[int, int]) -> None:
        """On the CPU, the reads themselves can do the window's copies. `buffer` takes what lies between those."""
        for read in window.reads:
            self.bytes_read += read.nbytes
            buffers = []
            reached = read.buffer_offset
            for copy in read.copies:
                if reached < copy.buffer_offset:
                    buffers.append(buffer[reached : copy.buffer_offset])
                buffers.append(native.memory_at(addresses[copy.destination] + copy.destination_offset, copy.nbytes))
                reached = copy.buffer_offset + copy.nbytes
            self._reader(read.first.blob, direct=False).read(read.file_offset, buffers, read.first.name)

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
