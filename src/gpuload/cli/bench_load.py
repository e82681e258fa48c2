"""`gpuload bench load`: loading speed and memory, beside the ceilings of the same run."""

import argparse
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import rich
import rich.box
from rich.table import Table
from rich.text import Text

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks import timing
from gpuload.benchmarks.load import (
    CEILINGS,
    CONTENDERS,
    MODELS,
    Contender,
    Report,
    bus_gbps,
    generate,
    run_trial,
    summary,
)
from gpuload.benchmarks.trial import is_local
from gpuload.cli import options
from gpuload.errors import printable
from gpuload.runtime.devices import resolve_device
from gpuload.storage.urls import is_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", nargs="?", metavar="PATH", help="a checkpoint, local or at a URL (default: generate the three models)"
    )
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="which to generate")
    add("--gb", type=options.positive, default=2.0, help="their size in bfloat16 (default: %(default)s)")
    add("--dir", type=Path, help="where to generate them, so which disk to measure (default: the temporary folder)")
    add("--device", help="default: CUDA if there is one, else the CPU")
    add("--repeats", type=int, choices=range(1, 100), metavar="N", default=3, help="processes for each figure")
    add("--json", type=Path, metavar="PATH", help="write the results here as they come")
    add("--plot", type=Path, metavar="PATH", help="draw them here (needs matplotlib)")


def _checkpoints(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    if args.source:
        shown = args.source.partition("?")[0] if is_url(args.source) else args.source  # a query may be a signature
        yield Path(shown).name, args.source
    for name in () if args.source else args.models:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            yield name, str(generate(name, args.gb, Path(folder)))


def _able(contenders: Mapping[str, Contender], path: str) -> list[tuple[str, Contender]]:
    checkpoint = checkpoints.open(path, names="stored")
    kind = checkpoints.origin_of(checkpoint).kind
    scheme = "file" if is_local(checkpoint) else path.partition(":")[0].lower()
    return [(name, each) for name, each in contenders.items() if kind in each.kinds and scheme in each.reads]


def run(args: argparse.Namespace, contenders: Mapping[str, Contender] = CONTENDERS) -> int:
    """Returns 1 if gpuload failed, or if any two loaders' checksums differ."""
    if args.plot:
        import matplotlib  # noqa: F401  (fail now rather than after the measurements)
    device = resolve_device(args.device)
    report: Report = {
        "hardware": timing.hardware(device),
        "device": str(device),
        "versions": timing.versions("torch", "triton", "safetensors"),
        "host_to_device_gbps": bus_gbps(device),
        "trials": [],
    }
    for model, path in _checkpoints(args):
        for name, contender in _able(contenders, path) * args.repeats:
            report["trials"].append({"model": model, "loader": name, **run_trial(contender, device, path)})
            report["results"] = summary(report)
            if args.json:
                args.json.parent.mkdir(parents=True, exist_ok=True)
                args.json.write_text(json.dumps(report, indent=1) + "\n")
    _print(report)
    if args.plot:
        _plot(report, args.plot)
    return int(any(row["loader"] in CONTENDERS if "error" in row else not row["agrees"] for row in report["results"]))


def _print(report: Report) -> None:
    bus = report["host_to_device_gbps"]
    print(
        f"{report['hardware']} ({report['device']})" + (f", pinned host-to-device copy {bus:.1f} GB/s" if bus else "")
    )
    caption = "Medians. GB/s of stored bytes (share of the lower ceiling). Peak MiB beyond the weights."
    headers = "Model", "Loader", "Warm GB/s", "Cold GB/s", "First s", "Host", "GPU", "Sum"
    table = Table(*headers, box=rich.box.SIMPLE_HEAD, caption=caption, collapse_padding=True, pad_edge=False)
    for row in report["results"]:
        if "error" in row:
            print(printable(f"{row['loader']} failed on {row['model']}: {row['error']}"))
            continue
        rates = [
            f"{row[f'{s}_gbps']:.2f} ({row[f'{s}_share']:.0%})" if row[f"{s}_share"] else "-" for s in ("warm", "cold")
        ]
        extras = [row[f"extra_{side}_bytes"] for side in ("host", "device")]
        memory = ["-" if extra is None else f"{extra / 2**20:.0f}" for extra in extras]
        verdict = "-" if row["loader"] in CEILINGS else "same" if row["agrees"] else "DIFFERS"
        table.add_row(
            Text(printable(row["model"])), row["loader"], *rates, f"{row['first_seconds']:.2f}", *memory, verdict
        )
    rich.print(table)


def _plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report["results"] if "error" not in row]
    figure = Figure(figsize=(8, 1.5 + 0.35 * len(rows)), layout="constrained")
    labels = [f"{row['model']}: {row['loader']}".replace("$", r"\$") for row in rows]
    colors = ["0.75" if row["loader"] in CEILINGS else "C0" if row["loader"] in CONTENDERS else "C1" for row in rows]
    for axes, state in zip(figure.subplots(1, 2, sharey=True), ("warm", "cold"), strict=True):
        axes.bar_label(axes.barh(labels, [row[f"{state}_gbps"] or 0 for row in rows], color=colors), fmt=" %.2f")
        axes.set(xlabel=f"GB/s of stored bytes, {state}", ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.2)
    figure.suptitle(f"{report['hardware']} ({report['device']})", fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
