"""What a pipeline's threads share besides their work: a gate to the destinations, host buffers, and a way to sleep."""

import sys
import threading
import time
from collections.abc import Callable, Collection
from queue import Empty, SimpleQueue

import torch

from gpuload.runtime import host_buffers
from gpuload.runtime.host_buffers import HostBuffer
from gpuload.transfer.run.fetch import Fetcher

_CANCEL_SECONDS = 0.5  # a read that has not ended so long after the load is left behind, with its buffer


class WriteGate:
    """Who may write to the destinations. `enter` needs the lock, and that `is_open` was seen under it."""

    def __init__(self, lock: threading.Lock) -> None:
        self.is_open = True
        self._lock = lock
        self._writers: set[Fetcher] = set()  # each stands for its thread
        self._has_left: SimpleQueue[None] = SimpleQueue()

    def enter(self, writer: Fetcher) -> None:
        self._writers.add(writer)

    def leave(self, writer: Fetcher) -> None:
        self._writers.discard(writer)
        if not self.is_open:
            self._has_left.put(None)

    def shut(self) -> None:
        """Wait until no thread is writing, which takes a window's time. A second Ctrl-C is put off until then."""
        self.is_open = False
        interruption = None
        while True:
            try:
                with self._lock:
                    if not self._writers:
                        break
                self._has_left.get(timeout=0.05)
            except Empty:
                pass
            except BaseException as error:
                interruption = error
        if interruption:
            raise interruption


class BufferPool:
    """A load's host buffers, made as they are needed. Each change is one operation on a list, so it needs no lock."""

    def __init__(self, nbytes: int, gpu: torch.device | None) -> None:
        self._nbytes = nbytes
        self._gpu = gpu
        self._free: list[HostBuffer] = []
        self.put = self._free.append

    def take(self) -> HostBuffer:
        try:
            return self._free.pop()
        except IndexError:
            pass
        return host_buffers.take(self._nbytes, self._gpu)

    def close(self) -> None:
        """The next load may have the free buffers. A read that was left behind still has its own."""
        free = self._free.copy()
        self._free.clear()
        host_buffers.give_back(free)


class Workers:
    """The threads, each with its fetcher. All but `sleep` and `join` need the pipeline's lock."""

    def __init__(self) -> None:
        self.fetchers: dict[threading.Thread, Fetcher] = {}
        self.idle = 0
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self.sleep = self._alarm.get  # for a thread that has counted itself as idle

    def wake_or_start(self, serve: Callable[[Fetcher], None]) -> None:
        if self.idle:
            self.idle -= 1
            self._alarm.put(None)
            return
        fetcher = Fetcher()
        # A daemon, so that neither a stream that was never closed nor a mount that hangs holds up the exit.
        thread = threading.Thread(target=serve, args=[fetcher], name="gpuload", daemon=True)
        self.fetchers[thread] = fetcher
        thread.start()

    def dismiss(self) -> None:
        for fetcher in self.fetchers.values():
            fetcher.cancel()
            self._alarm.put(None)

    def join(self, reading: Collection[Fetcher]) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        for thread, fetcher in self.fetchers.items():
            if thread.is_alive() and not sys.is_finalizing():
                thread.join(max(deadline - time.monotonic(), 0) if fetcher in reading else None)
