"""A benchmark's report: plain values, which `--json` saves as they are."""

import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from gpuload.benchmarks import timing

Report = dict[str, Any]  # the whole of one run
Row = dict[str, Any]  # one result within it


def kernel_report(device: torch.device, backend: str) -> Report:
    """A report on kernels, with no results yet. This measures the ceilings that the results will be held against."""
    return {
        "hardware": hardware(device),
        "device": str(device),
        "backend": backend,
        "versions": versions("torch", "triton", "gguf"),
        "ceilings_gbps": timing.ceilings(device),
        "results": [],
    }


def add_result(report: Report, row: Row) -> None:
    """Add a row to a `kernel_report`. If it was timed, it gains its share of the higher ceiling."""
    if "gbps" in row:
        row["share"] = row["gbps"] / max(report["ceilings_gbps"].values())
    report["results"].append(row)


def save(report: Report, path: Path | None) -> None:
    """Write the report, if there is a path. Callers do so after each result, so a run that is cut short keeps them."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=1) + "\n")


def hardware(device: torch.device) -> str:
    """The GPU's name, or the processor's with the number of threads that torch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.*)", cpuinfo.read_text())):
        processor = match[1]
    return f"{processor}, {torch.get_num_threads()} thread(s)"


def versions(*packages: str) -> dict[str, str | None]:
    """Each package's version, or None if it is not installed."""
    found: dict[str, str | None] = {}
    for package in packages:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found
