"""`gpuload bench load`: loading speed and memory, beside the ceilings of the same run."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpuload.benchmarks import load
from gpuload.benchmarks.load import CACHE_STATES, CEILINGS, CONTENDERS, MODELS, Contender
from gpuload.benchmarks.report import Report, Row, save
from gpuload.benchmarks.trial import Calls
from gpuload.cli import options, output
from gpuload.errors import printable
from gpuload.runtime.devices import resolve_device

_UNMEASURED = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="PATH", help="a checkpoint, local or at a URL (default: generate the three models)"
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


def run(args: argparse.Namespace, contenders: Mapping[str, Contender] = CONTENDERS) -> int:
    """Returns 1 if gpuload failed, or if any two loaders' checksums differ."""
    if args.plot:
        output.require_matplotlib()
    device = resolve_device(args.device)
    report = load.new_report(device)
    calls = Calls(warm=args.warm_calls, cold=not args.no_cold)
    for model, source in _sources(args):
        for trial in load.trials(model, source, contenders, device, args.repeats, calls):
            load.add_trial(report, trial)
            save(report, args.json)
    _print(report)
    if args.plot:
        _plot(report, args.plot)
    return 1 if load.has_failed(report) else 0


def _sources(args: argparse.Namespace) -> Iterable[tuple[str, str]]:
    """Each checkpoint to measure, after its name in the report."""
    if args.source:
        return [(load.model_name(args.source), args.source)]
    return load.generated_sources(args.models, args.gb, args.dir, args.real_shapes)


def _print(report: Report) -> None:
    heading = output.title(report)
    if report["host_to_device_gbps"]:
        heading += f", pinned host-to-device copy {report['host_to_device_gbps']:.1f} GB/s"
    print(heading)
    for row in report["results"]:
        if "error" in row:
            print(printable(f"{row['loader']} failed on {row['model']}: {row['error']}"))
    output.print_table(
        ("Model", "Loader"),
        ("Warm GB/s", "Cold GB/s", "First s", "Host", "GPU", "Sum"),
        map(_cells, _finished(report)),
        "Medians. GB/s of stored bytes (share of the lower ceiling). Peak MiB beyond the weights.",
    )


def _finished(report: Report) -> list[Row]:
    return [row for row in report["results"] if "error" not in row]


def _cells(row: Row) -> list[str]:
    return [
        row["model"],
        row["loader"],
        _speed(row["warm_gbps"], row["warm_share"]),
        _speed(row["cold_gbps"], row["cold_share"]),
        f"{row['first_seconds']:.2f}",
        _mebibytes(row["extra_host_bytes"]),
        _mebibytes(row["extra_device_bytes"]),
        _checksum_verdict(row),
    ]


def _speed(gbps: float | None, share: float | None) -> str:
    if gbps is None:
        return _UNMEASURED
    if share is None:  # the ceiling's own trial failed
        return f"{gbps:.2f}"
    return f"{gbps:.2f} ({share:.0%})"


def _mebibytes(nbytes: float | None) -> str:
    return _UNMEASURED if nbytes is None else f"{nbytes / 2**20:.0f}"


def _checksum_verdict(row: Row) -> str:
    if row["loader"] in CEILINGS:
        return _UNMEASURED
    return "same" if row["agrees"] else "DIFFERS"


def _plot(report: Report, path: Path) -> None:
    """A bar for each row of the table, warm on the left and cold on the right."""
    from matplotlib.figure import Figure

    rows = _finished(report)
    labels = [_plot_label(row) for row in rows]
    colors = [_color(row["loader"]) for row in rows]
    figure = Figure(figsize=(8, 1.5 + 0.35 * len(rows)), layout="constrained")
    for axes, state in zip(figure.subplots(1, 2, sharey=True), CACHE_STATES, strict=True):
        speeds = [row[f"{state}_gbps"] or 0 for row in rows]
        bars = axes.barh(labels, speeds, color=colors)
        axes.bar_label(bars, fmt=" %.2f")
        axes.set_xlabel(f"GB/s of stored bytes, {state}")
        axes.set_ylim(len(rows) - 0.5, -0.5)  # the first row on top
        axes.margins(x=0.2)
    output.save_figure(figure, report, path)


def _plot_label(row: Row) -> str:
    label = printable(f"{row['model']}: {row['loader']}")
    return label.replace("$", r"\$")  # matplotlib reads what lies between two as a formula


def _color(loader: str) -> str:
    if loader in CEILINGS:
        return "silver"
    return "tab:blue" if loader in CONTENDERS else "tab:orange"
