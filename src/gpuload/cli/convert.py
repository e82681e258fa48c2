"""`gpuload convert`: write a checkpoint as a dense Hugging Face folder."""

import argparse
from pathlib import Path

import torch

from gpuload.cli import options
from gpuload.display import size_text
from gpuload.errors import printable
from gpuload.integrations.transformers.convert import convert
from gpuload.saving.writing import SHARD_BYTES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, "SOURCE")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--config", help="the original model's folder or Hub id, for its configuration and tokenizer")
    options.add_dtype(parser)
    parser.add_argument(
        "--shard-gb", type=options.positive, default=SHARD_BYTES / 1e9, help="a shard's size (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that OUT holds")


def run(args: argparse.Namespace) -> int:
    nbytes = convert(
        args.source,
        args.out,
        variant=args.variant,
        access=options.access(args),
        config=args.config,
        dtype=getattr(torch, args.dtype) if args.dtype else None,
        shard_bytes=int(args.shard_gb * 1e9),
        overwrite=args.overwrite,
    )
    print(f"wrote {size_text(nbytes)} to {printable(args.out)}")
    return 0
