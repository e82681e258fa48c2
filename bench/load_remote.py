"""Loads from `slow_store.py`, an S3 on loopback, in three studies.

traffic  The requests and bytes of a whole load and of shards, and the time to open many files.
loaders  `gpuload bench load --peers`, which takes any further arguments. Run:ai's streamer needs its `s3` extra.
ranks    200 tensors of 8 MiB, on one rank or four, with and without stalls. Here the store is eight times slower than
         S3, so that a small machine's cores are no limit. The time is the slowest rank's, after opening.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import gpuload
import hollow_models
from gpuload.benchmarks.synthetic import MODELS, generate
from gpuload.cli.main import main as run_command
from slow_store import Slowness, SlowStore

EIGHT_TIMES_SLOWER = Slowness(least_ms=240, most_ms=800, connection_mbps=10, stall_share=0, stall_seconds=16)
STALL_SHARE = 0.015

# In a process of its own, so that it starts cold and does not share the server's GIL.
TIME_OPENING = """
import sys, time, gpuload
start = time.perf_counter()
gpuload.open(sys.argv[1])
print(time.perf_counter() - start)
"""


class Group(NamedTuple):
    """The ranks that load together, and whether the store stalls meanwhile."""

    ranks: int
    stalls: bool
    shards: dict[str, int] | None = None  # the dimension along which each tensor is cut


GROUPS = {
    "one process": Group(1, stalls=False),
    "one process, stalls": Group(1, stalls=True),
    "four replicas, stalls": Group(4, stalls=True),
    "four column shards": Group(4, stalls=False, shards={"*": 1}),
    "four tensor-parallel ranks, stalls": Group(4, stalls=True, shards={"*[0-6]": 0, "*[7-9]": 1}),
}


def print_traffic(store, url, label, dim=None):
    """Print what it takes to open and load everything, or an eighth of each matrix along `dim`."""
    store.reset()
    checkpoint = gpuload.open(url, names="stored")
    if dim is not None:
        matrices = [name for name, tensor in checkpoint.items() if len(tensor.shape) == 2]
        checkpoint = checkpoint.shard(dict.fromkeys(matrices, dim), rank=1, world_size=8)
    gpuload.load(checkpoint, "cpu", dequantize=False, progress=False)
    served = store.stats()
    ratio = served["bytes"] / checkpoint.stats.nbytes
    print(f"{label}: {served['requests']} requests, {ratio:.3f} times the selected bytes", flush=True)


def print_opening_time(store, files=163, tensors_each=560, repeats=3):
    """The checkpoint has as many files and names as DeepSeek-V3, and next to no data."""
    names = [f"model.layers.{i}.mlp.experts.{j}.down_proj.weight" for i in range(files) for j in range(tensors_each)]
    hollow_models.write_shards(store.folder / "many", dict.fromkeys(names, ("F32", 2, 2)), files)
    seconds = []
    for _ in range(repeats):
        store.reset()
        seconds.append(float(subprocess.check_output([sys.executable, "-c", TIME_OPENING, "s3://bucket/many"])))
    print(
        f"opening {files} shards: {store.stats()['requests']} requests, {statistics.median(seconds):.2f} s", flush=True
    )


def run_rank(rank, group, seed, folder, endpoint, reports):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(group.ranks))
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=group.ranks, rank=rank)
    checkpoint = gpuload.open("s3://bucket/model.safetensors")
    if group.shards:
        checkpoint = checkpoint.shard(group.shards, rank=rank, world_size=group.ranks)
    load = gpuload.load  # its first use imports the loader
    dist.barrier()
    if rank == 0:
        urllib.request.urlopen(f"{endpoint}/_reset?stall_share={STALL_SHARE * group.stalls}&seed={seed}").close()
    dist.barrier()
    reports.put(load(checkpoint, "cpu", progress=False, group=dist.group.WORLD).report)
    dist.destroy_process_group()


def measure_group(group, seed, folder):
    """Load on the group's ranks, which are forked before the store has a thread."""
    context = multiprocessing.get_context("fork")
    reports = context.SimpleQueue()
    store = SlowStore(folder, EIGHT_TIMES_SLOWER)
    store.redirect_clients()
    with tempfile.TemporaryDirectory() as scratch:
        common = (group, seed, scratch, store.endpoint, reports)
        ranks = [context.Process(target=run_rank, args=(rank, *common)) for rank in range(group.ranks)]
        for process in ranks:
            process.start()
        with store:
            for process in ranks:
                process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")
    all_reports = [reports.get() for _ in ranks]
    seen = store.stats()
    return {
        "seconds": round(max(report.seconds for report in all_reports), 1),
        "requests": sum(report.requests for report in all_reports),
        "retries": sum(report.retries for report in all_reports),
        "times_fetched": round(seen["bytes"] / (folder / "model.safetensors").stat().st_size, 3),
        "peak_mib_in_flight": seen["peak_mib_in_flight"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=("traffic", "loaders", "ranks"),
        default=("traffic", "loaders"),
        help="default: traffic loaders",
    )
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--gb", type=float, default=1.0, help="its size in bfloat16 (default: %(default)s)")
    parser.add_argument("--delay-ms", type=float, default=30, help="before each response (default: %(default)s)")
    parser.add_argument("--connection-mbps", type=float, default=50, help="MB/s (default: %(default)s)")
    ranks = parser.add_argument_group("for the study of ranks")
    ranks.add_argument("--tensors", type=int, default=200)
    ranks.add_argument("--seeds", type=int, default=1, help="how often each group loads")
    ranks.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), metavar="GROUP")
    args, for_bench_load = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "ranks" in args.only:  # first, as it forks
            tensors = {f"t{number:03}": ("BF16", 1024, 4096) for number in range(args.tensors)}
            hollow_models.write_file(folder / "model.safetensors", tensors)
            for name in args.groups:
                for seed in range(args.seeds):
                    print(json.dumps({"group": name} | measure_group(GROUPS[name], seed, folder)), flush=True)
        if set(args.only) == {"ranks"}:
            return 0

        url = f"s3://bucket/{generate(args.model, args.gb, folder).name}"
        with SlowStore(folder, Slowness(args.delay_ms, args.delay_ms, args.connection_mbps, stall_share=0)) as store:
            store.redirect_clients()
            if "traffic" in args.only:
                print_traffic(store, url, "whole")
                print_traffic(store, url, "1/8 of the rows", dim=0)
                print_traffic(store, url, "1/8 of the columns", dim=1)
                print_opening_time(store)
            return run_command(["bench", "load", url, "--peers", *for_bench_load]) if "loaders" in args.only else 0


if __name__ == "__main__":
    raise SystemExit(main())
