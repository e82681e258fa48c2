"""`gpuload bench dequant`: how near decoding comes to the speed of the device's memory."""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from gpuload.benchmarks import dequant
from gpuload.benchmarks.cases import TYPES
from gpuload.benchmarks.report import Report, Row
from gpuload.cli import options, output
from gpuload.runtime.devices import resolve_device

_GROUP_WIDTH = 0.8  # of one type's bars together, where the types are 1 apart
_CEILING_STYLES = {"fill": "--", "copy": ":"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--types",
        nargs="+",
        choices=["all", *TYPES],
        metavar="TYPE",
        help=f"'all', or any of {', '.join(TYPES)} (default: all; on torch, those that it decodes itself)",
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=options.size,
        metavar="ROWSxCOLS",
        help="default: 4096x4096, and on CUDA 8192x8192 too",
    )
    parser.add_argument(
        "--dtypes", nargs="+", choices=options.DTYPES, default=["bfloat16"], help="of the output (default: bfloat16)"
    )
    options.add_device(parser)
    options.add_backend(parser)
    options.add_json(parser)
    options.add_plot(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any result was wrong."""
    if args.plot:
        output.require_matplotlib()
    device = resolve_device(args.device)
    backend = dequant.working_backend(args.backend, device)
    types = args.types or dequant.default_types(backend)
    if "all" in types:
        types = TYPES
    shapes = args.sizes or dequant.default_shapes(backend, device)

    backend_label = "triton, interpreted" if dequant.is_interpreted(backend, device) else backend
    report = output.begin_kernel_report(device, backend_label, args.json)
    cases = list(itertools.product(types, shapes))
    for name, shape in tqdm(cases, unit="case", leave=False, disable=None):
        for row in dequant.results(name, shape, args.dtypes, device, backend):
            output.record(report, row, args.json)

    output.print_table(
        ("Type", "Size", "Output"),
        ("ms", "GB/s", "Quartiles", "Of ceiling"),
        map(_cells, report["results"]),
        "Medians. GB/s counts bytes read plus bytes written.",
    )
    if args.plot:
        _plot(report, args.plot)
    return 0 if all(row["exact"] for row in report["results"]) else 1


def _cells(row: Row) -> list[str]:
    labels = [row["type"], output.shape_text(row), row["dtype"]]
    if not row["exact"]:
        return [*labels, "WRONG"]
    quartiles = f"{row['gbps_low']:.1f}-{row['gbps_high']:.1f}"
    return [*labels, f"{row['seconds'] * 1e3:.3f}", f"{row['gbps']:.1f}", quartiles, f"{row['share']:.0%}"]


def _plot(report: Report, path: Path) -> None:
    """A group of bars for each type, with a bar for each size and dtype, under the two ceilings."""
    from matplotlib.figure import Figure

    rows = [row for row in report["results"] if row["exact"]]
    types = list(dict.fromkeys(row["type"] for row in rows))
    series: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        series[f"{output.shape_text(row)} {row['dtype']}"].append(row)

    figure = Figure(figsize=(max(7, 4 + 0.4 * len(types)), 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, members) in enumerate(series.items()):
        width = _GROUP_WIDTH / len(series)
        shift = (index + 0.5) * width - _GROUP_WIDTH / 2
        centres = [types.index(row["type"]) + shift for row in members]
        heights = [row["gbps"] for row in members]
        below = [abs(row["gbps"] - row["gbps_low"]) for row in members]
        above = [abs(row["gbps_high"] - row["gbps"]) for row in members]
        axes.bar(centres, heights, width, yerr=[below, above], label=label)
    for name, gbps in report["ceilings_gbps"].items():
        axes.axhline(gbps, color="black", linestyle=_CEILING_STYLES[name], label=f"{name} ceiling")
    axes.set_xticks(range(len(types)), types, rotation=60, ha="right")
    axes.set_ylabel("GB/s, read plus written")
    figure.legend(loc="outside right center")
    output.save_figure(figure, report, path)
