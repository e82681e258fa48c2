"""Timing work on a device, and the ceilings to hold it against."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gpuload.runtime.devices import empty

SECONDS = 0.1  # spent on one measurement, unless the fewest samples take longer
_FEWEST_SAMPLES = 5
_MOST_SAMPLES = 50
_MOST_CALLS_A_SAMPLE = 20
_FEWEST_CALLS_A_GRAPH = 24  # so that launching the graph counts for little

_GPU_CYCLES_A_SECOND = 2e9  # roughly; it only sizes a stall
_SHORTEST_STALL = 1e-4  # seconds
_LONGEST_STALL = 0.02


class Timing(NamedTuple):
    """Seconds for one call: the median, and the lower and upper quartiles."""

    median: float
    low: float
    high: float

    def rates(self, nbytes: int) -> dict[str, float]:
        """The figures that reports hold, for a call that reads and writes `nbytes` in all."""
        return {
            "seconds": self.median,
            "gbps": nbytes / self.median / 1e9,
            "gbps_low": nbytes / self.high / 1e9,
            "gbps_high": nbytes / self.low / 1e9,
        }


def measure(call: Callable[[], object], device: torch.device, seconds: float = SECONDS) -> Timing:
    """Time a call that has already run once, for about `seconds`.

    On CUDA this is the device's time, without Python's share of a launch.
    """
    host_seconds = _host_seconds(call)

    def sample() -> float:
        if device.type != "cuda":
            return _host_seconds(call)
        calls_that_fit = int(seconds / _FEWEST_SAMPLES / host_seconds)
        calls = max(1, min(calls_that_fit, _MOST_CALLS_A_SAMPLE))
        return _device_seconds(call, device, calls, host_seconds)

    deadline = time.perf_counter() + seconds
    samples = [sample() for _ in range(_FEWEST_SAMPLES)]
    while len(samples) < _MOST_SAMPLES and time.perf_counter() < deadline:
        samples.append(sample())
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, low, high)


def measure_in_graph(call: Callable[[], object], period: int, device: torch.device) -> Timing:
    """Time a call as a server makes it: replayed from a CUDA graph. The call rotates through `period` buffers."""
    calls = period * math.ceil(_FEWEST_CALLS_A_GRAPH / period)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        call()  # cuBLAS makes a workspace for each new stream
        torch.cuda.synchronize()
        graph.capture_begin()  # `torch.cuda.graph` would also collect garbage, which takes longer than all of this
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()
    replay = measure(graph.replay, device, seconds=0)
    return Timing(*(seconds / calls for seconds in replay))


def _host_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _device_seconds(call: Callable[[], object], device: torch.device, calls: int, host_seconds: float) -> float:
    """The mean of `calls` calls in a row, each of which takes the host about `host_seconds` to launch."""
    # A launch can take longer than its kernel, and the device would then idle between the two events.
    # So the stream is stalled first, for twice as long as the host should need to queue all the calls.
    stall_seconds = min(2 * calls * host_seconds + _SHORTEST_STALL, _LONGEST_STALL)
    with torch.cuda.device(device):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(stall_seconds * _GPU_CYCLES_A_SECOND))
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        milliseconds = float(start.elapsed_time(end))
    return milliseconds / 1e3 / calls


def cache_bytes(device: torch.device) -> int:
    """The size of a GPU's L2 cache. A CPU's caches are left out of account."""
    if device.type != "cuda":
        return 0
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


def copies_to_outsize_cache(nbytes: int, device: torch.device) -> int:
    """How many buffers of that size fill the L2 cache twice, so that none is still there when its turn comes again."""
    return max(1, math.ceil(2 * cache_bytes(device) / nbytes))


def rotation(tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """The tensors and enough copies of them to outsize the cache, in turn and for ever."""
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    device = next(iter(tensors.values())).device
    copies = []
    for _ in range(copies_to_outsize_cache(nbytes, device) - 1):
        copies.append({name: tensor.clone() for name, tensor in tensors.items()})
    return itertools.cycle([*copies, tensors])


def ceilings(device: torch.device) -> dict[str, float]:
    """GB/s of filling and of copying a buffer far larger than the cache. A copy counts bytes read and written."""
    nbytes = max(8 * cache_bytes(device), 128 << 20)
    shape = (nbytes // torch.float32.itemsize,)
    source = empty(shape, torch.float32, device).fill_(1.5)
    if device.type == "cuda":
        source.normal_()  # a GPU can move uniform data faster
    destination = empty(shape, torch.float32, device).copy_(source)

    fill = measure(lambda: destination.fill_(1.2345), device)  # its four bytes differ, so this is no memset
    copy = measure(lambda: destination.copy_(source), device)
    return {"fill": fill.rates(nbytes)["gbps"], "copy": copy.rates(2 * nbytes)["gbps"]}


def host_to_device_gbps(device: torch.device) -> float | None:
    """The bus's ceiling: a copy from pinned memory. The CPU has none."""
    if device.type != "cuda":
        return None
    source = torch.ones(256 << 20, dtype=torch.uint8, pin_memory=True)
    destination = source.to(device)
    copy = measure(lambda: destination.copy_(source, non_blocking=True), device)
    return copy.rates(source.nbytes)["gbps"]
