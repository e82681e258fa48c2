"""Arguments that several commands share."""

import argparse
from typing import Any

from gpuload.storage.access import Access

DTYPES = ("bfloat16", "float16", "float32")


def add_source(parser: argparse.ArgumentParser, metavar: str = "PATH") -> None:
    parser.add_argument("source", metavar=metavar, help="a file, a folder, a URL or a Hub id")
    parser.add_argument("--variant", help="which of a folder's checkpoints, such as Q4_K_M or fp16")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--subfolder", help="the checkpoint's folder within the source")


def access(args: argparse.Namespace) -> Access:
    """Secrets come from the environment, since other users can read a command line."""
    return Access(revision=args.revision, subfolder=args.subfolder)


def open_options(args: argparse.Namespace) -> dict[str, Any]:
    """What `add_source` took, as keywords of `open`."""
    return {"variant": args.variant, "revision": args.revision, "subfolder": args.subfolder}


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: CUDA if there is one)")
    parser.add_argument("--backend", choices=("auto", "triton", "torch"), default="auto")


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)
