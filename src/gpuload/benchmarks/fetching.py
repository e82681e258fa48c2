"""Only tests/storage/remote/test_prefix.py imports this, for a test that test_load.py has too."""

from collections.abc import Callable
from functools import partial

import torch

from gpuload import checkpoint as checkpoints
from gpuload.benchmarks.load import LOADERS
from gpuload.benchmarks.trial import Tensors, Trial, blobs_of


def _bind(name: str, url: str, files: list[str], device: torch.device) -> Callable[[], Tensors]:
    return partial(LOADERS[name].load, Trial(url, blobs_of(checkpoints.open(url, names="stored")), device))


bare_requests = partial(_bind, "bare requests")
download_first = partial(_bind, "download first")
