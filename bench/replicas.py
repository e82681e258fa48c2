"""Ranks that share their reads, beside ranks that do not, as replicas and as shards. Run it with torchrun.

On GPUs it uses NCCL. Ranks that outnumber the GPUs pose as several hosts, which checks the values and not the speed.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import gpuload
from gpuload.benchmarks import trial
from gpuload.benchmarks.results import Results
from gpuload.benchmarks.synthetic import MODELS, generate
from gpuload.runtime.devices import resolve_device

TENSOR_PARALLEL = {"*.[qkv]_proj.weight": 0, "*.up_proj.weight": -2, "*.gate_proj.weight": -2, "*.o_proj.weight": 1}


def compare(checkpoint):
    """Load alone and then as a group, each from a cold cache. The slowest rank's time counts."""
    files = [blob.location for blob in trial.blobs_of(checkpoint)]
    gpuload.load(checkpoint, progress=False, group=dist.group.WORLD)  # this compiles, and connects the ranks
    file_bytes = sum(map(os.path.getsize, files))
    result = {}
    checksums = set()
    for way, group in ("alone", None), ("shared", dist.group.WORLD):
        dist.barrier()
        trial.drop_from_cache(files)
        dist.barrier()
        weights = gpuload.load(checkpoint, progress=False, group=group)
        reports = all_gather(weights.report)
        checksums.add(tuple(all_gather(trial.checksum(weights.values()))))
        result[f"{way}_seconds"] = round(max(report.seconds for report in reports), 3)
        result[f"{way}_times_read"] = round(sum(report.bytes_read for report in reports) / file_bytes, 3)
        del weights
    return result | {"agrees": len(checksums) == 1}


def all_gather(mine):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, mine)
    return values


def join_group():
    """Start the process group with no backend named, as the manual does."""
    gpus = torch.cuda.device_count()
    local_rank = int(os.environ["LOCAL_RANK"])
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    if 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"]):  # NCCL refuses two ranks of one host on one GPU
        os.environ.update(NCCL_HOSTID=f"rank{local_rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2.0, help="the size of each generated model")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    join_group()
    is_first = dist.get_rank() == 0

    results = Results(resolve_device(None), args.json if is_first else None)
    with tempfile.TemporaryDirectory() as scratch:
        for model in MODELS:
            path, *_ = all_gather(generate(model, args.gb, Path(scratch)) if is_first else None)
            whole = gpuload.open(path)
            layouts = {"replicas": whole}
            if model != "gguf":  # whose small sizes have too few blocks in a row
                layouts["shards"] = whole.shard(TENSOR_PARALLEL, rank=dist.get_rank(), world_size=dist.get_world_size())
            for layout, checkpoint in layouts.items():
                row = {"model": model, "layout": layout, "by": dist.get_backend_config()} | compare(checkpoint)
                results.add(row)
                if is_first:
                    print(json.dumps(row), flush=True)
    dist.destroy_process_group()
    return int(not all(row["agrees"] for row in results.rows))


if __name__ == "__main__":
    raise SystemExit(main())
