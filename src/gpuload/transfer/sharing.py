"""Each rank fetches its share of a window, and an all-gather brings it the rest."""

import threading
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gpuload.runtime.limits import round_up
from gpuload.transfer.forms import VECTOR
from gpuload.transfer.ranks import Ranks
from gpuload.transfer.windows import Window


class Turn:
    """One window's all-gather. Its lane and the caller's thread hand the lane's buffer to each other."""

    def __init__(self, window: Window, ranks: Ranks) -> None:
        last = window.reads[-1]
        each = round_up(-(-(last.at + last.nbytes) // ranks.size), VECTOR)
        self.share = range(ranks.rank * each, (ranks.rank + 1) * each)  # the bytes of the buffer that this rank reads
        self.nbytes = ranks.size * each
        self.buffer: torch.Tensor | None = None
        self.fetched = threading.Event()
        self.gathered = threading.Event()  # or the load is over

    def take(self, buffer: torch.Tensor) -> None:
        """For a lane, whose share is in `buffer`: wait until the other shares are too."""
        self.buffer = buffer
        self.fetched.set()
        self.gathered.wait()
        self.buffer = None


def gather(turns: Sequence[Turn], ranks: Ranks) -> None:
    """For the caller's thread, once all these have been fetched."""
    ranks.check()
    with ranks.collectives():
        for turn in turns:
            assert turn.buffer is not None
            mine = turn.buffer[turn.share.start : turn.share.stop]
            dist.all_gather_into_tensor(turn.buffer[: turn.nbytes], mine, ranks.group)
        if ranks.wire.type == "cuda":
            torch.cuda.current_stream().synchronize()
    for turn in turns:
        turn.gathered.set()
