"""Parse the command line, import only the command that was asked for, and report errors as one message."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from gpuload.errors import printable

# Each command's summary. Its module is its name with "_" for a space, as in `gpuload.cli.bench_load`, and has
# `add_arguments(parser)` and `run(args)`, which returns the exit status.
COMMANDS = {
    "inspect": "describe a checkpoint from its headers",
    "load": "load a checkpoint, and report its size, time and GB/s",
    "diff": "compare two checkpoints, tensor by tensor",
    "convert": "write a checkpoint as a dense Hugging Face folder",
    "demo": "write a small model, load it, and check it against the reference libraries",
    "bench dequant": "measure the decoders against the memory's ceiling",
    "bench matmul": "measure matmuls with packed weights against dense ones",
    "bench load": "measure loading against the disk's and the bus's ceilings",
}

# What bad input or a lacking machine raises. Anything else is a bug, and keeps its traceback.
_EXPECTED_ERRORS = (ValueError, OSError, RuntimeError, MemoryError, ImportError)
_KILLED = 128  # plus a signal's number, it is the status that a shell gives a process which that signal ended


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, by default that of `sys.argv`, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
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
        return _KILLED + signal.SIGPIPE
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return _KILLED + signal.SIGINT
    except _EXPECTED_ERRORS as error:
        _say("error", error)
        return 1


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """A parser that lists every command, but has the arguments only of the one in `argv`, as most import torch."""
    parser = argparse.ArgumentParser(prog="gpuload", description="Put checkpoints on the GPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench = commands.add_parser("bench", help="measure the decoders, packed matmuls or loading")
    benchmarks = bench.add_subparsers(required=True, metavar="KIND")

    for command, summary in COMMANDS.items():
        words = command.split()
        group = benchmarks if words[0] == "bench" else commands
        subparser = group.add_parser(words[-1], help=summary, description=summary)
        if list(argv[: len(words)]) == words:
            module = importlib.import_module(f"gpuload.cli.{'_'.join(words)}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def _say(kind: str, message: object) -> None:
    lines = [printable(line) for line in str(message).split("\n")]
    print(f"gpuload: {kind}:", "\n".join(lines), file=sys.stderr)
