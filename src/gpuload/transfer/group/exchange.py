"""Run one round: each rank's segments go to all, and each rank copies out what its windows want."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from gpuload.runtime import native
from gpuload.transfer.group.division import Round
from gpuload.transfer.group.ranks import Ranks
from gpuload.transfer.plan.windows import Window


def exchange(
    round: Round,
    addresses: Mapping[Window, int],
    buffer: torch.Tensor,
    copier: native.HostCopier,
    ranks: Ranks,
    meanwhile: Callable[[], None],
) -> None:
    """`addresses` has the host buffer of each window in the round. `buffer` and `copier` are on the group's device."""

    def broadcast() -> None:
        # On the copier's stream, the collectives follow the uploads, and the downloads follow them.
        with torch.cuda.stream(copier.stream) if isinstance(copier, native.CudaCopier) else nullcontext():
            works: list[Any] = []
            for segment in round.segments:
                place = buffer[segment.round_offset : segment.round_offset + segment.nbytes]
                works.append(dist.broadcast(place, group=ranks.group, group_src=segment.reader, async_op=True))
            for work in works:
                work.wait()

    start = buffer.data_ptr()
    try:
        for segment, window in round.given:
            copier.send(start + segment.round_offset, addresses[window], segment.nbytes)
        ranks.meet(meanwhile, broadcast)
        for window, delivery in round.deliveries:
            copier.receive(addresses[window] + delivery.buffer_offset, start + delivery.round_offset, delivery.nbytes)
    finally:
        copier.synchronize()  # on errors too, since the buffers are about to be reused or freed
