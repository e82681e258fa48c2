"""`gpuload load`."""

import argparse
import time

import torch

from gpuload import checkpoint as checkpoints
from gpuload.cli import options
from gpuload.manifest import size_text
from gpuload.quant.backends import choose_backend
from gpuload.runtime.devices import resolve_device
from gpuload.weights import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_device(parser)
    parser.add_argument("--dtype", choices=options.DTYPES)
    parser.add_argument("--packed", action="store_true", help="keep quantized weights packed")
    parser.add_argument("--names", choices=checkpoints.NAMES, default="auto")
    parser.add_argument("--experts", choices=checkpoints.EXPERTS, default="stacked")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    checkpoint = checkpoints.open(args.source, names=args.names, experts=args.experts, variant=args.variant)
    dtype = getattr(torch, args.dtype) if args.dtype else None
    torch.zeros(1, device=device)  # creating the CUDA context is no part of the load
    start = time.perf_counter()
    weights = load(checkpoint, device, dtype, dequantize=not args.packed, backend=args.backend)
    seconds, stored = time.perf_counter() - start, checkpoint.stats.nbytes
    sizes = f"{len(weights)} tensors, {size_text(stored)} read, {size_text(weights.nbytes)} on {device}"
    speed = f"{seconds:.3f} s: {stored / seconds / 1e9:.2f} GB/s"
    print(f"{sizes} in {speed} ({choose_backend(args.backend, device)} backend)")
    return 0
