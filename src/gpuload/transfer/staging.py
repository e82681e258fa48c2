"""The memory that a load takes besides its results: how much, whether it all fits, and giving it back."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gpuload.manifest import size_text
from gpuload.runtime import devices, limits, native
from gpuload.runtime.limits import MIB, round_up
from gpuload.transfer.tables import TABLE_BYTES

SIDE_SLOTS = 4  # batches with scaled weights that may be in flight at once
SCRATCH_BYTES = 60 * MIB  # for torch's temporaries on a GPU, where it places jobs
MOST_BYTES = 384 * MIB  # what the default settings come to at the most
_SCRATCH_STREAM = -1


class Sizes(NamedTuple):
    lanes: int
    buffer: int  # each lane has one on the host, and one on each device in `staged`
    side: int  # a slot for one batch's scales, zero points and group indices
    side_slots: int
    used: frozenset[torch.device]
    staged: frozenset[torch.device]  # the devices that decode or cast; others get their bytes straight from the host
    by_torch: frozenset[torch.device]  # those on which torch does some of that
    wire: torch.device | None = None  # the GPU on which ranks gather their shares

    @property
    def lane_bytes(self) -> int:
        return TABLE_BYTES + round_up(self.buffer, 256)

    def allocations(self, device: torch.device) -> list[int]:
        """The bytes of the lanes' buffers, of the slots, and of the buffers that ranks gather into."""
        staged = [self.lanes * self.lane_bytes, self.side_slots * self.side] if device in self.staged else [0, 0]
        gathered = self.lanes * self.lane_bytes if device == self.wire else 0
        return [_whole_segment(nbytes, device) for nbytes in (*staged, gathered)]


def _whole_segment(nbytes: int, device: torch.device) -> int:
    """Large enough for a segment of its own, with nothing left over for a weight. So it can be given back whole."""
    if device.type == "cpu" or nbytes <= MIB:
        return nbytes
    return round_up(max(nbytes, 10 * MIB), 2 * MIB)


def _needs(weights: dict[torch.device, int], sizes: Sizes) -> dict[torch.device, int]:
    """What each pool of memory must have free."""
    cpu = torch.device("cpu")
    needs: dict[torch.device, int] = defaultdict(int)
    for device, nbytes in weights.items():
        needs[device] += nbytes + limits.reserved_for(sizes.allocations(device), device)
        if device in sizes.by_torch and device.type == "cuda":
            needs[device] += SCRATCH_BYTES
    on_host = sizes.lanes * sizes.buffer
    if cpu in needs:
        needs[cpu] += on_host
    for device in filter(limits.is_unified, weights):
        needs[device] += needs.get(cpu, on_host)
    return needs


def fitted(sizes: Sizes, allocations: Iterable[tuple[torch.device, Sequence[int]]]) -> Sizes:
    """The same, or with fewer lanes if memory is tight. Raises if the results do not fit even then."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for device, nbytes in allocations:
        by_device[device] += nbytes
    weights = {device: limits.reserved_for(nbytes, device) for device, nbytes in by_device.items()}
    free = {device: limits.free_bytes(device) for device in weights}
    while True:
        needs = _needs(weights, sizes)
        short = [device for device in weights if needs[device] > free[device]]
        if not short:
            return sizes
        if sizes.lanes == 1:
            break
        sizes = sizes._replace(lanes=sizes.lanes // 2)

    device = short[0]
    own = sum(by_device[device])
    raise (MemoryError if device.type == "cpu" else torch.OutOfMemoryError)(
        f"the weights need {size_text(own)} on {device}, and {size_text(needs[device] - own)} more for staging and "
        f"rounding, but it has {size_text(free[device])} free; keep quantized ones packed (dequantize=False), use a "
        "narrower dtype, spread them (device_map=), load a part (select, shard), or take them one at a time (stream)"
    )


class _Memory(NamedTuple):
    lanes: torch.Tensor
    slots: torch.Tensor
    gathered: torch.Tensor


class Staging:
    """The devices' part of that memory. The caller's thread allocates it, before any result."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.uses_cuda = any(device.type == "cuda" for device in sizes.used)
        self.allocated: dict[torch.device, Any] = {}
        self._memory: dict[torch.device, _Memory] = {}
        self._took_segments = False
        self._scratch_turn = threading.Lock()
        self._cores = threading.Semaphore(limits.cores())  # more threads would only evict each other's temporaries

    @torch.inference_mode(False)  # a collective may write to it from another thread
    def allocate(self) -> None:
        for device in self.sizes.used:
            sizes = self.sizes.allocations(device)
            watched = device.type == "cuda" and max(sizes) > MIB
            before = limits.allocator_bytes(device).reserved if watched else 0
            if any(sizes):
                self._memory[device] = _Memory(*(devices.empty([nbytes], torch.uint8, device) for nbytes in sizes))
            if watched and limits.allocator_bytes(device).reserved > before:
                self._took_segments = True
            self.allocated[device] = devices.allocated_event(device)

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

    def wire_buffer(self, lane: int) -> torch.Tensor:
        assert self.sizes.wire
        start = lane * self.sizes.lane_bytes
        return self._memory[self.sizes.wire].gathered[start : start + self.sizes.lane_bytes]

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
        with self._scratch_turn, torch.cuda.stream(stream):
            before = limits.allocator_bytes(device).reserved
            try:
                yield
            finally:
                stream.synchronize()
                if limits.allocator_bytes(device).reserved > before:
                    self._took_segments = True

    def release(self) -> None:
        """Once the lanes have stopped. What came from torch's cache stays there; what came from the device returns."""
        self._memory.clear()
        if self._took_segments:
            torch.cuda.empty_cache()
