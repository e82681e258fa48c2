"""Loaders in turn, each in fresh processes, and the medians of their figures."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks import synthetic, timing
from gpuload.benchmarks.report import Report, Row, hardware, versions
from gpuload.benchmarks.trial import Calls, is_local
from gpuload.storage.urls import is_url


class Contender(NamedTuple):
    """A loader, and the checkpoints that it can read."""

    function: str  # a `trial.Loader`, as MODULE:FUNCTION
    kinds: tuple[str, ...] = ("safetensors", "gguf")
    schemes: tuple[str, ...] = ("file",)
    python_path: str = ""  # where its process is to look for modules first
    most_bytes: float = math.inf  # a larger checkpoint would take it minutes


_URLS = ("s3", "gs", "az", "http", "https", "hf")
_ANYWHERE = ("file", *_URLS)
CONTENDERS = {
    "plain reads": Contender("gpuload.benchmarks.loaders:plain_reads"),
    "bare requests": Contender("gpuload.benchmarks.fetching:bare_requests", schemes=_URLS),
    "gpuload": Contender("gpuload.benchmarks.loaders:gpuload", schemes=_ANYWHERE),
    "gpuload, packed": Contender("gpuload.benchmarks.loaders:gpuload_packed", kinds=("gguf",), schemes=_ANYWHERE),
    "download first": Contender("gpuload.benchmarks.fetching:download_first", schemes=_URLS),
}
CEILINGS = ("plain reads", "bare requests")  # these move the bytes, and make no tensors
CACHE_STATES = ("warm", "cold")
MODELS = ("dense", "moe", "gguf")


class RealModel(NamedTuple):
    """A published model's sizes. Its number of layers follows the size that is asked for."""

    sizes: synthetic.Model
    layer_bytes: float  # in the files, rounded down


_QWEN3_8B = synthetic.Model(36, 4096, 12288, vocabulary=151936, keys=1024)
_QWEN3_30B_A3B = synthetic.Model(48, 2048, 768, vocabulary=151936, experts=128, queries=4096, keys=512)
_REAL_MODELS = {
    "dense": RealModel(_QWEN3_8B, 0.385e9),
    "moe": RealModel(_QWEN3_30B_A3B, 1.24e9),
    "gguf": RealModel(_QWEN3_30B_A3B, 0.40e9),
}
_REAL_TYPES = {"ffn_down": "Q6_K", "attn_v": "Q6_K", "": "Q4_K"}  # the two types of a Q4_K_M
_REAL_SHARD_BYTES = 4 * 10**9

_MEDIAN_FIGURES = ("first_seconds", "warm_seconds", "cold_seconds", "extra_host_bytes", "extra_device_bytes")


def generate(name: str, gigabytes: float, folder: Path) -> Path:
    """Write one of `MODELS` into the folder, with about that size in bfloat16. "gguf" is the dense one in Q4_K."""
    path = folder / name
    shard_bytes = int(gigabytes * 1e9 / 3.9)  # four shards, even if the model comes out a little large
    if name == "gguf":
        synthetic.write_gguf(_dense_model(gigabytes), path, {"": "Q4_K"})
    elif name == "moe":
        synthetic.write_safetensors(_moe_model(gigabytes), path, shard_bytes)
    else:
        synthetic.write_safetensors(_dense_model(gigabytes), path, shard_bytes)
    return path


def generate_real(name: str, gigabytes: float, folder: Path) -> Path:
    """The same in a published model's shapes, with files of at least that size. "gguf" is the MoE."""
    path = folder / name
    real = _REAL_MODELS[name]
    model = real.sizes._replace(layers=math.ceil(gigabytes * 1e9 / real.layer_bytes))
    if name == "gguf":
        synthetic.write_gguf(model, path, _REAL_TYPES)
    else:
        synthetic.write_safetensors(model, path, _REAL_SHARD_BYTES)
    return path


def _parameters(gigabytes: float) -> float:
    return gigabytes * 1e9 / torch.bfloat16.itemsize


def _dense_model(gigabytes: float) -> synthetic.Model:
    """Few, large tensors. Its size sets the number of layers."""
    hidden = 2048 if gigabytes >= 0.5 else 256
    intermediate = 3 * hidden
    in_a_layer = 4 * hidden * hidden + 3 * hidden * intermediate
    layers = round(_parameters(gigabytes) / in_a_layer) - 1  # the embedding is about as large as one more
    return synthetic.Model(max(layers, 1), hidden, intermediate, vocabulary=12 * hidden)


def _moe_model(gigabytes: float) -> synthetic.Model:
    """Many small tensors. From 2 GB up it has the 48 layers of Qwen3-30B-A3B, and only its experts grow wider."""
    hidden = 256
    experts = 128
    layers = min(max(round(24 * gigabytes), 1), 48)
    matrices = layers * experts * 3
    width = _parameters(gigabytes) / (matrices * hidden)
    intermediate = 8 * max(round(width / 8), 1)
    return synthetic.Model(layers, hidden, intermediate, vocabulary=4096, experts=experts)


