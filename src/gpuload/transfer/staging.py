"""The memory that a load takes besides its results: how much, whether it all fits, and giving it back."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from gpuload.manifest import size_text
from gpuload.runtime import devices, limits, native
from gpuload.runtime.limits import MIB, round_up
from gpuload.transfer.tables import TABLE_BYTES

SIDE_SLOTS = 4  # batches with scaled weights that may be in flight at once
SCRATCH_BYTES = 60 * MIB  # for torch's temporaries on a GPU, where it places jobs
MOST_BYTES = 384 * MIB  # what the default settings come to at the most
BUFFER_ALIGNMENT = 256
_SCRATCH_STREAM = -1  # lanes' own streams are numbered from 0
_CPU = torch.device("cpu")


class Sizes(NamedTuple):
    """How much staging a load has, and where."""

    lanes: int
    buffer: int  # each lane has one on the host, and one on each device in `staged`
    side: int  # a slot for one batch's scales, zero points and group indices
    side_slots: int
    devices: frozenset[torch.device]  # that results go to
    staged: frozenset[torch.device]  # those that decode or cast; others get their bytes straight from the host
    by_torch: frozenset[torch.device]  # those on which torch does some of that
    all_gather_gpu: torch.device | None = None  # on which ranks gather their shares, if they do not on the host

    @property
    def lane_bytes(self) -> int:
        """A lane's table and its buffer, which lie side by side on a device."""
        return TABLE_BYTES + round_up(self.buffer, BUFFER_ALIGNMENT)

    def allocations(self, device: torch.device) -> list[int]:
        """The bytes of each of a device's `_Memory` tensors."""
        lanes = slots = gathered = 0
        if device in self.staged:
            lanes = self.lanes * self.lane_bytes
            slots = self.side_slots * self.side
        if device == self.all_gather_gpu:
            gathered = self.lanes * self.lane_bytes
        return [_whole_segment(nbytes, device) for nbytes in (lanes, slots, gathered)]


def _whole_segment(nbytes: int, device: torch.device) -> int:
    """Large enough for a segment of its own, with nothing left over for a weight. So it can be given back whole."""
    if device.type == "cpu" or nbytes <= limits.SMALL_TENSOR:
        return nbytes
    return round_up(max(nbytes, limits.OWN_SEGMENT), limits.SEGMENT_UNIT)


def _needs(weights: dict[torch.device, int], sizes: Sizes) -> dict[torch.device, int]:
    """What each device must have free, given what its weights take."""
    needs = {}
    for device, nbytes in weights.items():
        needs[device] = nbytes + limits.reserved_for(sizes.allocations(device), device)
        if device in sizes.by_torch and device.type == "cuda":
            needs[device] += SCRATCH_BYTES
    on_host = needs.get(_CPU, 0) + sizes.lanes * sizes.buffer
    for device in weights:
        if device == _CPU:
            needs[device] = on_host
        elif limits.is_unified(device):
            needs[device] += on_host
    return needs


def fitted(sizes: Sizes, allocations: Iterable[tuple[torch.device, Sequence[int]]]) -> Sizes:
    """The same, or with fewer lanes if memory is tight. Raises if the results' allocations do not fit even then."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for device, tensor_sizes in allocations:
        by_device[device] += tensor_sizes
    weights = {device: limits.reserved_for(tensor_sizes, device) for device, tensor_sizes in by_device.items()}
    free = {device: limits.free_bytes(device) for device in weights}
    while True:
        needs = _needs(weights, sizes)
        short = [device for device in weights if needs[device] > free[device]]
        if not short:
            return sizes
        if sizes.lanes == 1:
            device = short[0]
            raise _out_of_memory(device, sum(by_device[device]), needs[device], free[device])
        sizes = sizes._replace(lanes=sizes.lanes // 2)


def _out_of_memory(device: torch.device, weights: int, needed: int, free: int) -> Exception:
    kind = MemoryError if device.type == "cpu" else torch.OutOfMemoryError
    return kind(
        f"the weights need {size_text(weights)} on {device}, and {size_text(needed - weights)} more for staging and "
        f"rounding, but it has {size_text(free)} free; keep quantized ones packed (dequantize=False), use a "
        "narrower dtype, spread them (device_map=), load a part (select, shard), or take them one at a time (stream)"
    )


class _Memory(NamedTuple):
    """One device's staging, as flat bytes."""

    lanes: torch.Tensor  # each lane's table and buffer
    slots: torch.Tensor  # for sides
    gathered: torch.Tensor  # each lane's buffer for all-gathers


