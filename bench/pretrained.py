"""From a GGUF to a ready model: gpuload beside transformers' `gguf_file=`, each in fresh processes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

LOADERS = ("gpuload", "transformers")


def load_once(loader, path, dtype, logits_path):
    """Load in this process, save the model's logits for a fixed prompt, and print the figures as a line of JSON."""
    # Both loaders need these, and importing them takes longer than either load.
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    from gpuload import from_pretrained
    from gpuload.benchmarks.trial import resident_bytes

    resident_before = resident_bytes("VmRSS")
    start = time.perf_counter()
    if loader == "gpuload":
        model = from_pretrained(path, device="cpu", dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)
    seconds = time.perf_counter() - start
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    extra_bytes = resident_bytes("VmHWM") - resident_before - weight_bytes

    prompt = torch.arange(3, 35)[None]
    with torch.no_grad():
        torch.save(model(prompt).logits, logits_path)
    print(json.dumps({"seconds": seconds, "extra_mib": extra_bytes / 2**20}))


def load_in_fresh_process(loader, path, dtype_name, logits_path):
    """The figures of `load_once`."""
    command = [sys.executable, __file__, path, "--dtype", dtype_name, "--once", loader, logits_path]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def compare(path, dtype_name, repeats):
    runs = {loader: [] for loader in LOADERS}
    with tempfile.TemporaryDirectory() as scratch:
        for loader in LOADERS * repeats:
            runs[loader].append(load_in_fresh_process(loader, path, dtype_name, Path(scratch, loader)))
        logits = {loader: torch.load(Path(scratch, loader)) for loader in LOADERS}

    seconds = {}
    for loader in LOADERS:
        seconds[loader] = statistics.median(run["seconds"] for run in runs[loader])
        extra_mib = statistics.median(run["extra_mib"] for run in runs[loader])
        print(f"{loader}: {seconds[loader]:.2f} s, peak memory {extra_mib:.0f} MiB beyond the weights")
    ratio = seconds["transformers"] / seconds["gpuload"]
    difference = (logits["gpuload"] - logits["transformers"]).abs().max()
    print(f"{ratio:.1f} times sooner; the logits differ by at most {difference:g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)  # how the script calls itself
    args = parser.parse_args()
    if args.once:
        loader, logits_path = args.once
        load_once(loader, args.gguf, getattr(torch, args.dtype), logits_path)
    else:
        compare(args.gguf, args.dtype, args.repeats)


if __name__ == "__main__":
    main()