def generated_sources(
    names: Iterable[str], gigabytes: float, folder: Path | None, real_shapes: bool
) -> Iterator[tuple[str, str]]:
    """Each model's name and path. One is on the disk at a time, below `folder` or else in the temporary folder."""
    write = generate_real if real_shapes else generate
    for name in names:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield name, str(write(name, gigabytes, Path(scratch)))


def model_name(source: str) -> str:
    """What a report calls the user's own checkpoint."""
    if is_url(source):
        source = source.partition("?")[0]  # a query may be a signature
    return Path(source).name


def new_report(device: torch.device) -> Report:
    """A report on loaders, with no trials yet. This measures the bus."""
    return {
        "hardware": hardware(device),
        "device": str(device),
        "versions": versions("torch", "triton", "safetensors"),
        "host_to_device_gbps": timing.host_to_device_gbps(device),
        "trials": [],
    }


def trials(
    model: str, source: str, contenders: Mapping[str, Contender], device: torch.device, repeats: int, calls: Calls
) -> Iterator[Row]:
    """Run each contender that can read the source. They take turns, so that all meet the same noise."""
    able = _able_to_read(source, contenders)
    for _ in range(repeats):
        for name, contender in able.items():
            yield {"model": model, "loader": name, **run_trial(contender, device, source, calls)}


def _able_to_read(source: str, contenders: Mapping[str, Contender]) -> dict[str, Contender]:
    checkpoint = checkpoints.open(source, names="stored")
    kind = checkpoints.origin_of(checkpoint).kind
    scheme = "file" if is_local(checkpoint) else source.partition(":")[0].lower()
    able = {}
    for name, contender in contenders.items():
        if kind in contender.kinds and scheme in contender.schemes and checkpoint.stats.nbytes <= contender.most_bytes:
            able[name] = contender
    return able


def run_trial(contender: Contender, device: torch.device, source: str, calls: Calls) -> Row:
    """The figures of `trial.trial` from a fresh process, or under "error" the last thing that the process said."""
    folders = [contender.python_path, os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [sys.executable, "-m", "gpuload.benchmarks.trial", contender.function, str(device), source]
    command.append(json.dumps(calls._asdict()))
    process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        return {"error": last_line or f"exit status {process.returncode}"}
    figures: Row = json.loads(process.stdout.splitlines()[-1])  # a peer may have printed before it
    return figures


def add_trial(report: Report, trial: Row) -> None:
    report["trials"].append(trial)
    report["results"] = summary(report)


def summary(report: Report) -> list[Row]:
    """One row for each model and loader, from the report's trials."""
    rows = []
    for model, of_model in _grouped(report["trials"], "model").items():
        rows += _summary_of_model(model, of_model, report["host_to_device_gbps"])
    return rows


def _grouped(trials: list[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial[key]].append(trial)
    return groups


def _summary_of_model(model: str, trials: list[Row], bus_gbps: float | None) -> list[Row]:
    by_loader = _grouped(trials, "loader")
    rows = {loader: {"model": model, "loader": loader, **_medians(own)} for loader, own in by_loader.items()}
    ceiling = next((rows[name] for name in CEILINGS if name in rows), {})
    # The first checksum is gpuload's. If gpuload failed, the others are held against each other.
    checksums = [trial["checksum"] for trial in trials if trial.get("checksum") is not None]
    expected = checksums[0] if checksums else None

    for loader, row in rows.items():
        if "error" in row:
            continue
        for state in CACHE_STATES:
            row[f"{state}_share"] = _share(row[f"{state}_gbps"], ceiling.get(f"{state}_gbps"), bus_gbps)
        row["agrees"] = all(trial["checksum"] in (None, expected) for trial in by_loader[loader])
    return list(rows.values())


def _medians(trials: list[Row]) -> Row:
    """Of one loader on one model: its figures and its speeds, or its first error."""
    for trial in trials:
        if "error" in trial:
            return {"error": trial["error"]}
    row: Row = {}
    for figure in _MEDIAN_FIGURES:
        measured = [trial[figure] for trial in trials if trial[figure] is not None]
        row[figure] = statistics.median(measured) if measured else None
    stored_bytes = trials[0]["stored_bytes"]
    for state in CACHE_STATES:
        seconds = row[f"{state}_seconds"]
        row[f"{state}_gbps"] = stored_bytes / seconds / 1e9 if seconds else None
    return row


def _share(gbps: float | None, storage_gbps: float | None, bus_gbps: float | None) -> float | None:
    """A speed over the lower of two ceilings: the storage's, and on a GPU the bus's."""
    if not gbps or not storage_gbps:
        return None
    if bus_gbps:
        return gbps / min(storage_gbps, bus_gbps)
    return gbps / storage_gbps


def has_failed(report: Report) -> bool:
    """Whether one of `CONTENDERS` raised, or two checksums differ. A peer that raises is only reported."""
    for row in report["results"]:
        if "error" in row:
            if row["loader"] in CONTENDERS:
                return True
        elif not row["agrees"]:
            return True
    return False
