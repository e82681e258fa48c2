"""Timing work on a device, and the ceilings to hold it against."""

from __future__ import annotations

import importlib.metadata
import itertools
import math
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload.runtime.devices import empty

SECONDS = 0.1  # spent on one measurement, unless the fewest samples take longer
_SAMPLES = (5, 50)
_CALLS_A_SAMPLE = 20


class Timing(NamedTuple):
    """Seconds for one call: the median and the quartiles."""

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
    """Time a call that has already run once. On CUDA this is device time, without Python's share of a launch."""
    estimate = _host_seconds(call)
    if device.type == "cuda":
        calls = max(1, min(_CALLS_A_SAMPLE, int(seconds / _SAMPLES[0] / estimate)))
        samples = (_device_seconds(call, device, calls, estimate) for _ in itertools.count())
    else:
        samples = (_host_seconds(call) for _ in itertools.count())
    deadline = time.perf_counter() + seconds
    taken = list(itertools.islice(samples, _SAMPLES[0]))
    while len(taken) < _SAMPLES[1] and time.perf_counter() < deadline:
        taken.append(next(samples))
    low, median, high = statistics.quantiles(taken, n=4, method="inclusive")
    return Timing(median, low, high)


def _host_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _device_seconds(call: Callable[[], object], device: torch.device, calls: int, host_seconds: float) -> float:
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # A launch can take longer than its kernel. So stall the stream, counting at about 2 GHz, until all are queued.
        torch.cuda._sleep(int(min(2 * calls * host_seconds + 1e-4, 0.02) * 2e9))
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls


def cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size) if device.type == "cuda" else 0


def rotation(tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Copies of the tensors, in turn and for ever: enough to fill a GPU's L2 cache twice before one comes again."""
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    count = math.ceil(2 * cache_bytes(next(iter(tensors.values())).device) / nbytes)
    copies = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count - 1)]
    return itertools.cycle([*copies, tensors])


def ceilings(device: torch.device) -> dict[str, float]:
    """GB/s of filling and of copying a buffer far larger than the cache. A copy counts bytes read and written."""
    nbytes = max(8 * cache_bytes(device), 128 << 20)
    source, target = (empty((nbytes // 4,), torch.float32, device).fill_(1.5) for _ in range(2))
    if device.type == "cuda":
        source.normal_()  # a GPU can move uniform data faster
    target.copy_(source)
    return {
        "fill": measure(lambda: target.fill_(1.2345), device).rates(nbytes)["gbps"],
        "copy": measure(lambda: target.copy_(source), device).rates(2 * nbytes)["gbps"],
    }


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} thread(s)"


def versions(*packages: str) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for package in packages:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found
