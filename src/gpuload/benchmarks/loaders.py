"""gpuload and the disk's ceiling, each as a `trial.Loader`. Those that only a URL has are in `fetching`."""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from gpuload.benchmarks.trial import READ_BYTES, Load, Tensors, is_cold
from gpuload.transfer.plan import budget
from gpuload.weights import load


def gpuload(source: str, files: list[str], device: torch.device) -> Load:
    return lambda: load(source, device, progress=False)


def gpuload_packed(source: str, files: list[str], device: torch.device) -> Load:
    return lambda: load(source, device, dequantize=False, progress=False)


def plain_reads(source: str, files: list[str], device: torch.device) -> Load:
    """The ceiling: as many threads as a load has read into buffers that they reuse, directly if the file is cold."""
    threads = budget.read_environment().threads or budget.default_lanes()
    per_thread = threading.local()

    def read(file: str, offset: int, direct: bool) -> None:
        if not hasattr(per_thread, "buffer"):
            per_thread.buffer = _aligned_buffer()
        descriptor = os.open(file, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        try:
            os.preadv(descriptor, [per_thread.buffer], offset)
        finally:
            os.close(descriptor)

    def read_all() -> Tensors:
        reads = []
        with ThreadPoolExecutor(threads) as pool:
            for file in files:
                direct = is_cold(file)
                for offset in range(0, os.path.getsize(file), READ_BYTES):
                    reads.append(pool.submit(read, file, offset, direct))
        for finished in reads:
            finished.result()  # raises what the read did
        return {}

    return read_all


def _aligned_buffer() -> mmap.mmap:
    buffer = mmap.mmap(-1, READ_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer
