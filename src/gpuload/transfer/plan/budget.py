"""The threads and the memory that a load takes besides its results, and whether it all fits."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gpuload.display import size_text
from gpuload.runtime import host_buffers, limits
from gpuload.runtime.limits import MIB, round_up
from gpuload.transfer.plan.windows import MOST_JOBS

MOST_DEVICE_BYTES = 384 * MIB  # what the default settings come to at the most
LANES_BYTES = 256 * MIB  # of that, for all the lanes on a GPU
MOST_HOST_BYTES = 4096 * MIB  # twice what keeps a link of 100 Gbit/s to S3 busy
SCRATCH_BYTES = 60 * MIB  # for torch's temporaries on a GPU, where it places jobs
SCALE_SLOTS = 4  # batches with scaled weights that may be placed at once
ROW_BYTES = 128  # of a kernel's table, which has a row for each job
TABLE_BYTES = MOST_JOBS * ROW_BYTES
ALIGNMENT = 256  # of the buffers on a device
IO_MODES = ("auto", "buffered", "direct")

_FEWEST_LANES = 4
_MOST_LANES = 16
_CPU = torch.device("cpu")


class Environment(NamedTuple):
    """The `GPULOAD_*` variables. None leaves the choice to the load."""

    threads: int | None
    staging_bytes: int | None
    io: str


def read_environment() -> Environment:
    io = os.environ.get("GPULOAD_IO") or "auto"
    if io not in IO_MODES:
        raise ValueError(f"GPULOAD_IO must be one of {', '.join(IO_MODES)}, not {io!r}")
    return Environment(_number("GPULOAD_THREADS", least=1), _number("GPULOAD_STAGING_BYTES", least=512), io)


def _number(variable: str, least: int) -> int | None:
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{variable} must be a whole number of at least {least}, not {text!r}")
    return int(text)


def default_lanes() -> int:
    """A lane for each of this rank's cores. A core reads 6 to 8 GB/s from the page cache, so 16 fill any bus."""
    return min(max(limits.cores() // limits.local_ranks(), _FEWEST_LANES), _MOST_LANES)


class Budget(NamedTuple):
    """How much staging a load has, and where.

    A GGUF that is decoded onto one GPU by 16 cores has 8 lanes, each with a buffer of 32 MiB on that GPU. On the host
    it may have up to 128 such buffers, of which a cached file needs 16.
    """

    lanes: int  # how many windows are placed at once
    buffer: int  # the bytes of each host buffer, and of each lane's on a device in `staged`
    host_buffers: int = 0  # the most that the load may have
    fetch_copies: int = 1  # how many times a window is in host memory while it is fetched
    slot_bytes: int = 0  # the bytes of a slot for one batch's scales, zero points and group indices
    scale_slots: int = 0
    devices: frozenset[torch.device] = frozenset()  # where results go
    staged: frozenset[torch.device] = frozenset()  # devices that decode or cast; the others only receive copies
    by_torch: frozenset[torch.device] = frozenset()  # staged devices on which torch decodes or casts
    round: int = 0  # the bytes that ranks exchange at once
    exchange_device: torch.device = _CPU  # where ranks exchange them

    @property
    def lane_bytes(self) -> int:
        """A lane's table and its buffer, which lie side by side on a device."""
        return TABLE_BYTES + round_up(self.buffer, ALIGNMENT)

    @property
    def all_devices(self) -> frozenset[torch.device]:
        return self.devices | {self.exchange_device} if self.round else self.devices

    def allocations(self, device: torch.device) -> list[int]:
        """The bytes that a device needs for the lanes, for the slots and for a round."""
        lanes = slots = round = 0
        if device in self.staged:
            lanes = self.lanes * self.lane_bytes
            slots = self.scale_slots * self.slot_bytes
        if device == self.exchange_device:
            round = self.round
        return [_whole_segment(nbytes, device) for nbytes in (lanes, slots, round)]


def _whole_segment(nbytes: int, device: torch.device) -> int:
    """Round a buffer up to fill a segment of torch's allocator, so that no weight shares it and it can be freed."""
    if device.type == "cpu" or nbytes <= limits.SMALL_TENSOR:
        return nbytes
    return round_up(max(nbytes, limits.OWN_SEGMENT), limits.SEGMENT_UNIT)


def fit(budget: Budget, results: Iterable[tuple[torch.device, Sequence[int]]]) -> Budget:
    """The budget with as many host buffers as are free, and with fewer lanes if memory is tight.

    `results` has the bytes of the tensors that will be allocated. Raises if they cannot fit beside even one lane.
    """
    sizes: dict[torch.device, list[int]] = defaultdict(list)
    for device, tensor_sizes in results:
        sizes[device] += tensor_sizes
    gpus = [device for device in sizes if device.type == "cuda" and not limits.has_pluggable_allocator()]
    weights = {device: sum(sizes[device]) for device in (*gpus, _CPU)}
    # Rounding is only estimated, so it may cost lanes, but never refuses a load.
    rounding = {device: limits.reserved_for(sizes[device], device) - weights[device] for device in weights}
    free = {device: limits.free_bytes(device) for device in weights}
    free[_CPU] += host_buffers.kept_bytes()

    while True:
        needs = _count_needs(weights, budget)
        is_tight = any(needs[device] + rounding[device] > free[device] for device in weights)
        # Half of the host's memory is left alone, and the other local ranks want their share of the rest.
        unneeded = free[_CPU] - needs[_CPU] + budget.lanes * budget.buffer
        affordable = unneeded // (2 * limits.local_ranks()) // (budget.fetch_copies * budget.buffer)
        if budget.lanes == 1 or (affordable >= budget.lanes and not is_tight):
            break
        budget = budget._replace(lanes=budget.lanes // 2)

    for device in weights:
        if needs[device] > free[device]:
            raise _out_of_memory(device, weights[device], needs[device], free[device])
    return budget._replace(host_buffers=max(min(affordable, MOST_HOST_BYTES // budget.buffer), budget.lanes))


def _count_needs(weights: dict[torch.device, int], budget: Budget) -> dict[torch.device, int]:
    """What each device must have free for its weights and its staging."""
    needs = {}
    for device, nbytes in weights.items():
        needs[device] = nbytes + sum(budget.allocations(device))
        if device in budget.by_torch and device.type == "cuda":
            needs[device] += SCRATCH_BYTES
    needs[_CPU] += budget.lanes * budget.buffer
    for device in weights:
        if limits.is_unified(device):
            needs[_CPU] = needs[device] = needs[device] + needs[_CPU]
    return needs


def _out_of_memory(device: torch.device, weights: int, needed: int, free: int) -> Exception:
    kind = MemoryError if device.type == "cpu" else torch.OutOfMemoryError
    if not weights:
        cause = f"a load needs {size_text(needed)} on {device} for staging, but it has {size_text(free)} free"
        return kind(f"{cause}; free some, or lower GPULOAD_STAGING_BYTES")
    return kind(
        f"the weights need {size_text(weights)} on {device}, and {size_text(needed - weights)} more for staging, "
        f"but it has {size_text(free)} free; keep quantized ones packed (dequantize=False), pack "
        "dense ones (quantize='Q4_K'), use a narrower dtype, spread or offload them (device_map=), load a part "
        "(select, shard), or take them one at a time (stream)"
    )
