"""Measure one loader in this process: the time of each load, its peak memory, and a checksum of its tensors."""

import gc
import math
import mmap
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks.results import Figures
from gpuload.checkpoint import tensors_of
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime import devices, native
from gpuload.storage import local
from gpuload.storage.store import Blob

Tensors = Mapping[str, torch.Tensor]

READ_BYTES = 8 << 20
_RESET_THE_PEAK = "5"


class Trial(NamedTuple):
    """What a loader is given. With `source="my-model"`, the blobs are the shards in that folder."""

    source: str
    blobs: list[Blob]  # those that hold tensors, found before the clock starts
    device: torch.device

    @property
    def files(self) -> list[str]:
        """The blobs' paths or URLs."""
        return [blob.location for blob in self.blobs]


def measure(
    load: Callable[[Trial], Tensors], source: str, device: torch.device, warm_calls: int, cold: bool
) -> Figures:
    """Load for the first time in this process, and then `warm_calls` times more, all from the page cache.

    With `cold`, a last load follows after the files have been dropped from the page cache.
    """
    checkpoint = checkpoints.open(source, names="stored")
    trial = Trial(source, blobs_of(checkpoint), device)
    if not trial.blobs:
        raise ValueError(f"{checkpoints.origin_of(checkpoint).blob} holds no tensors")
    figures: Figures = {"stored_bytes": checkpoint.stats.nbytes, "tensors": len(checkpoint)}
    has_page_cache = is_local(checkpoint)
    values = sum(math.prod(tensor.shape) for tensor in checkpoint.values())
    expected_bytes = max(checkpoint.stats.nbytes, values * torch.bfloat16.itemsize)
    del checkpoint

    def time_load() -> tuple[float, Tensors]:
        start = time.perf_counter()
        tensors = load(trial)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start, tensors

    torch.zeros(1, device=device)  # creating the CUDA context is no part of a load
    if has_page_cache:
        _read_into_cache(trial.files)
    _prepare_memory(device, expected_bytes)
    with suppress(OSError):  # a sandbox may lack it, and the peak then includes that memory
        Path("/proc/self/clear_refs").write_text(_RESET_THE_PEAK)
    resident_before = resident_bytes("VmRSS")
    figures["first_seconds"], tensors = time_load()
    host_growth = resident_bytes("VmHWM") - resident_before
    weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
    figures |= _extra_memory(host_growth, weight_bytes, device)
    figures["checksum"] = checksum(tensors.values()) if tensors else None
    del tensors

    def time_again() -> float:
        _prepare_memory(device, max(host_growth, weight_bytes))
        seconds, _ = time_load()
        return seconds

    figures["warm_samples"] = [time_again() for _ in range(warm_calls)]
    figures["warm_seconds"] = statistics.median(figures["warm_samples"])
    gc.collect()  # a file that is still mapped stays cached
    is_dropped = cold and has_page_cache and drop_from_cache(trial.files)
    figures["cold_seconds"] = time_again() if is_dropped else None
    return figures


def _prepare_memory(device: torch.device, bytes_to_touch: int) -> None:
    """Every call starts without memory that an earlier one faulted in or cached."""
    gc.collect()
    torch.cuda.empty_cache()
    native.trim_heap()
    if device.type == "cpu":
        # A hypervisor takes back idle pages, and getting them again would be most of the time, and of the noise.
        devices.empty([bytes_to_touch], torch.uint8, device)[:: mmap.PAGESIZE].zero_()


def _extra_memory(host_growth: int, weight_bytes: int, device: torch.device) -> Figures:
    """The peak bytes so far on the host and on the device, beyond the weights themselves."""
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
        # These sums wrap around. In int64 they would copy the tensor, which takes longer than several loads.
        column_sums = bits.sum(-2, dtype=integer_dtype)
        row_sums = bits.sum(-1, dtype=integer_dtype)
        totals.append(_weigh_by_position(column_sums) + _weigh_by_position(row_sums))
    return sum(torch.stack(totals).tolist()) % (1 << 64)


def _weigh_by_position(sums: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(1, sums.shape[-1] + 1, device=sums.device)
    return (sums * positions).sum()


def blobs_of(checkpoint: checkpoints.Checkpoint) -> list[Blob]:
    """The blobs that hold a checkpoint's tensors, each once, in the order of their names."""
    blobs: dict[str, Blob] = {}
    for tensor in tensors_of(checkpoint).values():
        for piece in tensor.pieces:
            for stored in piece.stored:
                blobs[stored.blob.location] = stored.blob
    return [blobs[location] for location in sorted(blobs)]


def is_local(checkpoint: checkpoints.Checkpoint) -> bool:
    return isinstance(checkpoints.origin_of(checkpoint).blob.store, local.Folder)


def is_cold(file: str) -> bool:
    """Whether a local file is mostly not in the page cache."""
    folder, name = local.find(file)
    return folder.is_cached(folder.blob(name)) is False


def _read_into_cache(files: list[str]) -> None:
    buffer = bytearray(READ_BYTES)
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def drop_from_cache(files: list[str]) -> bool:
    """Drop the files from the page cache. Returns whether that worked, which it does not on tmpfs."""
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            os.fsync(stream.fileno())  # only clean pages can be dropped
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return is_cold(max(files, key=os.path.getsize))
