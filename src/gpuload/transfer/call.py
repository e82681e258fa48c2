"""What one call of the user's brings to its load: whom to tell of its progress, and the ranks that make it too."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpuload.runtime.devices import Device
from gpuload.storage import waiting
from gpuload.transfer.group.ranks import Ranks
from gpuload.transfer.progress import Progress, check_progress

_SLOW_OPENING_SECONDS = 1.0


@dataclass(frozen=True)
class Call:
    """`Call()` is for a load that gpuload makes for itself: alone, unwatched and not logged."""

    progress: Progress = False
    ranks: Ranks = field(default_factory=Ranks)
    started: float | None = None  # by `time.perf_counter`

    def opening(self) -> AbstractContextManager[None]:
        """Surround the opening of a checkpoint, so that a deadline or another rank's failure can end that too."""
        return waiting.watch(self.before_the_total_is_known)

    def before_the_total_is_known(self) -> None:
        """For whoever waits. The total that `progress` gets is 1, so that it can divide by it."""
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
        check_progress(progress)
        yield Call(progress, ranks, started)
        # A collective comes last, or the rank that serves the store could exit while others still read it.
        ranks.gather(None, ranks.check)
