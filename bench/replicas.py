"""Replicas that share their reads, beside replicas that do not. Run it with torchrun; on GPUs it uses NCCL."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import gpuload
from gpuload.benchmarks import trial
from gpuload.benchmarks.load import MODELS, generate


def compare(path):
    """Both ways from a cold cache. The slowest rank's time counts."""
    files = trial.files_of(gpuload.open(path))
    gpuload.load(path, progress=False)  # this compiles
    result = {}
    checksums = set()
    for way, group in ("alone", None), ("shared", dist.group.WORLD):
        dist.barrier()
        trial.set_cache(files, warm=False)
        dist.barrier()
        weights = gpuload.load(path, progress=False, group=group)
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, (weights.report, trial.checksum(weights.values())))
        checksums |= {checksum for _, checksum in everyones}
        result[f"{way}_seconds"] = max(report.seconds for report, _ in everyones)
        result[f"{way}_share_read"] = max(report.bytes_read / report.bytes_stored for report, _ in everyones)
        del weights
    return result | {"agrees": len(checksums) == 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2.0, help="the size of each generated model")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    is_first = dist.get_rank() == 0

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for model in MODELS:
            paths = [generate(model, args.gb, Path(scratch)) if is_first else None]
            dist.broadcast_object_list(paths)
            results.append({"model": model, "backend": dist.get_backend()} | compare(paths[0]))
            if is_first:
                print(json.dumps(results[-1]), flush=True)
    if is_first and args.json:
        args.json.write_text(json.dumps({"results": results}, indent=1) + "\n")
    dist.destroy_process_group()
    return int(not all(result["agrees"] for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
