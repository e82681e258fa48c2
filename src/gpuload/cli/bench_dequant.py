"""`gpuload bench dequant`: how near decoding comes to the speed of the device's memory."""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks import dequant
from gpuload.benchmarks.cases import TYPES, cases_of, make_case, type_name
from gpuload.benchmarks.results import Figures, Results
from gpuload.cli import options, output
from gpuload.errors import printable
from gpuload.runtime.devices import resolve_device

_GROUP_WIDTH = 0.8  # of one type's bars together, where the types are 1 apart
_USUAL_PEERS = {"cpu": ["ggml"], "cuda": ["vllm-gguf-plugin"]}
_CEILING_STYLES = {"fill": "--", "copy": ":"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="PATH", help="a checkpoint, whose own types and shapes are then measured"
    )
    parser.add_argument("--variant", help="which of a folder's checkpoints, such as Q4_K_M")
    parser.add_argument(
        "--types",
        nargs="+",
        type=type_name,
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
    parser.add_argument(
        "--peers",
        nargs="*",
        type=str.lower,
        choices=dequant.PEERS,
        metavar="PEER",
        help=f"also time these: {', '.join(dequant.PEERS)} (with no name: ggml on a CPU, vllm-gguf-plugin on CUDA)",
    )
    options.add_device(parser)
    options.add_backend(parser)
    options.add_json(parser)
    options.add_plot(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any of gpuload's results was wrong."""
    if args.source and (args.types or args.sizes):
        raise ValueError("a checkpoint has its own types and sizes; leave out --types and --sizes, or the checkpoint")
    if args.plot:
        output.require_matplotlib()
    device = resolve_device(args.device)
    backend = dequant.resolve_backend(args.backend, device)
    if args.source:
        cases = cases_of(checkpoints.open(args.source, variant=args.variant), device)
    else:
        types = args.types or dequant.default_types(backend)
        shapes = args.sizes or dequant.default_shapes(backend, device)
        pairs = itertools.product(TYPES if "all" in types else types, shapes)
        cases = (make_case(name, shape, device) for name, shape in pairs)
    peer_names = [] if args.peers is None else args.peers or _USUAL_PEERS[device.type]

    backend_label = "triton, interpreted" if dequant.is_interpreted(backend, device) else backend
    results = output.begin_kernel_results(device, backend_label, args.json)
    for case in tqdm(cases, unit="case", leave=False, disable=None):
        for row in dequant.compare(case, args.dtypes, backend, peer_names):
            results.add(row)

    rows = results.rows
    output.print_table(
        ("Type", "Size", "Output", "Decoder"),
        ("ms", "GB/s", "Quartiles", "Of ceiling", "× gpuload")[: 5 if peer_names else 4],
        [_cells(row) for row in rows if "exact" in row],
        "Medians. GB/s counts bytes read plus bytes written.",
    )
    notes = [f"{row['decoder']}: {row.get('skipped') or row['failed']}" for row in rows if "exact" not in row]
    for note in dict.fromkeys(notes):
        print(printable(note))
    if args.plot:
        _plot(results, args.plot)
    return 0 if all(row["exact"] for row in rows if row["decoder"] == "gpuload") else 1


def _cells(row: Figures) -> list[str]:
    labels = [row["type"], output.shape_text(row), row["dtype"], row["decoder"]]
    if "seconds" not in row:
        return [*labels, "WRONG"]
    quartiles = f"{row['gbps_low']:.1f}-{row['gbps_high']:.1f}"
    ratio = [f"{row['times_gpuload']:.2f}"] if "times_gpuload" in row else []
    return [*labels, f"{row['seconds'] * 1e3:.3f}", f"{row['gbps']:.1f}", quartiles, f"{row['share']:.0%}", *ratio]


def _plot(results: Results, path: Path) -> None:
    """A group of bars for each type, with a bar for each size, dtype and decoder, under the two ceilings."""
    from matplotlib.figure import Figure

    rows = [row for row in results.rows if "seconds" in row]
    types = list(dict.fromkeys(row["type"] for row in rows))
    series: dict[str, list[Figures]] = defaultdict(list)
    for row in rows:
        series[f"{output.shape_text(row)} {row['dtype']} {row['decoder']}"].append(row)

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
    for name, gbps in results.facts["ceilings_gbps"].items():
        axes.axhline(gbps, color="black", linestyle=_CEILING_STYLES[name], label=f"{name} ceiling")
    axes.set_xticks(range(len(types)), types, rotation=60, ha="right")
    axes.set_ylabel("GB/s, read plus written")
    figure.legend(loc="outside right center")
    output.save_figure(figure, results, path)
