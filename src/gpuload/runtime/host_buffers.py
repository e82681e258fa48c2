"""Host memory for reads to land in: whole huge pages, which a disk fills several times as fast, pinned for GPUs."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from gpuload.runtime import native
from gpuload.runtime.devices import HUGE_PAGE
from gpuload.runtime.limits import MIB, cpus_near, stay_near

MOST_KEPT_BYTES = 516 * MIB  # for the next load: 16 threads' buffers, and tables. Pinning takes longer than filling.


class HostBuffer:
    """Page-aligned memory that lives as long as this object. With a GPU it is pinned, on that GPU's NUMA node."""

    def __init__(self, nbytes: int, gpu: torch.device | None) -> None:
        self.nbytes = nbytes
        self.near = cpus_near(gpu) if gpu else None
        alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else 1
        mapped_bytes = nbytes + alignment - 1
        mapped = native.map_memory(mapped_bytes)
        self.address = mapped + -mapped % alignment
        self.view = native.memory_at(self.address, nbytes)
        native.advise_huge_pages(self.address, nbytes)
        with stay_near(gpu):  # pinning is the first touch
            self.is_pinned = gpu is not None and native.pin(self.address, nbytes, gpu)  # copies work without, slowly
        unpin = functools.partial(native.unpin, self.address, gpu) if gpu and self.is_pinned else None
        finalizer = weakref.finalize(self, _free, mapped, mapped_bytes, unpin, os.getpid())
        finalizer.atexit = False  # a read that was left behind may still land in it


def _free(mapped: int, mapped_bytes: int, unpin: Callable[[], None] | None, process: int) -> None:
    if os.getpid() != process:  # a forked child never had the pages
        return
    if unpin:
        unpin()
    native.unmap_memory(mapped, mapped_bytes)


_kept: deque[HostBuffer] = deque()  # the oldest first
_lock = threading.RLock()  # a garbage collection may end another load while this is held


def _forget_all() -> None:
    global _lock
    _lock = threading.RLock()
    _kept.clear()


os.register_at_fork(after_in_child=_forget_all)


def kept_bytes() -> int:
    return sum(buffer.nbytes for buffer in tuple(_kept))


def take(nbytes: int, gpu: torch.device | None) -> HostBuffer:
    """A buffer that an earlier load has left, or a new one."""
    if gpu is not None:
        wanted = (nbytes, cpus_near(gpu))
        with _lock:
            for buffer in tuple(_kept):
                if (buffer.nbytes, buffer.near) == wanted and buffer in _kept:
                    _kept.remove(buffer)
                    return buffer
    return HostBuffer(nbytes, gpu)


def give_back(buffers: list[HostBuffer]) -> None:
    """Empty the list, none of whose buffers is in use."""
    with _lock:
        _kept.extend(buffer for buffer in buffers if buffer.is_pinned)
        excess = kept_bytes() - MOST_KEPT_BYTES
        while excess > 0 and _kept:
            excess -= _kept.popleft().nbytes
    buffers.clear()
