"""What one call of the user's brings to its load: whom to tell of its progress, and the ranks that make it too."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpuload.runtime.devices import Device
from gpuload.storage import waiting
from gpuload.transfer.group.ranks import Ranks

Progress = bool | Callable[[int, int], object] | None

_SLOW_OPENING_SECONDS = 1.0


@dataclass(frozen=True)
class Call:
    """One call of `load`, `load_into` or the like. `Call()` is for an inner load: alone, unwatched and not logged."""

    progress: Progress = False
    ranks: Ranks = field(default_factory=Ranks)
    started: float | None = None  # by `time.perf_counter`

    def opening(self) -> AbstractContextManager[None]:
        """Surround the opening of a checkpoint, so that a deadline or another rank's failure can end that too."""
        return waiting.watch(self.before_the_total_is_known)

    def before_the_total_is_known(self) -> None:
        """Call this while waiting. `progress` gets a total of 1, so that it can divide by it."""
        self.ranks.check()
        is_slow = self.started is not None and time.perf_counter() - self.started > _SLOW_OPENING_SECONDS
        if is_slow and callable(self.progress):
            self.progress(0, 1)


@contextmanager
def public_call(progress: Progress, group: Any, device: Device | None) -> Iterator[Call]:
    """Surround a public call. No rank leaves it without an error unless all do."""
    started = time.perf_counter()
    ranks = Ranks(group, device)
    with ranks.together():
        if not (progress is None or callable(progress) or progress in (True, False)):
            raise ValueError(f"progress must be None, True, False or a function of (done, total), not {progress!r}")
        yield Call(progress, ranks, started)
        # A collective comes last, or the rank that serves the store could exit while others still read it.
        ranks.gather(None, ranks.check)


def every_tick(function: Callable[[], None]) -> Callable[[], None]:
    """Wrap a function so that it runs at most once in a tick."""
    due = time.perf_counter() + waiting.TICK_SECONDS

    def if_due() -> None:
        nonlocal due
        if time.perf_counter() >= due:
            function()
            due = time.perf_counter() + waiting.TICK_SECONDS

    return if_due


def _is_interactive() -> bool:
    ipython = sys.modules.get("IPython")  # a server's libraries may import it too, but run no kernel
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    in_terminal = sys.stderr is not None and sys.stderr.isatty()
    return in_notebook or in_terminal


class Meter:
    """Shows how many of `total` bytes are done, in the way that a `progress=` argument asks for."""

    def __init__(self, progress: Progress, total: int) -> None:
        self.total = total
        self._function = None
        self._bar = None
        if callable(progress):
            self._function = progress
        elif progress or (progress is None and _is_interactive()):
            from tqdm import tqdm

            self._bar = tqdm(total=total, desc="gpuload", unit="B", unit_scale=True)
        self.is_watched = self._function is not None or self._bar is not None

    def show(self, done: int) -> None:
        done = min(done, self.total)  # a part that several slabs share is read for each
        if self._function is not None:
            self._function(done, self.total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
