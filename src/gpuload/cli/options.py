"""Arguments that several commands share."""

import argparse

DTYPES = ("bfloat16", "float16", "float32")


def add_source(parser: argparse.ArgumentParser, metavar: str = "PATH") -> None:
    parser.add_argument("source", metavar=metavar, help="a file, a folder or a Hub id")
    parser.add_argument("--variant", help="which of a folder's checkpoints, such as Q4_K_M or fp16")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: CUDA if there is one)")
    parser.add_argument("--backend", choices=("auto", "triton", "torch"), default="auto")


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)
