"""Loads from `slow_store.py`, set to an S3 that is slowed eight times, so that a small machine's cores are no limit.

The model is 200 tensors of 8 MiB. Each row gives the slowest rank's seconds, after opening, and what the store saw.
"""

import argparse
import json
import multiprocessing
import os
import struct
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import gpuload
from slow_store import Shape, SlowStore

SHAPE = Shape(least_ms=240, most_ms=800, connection_mbps=10, stall_share=0, stall_seconds=16)
STALL_SHARE = 0.015
ROWS, COLUMNS = 1024, 4096  # of bfloat16


class Case(NamedTuple):
    ranks: int
    stalls: bool
    shards: dict[str, int] | None = None  # the dimension along which each tensor is cut


CASES = {
    "one process": Case(1, stalls=False),
    "one process, stalls": Case(1, stalls=True),
    "four replicas, stalls": Case(4, stalls=True),
    "four column shards": Case(4, stalls=False, shards={"*": 1}),
    "four tensor-parallel ranks, stalls": Case(4, stalls=True, shards={"*[0-6]": 0, "*[7-9]": 1}),
}


def write_sparse_model(path, count):
    each = ROWS * COLUMNS * 2
    entries = {}
    for number in range(count):
        offsets = [number * each, (number + 1) * each]
        entries[f"t{number:03}"] = {"dtype": "BF16", "shape": [ROWS, COLUMNS], "data_offsets": offsets}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + count * each)


def run_rank(rank, case, seed, folder, endpoint, reports):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(case.ranks))
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=case.ranks, rank=rank)
    checkpoint = gpuload.open("s3://bucket/model.safetensors")
    if case.shards:
        checkpoint = checkpoint.shard(case.shards, rank=rank, world_size=case.ranks)
    load = gpuload.load  # its first use imports the loader
    dist.barrier()
    if rank == 0:
        urllib.request.urlopen(f"{endpoint}/_reset?stall_share={STALL_SHARE * case.stalls}&seed={seed}").close()
    dist.barrier()
    reports.put(load(checkpoint, "cpu", progress=False, group=dist.group.WORLD).report)
    dist.destroy_process_group()


def measure(case, seed, folder):
    """The ranks are forked before the store has a thread."""
    context = multiprocessing.get_context("fork")
    reports = context.SimpleQueue()
    store = SlowStore(folder, SHAPE)
    os.environ.update(store.environment)
    with tempfile.TemporaryDirectory() as scratch:
        common = (case, seed, scratch, store.endpoint, reports)
        ranks = [context.Process(target=run_rank, args=(rank, *common)) for rank in range(case.ranks)]
        for process in ranks:
            process.start()
        with store:
            for process in ranks:
                process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")
    everyones = [reports.get() for _ in ranks]
    seen = store.stats()
    return {
        "seconds": round(max(report.seconds for report in everyones), 1),
        "requests": sum(report.requests for report in everyones),
        "retries": sum(report.retries for report in everyones),
        "times_fetched": round(seen["bytes"] / (folder / "model.safetensors").stat().st_size, 3),
        "peak_mib_in_flight": seen["peak_mib_in_flight"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensors", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1, help="how often to run each case")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_sparse_model(Path(folder, "model.safetensors"), args.tensors)
        for name in args.only:
            for seed in range(args.seeds):
                print(json.dumps({"case": name} | measure(CASES[name], seed, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
