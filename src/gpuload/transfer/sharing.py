"""Each rank fetches its share of a window, and an all-gather brings it the rest."""

import threading
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gpuload.runtime.limits import ceil_div, round_up
from gpuload.transfer.forms import VECTOR
from gpuload.transfer.ranks import Ranks
from gpuload.transfer.windows import Window


class AllGather:
    """One window's. Its lane and the caller's thread hand the lane's buffer to each other."""

    def __init__(self, window: Window, ranks: Ranks) -> None:
        last = window.reads[-1]
        filled = last.buffer_offset + last.nbytes
        each = round_up(ceil_div(filled, ranks.size), VECTOR)
        self.share = range(ranks.rank * each, (ranks.rank + 1) * each)  # the bytes of the buffer that this rank reads
        self.nbytes = ranks.size * each
        self.buffer: torch.Tensor | None = None
        self.fetched = threading.Event()
        self.gathered = threading.Event()  # or the load is over

    def wait_for_others(self, buffer: torch.Tensor) -> None:
        """For a lane, whose share is in `buffer`: wait until the other ranks' shares are too."""
        self.buffer = buffer
        self.fetched.set()
        self.gathered.wait()
        self.buffer = None


def run(all_gathers: Sequence[AllGather], ranks: Ranks) -> None:
    """For the caller's thread, once this rank's share of each has been fetched."""
    # Newer releases of torch warn of the old name.
    gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    ranks.check()
    with ranks.collectives():
        for all_gather in all_gathers:
            assert all_gather.buffer is not None
            whole = all_gather.buffer[: all_gather.nbytes]
            mine = whole[all_gather.share.start : all_gather.share.stop]
            gather_into(whole, mine, ranks.group)
        if ranks.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
    for all_gather in all_gathers:
        all_gather.gathered.set()
