"""`gpuload bench load`: loading speed and memory, beside the ceilings of the same run."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import rich
import rich.box
import torch
from rich.table import Table
from rich.text import Text

from gpuload import checkpoint as checkpoints
from gpuload.cli import options, synthetic, timing
from gpuload.errors import printable
from gpuload.quant.memory import resolve_device

Report = dict[str, Any]


class Contender(NamedTuple):
    function: str  # a `trial.Loader`, as MODULE:FUNCTION
    kinds: tuple[str, ...] = ("safetensors", "gguf")
    python_path: str = ""


CEILING = "plain reads"
CONTENDERS = {
    CEILING: Contender("gpuload.cli.trial:plain_reads"),
    "gpuload": Contender("gpuload.cli.trial:gpuload"),
    "gpuload, packed": Contender("gpuload.cli.trial:gpuload_packed", ("gguf",)),
}
MODELS = ("dense", "moe", "gguf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", metavar="PATH", help="a checkpoint (default: generate the three models)")
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="which to generate")
    add("--gb", type=options.positive, default=2.0, help="their size in bfloat16 (default: %(default)s)")
    add("--dir", type=Path, help="where to generate them, so which disk to measure (default: the temporary folder)")
    add("--device", help="default: CUDA if there is one, else the CPU")
    add("--repeats", type=int, choices=range(1, 100), metavar="N", default=3, help="processes for each figure")
    add("--json", type=Path, metavar="PATH", help="write the results here as they come")
    add("--plot", type=Path, metavar="PATH", help="draw them here (needs matplotlib)")


def generate(name: str, gigabytes: float, folder: Path) -> Path:
    """A dense model, a MoE (of 48 layers and 18,866 tensors, from 2 GB up), or the dense one as a Q4_K GGUF."""
    elements, hidden = gigabytes * 5e8, 2048 if gigabytes >= 0.5 else 256
    dense = synthetic.Model(max(round(elements / (13 * hidden**2)) - 1, 1), hidden, 3 * hidden, 12 * hidden)
    layers = min(max(round(24 * gigabytes), 1), 48)
    moe = synthetic.Model(layers, 256, max(round(elements / (layers * 128 * 3 * 256 * 8)) * 8, 8), 4096, experts=128)
    path = folder / name
    if name == "gguf":
        synthetic.write_gguf(dense, path, {"": "Q4_K"})
    else:
        synthetic.write_safetensors(moe if name == "moe" else dense, path, shard_bytes=int(gigabytes * 1e9 / 3.9))
    return path


def bus_gbps(device: torch.device) -> float | None:
    """A pinned host-to-device copy."""
    if device.type != "cuda":
        return None
    host = torch.ones(256 << 20, dtype=torch.uint8, pin_memory=True)
    target = host.to(device)
    return timing.measure(lambda: target.copy_(host, non_blocking=True), device).rates(host.nbytes)["gbps"]


def _trial(contender: Contender, device: torch.device, path: str) -> Report:
    search = os.pathsep.join(filter(None, [contender.python_path, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "gpuload.cli.trial", contender.function, str(device), path]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": search}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _checkpoints(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    if args.source:
        yield Path(args.source).name, args.source
    for name in () if args.source else args.models:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            yield name, str(generate(name, args.gb, Path(folder)))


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
        kind = checkpoints.open(path, names="stored")._origin.kind
        for name, contender in [entry for entry in contenders.items() if kind in entry[1].kinds] * args.repeats:
            report["trials"].append({"model": model, "loader": name, **_trial(contender, device, path)})
            report["results"] = _summary(report)
            if args.json:
                args.json.parent.mkdir(parents=True, exist_ok=True)
                args.json.write_text(json.dumps(report, indent=1) + "\n")
    _print(report)
    if args.plot:
        _plot(report, args.plot)
    return int(any(row["loader"] in CONTENDERS if "error" in row else not row["agrees"] for row in report["results"]))


def _summary(report: Report) -> list[Report]:
    groups: dict[tuple[str, str], list[Report]] = {}
    for trial in report["trials"]:
        groups.setdefault((trial["model"], trial["loader"]), []).append(trial)
    rows: dict[tuple[str, str], Report] = {}
    for (model, loader), trials in groups.items():
        row = rows[model, loader] = {"model": model, "loader": loader}
        if errors := [trial["error"] for trial in trials if "error" in trial]:
            row["error"] = errors[0]
            continue
        for key in "first_seconds", "warm_seconds", "cold_seconds", "extra_host_bytes", "extra_device_bytes":
            values = [trial[key] for trial in trials if trial[key] is not None]
            row[key] = statistics.median(values) if values else None
        for state in "warm", "cold":
            seconds = row[f"{state}_seconds"]
            rate = row[f"{state}_gbps"] = seconds and trials[0]["stored_bytes"] / seconds / 1e9
            limits = [rows[model, CEILING].get(f"{state}_gbps"), report["host_to_device_gbps"]]
            row[f"{state}_share"] = rate / min(filter(None, limits)) if rate and limits[0] else None
        ours = groups.get((model, "gpuload"), trials)[0].get("checksum")
        row["agrees"] = all(trial["checksum"] in (None, ours) for trial in trials)
    return list(rows.values())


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
        verdict = "-" if row["loader"] == CEILING else "same" if row["agrees"] else "DIFFERS"
        table.add_row(
            Text(printable(row["model"])), row["loader"], *rates, f"{row['first_seconds']:.2f}", *memory, verdict
        )
    rich.print(table)


def _plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report["results"] if "error" not in row]
    figure = Figure(figsize=(8, 1.5 + 0.35 * len(rows)), layout="constrained")
    labels = [f"{row['model']}: {row['loader']}".replace("$", r"\$") for row in rows]
    colors = ["0.75" if row["loader"] == CEILING else "C0" if row["loader"] in CONTENDERS else "C1" for row in rows]
    for axes, state in zip(figure.subplots(1, 2, sharey=True), ("warm", "cold"), strict=True):
        axes.bar_label(axes.barh(labels, [row[f"{state}_gbps"] or 0 for row in rows], color=colors), fmt=" %.2f")
        axes.set(xlabel=f"GB/s of stored bytes, {state}", ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.2)
    figure.suptitle(f"{report['hardware']} ({report['device']})", fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
