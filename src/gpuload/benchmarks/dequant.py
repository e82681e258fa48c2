"""Check and time a decoder, beside the ceilings of the device's memory."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpuload.benchmarks import timing
from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import DECODABLE, Format
from gpuload.quant.backends import choose_backend
from gpuload.quant.decode import decode
from gpuload.runtime.devices import empty

Parts = dict[str, torch.Tensor]
Report = dict[str, Any]

TYPES = [*DECODABLE, *SCALED_CASES]
# Blocks repeat, so that the reference is cheap at any size. A prime period still shows a misplaced tile.
_PERIOD = 4099


class Case(NamedTuple):
    format: Format
    parts: Parts
    reference: torch.Tensor  # float32, [1, rows, cols]

    def moved(self, dtype: torch.dtype) -> int:
        """The bytes that one decode reads and writes."""
        return sum(part.nbytes for part in self.parts.values()) + self.reference.numel() * dtype.itemsize


def working_backend(backend: str, device: torch.device) -> str:
    """What "auto" comes to, once it has been tried."""
    format = DECODABLE["Q4_K"]
    blocks = torch.zeros(format.block_bytes, dtype=torch.uint8, device=device)
    decode(format, {"blocks": blocks}, torch.empty(format.block, dtype=torch.bfloat16, device=device), backend)
    return choose_backend(backend, device)


def make_case(name: str, shape: tuple[int, int], device: torch.device) -> Case:
    if name in SCALED_CASES:
        format, parts, reference = SCALED_CASES[name](*shape, torch.Generator().manual_seed(0))
        return Case(format, {key: part.to(device) for key, part in parts.items()}, reference.to(device).view(1, *shape))
    format = DECODABLE[name]
    count = math.prod(shape) // format.block
    period = random_blocks(name, min(count, _PERIOD))
    packed, reference = (
        torch.from_numpy(array).to(device).repeat(math.ceil(count / _PERIOD), 1)[:count]
        for array in (period, reference_values(name, period))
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
    print(title(report))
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


def title(report: Report) -> str:
    return f"{report['hardware']} ({report['device']}), backend: {report['backend']}"
