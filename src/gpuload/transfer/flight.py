"""A batch that is with the lanes: its memory, and what they have to tell each other and the caller."""

import itertools
import sys
import threading
from queue import Empty, SimpleQueue

import torch

from gpuload.transfer.plan import Batch
from gpuload.transfer.sharing import AllGather


class Flight:
    """Lanes and the caller's thread all use it without a lock, so each change to it is one atomic operation."""

    def __init__(
        self, batch: Batch, tensors: dict[int, torch.Tensor], allocated: torch.cuda.Event | None, side_windows: int
    ) -> None:
        self.batch = batch
        self.device = batch.device
        self.tensors = tensors  # by destination
        self.addresses = {number: tensor.data_ptr() for number, tensor in tensors.items()}
        self.allocated = allocated  # after this event, they are free to write
        self.windows = sys.maxsize  # how many it has, once all have been handed out
        self.done: list[int] = []  # the bytes of each window that is complete
        self.warnings: list[str] = []
        self.overflowed: set[int] = set()  # the destinations in which a value overflowed float16
        self.failed = False
        self.all_gathers: list[AllGather] = []  # one for each window, if ranks share the reading

        self._side_windows = side_windows  # these are the first to be handed out
        self._sides_done = itertools.count(1)
        self._sides_ready = threading.Event() if side_windows else None
        # The caller is woken once, at the end. Waking it for each window would cost as much as the window's own calls.
        self._outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def finish(self, nbytes: int, is_side: bool) -> None:
        """A lane has completed a window."""
        self.done.append(nbytes)
        if is_side and next(self._sides_done) == self._side_windows and self._sides_ready:
            self._sides_ready.set()
        if len(self.done) == self.windows:
            self._outcome.put(None)

    def abandon(self, error: BaseException | None = None) -> None:
        """Wake whoever waits for it. Lanes pass over its other windows, whose sides may be missing."""
        self.failed = True
        self._outcome.put(error)
        if self._sides_ready:
            self._sides_ready.set()

    def wait_for_sides(self) -> bool:
        """For a lane: wait until the sides are on the device. False if they never will be."""
        if self._sides_ready and not self._sides_ready.is_set():
            self._sides_ready.wait()
        return not self.failed

    def wait(self, seconds: float | None) -> bool:
        """For the caller: wait up to so long, and say whether every window is complete. Raises a lane's error."""
        if self.failed or len(self.done) < self.windows:
            try:
                error = self._outcome.get(timeout=seconds)
            except Empty:
                error = None
            if error:
                raise error
        return len(self.done) == self.windows and not self.failed
