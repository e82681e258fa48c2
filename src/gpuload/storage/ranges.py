"""A lane's reader of a remote blob."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpuload.storage.messages import Chunks
from gpuload.storage.store import Blob
from gpuload.storage.waiting import Waiter

if TYPE_CHECKING:
    from gpuload.storage.remote import Prefix


class RangeReader:
    """A `Reader` that makes one request for each read."""

    direct = False

    def __init__(self, store: Prefix, blob: Blob) -> None:
        self.store = store
        self.blob = blob
        self.waiter = Waiter()

    @property
    def retries(self) -> int:
        return self.waiter.retries

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        stop = min(offset + sum(map(len, buffers)), self.blob.size)
        if offset < stop:
            self.store.fetch(self.blob, offset, stop, lambda chunks: _scatter(chunks, buffers), tensor, self.waiter)

    def cancel(self) -> None:
        self.waiter.cancel()

    def close(self) -> None:
        """Connections belong to the service, which keeps them for the next load."""


def _scatter(chunks: Chunks, buffers: list[memoryview]) -> None:
    """Fill the buffers in turn from the chunks. NumPy copies without the GIL, which a memoryview would hold."""
    targets = (np.frombuffer(buffer, np.uint8) for buffer in buffers)
    target = np.empty(0, np.uint8)  # what is left to fill of the current buffer
    for chunk in chunks:
        source = np.frombuffer(chunk, np.uint8)
        while len(source):
            if not len(target):
                target = next(targets)
            count = min(len(source), len(target))
            target[:count] = source[:count]
            source = source[count:]
            target = target[count:]
