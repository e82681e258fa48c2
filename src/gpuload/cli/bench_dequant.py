"""`gpuload bench dequant`: how near decoding comes to the speed of the device's memory."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from tqdm import tqdm

from gpuload.cli import timing
from gpuload.cli.synthetic_blocks import random_blocks
from gpuload.cli.synthetic_scaled import SCALED_CASES
from gpuload.formats import DECODABLE, Format
from gpuload.quant import blocks
from gpuload.quant.decode import BACKENDS, choose_backend, decode
from gpuload.quant.memory import empty, resolve_device

Parts = dict[str, torch.Tensor]
Report = dict[str, Any]

TYPES = [*DECODABLE, *SCALED_CASES]
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Blocks repeat, so that the reference is cheap at any size. A prime period still shows a misplaced tile.
_PERIOD = 4099


class Case(NamedTuple):
    format: Format
    parts: Parts
    reference: torch.Tensor  # float32, [1, rows, cols]

    def moved(self, dtype: torch.dtype) -> int:
        """The bytes that one decode reads and writes."""
        return sum(part.nbytes for part in self.parts.values()) + self.reference.numel() * dtype.itemsize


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
    backend = choose_backend(args.backend, device)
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


def make_case(name: str, shape: tuple[int, int], device: torch.device) -> Case:
    if name in SCALED_CASES:
        format, parts, reference = SCALED_CASES[name](*shape, torch.Generator().manual_seed(0))
        return Case(format, {key: part.to(device) for key, part in parts.items()}, reference.to(device).view(1, *shape))
    format = DECODABLE[name]
    count = math.prod(shape) // format.block
    period = random_blocks(name, min(count, _PERIOD))
    packed, reference = (
        torch.from_numpy(array).to(device).repeat(math.ceil(count / _PERIOD), 1)[:count]
        for array in (period, gguf.quants.dequantize(period, gguf.GGMLQuantizationType[name]))
    )
    return Case(format, {"blocks": packed.view(-1)}, reference.view(1, *shape))


def check_and_time(case: Case, dtype: torch.dtype, fill: Callable[[Format, Parts, torch.Tensor], object]) -> Report:
    """Time `fill(format, parts, out)` on buffers that are not in the cache, unless its result is wrong."""
    out = empty(case.reference.shape, dtype, case.reference.device).fill_(math.nan)
    fill(case.format, case.parts, out)
    if not torch.equal(out.view(torch.int16), case.reference.to(dtype).view(torch.int16)):
        return {"exact": False}
    inputs, outputs = timing.rotation(case.parts), timing.rotation({"out": out})
    timed = timing.measure(lambda: fill(case.format, next(inputs), next(outputs)["out"]), out.device)
    return {"exact": True, **timed.rates(case.moved(dtype))}


def new_report(device: torch.device, backend: str, path: Path | None) -> Report:
    """Measure the ceilings, and say what is about to run."""
    report: Report = {
        "hardware": timing.hardware(device),
        "device": str(device),
        "backend": backend,
        "versions": timing.versions("torch", "triton", "gguf"),
        "ceilings_gbps": timing.ceilings(device),
        "results": [],
    }
    _save(report, path)
    print(_title(report))
    print("Ceilings: fill {fill:.1f} GB/s, copy {copy:.1f} GB/s".format(**report["ceilings_gbps"]), flush=True)
    return report


def record(report: Report, row: Report, path: Path | None) -> None:
    """Add a result, with its share of the higher ceiling, and save the report so far."""
    if "gbps" in row:
        row["share"] = row["gbps"] / max(report["ceilings_gbps"].values())
    report["results"].append(row)
    _save(report, path)


def _save(report: Report, path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=1) + "\n")


def _title(report: Report) -> str:
    return f"{report['hardware']} ({report['device']}), backend: {report['backend']}"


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
    figure.suptitle(_title(report), fontsize="medium")
    figure.legend(loc="outside right center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
