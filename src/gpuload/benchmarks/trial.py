"""One loader on one checkpoint, in a process of its own.

python -m gpuload.benchmarks.trial MODULE:FUNCTION DEVICE PATH
"""

import gc
import json
import mmap
import os
import pkgutil
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gpuload import checkpoint as checkpoints
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime import devices, native
from gpuload.storage import local
from gpuload.storage.store import Blob
from gpuload.transfer import schedule, settings
from gpuload.weights import load

Tensors = Mapping[str, torch.Tensor]
# A loader does its imports, and returns the call that is timed.
Loader = Callable[[str, list[str], torch.device], Callable[[], Tensors]]

_READ_BYTES = 8 << 20


def gpuload(path: str, files: list[str], device: torch.device) -> Callable[[], Tensors]:
    return lambda: load(path, device, progress=False)


def gpuload_packed(path: str, files: list[str], device: torch.device) -> Callable[[], Tensors]:
    return lambda: load(path, device, dequantize=False, progress=False)


def _is_cold(path: str) -> bool:
    folder, name = local.find(path)
    return folder.is_cold(folder.blob(name))


def blobs_of(checkpoint: checkpoints.Checkpoint) -> list[Blob]:
    pieces = [piece for tensor in checkpoint.values() for piece in tensor.pieces]
    blobs = {stored.blob.location: stored.blob for piece in pieces for stored in piece.stored}
    return [blobs[location] for location in sorted(blobs)]


def files_of(checkpoint: checkpoints.Checkpoint) -> list[str]:
    return [blob.location for blob in blobs_of(checkpoint)]


def is_local(checkpoint: checkpoints.Checkpoint) -> bool:
    return isinstance(checkpoints.origin_of(checkpoint).blob.store, local.Folder)


def plain_reads(path: str, files: list[str], device: torch.device) -> Callable[[], Tensors]:
    """The ceiling: threads that read into buffers they reuse, in whichever mode suits the cache."""
    own = threading.local()

    def read(path: str, offset: int, cold: bool) -> None:
        if not hasattr(own, "buffer"):
            own.buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):
                own.buffer.madvise(mmap.MADV_HUGEPAGE)
        descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if cold else 0))
        os.preadv(descriptor, [own.buffer], offset)
        os.close(descriptor)

    def read_all() -> Tensors:
        with ThreadPoolExecutor(settings.current().threads or schedule.default_lanes(local.Folder.tuning)) as pool:
            jobs = []
            for path in files:
                size = os.path.getsize(path)
                cold = _is_cold(path)
                jobs += [pool.submit(read, path, offset, cold) for offset in range(0, size, _READ_BYTES)]
        for job in jobs:
            job.result()
        return {}

    return read_all


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Sensitive to the place of a byte within its matrix, and blind to names and to the stacking of experts."""
    total = 0
    for tensor in tensors:
        dense = tensor.dequantize() if isinstance(tensor, QuantTensor) else tensor
        matrices = torch.atleast_2d(dense).view(torch.int16 if dense.itemsize > 1 else torch.uint8)
        for matrix in matrices.reshape(-1, *matrices.shape[-2:]) if dense.numel() else ():
            for sums in matrix.sum(0), matrix.sum(1):
                total += int((sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum())
    return total % (1 << 64)


def resident_bytes(field: str) -> int:
    """VmRSS now, or VmHWM, its peak."""
    found = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[0]) if found else 0


def set_cache(files: list[str], warm: bool) -> bool:
    """Returns whether it took: tmpfs and some mounts cannot be made cold."""
    for path in files:
        with open(path, "rb", buffering=0) as stream:
            if warm:
                buffer = bytearray(_READ_BYTES)
                while stream.readinto(buffer):
                    pass
            else:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    largest = max(files, key=os.path.getsize)
    return warm or _is_cold(largest)


def timed(call: Callable[[], Tensors], device: torch.device, nbytes: int = 0) -> tuple[float, Tensors]:
    # Every call starts without memory that an earlier one faulted in or cached.
    gc.collect()
    torch.cuda.empty_cache()
    native.trim_heap()
    if nbytes and device.type == "cpu":
        # A hypervisor takes back idle pages, and getting them again would be most of the time, and of the noise.
        devices.empty([nbytes], torch.uint8, device)[:: mmap.PAGESIZE].zero_()
    start = time.perf_counter()
    tensors = call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start, tensors


def trial(loader: Loader, device: torch.device, path: str) -> dict[str, Any]:
    stored = checkpoints.open(path, names="stored")
    files = files_of(stored)
    result: dict[str, Any] = {"stored_bytes": stored.stats.nbytes, "tensors": len(stored)}
    if not files:
        raise ValueError(f"{checkpoints.origin_of(stored).blob} holds no tensors")
    has_cache = is_local(stored)
    del stored
    call = loader(path, files, device)
    torch.zeros(1, device=device)
    if has_cache:
        set_cache(files, warm=True)

    before = resident_bytes("VmRSS")
    result["first_seconds"], tensors = timed(call, device)
    held, on_gpu = sum(tensor.nbytes for tensor in tensors.values()), device.type == "cuda"
    result["extra_host_bytes"] = resident_bytes("VmHWM") - before - (0 if on_gpu else held)
    # Only torch's allocator is seen, which leaves out what a native loader takes for itself.
    result["extra_device_bytes"] = torch.cuda.max_memory_reserved(device) - held if on_gpu else None
    result["checksum"] = checksum(tensors.values()) if tensors else None
    touched = held + max(result["extra_host_bytes"], 0)
    del tensors
    result["warm_seconds"] = timed(call, device, touched)[0]
    gc.collect()  # a file that is still mapped stays cached
    is_cold = has_cache and set_cache(files, warm=False)
    result["cold_seconds"] = timed(call, device, touched)[0] if is_cold else None
    return result


if __name__ == "__main__":
    print(json.dumps(trial(pkgutil.resolve_name(sys.argv[1]), torch.device(sys.argv[2]), sys.argv[3])))
