"""The memory that a load takes on its devices besides its results, and giving it back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from gpuload.runtime import devices, limits, native
from gpuload.transfer.plan.budget import TABLE_BYTES, Budget

# Lanes' own streams are numbered from 0.
_SCRATCH_STREAM = -1
_EXCHANGE_STREAM = -2


class _DeviceBuffers(NamedTuple):
    """One device's staging, as flat bytes."""

    lanes: torch.Tensor  # each lane's table and buffer
    slots: torch.Tensor  # for scales
    round: torch.Tensor


class Staging:
    """A load's buffers on its devices. The caller's thread allocates them before any result."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        gpus = sorted((device for device in budget.all_devices if device.type == "cuda"), key=str)
        self.gpu = gpus[0] if gpus else None  # for which host buffers are pinned
        self._allocated: dict[torch.device, torch.cuda.Event | None] = {}  # after which each device's is free to write
        self._memory: dict[torch.device, _DeviceBuffers] = {}
        self._took_segments = False  # from a GPU, and not just from torch's cache
        self._scratch_lock = threading.Lock()
        self._cores = threading.Semaphore(limits.cores())  # more threads would only evict each other's temporaries

    @torch.inference_mode(False)  # a collective may write to it from another thread
    def allocate(self) -> None:
        for device in self.budget.all_devices:
            sizes = self.budget.allocations(device)
            is_worth_returning = device.type == "cuda" and max(sizes) > limits.SMALL_TENSOR
            with self._note_segments(device) if is_worth_returning else nullcontext():
                if any(sizes):
                    tensors = [devices.empty([nbytes], torch.uint8, device) for nbytes in sizes]
                    self._memory[device] = _DeviceBuffers(*tensors)
            self._allocated[device] = devices.allocated_event(device)

    @contextmanager
    def _note_segments(self, device: torch.device) -> Iterator[None]:
        before = limits.allocator_bytes(device).reserved
        try:
            yield
        finally:
            if limits.allocator_bytes(device).reserved > before:
                self._took_segments = True

    def copier(self, device: torch.device, stream: int) -> native.HostCopier:
        """A copier that may write to the device's staging."""
        copier = native.copier(device, stream)
        copier.wait_for(self._allocated[device])
        return copier

    def for_exchange(self) -> tuple[torch.Tensor, native.HostCopier]:
        """A round's buffer, and what fills and empties it."""
        device = self.budget.exchange_device
        return self._memory[device].round, self.copier(device, _EXCHANGE_STREAM)

    def lane_addresses(self, device: torch.device, lane: int) -> tuple[int, int]:
        """The addresses of a lane's table and of its buffer."""
        if device not in self.budget.staged:
            return 0, 0
        table = self._memory[device].lanes.data_ptr() + lane * self.budget.lane_bytes
        return table, table + TABLE_BYTES

    def lane_buffer(self, device: torch.device, lane: int) -> torch.Tensor:
        start = lane * self.budget.lane_bytes
        return self._memory[device].lanes[start + TABLE_BYTES : start + self.budget.lane_bytes]

    def scale_slot(self, device: torch.device, slot: int) -> torch.Tensor:
        start = slot * self.budget.slot_bytes
        return self._memory[device].slots[start : start + self.budget.slot_bytes]

    @contextmanager
    def scratch(self, device: torch.device) -> Iterator[None]:
        """Run torch's operations, and wait for them.

        On a GPU, lanes take turns on one stream for this, since torch keeps temporaries apart for each stream.
        """
        if device.type == "cpu":
            with self._cores:
                yield
            return
        copier = native.CudaCopier(device, _SCRATCH_STREAM)
        with self._scratch_lock, torch.cuda.stream(copier.stream), self._note_segments(device):
            try:
                yield
            finally:
                copier.synchronize()

    def release(self) -> None:
        """Free the buffers, once the lanes have stopped. Memory that did not come from torch's cache leaves it."""
        self._memory.clear()
        if self._took_segments:
            self._took_segments = False
            torch.cuda.empty_cache()
