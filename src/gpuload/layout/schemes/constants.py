"""A number that a checkpoint holds as text, as a tensor, so that it can be a part of a weight like any other."""

import struct

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.lazy import Lazy, Stored
from gpuload.storage.memory import Memory
from gpuload.storage.store import Blob


def float32(value: float, name: str, source: Blob) -> Lazy:
    """A tensor of one element, whose value was found in `source`."""
    store = Memory(struct.pack("<f", value), source.store.tuning)
    blob = store.blob(f"{source} ({name})")
    return lazy.from_stored(Stored(blob, offset=0, name=name, format=DENSE["F32"], shape=(1,)))
