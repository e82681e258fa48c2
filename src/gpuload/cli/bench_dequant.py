"""`gpuload bench dequant`: how near decoding comes to the speed of the device's memory."""

import argparse
import functools
import importlib.util
import itertools
import re
from pathlib import Path

import torch
from tqdm import tqdm

from gpuload.benchmarks.dequant import (
    TYPES,
    Report,
    check_and_time,
    make_case,
    new_report,
    record,
    title,
    working_backend,
)
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.quant import blocks
from gpuload.quant.backends import BACKENDS
from gpuload.quant.decode import decode
from gpuload.runtime.devices import resolve_device

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    types = f"'all', or any of {', '.join(TYPES)} (default: all; on torch, those that it decodes itself)"
    add("--types", nargs="+", choices=["all", *TYPES], metavar="TYPE", help=types)
    add("--sizes", nargs="+", type=size, metavar="ROWSxCOLS", help="default: 4096x4096, and on CUDA 8192x8192 too")
    add("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"], help="of the output (default: bfloat16)")
    add("--device", help="default: CUDA if there is one, else the CPU")
    add("--backend", choices=BACKENDS, default="auto")
    add("--json", type=Path, metavar="PATH", help="write the results here as they come")
    add("--plot", type=Path, metavar="PATH", help="draw them here (needs matplotlib)")


def size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) % 256 or int(match[2]) % 256:
        raise argparse.ArgumentTypeError(f"expected ROWSxCOLS in multiples of 256, such as 4096x4096, not {text!r}")
    return int(match[1]), int(match[2])


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any result was wrong."""
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise RuntimeError("--plot needs matplotlib: pip install 'gpuload[plot]'")
    device = resolve_device(args.device)
    backend = working_backend(args.backend, device)
    interpreted = backend == "triton" and device.type == "cpu"
    types = args.types or (TYPES if backend == "triton" else [*blocks.DECODERS, *SCALED_CASES])
    sizes = [(4096, 4096), (8192, 8192)] if device.type == "cuda" else [(256, 256) if interpreted else (4096, 4096)]

    report = new_report(device, "triton, interpreted" if interpreted else backend, args.json)
    work = list(itertools.product(TYPES if "all" in types else types, args.sizes or sizes))
    for name, shape in tqdm(work, unit="case", leave=False, disable=None):
        case = make_case(name, shape, device)
        for dtype in args.dtypes:
            figures = check_and_time(case, DTYPES[dtype], functools.partial(decode, backend=backend))
            record(report, {"type": name, "shape": shape, "dtype": dtype, **figures}, args.json)
    _print_table(report)
    if args.plot:
        _plot(report, args.plot)
    return int(not all(row["exact"] for row in report["results"]))


def _shape(row: Report) -> str:
    return "×".join(map(str, row["shape"]))


def _print_table(report: Report) -> None:
    import rich.box
    from rich.table import Column, Table

    numbers = (Column(header, justify="right") for header in ("ms", "GB/s", "Quartiles", "Of ceiling"))
    caption = "Medians. GB/s counts bytes read plus bytes written."
    table = Table("Type", "Size", "Output", *numbers, box=rich.box.SIMPLE_HEAD, caption=caption, collapse_padding=True)
    for row in report["results"]:
        cells = ["[red]WRONG[/]"]
        if row["exact"]:
            spread = f"{row['gbps_low']:.1f}-{row['gbps_high']:.1f}"
            cells = [f"{row['seconds'] * 1e3:.3f}", f"{row['gbps']:.1f}", spread, f"{row['share']:.0%}"]
        table.add_row(row["type"], _shape(row), row["dtype"], *cells)
    rich.print(table)


def _plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report["results"] if row["exact"]]
    types = list(dict.fromkeys(row["type"] for row in rows))
    series: dict[str, list[Report]] = {}
    for row in rows:
        series.setdefault(f"{_shape(row)} {row['dtype']}", []).append(row)
    figure = Figure(figsize=(max(7, 4 + 0.4 * len(types)), 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, members) in enumerate(series.items()):
        width = 0.8 / len(series)
        places = [types.index(row["type"]) - 0.4 + (index + 0.5) * width for row in members]
        errors = [[abs(row[edge] - row["gbps"]) for row in members] for edge in ("gbps_low", "gbps_high")]
        axes.bar(places, [row["gbps"] for row in members], width, yerr=errors, label=label)
    for (name, rate), style in zip(report["ceilings_gbps"].items(), ("--", ":"), strict=True):
        axes.axhline(rate, color="black", linestyle=style, label=f"{name} ceiling")
    axes.set_xticks(range(len(types)), types, rotation=60, ha="right")
    axes.set_ylabel("GB/s, read plus written")
    figure.suptitle(title(report), fontsize="medium")
    figure.legend(loc="outside right center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
