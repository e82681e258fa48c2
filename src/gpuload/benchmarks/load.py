"""The benchmark of loading: gpuload, the storage's ceiling and other libraries, in turn and in fresh processes.

Each such process is `python -m gpuload.benchmarks.load ARGUMENTS`, and prints its figures as a line of JSON.
"""

import importlib
import importlib.util
import json
import math
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import safetensors.torch
import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks.results import Figures
from gpuload.benchmarks.trial import READ_BYTES, Tensors, Trial, blobs_of, is_cold, is_local, measure
from gpuload.formats import BLOCKS
from gpuload.quant.tensor import QuantTensor
from gpuload.readers.locate import find_matching
from gpuload.readers.sidecars import SIDECARS
from gpuload.storage.remote import Prefix
from gpuload.storage.remote.backend import Body
from gpuload.storage.store import Blob
from gpuload.storage.waiting import map_concurrently
from gpuload.transfer.plan import budget
from gpuload.weights import load

# The ceilings, and downloading first


def _read_files(trial: Trial) -> Tensors:
    """As many threads as a load has read into buffers that they reuse, with O_DIRECT if the file is not cached."""
    per_thread = threading.local()

    def read(file: str, offset: int, flags: int) -> None:
        if not hasattr(per_thread, "buffer"):
            per_thread.buffer = mmap.mmap(-1, READ_BYTES, flags=mmap.MAP_PRIVATE)  # aligned, for O_DIRECT
            with suppress(OSError):  # a kernel without huge pages
                per_thread.buffer.madvise(mmap.MADV_HUGEPAGE)
        descriptor = os.open(file, flags)
        try:
            os.preadv(descriptor, [per_thread.buffer], offset)
        finally:
            os.close(descriptor)

    reads = []
    with ThreadPoolExecutor(budget.read_environment().threads or budget.default_lanes()) as pool:
        for file in trial.files:
            flags = os.O_RDONLY | (os.O_DIRECT if is_cold(file) else 0)
            reads += [pool.submit(read, file, offset, flags) for offset in range(0, os.path.getsize(file), READ_BYTES)]
    for finished in reads:
        finished.result()  # raises what the read did
    return {}


def _request_files(trial: Trial) -> Tensors:
    """Fetch the files in ranges, and drop the bytes as they come."""
    _fetch_whole(trial.blobs, lambda blob, start, body: None)
    return {}


def _download_first(trial: Trial) -> Tensors:
    """Download into the temporary folder, and load from there. Nothing is synced, so the page cache is warm."""
    checkpoint = checkpoints.open(trial.source, names="stored")
    first = checkpoints.origin_of(checkpoint).blob  # the index, if there is one
    sidecars = [first.folder.blob(name) for name in find_matching(first.folder, SIDECARS)]
    by_location = {blob.location: blob for blob in (first, *blobs_of(checkpoint), *sidecars)}
    with tempfile.TemporaryDirectory() as folder:

        def write(blob: Blob, start: int, body: Body) -> None:
            # Other threads write other ranges of this file, so opening it must not truncate it.
            descriptor = os.open(Path(folder, blob.basename), os.O_WRONLY | os.O_CREAT)
            with open(descriptor, "wb") as file:
                file.seek(start)
                file.write(body)

        _fetch_whole(list(by_location.values()), write)
        return load(folder, trial.device, progress=False)


def _fetch_whole(blobs: list[Blob], take: Callable[[Blob, int, Body], None]) -> None:
    """Call `take(blob, start, body)` for every range. Their size and depth are those that a load starts with."""
    tuning = Prefix.tuning

    def fetch_range(request: tuple[Blob, int]) -> None:
        blob, start = request
        assert isinstance(blob.store, Prefix)
        stop = min(start + tuning.window, blob.size)
        take(blob, start, blob.store.get_range(blob, start, stop))

    requests = []
    for blob in blobs:
        requests += [(blob, start) for start in range(0, blob.size, tuning.window)]
    map_concurrently(fetch_range, requests, budget.read_environment().threads or tuning.least_depth)


# The peers. Like gpuload, each ends with tensors that own their memory.


