"""Loaders in turn, each in fresh processes, and the medians of their figures."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpuload.benchmarks import synthetic, timing

Report = dict[str, Any]


class Contender(NamedTuple):
    function: str  # a `trial.Loader`, as MODULE:FUNCTION
    kinds: tuple[str, ...] = ("safetensors", "gguf")
    python_path: str = ""
    reads: tuple[str, ...] = ("file",)  # the schemes of its sources


_URLS = ("s3", "gs", "az", "http", "https", "hf")
CEILINGS = ("plain reads", "bare requests")
CONTENDERS = {
    "plain reads": Contender("gpuload.benchmarks.trial:plain_reads"),
    "bare requests": Contender("gpuload.benchmarks.fetching:bare_requests", reads=_URLS),
    "gpuload": Contender("gpuload.benchmarks.trial:gpuload", reads=("file", *_URLS)),
    "gpuload, packed": Contender("gpuload.benchmarks.trial:gpuload_packed", ("gguf",), reads=("file", *_URLS)),
    "download first": Contender("gpuload.benchmarks.fetching:download_first", reads=_URLS),
}
MODELS = ("dense", "moe", "gguf")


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


def run_trial(contender: Contender, device: torch.device, path: str) -> Report:
    search = os.pathsep.join(filter(None, [contender.python_path, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "gpuload.benchmarks.trial", contender.function, str(device), path]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": search}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def summary(report: Report) -> list[Report]:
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
        ceiling = next(rows[model, name] for name in CEILINGS if (model, name) in rows)
        for state in "warm", "cold":
            seconds = row[f"{state}_seconds"]
            rate = row[f"{state}_gbps"] = seconds and trials[0]["stored_bytes"] / seconds / 1e9
            limits = [ceiling.get(f"{state}_gbps"), report["host_to_device_gbps"]]
            row[f"{state}_share"] = rate / min(filter(None, limits)) if rate and limits[0] else None
        ours = groups.get((model, "gpuload"), trials)[0].get("checksum")
        row["agrees"] = all(trial["checksum"] in (None, ours) for trial in trials)
    return list(rows.values())
