"""A batch that is with the lanes: its memory, and what they have to tell each other and the caller."""

import itertools
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from gpuload.transfer.sharing import Turn


class Flight:
    def __init__(
        self, device: torch.device, tensors: dict[int, torch.Tensor], allocated: Any, side_windows: int
    ) -> None:
        self.device = device
        self.tensors = tensors  # by destination
        self.addresses = {number: tensor.data_ptr() for number, tensor in tensors.items()}
        self.allocated = allocated  # an event, after which they are free to write
        self.windows = sys.maxsize  # until all have been handed out
        self.done: list[int] = []  # the bytes of each window that is
        self.warnings: list[str] = []
        self.overflowed: set[int] = set()  # destinations
        self.failed = False
        self.turns: list[Turn] = []  # one for each window, if ranks share the reading

        self._side_windows = side_windows  # these are the first to be handed out
        self._sides_done = itertools.count(1)
        self._sides_ready = threading.Event() if side_windows else None
        # The caller is woken once, at the end. Waking it for each window would cost as much as the window's own calls.
        self._news: SimpleQueue[BaseException | None] = SimpleQueue()

    def finish(self, nbytes: int, is_side: bool) -> None:
        """A lane has completed a window."""
        self.done.append(nbytes)
        if is_side and next(self._sides_done) == self._side_windows and self._sides_ready:
            self._sides_ready.set()
        if len(self.done) == self.windows:
            self._news.put(None)

    def abandon(self, error: BaseException | None = None) -> None:
        """No window of it is to wait, or to decode with sides that may be missing."""
        self.failed = True
        self._news.put(error)
        if self._sides_ready:
            self._sides_ready.set()

    def wait_for_sides(self) -> bool:
        """Whether they have arrived."""
        if self._sides_ready and not self._sides_ready.is_set():
            self._sides_ready.wait()
        return not self.failed

    def wait(self, seconds: float | None) -> bool:
        """Whether every window is complete. Raises a lane's error."""
        if self.failed or len(self.done) < self.windows:
            with suppress(Empty):
                if error := self._news.get(timeout=seconds):
                    raise error
        return len(self.done) == self.windows and not self.failed
