"""Bytes in memory, as a `Store`, so that a load reads them as it reads any file."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from gpuload.storage.store import Blob, Store, Tuning


class MemoryStore(NamedTuple):
    """A `Store` with one blob, which answers to any name."""

    data: bytes
    tuning: Tuning

    @property
    def is_local(self) -> bool:
        return True

    def location(self, name: str) -> str:
        return name

    def below(self, folder: str) -> Store:
        return self

    def names(self) -> list[str]:
        return []

    def lists(self, name: str) -> bool:
        return False

    def blob(self, name: str) -> Blob:
        return Blob(name, len(self.data), self.data, self, name)

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        return self.data[offset : offset + nbytes]

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        pass

    def identity(self, blob: Blob) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def is_cached(self, blob: Blob) -> bool:
        return True

    def open(self, blob: Blob, direct: bool) -> MemoryReader:
        return MemoryReader(self.data)


class MemoryReader:
    """A `BlobReader` of bytes in memory."""

    direct = False
    retries = 0

    def __init__(self, data: bytes) -> None:
        self.data = data

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        for buffer in buffers:
            data = self.data[offset : offset + len(buffer)]
            buffer[: len(data)] = data
            offset += len(buffer)

    def cancel(self) -> None:
        pass

    def close(self) -> None:
        pass
