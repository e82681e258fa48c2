"""Tokens a second from transformers' `generate`, for a packed model and then for the same model unpacked.

    python bench/packed_model.py [--gguf FILE] [--json FILE] [--toy]

Without a file, it writes a dense model and a mixture of experts, of random Q4_K blocks.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

import gpuload
from gpuload.benchmarks import timing
from gpuload.benchmarks.synthetic import Model, write_gguf
from gpuload.runtime.devices import resolve_device

MODELS = {
    "dense": Model(layers=8, hidden=4096, intermediate=12288, vocabulary=32000),
    "experts": Model(layers=8, hidden=2048, intermediate=768, vocabulary=32000, experts=32),
}
TOYS = {"experts": Model(layers=1, hidden=256, intermediate=256, vocabulary=32, experts=4)}


def tokens_a_second(model, count):
    """From a prompt of one token, so that every step is alike."""
    prompt = torch.ones(1, 1, dtype=torch.int64, device=model.device)
    model.generate(prompt, max_new_tokens=2, do_sample=False)  # compiles the kernels
    start = time.perf_counter()
    tokens = model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False).cpu()
    return (tokens.numel() - 1) / (time.perf_counter() - start)


def measure(path, device, count):
    model = gpuload.from_pretrained(path, device=device, dtype=torch.bfloat16, dequantize=False)
    row = {"parameters": model.num_parameters()}
    for form in "packed", "unpacked":
        row[f"{form}_bytes"] = sum(parameter.nbytes for parameter in model.parameters())
        row[f"{form}_tokens_a_second"] = tokens_a_second(model, count)
        gpuload.unpack(model)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="a model that also fits on the device unpacked")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they come")
    parser.add_argument("--toy", action="store_true", help="a few seconds on the CPU, to show that this script runs")
    args = parser.parse_args()

    device = resolve_device("cpu" if args.toy else None)
    report = {"hardware": timing.hardware(device), "versions": timing.versions("torch", "transformers"), "results": []}
    models = TOYS if args.toy else MODELS
    with tempfile.TemporaryDirectory() as scratch:
        for name in [args.gguf.name] if args.gguf else models:
            path = args.gguf
            if path is None:
                path = Path(scratch, f"{name}.gguf")
                write_gguf(models[name], path, {"": "Q4_K"})
            row = {"model": name, **measure(path, device, 4 if args.toy else 64)}
            report["results"].append(row)
            if args.json:
                args.json.write_text(json.dumps(report, indent=1) + "\n")
            speeds = "{packed_tokens_a_second:.1f} tokens a second packed, and {unpacked_tokens_a_second:.1f} unpacked"
            print(f"{name}: {speeds.format(**row)}", flush=True)


if __name__ == "__main__":
    main()
