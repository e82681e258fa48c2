"""A number that a checkpoint holds as text, as a tensor, so that it can be a part of a weight like any other."""

from __future__ import annotations

import struct
from typing import NamedTuple

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.lazy import LazyTensor, Stored
from gpuload.storage.store import Blob, Store, Tuning


class _Constant(NamedTuple):
    """A `Store` of one blob, in memory. The lanes read it as they read any file."""

    data: bytes
    tuning: Tuning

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

    def is_cold(self, blob: Blob) -> bool:
        return False

    def open(self, blob: Blob, direct: bool) -> _Reader:
        return _Reader(self.data)


class _Reader(NamedTuple):
    """That blob, opened."""

    data: bytes

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        for buffer in buffers:
            data = self.data[offset : offset + len(buffer)]
            buffer[: len(data)] = data
            offset += len(buffer)

    def close(self) -> None:
        pass


def float32(value: float, name: str, source: Blob) -> LazyTensor:
    """A tensor of one element, whose value was found in `source`."""
    store = _Constant(struct.pack("<f", value), source.store.tuning)
    blob = store.blob(f"{source} ({name})")
    return lazy.whole(Stored(blob, offset=0, name=name, format=DENSE["F32"], shape=(1,)))
