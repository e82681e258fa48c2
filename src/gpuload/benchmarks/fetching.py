"""What a load from a URL is compared with, each as a `trial.Loader`: bare ranged requests, and downloading first."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks.trial import Load, Tensors, blobs_of
from gpuload.readers.locate import matching
from gpuload.readers.sidecars import SIDECARS
from gpuload.storage.messages import Chunks
from gpuload.storage.remote import Prefix
from gpuload.storage.store import Blob
from gpuload.storage.waiting import concurrently
from gpuload.transfer.plan import budget
from gpuload.weights import load


def bare_requests(url: str, files: list[str], device: torch.device) -> Load:
    """The ceiling. The files are found beforehand, and their bytes are dropped as they come."""
    blobs = blobs_of(checkpoints.open(url, names="stored"))

    def drop(blob: Blob, start: int, chunks: Chunks) -> None:
        for _ in chunks:
            pass

    def fetch_all() -> Tensors:
        _fetch_whole(blobs, drop)
        return {}

    return fetch_all


def download_first(url: str, files: list[str], device: torch.device) -> Load:
    """Download into the temporary folder, and load from there. Nothing is synced, so the page cache is warm."""

    def download_and_load() -> Tensors:
        blobs = _with_index_and_sidecars(checkpoints.open(url, names="stored"))
        with tempfile.TemporaryDirectory() as folder:

            def write(blob: Blob, start: int, chunks: Chunks) -> None:
                # Other threads write other ranges of this file, so opening it must not truncate it.
                descriptor = os.open(Path(folder, blob.basename), os.O_WRONLY | os.O_CREAT)
                with open(descriptor, "wb") as file:
                    file.seek(start)
                    file.writelines(chunks)

            _fetch_whole(blobs, write)
            return load(folder, device, progress=False)

    return download_and_load


def _with_index_and_sidecars(checkpoint: checkpoints.Checkpoint) -> list[Blob]:
    """Every file that a local load of the checkpoint reads, each once."""
    first = checkpoints.origin_of(checkpoint).blob  # the index, if there is one
    sidecars = [first.folder.blob(name) for name in matching(first.folder, SIDECARS)]
    by_location = {blob.location: blob for blob in (first, *blobs_of(checkpoint), *sidecars)}
    return list(by_location.values())


def _fetch_whole(blobs: list[Blob], take: Callable[[Blob, int, Chunks], None]) -> None:
    """Call `take(blob, start, chunks)` for every range. They are as large and as many as a load's first."""
    tuning = Prefix.tuning

    def fetch_range(request: tuple[Blob, int]) -> None:
        blob, start = request
        assert isinstance(blob.store, Prefix)
        stop = min(start + tuning.window, blob.size)
        blob.store.fetch(blob, start, stop, lambda chunks: take(blob, start, chunks), None)

    requests = []
    for blob in blobs:
        requests += [(blob, start) for start in range(0, blob.size, tuning.window)]
    concurrently(fetch_range, requests, budget.read_environment().threads or tuning.least_depth)
