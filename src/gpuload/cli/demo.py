"""`gpuload demo`: load a small generated model in both formats, and say whether every bit is right."""

import argparse

import torch

from gpuload.benchmarks.demo import Comparison, comparisons
from gpuload.benchmarks.dequant import is_interpreted, working_backend
from gpuload.cli import options
from gpuload.display import size_text
from gpuload.runtime.devices import resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    options.add_backend(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any tensor differs from its reference."""
    device = resolve_device(args.device)
    backend = working_backend(args.backend, device)
    device_note = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    backend_note = " (interpreted)" if is_interpreted(backend, device) else ""
    print(f"device: {device}{device_note}")
    print(f"backend: {backend}{backend_note}")

    finished = []
    for comparison in comparisons(device, backend):
        print(_line(comparison))
        finished.append(comparison)
    print(f"\n{finished[-1].weights!r}")
    return 1 if any(comparison.wrong for comparison in finished) else 0


def _line(comparison: Comparison) -> str:
    if comparison.wrong:
        verdict = f"DIFFERENT from {comparison.library}: {', '.join(comparison.wrong)}"
    else:
        verdict = f"bit-equal to {comparison.library}"
    sizes = f"{len(comparison.weights)} tensors, {size_text(comparison.weights.nbytes)}"
    return f"{comparison.title}: {sizes} in {comparison.seconds:.2f} s, {verdict}"
