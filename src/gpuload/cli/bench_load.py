"""`gpuload bench load`: loading speed and memory, beside the ceilings of the same run."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch

from gpuload.benchmarks import load, timing
from gpuload.benchmarks.load import AS_STORED, CEILINGS, LOADERS, PEERS, STAGES
from gpuload.benchmarks.results import Figures, Results
from gpuload.benchmarks.synthetic import MODELS, generate_each
from gpuload.cli import options, output
from gpuload.errors import printable
from gpuload.runtime.devices import resolve_device
from gpuload.storage.urls import is_url

_UNMEASURED = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="PATH", help="a checkpoint, local or at a URL (default: generate the three models)"
    )
    parser.add_argument(
        "--peers", action="store_true", help="also time the other libraries' loaders that are installed"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="which to generate")
    parser.add_argument("--gb", type=options.positive, default=2.0, help="their size in bfloat16 (default: 2)")
    parser.add_argument(
        "--real-shapes", action="store_true", help="those of Qwen3-8B and Qwen3-30B-A3B; --gb is then the files' size"
    )
    parser.add_argument(
        "--dir", type=Path, help="where to generate them, so which disk to measure (default: the temporary folder)"
    )
    parser.add_argument(
        "--repeats", type=options.count, metavar="N", default=3, help="processes for each figure (default: 3)"
    )
    parser.add_argument(
        "--warm-calls", type=options.count, metavar="N", default=1, help="in each of those processes (default: 1)"
    )
    parser.add_argument("--no-cold", action="store_true", help="leave out the loads from the disk")
    options.add_device(parser)
    options.add_json(parser)
    options.add_plot(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if gpuload failed, or if any loader's checksum differs from gpuload's."""
    if args.plot:
        output.require_matplotlib()
    device = resolve_device(args.device)
    loaders = _choose_loaders(args, device)
    if args.source:
        without_query = args.source.partition("?")[0] if is_url(args.source) else args.source  # it may be a signature
        sources: Iterable[tuple[str, str]] = [(Path(without_query).name, args.source)]
    else:
        sources = generate_each(args.models, args.gb, args.dir, args.real_shapes)

    bus_gbps = timing.host_to_device_gbps(device)
    results = Results(device, args.json, host_to_device_gbps=bus_gbps, trials=[])
    for model, source in sources:
        earlier_rows = results.rows
        trials = []
        for figures in load.run_trials(source, loaders, device, args.repeats, args.warm_calls, not args.no_cold):
            trials.append({"model": model, **figures})
            results.facts["trials"].append(trials[-1])
            results.rows = earlier_rows + load.summarize(trials, bus_gbps)
            results.save()

    bus = f", pinned host-to-device copy {bus_gbps:.1f} GB/s" if bus_gbps else ""
    print(output.title(results) + bus)
    for row in results.rows:
        if "error" in row:
            print(printable(f"{row['loader']} failed on {row['model']}: {row['error']}"))
    output.print_table(
        ("Model", "Loader"),
        ("First GB/s", "Warm GB/s", "Cold GB/s", "Host", "GPU", "Sum"),
        [_cells(row) for row in results.rows if "error" not in row],
        "Medians. GB/s of stored bytes (share of the lower ceiling). Peak MiB beyond the weights.",
    )
    if args.plot:
        _plot(results, args.plot)
    return 1 if any(map(load.is_failure, results.rows)) else 0


def _choose_loaders(args: argparse.Namespace, device: torch.device) -> list[str]:
    """The names of the loaders that the arguments ask for and that can run here. Prints which peers cannot."""
    names = [name for name in LOADERS if name not in (AS_STORED, *PEERS)]
    if args.peers:
        if args.source:  # gpuload changes no value of a generated model
            names.append(AS_STORED)
        for peer in PEERS:
            if missing := load.missing_for(peer, device):
                print(f"skipped {peer}: it needs {missing}")
            else:
                names.append(peer)
    return names


def _cells(row: Figures) -> list[str]:
    speeds = [_speed(row[f"{stage}_gbps"], row[f"{stage}_share"]) for stage in STAGES]
    peaks = [_mebibytes(row["extra_host_bytes"]), _mebibytes(row["extra_device_bytes"])]
    verdict = "same" if row["agrees"] else "DIFFERS"
    return [row["model"], row["loader"], *speeds, *peaks, _UNMEASURED if row["loader"] in CEILINGS else verdict]


def _speed(gbps: float | None, share: float | None) -> str:
    if gbps is None:
        return _UNMEASURED
    if share is None:  # the ceiling's own trial failed
        return f"{gbps:.2f}"
    return f"{gbps:.2f} ({share:.0%})"


def _mebibytes(nbytes: float | None) -> str:
    return _UNMEASURED if nbytes is None else f"{nbytes / 2**20:.0f}"


def _plot(results: Results, path: Path) -> None:
    """A bar for each row of the table, in a panel for each of the first, the warm and the cold load."""
    from matplotlib.figure import Figure

    rows = [row for row in results.rows if "error" not in row]
    labels = [_plot_label(row) for row in rows]
    colors = [_color(row["loader"]) for row in rows]
    figure = Figure(figsize=(11, 1.5 + 0.35 * len(rows)), layout="constrained")
    for axes, stage in zip(figure.subplots(1, len(STAGES), sharey=True), STAGES, strict=True):
        speeds = [row[f"{stage}_gbps"] or 0 for row in rows]
        bars = axes.barh(labels, speeds, color=colors)
        axes.bar_label(bars, fmt=" %.2f")
        axes.set_xlabel(f"GB/s of stored bytes, {stage}")
        axes.set_ylim(len(rows) - 0.5, -0.5)  # the first row on top
        axes.margins(x=0.2)
    output.save_figure(figure, results, path)


def _plot_label(row: Figures) -> str:
    label = printable(f"{row['model']}: {row['loader']}")
    return label.replace("$", r"\$")  # matplotlib reads what lies between two as a formula


def _color(loader: str) -> str:
    if loader in CEILINGS:
        return "silver"
    return "tab:orange" if loader in PEERS else "tab:blue"
