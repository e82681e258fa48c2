"""One loader on one checkpoint, in a process of its own, which prints its figures as a line of JSON.

python -m gpuload.benchmarks.trial MODULE:FUNCTION DEVICE SOURCE CALLS
"""

import gc
import json
import math
import mmap
import os
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks.report import Row
from gpuload.checkpoint import tensors_of
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime import devices, native
from gpuload.storage import local
from gpuload.storage.store import Blob

Tensors = Mapping[str, torch.Tensor]
Load = Callable[[], Tensors]
# A loader takes the source, the files that hold its tensors, and the device.
# It does its imports and whatever else is not to be timed, and returns the call that is.
Loader = Callable[[str, list[str], torch.device], Load]

READ_BYTES = 8 << 20
_RESET_THE_PEAK = "5"


class Calls(NamedTuple):
    """The loads that follow a process's first."""

    warm: int = 1
    cold: bool = True  # one more, after dropping the files from the page cache


def trial(loader: Loader, device: torch.device, source: str, calls: Calls) -> Row:
    """Load for the first time in this process, and then again."""
    checkpoint = checkpoints.open(source, names="stored")
    files = files_of(checkpoint)
    if not files:
        raise ValueError(f"{checkpoints.origin_of(checkpoint).blob} holds no tensors")
    figures: Row = {"stored_bytes": checkpoint.stats.nbytes, "tensors": len(checkpoint)}
    has_page_cache = is_local(checkpoint)
    values = sum(math.prod(tensor.shape) for tensor in checkpoint.values())
    expected_bytes = max(checkpoint.stats.nbytes, values * torch.bfloat16.itemsize)
    del checkpoint

    load = loader(source, files, device)
    torch.zeros(1, device=device)  # creating the CUDA context is no part of a load
    if has_page_cache:
        set_cache(files, warm=True)

    _prepare_memory(device, expected_bytes)
    with suppress(OSError):  # a sandbox may lack it, and the peak then includes that memory
        Path("/proc/self/clear_refs").write_text(_RESET_THE_PEAK)
    resident_before = resident_bytes("VmRSS")
    figures["first_seconds"], tensors = _timed(load, device)
    host_growth = resident_bytes("VmHWM") - resident_before
    weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
    figures |= _extra_memory(host_growth, weight_bytes, device)
    figures["checksum"] = checksum(tensors.values()) if tensors else None
    del tensors

    peak_bytes = max(host_growth, weight_bytes)
    figures["warm_samples"] = [_seconds_again(load, device, peak_bytes) for _ in range(calls.warm)]
    figures["warm_seconds"] = statistics.median(figures["warm_samples"])

    figures["cold_seconds"] = None
    gc.collect()  # a file that is still mapped stays cached
    if calls.cold and has_page_cache and set_cache(files, warm=False):
        figures["cold_seconds"] = _seconds_again(load, device, peak_bytes)
    return figures


def _prepare_memory(device: torch.device, bytes_to_touch: int) -> None:
    """Every call starts without memory that an earlier one faulted in or cached."""
    gc.collect()
    torch.cuda.empty_cache()
    native.trim_heap()
    if device.type == "cpu":
        # A hypervisor takes back idle pages, and getting them again would be most of the time, and of the noise.
        devices.empty([bytes_to_touch], torch.uint8, device)[:: mmap.PAGESIZE].zero_()


def _timed(load: Load, device: torch.device) -> tuple[float, Tensors]:
    start = time.perf_counter()
    tensors = load()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start, tensors


def _seconds_again(load: Load, device: torch.device, peak_bytes: int) -> float:
    """The time of a later call, whose tensors are freed at once. `peak_bytes` is what the first call needed."""
    _prepare_memory(device, peak_bytes)
    seconds, _ = _timed(load, device)
    return seconds


def _extra_memory(host_growth: int, weight_bytes: int, device: torch.device) -> Row:
    """The peaks so far, beyond the weights themselves."""
    if device.type != "cuda":
        return {"extra_host_bytes": host_growth - weight_bytes, "extra_device_bytes": None}
    # Only torch's allocator is seen, which leaves out what a native loader takes for itself.
    device_peak = torch.cuda.max_memory_reserved(device)
    return {"extra_host_bytes": host_growth, "extra_device_bytes": device_peak - weight_bytes}


def resident_bytes(field: str) -> int:
    """This process's resident memory: "VmRSS" is what it has now, and "VmHWM" its peak. 0 if Linux does not say."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else 0


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """A sum that changes if a value moves within its matrix. Names, order and the stacking of experts do not count."""
    totals = []  # they stay on the device, so that it is waited for once
    for tensor in tensors:
        if tensor.numel() == 0:
            continue
        dense = tensor.dequantize() if isinstance(tensor, QuantTensor) else tensor
        integer_dtype = torch.int16 if dense.itemsize > 1 else torch.uint8
        bits = torch.atleast_2d(dense).view(integer_dtype)
        totals.append(_weighted_by_position(bits.sum(-2)) + _weighted_by_position(bits.sum(-1)))
    return sum(torch.stack(totals).tolist()) % (1 << 64)


def _weighted_by_position(sums: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(1, sums.shape[-1] + 1, device=sums.device)
    return (sums * positions).sum()


def blobs_of(checkpoint: checkpoints.Checkpoint) -> list[Blob]:
    """The blobs that hold its tensors, each once, in the order of their names."""
    blobs: dict[str, Blob] = {}
    for tensor in tensors_of(checkpoint).values():
        for piece in tensor.pieces:
            for stored in piece.stored:
                blobs[stored.blob.location] = stored.blob
    return [blobs[location] for location in sorted(blobs)]


def files_of(checkpoint: checkpoints.Checkpoint) -> list[str]:
    """The paths or URLs of `blobs_of`."""
    return [blob.location for blob in blobs_of(checkpoint)]


def is_local(checkpoint: checkpoints.Checkpoint) -> bool:
    return isinstance(checkpoints.origin_of(checkpoint).blob.store, local.Folder)


def is_cold(file: str) -> bool:
    """Whether a local file is mostly not in the page cache."""
    folder, name = local.find(file)
    return folder.is_cached(folder.blob(name)) is False


def set_cache(files: list[str], warm: bool) -> bool:
    """Read the files into the page cache, or drop them from it. False if that failed, as it does on tmpfs."""
    if warm:
        for file in files:
            _read_through(file)
        return True
    for file in files:
        _drop_from_cache(file)
    return is_cold(max(files, key=os.path.getsize))


def _read_through(file: str) -> None:
    buffer = bytearray(READ_BYTES)
    with open(file, "rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def _drop_from_cache(file: str) -> None:
    with open(file, "rb", buffering=0) as stream:
        os.fsync(stream.fileno())  # only clean pages can be dropped
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    loader_name, device, source, calls = sys.argv[1:]
    figures = trial(pkgutil.resolve_name(loader_name), torch.device(device), source, Calls(**json.loads(calls)))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
