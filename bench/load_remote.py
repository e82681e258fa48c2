"""Loads from an S3 server on loopback that delays each request and limits each connection, as a cloud's does.

It prints the bytes and requests of a whole load and of shards, the time to open many shards, and then the table of
`load_peers.py`, which takes any further arguments. There gpuload stands beside bare ranged requests, a download
followed by a local load, and Run:ai's streamer if that is installed with its `s3` extra.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import gpuload
import load_peers
from gpuload.benchmarks.load import MODELS, generate

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import BUCKET, serving

# In a process of its own, so that it starts cold and does not share the server's GIL.
TIME_OPENING = """
import sys, time, gpuload
start = time.perf_counter()
gpuload.open(sys.argv[1])
print(time.perf_counter() - start)
"""


def write_many_shards(folder, shards=163, tensors_each=560):
    """As many files and names as DeepSeek-V3 has, with next to no data."""
    folder.mkdir()
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:06}.safetensors"
        names = [f"model.layers.{shard}.mlp.experts.{expert}.down_proj.weight" for expert in range(tensors_each)]
        save_file({name: torch.zeros(2, 2) for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def print_traffic(server, url, label, dim=None):
    """What it takes to open and load everything, or an eighth of each matrix along `dim`."""
    server.reset()
    checkpoint = gpuload.open(url, names="stored")
    if dim is not None:
        matrices = [name for name, tensor in checkpoint.items() if len(tensor.shape) == 2]
        checkpoint = checkpoint.shard(dict.fromkeys(matrices, dim), rank=1, world_size=8)
    gpuload.load(checkpoint, "cpu", dequantize=False, progress=False)
    ratio = server.bytes_served / checkpoint.stats.nbytes
    print(f"{label}: {len(server.requests)} requests, {ratio:.3f} times the selected bytes", flush=True)


def print_opening_time(server, url, label, repeats=3):
    seconds = []
    for _ in range(repeats):
        server.reset()
        seconds.append(float(subprocess.check_output([sys.executable, "-c", TIME_OPENING, url])))
    print(f"{label}: {len(server.requests)} requests, {statistics.median(seconds):.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--gb", type=float, default=1.0, help="its size in bfloat16 (default: %(default)s)")
    parser.add_argument("--delay-ms", type=float, default=30, help="before each response (default: %(default)s)")
    parser.add_argument("--connection-mbps", type=float, default=50, help="MB/s (default: %(default)s)")
    args, for_peers = parser.parse_known_args()

    shaping = {"delay": args.delay_ms / 1e3, "bytes_per_second": args.connection_mbps * 1e6}
    with tempfile.TemporaryDirectory() as folder, serving(folder, **shaping) as server:
        # `serving` has put its endpoint and dummy credentials in the environment. Run:ai needs these as well.
        os.environ["AWS_REGION"] = "us-east-1"
        os.environ["RUNAI_STREAMER_S3_ENDPOINT"] = server.endpoint
        os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"

        model = generate(args.model, args.gb, Path(folder))
        url = f"s3://{BUCKET}/{model.name}"
        print_traffic(server, url, "whole")
        print_traffic(server, url, "1/8 of the rows", dim=0)
        print_traffic(server, url, "1/8 of the columns", dim=1)

        write_many_shards(Path(folder, "many"))
        print_opening_time(server, f"s3://{BUCKET}/many", "opening 163 shards")
        return load_peers.main([url, *for_peers])


if __name__ == "__main__":
    raise SystemExit(main())
