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


def once(loader, path, dtype, out):
    # Both need these, and importing them takes longer than either load.
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    from gpuload import from_pretrained
    from gpuload.benchmarks.trial import resident_bytes

    before, start = resident_bytes("VmRSS"), time.perf_counter()
    if loader == "gpuload":
        model = from_pretrained(path, device="cpu", dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)
    seconds = time.perf_counter() - start
    extra = resident_bytes("VmHWM") - before - sum(parameter.nbytes for parameter in model.parameters())
    with torch.no_grad():
        torch.save(model(torch.arange(3, 35)[None]).logits, out)
    print(json.dumps({"seconds": seconds, "extra_mib": extra / 2**20}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        return once(args.once[0], args.gguf, getattr(torch, args.dtype), args.once[1])
    runs = {"gpuload": [], "transformers": []}
    with tempfile.TemporaryDirectory() as scratch:
        for loader in list(runs) * args.repeats:
            command = [
                sys.executable,
                __file__,
                args.gguf,
                "--dtype",
                args.dtype,
                "--once",
                loader,
                Path(scratch, loader),
            ]
            runs[loader].append(
                json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
            )
        ours, theirs = (torch.load(Path(scratch, loader)) for loader in runs)
    medians = {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]} for name, each in runs.items()
    }
    for name, figures in medians.items():
        print("{}: {seconds:.2f} s, peak memory {extra_mib:.0f} MiB beyond the weights".format(name, **figures))
    ratio = medians["transformers"]["seconds"] / medians["gpuload"]["seconds"]
    print(f"{ratio:.1f} times sooner; the logits differ by at most {(ours - theirs).abs().max():g}")


if __name__ == "__main__":
    main()
