"""How this host can feed its GPU, by each of the ways that the loader chose among.

It times the bus from two kinds of pinned memory, one large allocation against many, `preadv` against `mmap` from the
page cache and from tmpfs, and then loads: with other threads and windows, and beside a busy Python thread.
"""

import argparse
import ctypes
import itertools
import json
import mmap
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gpuload
from gpuload.benchmarks.results import Results
from gpuload.benchmarks.synthetic import generate
from gpuload.runtime import native
from gpuload.runtime.host_buffers import HostBuffer
from gpuload.runtime.limits import MIB
from gpuload.transfer.plan.budget import default_lanes
from gpuload.transfer.plan.windows import SLACK

GPU = torch.device("cuda", 0)
WINDOW = 16 * MIB


def median_seconds(call, repeats=3):
    samples = []
    for _ in range(repeats):
        torch.cuda.empty_cache()
        began = time.perf_counter()
        result = call()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - began)
        del result
    return statistics.median(samples)


def pinned_memory(model, nbytes):
    """The time to get pinned memory of each kind, and the bus's speed from it."""
    size = min(nbytes, 256 * MIB)
    target = torch.empty(size, dtype=torch.uint8, device=GPU)
    copier = native.copier(GPU, 0)
    makers = {
        "registered": lambda: HostBuffer(size, GPU),
        "allocated": lambda: torch.empty(size, dtype=torch.uint8, pin_memory=True),
    }
    for kind, make in makers.items():
        began = time.perf_counter()
        memory = make()
        pinning_seconds = time.perf_counter() - began
        address = memory.data_ptr() if kind == "allocated" else memory.address
        seconds = median_seconds(lambda address=address: copier.send(target.data_ptr(), address, size))
        yield {"memory": kind, "ms_to_pin": 1e3 * pinning_seconds, "gbps": size / seconds / 1e9}


def allocations(model, nbytes):
    def allocate(count):
        return [torch.empty(nbytes // count, dtype=torch.uint8, device=GPU) for _ in range(count)]

    for count in 1, 256:
        yield {"allocations": count, "ms": 1e3 * median_seconds(lambda count=count: allocate(count))}


def feed_gbps(path, by_mapping):
    """A plain loop on each core: fill a pinned buffer, copy it and wait."""
    size = path.stat().st_size // WINDOW * WINDOW
    buffers = [HostBuffer(WINDOW, GPU) for _ in range(default_lanes())]
    target = torch.empty(size, dtype=torch.uint8, device=GPU)

    def feed(number, descriptor, mapped, offsets):
        buffer = buffers[number]
        copier = native.copier(GPU, number)
        while (offset := next(offsets)) < size:
            if by_mapping:
                ctypes.memmove(buffer.address, mapped + offset, WINDOW)
            else:
                os.preadv(descriptor, [buffer.view], offset)
            copier.send(target.data_ptr() + offset, buffer.address, WINDOW)
            copier.synchronize()

    def feed_all():
        offsets = itertools.count(0, WINDOW)
        with path.open("rb") as file, mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as mapping:
            mapped = np.frombuffer(mapping, np.uint8).ctypes.data
            with ThreadPoolExecutor(len(buffers)) as pool:
                list(pool.map(lambda number: feed(number, file.fileno(), mapped, offsets), range(len(buffers))))

    return size / median_seconds(feed_all) / 1e9


def reading(model, nbytes):
    chunk = np.random.default_rng(0).bytes(WINDOW)
    for place, folder in ("page cache", None), ("tmpfs", "/dev/shm"):
        # A container's tmpfs may be too small.
        with suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as file:
            file.writelines([chunk] * max(nbytes // 2 // WINDOW, 1))
            file.flush()
            for call in "preadv", "mmap":
                yield {"from": place, "by": call, "gbps": feed_gbps(Path(file.name), by_mapping=call == "mmap")}


def load_gbps(model, repeats=3, **variables):
    with mock.patch.dict(os.environ, {f"GPULOAD_{name}": str(value) for name, value in variables.items()}):
        seconds = median_seconds(lambda: gpuload.load(model, GPU, progress=False), repeats)
    return gpuload.open(model).stats.nbytes / seconds / 1e9


def settings(model, nbytes):
    yield {"threads": "default", "gbps": load_gbps(model)}
    cores = default_lanes()
    for threads, mib in itertools.product((cores // 2, cores, 3 * cores // 2), (2, 8, 32)):
        gbps = load_gbps(model, THREADS=threads, STAGING_BYTES=mib * MIB - SLACK)
        yield {"threads": threads, "window_mib": mib, "gbps": gbps}


def busy_python(model, nbytes):
    """A busy Python thread makes every other thread wait for the GIL, for up to 5 ms each time."""
    is_done = threading.Event()

    def spin():
        while not is_done.is_set():
            pass

    threading.Thread(target=spin, daemon=True).start()
    try:
        yield {"gbps": load_gbps(model, repeats=1)}
    finally:
        is_done.set()


STUDIES = (pinned_memory, allocations, settings, reading, busy_python)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=8, help="the size of the model (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    results = Results(GPU, args.json)
    torch.zeros(1, device=GPU)
    with tempfile.TemporaryDirectory() as folder:
        model = generate("dense", args.gb, Path(folder), real_shapes=args.gb >= 2)  # a real vocabulary takes 1.2 GB
        for study in STUDIES:
            for row in study(model, int(args.gb * 1e9)):
                rounded = {key: round(value, 1) if isinstance(value, float) else value for key, value in row.items()}
                results.add({"study": study.__name__} | rounded)
                print(json.dumps(results.rows[-1]), flush=True)


if __name__ == "__main__":
    main()