def _safetensors(trial: Trial) -> Tensors:
    tensors = {}
    for file in trial.files:
        tensors.update(safetensors.torch.load_file(file, str(trial.device)))
    if trial.device.type == "cpu":  # there they are views of a mapping that nothing has read yet
        return {name: tensor.clone() for name, tensor in tensors.items()}
    return tensors


def _safetensors_prefetch(trial: Trial) -> Tensors:
    tensors = {}
    for file in trial.files:
        handle: Any = safetensors.safe_open(file, "pt")
        with handle, handle.prefetch(device=str(trial.device)) as views:  # they share their allocations
            tensors.update({name: view.clone() for name, view in views})
    return tensors


def _instanttensor(trial: Trial) -> Tensors:
    from instanttensor import safe_open

    with safe_open(trial.files, "pt", trial.device, copy=True) as handle:
        return dict(handle.tensors())


def _fastsafetensors(trial: Trial) -> Tensors:
    from fastsafetensors import fastsafe_open

    tensors = {}
    for file in trial.files:
        with fastsafe_open([file], device=str(trial.device), nogds=True) as handle:
            tensors.update({name: handle.get_tensor(name).clone() for name in handle.keys()})  # noqa: SIM118
    return tensors


def _runai(trial: Trial) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(trial.files, owned=True)
        return {name: tensor.to(trial.device) for name, tensor in streamer.get_tensors()}


def _gguf(trial: Trial, dequantize: bool) -> Tensors:
    def convert(tensor: gguf.ReaderTensor) -> torch.Tensor:
        format = tensor.tensor_type.name
        if format in BLOCKS and dequantize:
            values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
            return torch.from_numpy(values).bfloat16().to(trial.device)
        data = torch.from_numpy(tensor.data).to(trial.device, copy=True)
        if format in BLOCKS:
            return QuantTensor.from_blocks(data, format, tuple(reversed(tensor.shape.tolist())))
        return data.view(torch.bfloat16) if format == "BF16" else data  # NumPy has no bfloat16

    return {tensor.name: convert(tensor) for file in trial.files for tensor in gguf.GGUFReader(file).tensors}


class Loader(NamedTuple):
    """One row of the benchmark: the call that is timed, and the checkpoints that it can read."""

    load: Callable[[Trial], Tensors]
    kinds: tuple[str, ...] = ("safetensors", "gguf")
    schemes: tuple[str, ...] = ("file",)
    peer: str = ""  # another library's module, which is imported before the clock starts
    needs_cuda: bool = False
    most_bytes: float = math.inf  # a larger checkpoint would take it minutes


def _gpuload(trial: Trial, **options: Any) -> Tensors:
    return load(trial.source, trial.device, progress=False, **options)


_URLS = ("s3", "gs", "az", "http", "https", "hf")
_ANYWHERE = ("file", *_URLS)
_SAFETENSORS = ("safetensors",)
_GGUF = ("gguf",)

# gpuload decodes quantized safetensors and undoes llama.cpp's reordering of rows, and the peers do neither.
# So where this row runs, it is the one that does their work, and the one that their checksums are held against.
AS_STORED = "gpuload, as stored"
CEILINGS = ("plain reads", "bare requests")  # these move the bytes, and make no tensors
LOADERS = {
    "plain reads": Loader(_read_files),
    "bare requests": Loader(_request_files, schemes=_URLS),
    "gpuload": Loader(_gpuload, schemes=_ANYWHERE),
    "gpuload, packed": Loader(partial(_gpuload, dequantize=False), _GGUF, _ANYWHERE),
    "download first": Loader(_download_first, schemes=_URLS),
    AS_STORED: Loader(partial(_gpuload, names="stored"), schemes=_ANYWHERE),
    "safetensors": Loader(_safetensors, _SAFETENSORS, peer="safetensors"),
    "prefetch": Loader(_safetensors_prefetch, _SAFETENSORS, peer="safetensors", needs_cuda=True),
    "InstantTensor": Loader(_instanttensor, _SAFETENSORS, peer="instanttensor", needs_cuda=True),
    "fastsafetensors": Loader(_fastsafetensors, _SAFETENSORS, peer="fastsafetensors"),
    "Run:ai": Loader(_runai, _SAFETENSORS, ("file", "s3", "gs", "az"), peer="runai_model_streamer"),
    "gguf + copy": Loader(partial(_gguf, dequantize=True), _GGUF, peer="gguf", most_bytes=2e9),
    "gguf, packed": Loader(partial(_gguf, dequantize=False), _GGUF, peer="gguf"),
}
PEERS = [name for name, loader in LOADERS.items() if loader.peer]
STAGES = ("first", "warm", "cold")  # the loads of one process, in their order


