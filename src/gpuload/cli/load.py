"""`gpuload load`: load a checkpoint once, and print its report."""

import argparse

import torch

from gpuload import checkpoint as checkpoints
from gpuload.cli import options
from gpuload.display import size_text
from gpuload.quant.encode import ENCODERS
from gpuload.runtime.devices import resolve_device
from gpuload.weights import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_device(parser)
    options.add_backend(parser)
    options.add_dtype(parser)
    parser.add_argument("--packed", action="store_true", help="keep quantized weights packed")
    parser.add_argument("--quantize", choices=ENCODERS, help="pack the dense matrices of layers and experts")
    parser.add_argument("--names", choices=checkpoints.NAMES, default="auto", help="as in gpuload.open")
    parser.add_argument("--experts", choices=checkpoints.EXPERTS, default="stacked", help="as in gpuload.open")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    dtype = getattr(torch, args.dtype) if args.dtype else None
    torch.zeros(1, device=device)  # creating the CUDA context is no part of the load
    weights = load(
        args.source,
        device,
        dtype,
        dequantize=not args.packed,
        quantize=args.quantize,
        backend=args.backend,
        names=args.names,
        experts=args.experts,
        variant=args.variant,
        revision=args.revision,
        subfolder=args.subfolder,
    )
    report = weights.report
    assert report is not None
    sizes = f"{report.tensors} tensors, {size_text(report.bytes_read)} read, {size_text(weights.nbytes)} on {device}"
    print(f"{sizes} in {report.timing}")
    print(report.bottleneck)
    return 0
