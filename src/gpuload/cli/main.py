"""Parse the command line, import only the command that was asked for, and report errors as one message."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from gpuload.errors import printable

# Each module has `add_arguments(parser)` and `run(args)`, which returns the exit status.
COMMANDS = {
    "inspect": ("inspect", "describe a checkpoint from its headers"),
    "load": ("load", "load a checkpoint, and report its size, time and GB/s"),
    "convert": ("convert", "write a checkpoint as a dense Hugging Face folder"),
    "demo": ("demo", "write a small model, load it, and check it against the reference libraries"),
    "bench dequant": ("bench_dequant", "measure the decoders against the memory's ceiling"),
    "bench matmul": ("bench_matmul", "measure products with packed weights against dense ones"),
    "bench load": ("bench_load", "measure loading against the disk's and the bus's ceilings"),
}


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpuload", description="Put checkpoints on the GPU.")
    groups: dict[str, Any] = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    for command, (module, summary) in COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if group not in groups:
            groups[group] = (
                groups[""].add_parser(group, help="benchmarks").add_subparsers(required=True, metavar="KIND")
            )
        subparser = groups[group].add_parser(name, help=summary, description=summary)
        if list(argv[: command.count(" ") + 1]) == command.split():
            implementation = importlib.import_module(f"gpuload.cli.{module}")
            implementation.add_arguments(subparser)
            subparser.set_defaults(run=implementation.run)
    return parser


def _say(kind: str, message: object) -> None:
    print(f"gpuload: {kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a name that the terminal cannot show is escaped
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            args = _parser(argv).parse_args(argv)
            status: int = args.run(args)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130
    except (ValueError, OSError, RuntimeError, MemoryError, ImportError) as error:
        _say("error", error)
        return 1
