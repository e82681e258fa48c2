"""Ranks that make one call together, so that when one of them fails they all raise.

They meet through the group's key-value store. A collective runs only straight after a meeting that every rank has come
to, so it can neither hang for a rank that has failed, nor pair with a collective of the user's.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gpuload.errors import printable
from gpuload.runtime.devices import Device, resolve_device

Value = TypeVar("Value")

# A meeting is one key, to which each rank appends a line: its number, or _FAILED and the cause. The order of the lines
# settles whether it takes place. No two ranks may append the same, or a FileStore would lose one.
_FAILED = b"!"
_SHORTEST_PAUSE = 1e-4  # seconds between two looks at a meeting
_LONGEST_PAUSE = 0.02

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 60.0  # a rank whose heartbeat stops for so long has died
_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_NO_GPU = -1  # with this index, `torch.cuda.device` does nothing


def _nothing() -> None:
    pass


class Ranks:
    """A process group for the length of one call. No group is a group of one, whose meetings take no time."""

    def __init__(self, group: Any = None, device: Device | None = None) -> None:
        is_valid = group is None or isinstance(group, dist.ProcessGroup)
        if not is_valid:
            raise TypeError(f"group must be a process group that this rank is in, such as dist.group.WORLD: {group!r}")
        self.group: Any = group
        self.size: int = 1 if group is None else group.size()
        self.rank: int = 0 if group is None else group.rank()
        self.device = torch.device("cpu")  # whose memory the collectives take
        self.seconds = 0.0  # spent in meetings and their collectives
        if self.size > 1:
            self._named_gpu = _named_gpu(group, device)
            if _uses_nccl(group):  # on every rank alike, whatever each was asked to load onto
                self.device = resolve_device(self._named_gpu)
            self._process = os.getpid()
            self._late_error: Exception | None = None
            self._store: Any = dist.PrefixStore("gpuload", self.group.get_group_store())  # type: ignore[attr-defined]
            self._call = self._store.add(f"calls/{self.rank}", 1)
            self._meetings = 0
            self._began = self._last_beat_at = time.monotonic()
            self._last_beat = -1  # of the next rank, which this one watches

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surround the call. An error in it reaches the other ranks, and this rank does not wait for that."""
        if self.size == 1:
            yield
            return
        has_ended = threading.Event()
        heart = threading.Thread(target=self._beat, args=[has_ended], name="gpuload", daemon=True)
        try:
            heart.start()
            yield
        except BaseException as error:
            if os.getpid() == self._process:  # a forked child that drops a stream is no rank
                self._announce_failure(error)
            raise
        finally:
            has_ended.set()
            if heart.is_alive() and heart is not threading.current_thread() and not sys.is_finalizing():
                heart.join()

    def follow(self, devices: Iterable[torch.device]) -> None:
        """If nothing has named this rank's GPU, take the first that it loads onto. The current one may be 0 on all."""
        if self.device.type == "cuda" and not (self._named_gpu or self._meetings):
            self.device = next((device for device in devices if device.type == "cuda"), self.device)

    def meet(
        self, meanwhile: Callable[[], None], collectives: Callable[[], None] = _nothing, is_a_stop: bool = False
    ) -> None:
        """Wait for every rank, calling `meanwhile`, and then run the collectives. Raises if a rank has failed.

        After a stop, the others may go into a collective of the user's. So an error that comes too late to call the
        stop off is kept for the next meeting.
        """
        if self.size == 1:
            return
        if self._late_error:
            raise self._late_error
        began = time.perf_counter()
        meetings = self._meetings
        try:
            self._store.append(self._key(), f"{self.rank}\n")
            pause = _SHORTEST_PAUSE
            while not self._go_on_if_all_have_come(collectives):
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)
                meanwhile()
        except BaseException as error:
            if self._meetings > meetings or not self._takes_place(self._announce_failure(error)):
                raise
            self._go_on_if_all_have_come(collectives)  # as the others have
            if not (is_a_stop and isinstance(error, Exception)):
                raise
            self._late_error = error
        self.seconds += time.perf_counter() - began

    def gather(self, mine: Value, meanwhile: Callable[[], None]) -> list[Value]:
        """Return every rank's value."""
        values = [mine] * self.size
        self.meet(meanwhile, lambda: dist.all_gather_object(values, mine, self.group))
        return values

    def check(self) -> None:
        """Raise if another rank has failed or died. This waits for nobody."""
        if self.size > 1:
            if self._late_error:
                raise self._late_error
            self._have_all_come()
            self._require_next_rank_alive()

    def _key(self, meetings_ago: int = 0) -> str:
        return f"{self._call}/{self._meetings - meetings_ago}"

    def _takes_place(self, entries: bytes) -> bool:
        arrivals, _, _ = entries.partition(_FAILED)
        return arrivals.count(b"\n") == self.size

    def _have_all_come(self) -> bool:
        key = self._key()
        entries: bytes = self._store.get(key) if self._store.check([key]) else b""
        if self._takes_place(entries):
            return True
        _, has_failed, failures = entries.partition(_FAILED)
        if has_failed:
            first_failure: str = json.loads(failures.splitlines()[0])
            raise RuntimeError("\n".join(map(printable, first_failure.split("\n"))))
        return False

    def _go_on_if_all_have_come(self, collectives: Callable[[], None]) -> bool:
        with _defer_signals():  # half of the collectives would leave the other ranks in the rest
            if not self._have_all_come():
                return False
            if self.rank == 0 and self._meetings:  # every rank has seen the end of the meeting before
                self._store.delete_key(self._key(meetings_ago=1))
            self._meetings += 1
            gpu = self.device.index if self.device.type == "cuda" else _NO_GPU
            # A thread of gloo's writes the results, outside the caller's inference mode.
            with torch.cuda.device(gpu), torch.inference_mode(False):
                collectives()
        return True

    def _announce_failure(self, error: BaseException) -> bytes:
        """Call off the next meeting. Returns its entries."""
        cause = "it left the stream early" if isinstance(error, GeneratorExit) else f"{type(error).__name__}: {error}"
        line = json.dumps(f"rank {self.rank} of the group failed: {cause}") + "\n"
        with suppress(RuntimeError):  # the store may have gone with the rank that served it
            self._store.append(self._key(), _FAILED + line.encode())
            return bytes(self._store.get(self._key()))
        return b""

    def _beat(self, has_ended: threading.Event) -> None:
        with suppress(RuntimeError):
            while not has_ended.wait(_BEAT_SECONDS):
                self._store.add(f"beats/{self.rank}", 1)

    def _require_next_rank_alive(self) -> None:
        watched = (self.rank + 1) % self.size
        now = time.monotonic()
        has_begun = self._store.add(f"calls/{watched}", 0) >= self._call
        beat = self._store.add(f"beats/{watched}", 0)
        if beat != self._last_beat or not has_begun:
            self._last_beat = beat
            self._last_beat_at = now
        if not has_begun and now - self._began > self._store.timeout.total_seconds():
            raise TimeoutError(f"rank {watched} has not made this call within the group's timeout; every rank must")
        if now - self._last_beat_at > _SILENT_SECONDS:
            raise RuntimeError(f"rank {watched} has shown no sign of life for {_SILENT_SECONDS:.0f} s")


def _named_gpu(group: Any, asked: Device | None) -> torch.device | None:
    """The GPU that the group is bound to, or else the one that the call asks for."""
    if group.bound_device_id is not None:
        return resolve_device(group.bound_device_id)
    with suppress(RuntimeError, ValueError, TypeError):  # the load itself refuses a bad device, and tells the others
        if asked is not None and resolve_device(asked).type == "cuda":
            return resolve_device(asked)
    return None


def _uses_nccl(group: Any) -> bool:
    """A group that was made with no backend has the name "undefined", but its configuration says what it uses."""
    return "nccl" in dist.get_backend_config(group)


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Python's handlers of the signals that stop programs run after the block. They run only on the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _STOPPING_SIGNALS if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number_that_arrived in arrived:
            signal.raise_signal(number_that_arrived)
