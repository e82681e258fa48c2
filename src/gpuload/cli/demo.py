"""`gpuload demo`: load a small generated model in both formats, and say whether every bit is right."""

import argparse

import torch

from gpuload.benchmarks.demo import DemoLoad, run_checks
from gpuload.benchmarks.dequant import is_interpreted, resolve_backend
from gpuload.cli import options
from gpuload.display import size_text
from gpuload.runtime.devices import resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    options.add_backend(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any tensor differs from its reference."""
    device = resolve_device(args.device)
    backend = resolve_backend(args.backend, device)
    device_note = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    backend_note = " (interpreted)" if is_interpreted(backend, device) else ""
    print(f"device: {device}{device_note}")
    print(f"backend: {backend}{backend_note}")

    finished = []
    for check in run_checks(device, backend):
        print(_line(check))
        finished.append(check)
    print(f"\n{finished[-1].weights!r}")
    return 1 if any(check.wrong for check in finished) else 0


def _line(check: DemoLoad) -> str:
    if check.wrong:
        verdict = f"DIFFERENT from {check.library}: {', '.join(check.wrong)}"
    else:
        verdict = f"bit-equal to {check.library}"
    sizes = f"{len(check.weights)} tensors, {size_text(check.weights.nbytes)}"
    return f"{check.title}: {sizes} in {check.seconds:.2f} s, {verdict}"
