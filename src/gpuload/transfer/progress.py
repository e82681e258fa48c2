"""How far a load has come, told to a bar or to the caller's function."""

import sys
from collections.abc import Callable

Progress = bool | Callable[[int, int], object] | None

SECONDS = 0.1  # between two updates, while a batch is in flight


def check_progress(progress: Progress) -> None:
    if not (progress is None or callable(progress) or progress in (True, False)):
        raise ValueError(f"progress must be None, True, False or a function of (done, total), not {progress!r}")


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
        done = min(done, self.total)  # a side that several slabs share is read for each
        if self._function is not None:
            self._function(done, self.total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
