"""Loads from an S3 server on loopback that delays each request and limits each connection, as a cloud's does.

Prints the bytes and requests of a whole load and of shards, the time to open many shards, and then the table of
`load_peers.py` for the same URL. Run:ai's streamer needs its `s3` extra.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import gpuload
import load_peers
from gpuload.benchmarks.load import MODELS, generate

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import BUCKET, serving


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


def measure(server, label, action):
    server.reset()
    start = time.perf_counter()
    selected = action()
    seconds = time.perf_counter() - start
    ratio = f", {server.bytes_served / selected:.3f} times the selected bytes" if selected else ""
    print(f"{label}: {seconds:.2f} s, {len(server.requests)} requests{ratio}", flush=True)


def load_part(url, dim):
    """Opening included. Returns the bytes that were selected."""
    checkpoint = gpuload.open(url, names="stored")
    if dim is not None:
        matrices = [name for name, tensor in checkpoint.items() if len(tensor.shape) == 2]
        checkpoint = checkpoint.shard(dict.fromkeys(matrices, dim), rank=1, world_size=8)
    gpuload.load(checkpoint, "cpu", dequantize=False, progress=False)
    return checkpoint.stats.nbytes


def use_only(server):
    """Every client, in this process and its children, gets this endpoint and dummy credentials."""
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[variable]
    os.environ.update(
        AWS_ENDPOINT_URL=server.endpoint,
        AWS_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_ENDPOINT=server.endpoint,
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--gb", type=float, default=2.0)
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--connection-mbps", type=float, default=50, help="MB/s")
    args, for_peers = parser.parse_known_args()

    shaping = {"delay": args.delay_ms / 1e3, "bytes_per_second": args.connection_mbps * 1e6}
    with tempfile.TemporaryDirectory() as folder, serving(folder, **shaping) as server:
        use_only(server)
        url = f"s3://{BUCKET}/{generate(args.model, args.gb, Path(folder)).name}"
        write_many_shards(Path(folder, "many"))
        measure(server, "whole", lambda: load_part(url, None))
        measure(server, "1/8 of the rows", lambda: load_part(url, 0))
        measure(server, "1/8 of the columns", lambda: load_part(url, 1))
        measure(server, "opening 163 shards", lambda: gpuload.open(f"s3://{BUCKET}/many") and None)
        return load_peers.main([url, *for_peers])


if __name__ == "__main__":
    raise SystemExit(main())
