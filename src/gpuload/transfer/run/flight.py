"""A batch while it is loaded: its memory, and how much of it is still to come."""

from typing import NamedTuple

import torch

from gpuload.transfer.plan.batches import Batch
from gpuload.transfer.plan.windows import Window


class Borrowed(NamedTuple):
    """A destination that is the caller's own."""

    name: str
    tensor: torch.Tensor
    storage_address: int  # when the load was planned

    def require_in_place(self) -> None:
        if self.tensor.untyped_storage().data_ptr() != self.storage_address:
            raise moved_error(self.name)


def moved_error(name: str) -> RuntimeError:
    return RuntimeError(f"the memory of {name!r} was moved or freed during its load; leave it alone until that ends")


class Flight:
    """A batch in flight. Its windows may be fetched before it has started, but are placed only afterwards."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.device = batch.device
        self.scale_bytes_left = sum([transfer.nbytes for transfer in batch.scale_transfers])
        self.bytes_left = self.scale_bytes_left + sum([transfer.nbytes for transfer in batch.transfers])
        self.has_started = False
        self.tensors: dict[int, torch.Tensor] = {}  # by destination
        self.addresses: dict[int, int] = {}
        self.borrowed: dict[int, Borrowed] = {}  # those that are the caller's own
        self.allocated: torch.cuda.Event | None = None  # after this event, they are free to write

    @property
    def is_complete(self) -> bool:
        return self.has_started and not self.bytes_left

    def can_place(self, window: Window) -> bool:
        return self.has_started and (window.has_scales or not self.scale_bytes_left)

    def require_in_place(self, window: Window) -> None:
        """Lanes write by address, so they must see for themselves that the caller's tensors are still there."""
        destinations = {copy.destination for read in window.reads for copy in read.copies}
        destinations.update(job.transfer.destination for jobs in window.jobs.values() for job in jobs)
        for number in destinations & self.borrowed.keys():
            self.borrowed[number].require_in_place()
