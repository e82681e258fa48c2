"""Arguments that several commands share. `inspect` imports this, so it must not import torch."""

import argparse
import math
import re
from pathlib import Path

from gpuload.storage.access import Access

DTYPES = ("bfloat16", "float16", "float32")
_LARGEST_BLOCK = 256  # values; every block and group size divides it


def add_source(parser: argparse.ArgumentParser, metavar: str = "PATH") -> None:
    """Add the checkpoint and the flags that pick within it. None takes a secret, as others can read a command."""
    parser.add_argument("source", metavar=metavar, help="a file, a folder, a URL or a Hub id")
    parser.add_argument("--variant", help="which of a folder's checkpoints, such as Q4_K_M or fp16")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--subfolder", help="the checkpoint's folder within the source")


def access(args: argparse.Namespace) -> Access:
    """What `add_source` took besides the source and the variant."""
    return Access(revision=args.revision, subfolder=args.subfolder)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: CUDA if there is one)")


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=("auto", "triton", "torch"),
        default="auto",
        help="what decodes (default: Triton where it runs on CUDA, and else torch)",
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, help="of the floating-point weights, as in gpuload.load")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the results here as they come")


def add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="PATH", help="draw the results here (needs matplotlib)")


# The rest are for `type=`.


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def size(text: str) -> tuple[int, int]:
    """A matrix's rows and columns, from text such as "4096x4096"."""
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
        rows, cols = map(int, match.groups())
        if rows % _LARGEST_BLOCK == 0 and cols % _LARGEST_BLOCK == 0:
            return rows, cols
    expected = f"ROWSxCOLS in multiples of {_LARGEST_BLOCK}, such as 4096x4096"
    raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