def missing_for(peer: str, device: torch.device) -> str | None:
    """What a peer needs and does not have here, or None if it can run."""
    loader = LOADERS[peer]
    if loader.needs_cuda and device.type != "cuda":
        return "CUDA"
    if peer == "prefetch" and not hasattr(safetensors.safe_open, "prefetch"):
        return "safetensors 0.9"
    return None if importlib.util.find_spec(loader.peer) else loader.peer


def run_trials(
    source: str, loaders: Iterable[str], device: torch.device, repeats: int, warm_calls: int, cold: bool
) -> Iterator[Figures]:
    """Run each of the loaders that can read the source. They take turns, so that all meet the same noise."""
    checkpoint = checkpoints.open(source, names="stored")
    kind = checkpoints.origin_of(checkpoint).kind
    scheme = "file" if is_local(checkpoint) else source.partition(":")[0].lower()
    for name in list(loaders) * repeats:
        loader = LOADERS[name]
        if kind in loader.kinds and scheme in loader.schemes and checkpoint.stats.nbytes <= loader.most_bytes:
            yield {"loader": name, **measure_in_new_process(name, source, str(device), warm_calls, cold)}


def measure_in_new_process(*arguments: object) -> Figures:
    """The figures of `measure_loader(*arguments)`, or under "error" the last line that the process wrote."""
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        return {"error": last_line or f"exit status {process.returncode}"}
    figures: Figures = json.loads(process.stdout.splitlines()[-1])  # a peer may have printed before it
    return figures


def measure_loader(name: str, source: str, device: str, warm_calls: int, cold: bool) -> Figures:
    loader = LOADERS[name]
    if loader.peer:
        importlib.import_module(loader.peer)
    return measure(loader.load, source, torch.device(device), warm_calls, cold)


def summarize(trials: list[Figures], bus_gbps: float | None) -> list[Figures]:
    """From the trials on one model, a row for each loader: its medians, and its shares of the lower ceiling."""
    by_loader = defaultdict(list)
    for trial in trials:
        by_loader[trial["loader"]].append(trial)
    rows = {name: {"model": own[0]["model"], "loader": name, **_medians(own)} for name, own in by_loader.items()}
    ceiling = next((rows[name] for name in CEILINGS if name in rows), {})

    for name, row in rows.items():
        if "error" in row:
            continue
        for stage in STAGES:
            gbps = row[f"{stage}_gbps"]
            storage_gbps = ceiling.get(f"{stage}_gbps")
            row[f"{stage}_share"] = gbps / min(storage_gbps, bus_gbps or math.inf) if gbps and storage_gbps else None
        reference = AS_STORED if AS_STORED in rows and name in (AS_STORED, *PEERS) else "gpuload"
        # If the reference has failed or has yet to run, a loader's trials are held against each other.
        checksums = {trial.get("checksum") for trial in (*by_loader[reference], *by_loader[name])}
        row["agrees"] = name in CEILINGS or len(checksums - {None}) <= 1
    return list(rows.values())


def _medians(trials: list[Figures]) -> Figures:
    """The median figures and the speeds of one loader on one model, or its first error."""
    for trial in trials:
        if "error" in trial:
            return {"error": trial["error"]}
    row: Figures = {}
    for figure in *(f"{stage}_seconds" for stage in STAGES), "extra_host_bytes", "extra_device_bytes":
        measured = [trial[figure] for trial in trials if trial[figure] is not None]
        row[figure] = statistics.median(measured) if measured else None
    for stage in STAGES:
        seconds = row[f"{stage}_seconds"]
        row[f"{stage}_gbps"] = trials[0]["stored_bytes"] / seconds / 1e9 if seconds else None
    return row


def is_failure(row: Figures) -> bool:
    """Whether a row of `summarize` has a checksum that differs, or an error. A peer's error is only reported."""
    return row["loader"] not in PEERS if "error" in row else not row["agrees"]


if __name__ == "__main__":
    print(json.dumps(measure_loader(*json.loads(sys.argv[1]))))
