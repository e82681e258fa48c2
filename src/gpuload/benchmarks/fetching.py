"""What a load from a URL is compared with: bare ranged requests, and a download followed by a local load."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks.trial import Tensors, blobs_of
from gpuload.readers.locate import matching
from gpuload.readers.sidecars import SIDECARS
from gpuload.storage.remote import Prefix
from gpuload.storage.service import Chunks
from gpuload.storage.store import Blob, concurrently
from gpuload.transfer import settings
from gpuload.weights import load


def _fetch(blobs: list[Blob], take: Callable[[Blob, int, Chunks], None]) -> None:
    """Every byte, in ranges as large and as many at once as a load's are at the most."""
    tuning = Prefix.tuning

    def fetch_range(place: tuple[Blob, int]) -> None:
        blob, start = place
        assert isinstance(blob.store, Prefix)
        stop = min(start + tuning.window, blob.size)
        blob.store.fetch(blob, start, stop, lambda chunks: take(blob, start, chunks), None)

    places = [(blob, start) for blob in blobs for start in range(0, blob.size, tuning.window)]
    concurrently(fetch_range, places, settings.current().threads or tuning.most_lanes)


def bare_requests(url: str, files: list[str], device: torch.device) -> Callable[[], Tensors]:
    """The ceiling. The files were found beforehand, and their bytes are dropped as they come."""
    blobs = blobs_of(checkpoints.open(url, names="stored"))

    def drop(blob: Blob, start: int, chunks: Chunks) -> None:
        for _ in chunks:
            pass

    def fetch_all() -> Tensors:
        _fetch(blobs, drop)
        return {}

    return fetch_all


def download_first(url: str, files: list[str], device: torch.device) -> Callable[[], Tensors]:
    """Into the temporary folder, with no sync, so the load that follows finds the page cache warm."""

    def download_and_load() -> Tensors:
        checkpoint = checkpoints.open(url, names="stored")
        first = checkpoints.origin_of(checkpoint).blob
        sidecars = [first.folder.blob(name) for name in matching(first.folder, SIDECARS)]
        blobs = {blob.location: blob for blob in (first, *blobs_of(checkpoint), *sidecars)}
        with tempfile.TemporaryDirectory() as folder:

            def write(blob: Blob, start: int, chunks: Chunks) -> None:
                with open(os.open(Path(folder, blob.basename), os.O_WRONLY | os.O_CREAT), "wb") as file:
                    file.seek(start)
                    file.writelines(chunks)

            _fetch(list(blobs.values()), write)
            return load(folder, device, progress=False)

    return download_and_load
