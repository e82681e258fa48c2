"""Tokens a second from transformers' `generate`, for a packed model and then for the same model unpacked.

    python bench/packed_model.py [--gguf FILE] [--json FILE] [--toy]

Without a file, it writes a dense model and a mixture of experts, of random Q4_K blocks.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import gpuload
from gpuload.benchmarks.results import Results
from gpuload.benchmarks.synthetic import ModelSizes, write_gguf
from gpuload.cli import options
from gpuload.runtime.devices import resolve_device

MODELS = {
    "dense": ModelSizes(layers=8, hidden=4096, intermediate=12288, vocabulary=32000),
    "experts": ModelSizes(layers=8, hidden=2048, intermediate=768, vocabulary=32000, experts=32),
}
TOYS = {"experts": ModelSizes(layers=1, hidden=256, intermediate=256, vocabulary=32, experts=4)}


def tokens_a_second(model, count):
    """The speed of `generate` from a prompt of one token, so that every step is alike."""
    prompt = torch.ones(1, 1, dtype=torch.int64, device=model.device)
    model.generate(prompt, max_new_tokens=2, do_sample=False)  # compiles the kernels
    start = time.perf_counter()
    tokens = model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False).cpu()
    seconds = time.perf_counter() - start
    return (tokens.numel() - prompt.numel()) / seconds


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def measure(path, device, count):
    model = gpuload.from_pretrained(path, device=device, dtype=torch.bfloat16, dequantize=False)
    row = {"parameters": model.num_parameters()}
    row["packed_bytes"] = weight_bytes(model)
    row["packed_tokens_a_second"] = tokens_a_second(model, count)
    gpuload.unpack(model)
    row["unpacked_bytes"] = weight_bytes(model)
    row["unpacked_tokens_a_second"] = tokens_a_second(model, count)
    return row


def generate_files(models):
    """Each model's name and file. One is on the disk at a time."""
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{name}.gguf")
            write_gguf(model, path, {"": "Q4_K"})
            yield name, path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="a model that also fits on the device unpacked")
    options.add_json(parser)
    parser.add_argument("--toy", action="store_true", help="a few seconds on the CPU, to show that this script runs")
    args = parser.parse_args()

    device = resolve_device("cpu" if args.toy else None)
    models = TOYS if args.toy else MODELS
    count = 4 if args.toy else 64
    files = [(args.gguf.name, args.gguf)] if args.gguf else generate_files(models)
    results = Results(device, args.json)
    for name, path in files:
        row = {"model": name, **measure(path, device, count)}
        results.add(row)
        packed = row["packed_tokens_a_second"]
        unpacked = row["unpacked_tokens_a_second"]
        print(f"{name}: {packed:.1f} tokens a second packed, and {unpacked:.1f} unpacked", flush=True)


if __name__ == "__main__":
    main()
