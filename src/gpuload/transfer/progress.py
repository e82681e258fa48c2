"""How far a load has come, told to a bar or to the caller's function."""

import sys
from collections.abc import Callable

Progress = bool | Callable[[int, int], object] | None

SECONDS = 0.1  # between two updates, while a batch is in flight


def check_progress(progress: Progress) -> None:
    if not (progress is None or callable(progress) or progress in (True, False)):
        raise ValueError(f"progress must be None, True, False or a function of (done, total), not {progress!r}")


class Meter:
    def __init__(self, progress: Progress, total: int) -> None:
        if progress is None:
            progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self.total = total
        self.is_watched = bool(progress) or callable(progress)
        self._function = progress if callable(progress) else None
        self._bar = None
        if progress and not callable(progress):
            from tqdm import tqdm

            self._bar = tqdm(total=total, desc="gpuload", unit="B", unit_scale=True)

    def show(self, done: int) -> None:
        done = min(done, self.total)
        if self._function is not None:
            self._function(done, self.total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