class Staging:
    """The devices' part of that memory. The caller's thread allocates it, before any result."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._devices = set(sizes.devices)
        if sizes.all_gather_gpu:
            self._devices.add(sizes.all_gather_gpu)
        self.uses_cuda = any(device.type == "cuda" for device in self._devices)
        self.allocated: dict[torch.device, torch.cuda.Event | None] = {}  # after which each device's is free to write
        self._memory: dict[torch.device, _Memory] = {}
        self._took_segments = False  # from a GPU, and not just from torch's cache
        self._scratch_lock = threading.Lock()
        self._cores = threading.Semaphore(limits.cores())  # more threads would only evict each other's temporaries

    @torch.inference_mode(False)  # a collective may write to it from another thread
    def allocate(self) -> None:
        for device in self._devices:
            sizes = self.sizes.allocations(device)
            is_worth_returning = device.type == "cuda" and max(sizes) > limits.SMALL_TENSOR
            with self._noting_segments(device) if is_worth_returning else nullcontext():
                if any(sizes):
                    tensors = [devices.empty([nbytes], torch.uint8, device) for nbytes in sizes]
                    self._memory[device] = _Memory(*tensors)
            self.allocated[device] = devices.allocated_event(device)

    @contextmanager
    def _noting_segments(self, device: torch.device) -> Iterator[None]:
        before = limits.allocator_bytes(device).reserved
        try:
            yield
        finally:
            if limits.allocator_bytes(device).reserved > before:
                self._took_segments = True

    def lane_addresses(self, device: torch.device, lane: int) -> tuple[int, int]:
        """Of a lane's table and of its buffer."""
        if device not in self.sizes.staged:
            return 0, 0
        table = self._memory[device].lanes.data_ptr() + lane * self.sizes.lane_bytes
        return table, table + TABLE_BYTES

    def lane_buffer(self, device: torch.device, lane: int) -> torch.Tensor:
        start = lane * self.sizes.lane_bytes
        return self._memory[device].lanes[start + TABLE_BYTES : start + self.sizes.lane_bytes]

    def side_slot(self, device: torch.device, slot: int) -> torch.Tensor:
        start = slot * self.sizes.side
        return self._memory[device].slots[start : start + self.sizes.side]

    def all_gather_buffer(self, lane: int) -> torch.Tensor:
        assert self.sizes.all_gather_gpu
        start = lane * self.sizes.lane_bytes
        return self._memory[self.sizes.all_gather_gpu].gathered[start : start + self.sizes.lane_bytes]

    @contextmanager
    def scratch(self, device: torch.device) -> Iterator[None]:
        """Run torch's operations, and wait for them.

        On a GPU, lanes take turns on one stream for this, since torch keeps temporaries apart for each stream.
        """
        if device.type == "cpu":
            with self._cores:
                yield
            return
        stream = native.side_stream(device, _SCRATCH_STREAM)
        with self._scratch_lock, torch.cuda.stream(stream), self._noting_segments(device):
            try:
                yield
            finally:
                stream.synchronize()

    def release(self) -> None:
        """Once the lanes have stopped. What came from torch's cache stays there; what came from the device returns."""
        self._memory.clear()
        if self._took_segments:
            torch.cuda.empty_cache()
