"""The results of one run of a benchmark, as plain values that `--json` saves."""

import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

Figures = dict[str, Any]  # one row of results: what was measured, and the numbers

_STACK = ("torch", "triton", "safetensors", "gguf", "transformers")
_PEERS = ("fastsafetensors", "runai-model-streamer", "instanttensor", "vllm-gguf-plugin", "diffusers")


class Results:
    """Facts about the machine, and the rows measured so far. Each new row is saved, so a run may be cut short.

    After `Results(cpu, path, backend="torch").add({"type": "Q4_K", "gbps": 2.5})`, the file holds

        {"hardware": "AMD EPYC, 2 thread(s)", "device": "cpu", "versions": {"torch": "2.14.1", ...},
         "backend": "torch", "results": [{"type": "Q4_K", "gbps": 2.5}]}
    """

    def __init__(self, device: torch.device, path: Path | None, **facts: Any) -> None:
        versions = {package: _version_of(package) for package in (*_STACK, *_PEERS)}
        self.facts = {"hardware": _hardware_name(device), "device": str(device), "versions": versions, **facts}
        self.rows: list[Figures] = []
        self._path = path
        self.save()

    def add(self, row: Figures) -> None:
        """Add a row and save. If the run measured the memory's ceilings, a timed row gains its share of the higher."""
        if "gbps" in row and "ceilings_gbps" in self.facts:
            row["share"] = row["gbps"] / max(self.facts["ceilings_gbps"].values())
        self.rows.append(row)
        self.save()

    def save(self) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self.facts | {"results": self.rows}, indent=1) + "\n")


def _hardware_name(device: torch.device) -> str:
    """The GPU's name, or the processor's with the number of threads that torch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.*)", cpuinfo.read_text())):
        processor = match[1]
    return f"{processor}, {torch.get_num_threads()} thread(s)"


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
