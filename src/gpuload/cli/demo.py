"""`gpuload demo`."""

import argparse

import torch

from gpuload.benchmarks.demo import comparisons
from gpuload.benchmarks.dequant import working_backend
from gpuload.cli import options
from gpuload.manifest import size_text
from gpuload.runtime.devices import resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    backend = working_backend(args.backend, device)
    print(f"device: {device}" + (f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""))
    print(f"backend: {backend}" + (" (interpreted)" if (backend, device.type) == ("triton", "cpu") else ""))
    failed = False
    for title, library, weights, seconds, wrong in comparisons(device, backend):
        verdict = f"DIFFERENT from {library}: {', '.join(wrong)}" if wrong else f"bit-equal to {library}"
        print(f"{title}: {len(weights)} tensors, {size_text(weights.nbytes)} in {seconds:.2f} s, {verdict}")
        failed |= bool(wrong)
    print(f"\n{weights!r}")
    return int(failed)
