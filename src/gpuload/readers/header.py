"""What both header parsers share: their result, their limits, and their messages."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, fault
from gpuload.lazy import Stored
from gpuload.storage.store import Blob

MAX_TENSORS = 2_000_000
MAX_RANK = 32
REDOWNLOAD = "the file is damaged, so download it again"


class Header(NamedTuple):
    kind: str  # "gguf" or "safetensors"
    blob: Blob
    metadata: Mapping[str, Any]
    tensors: dict[str, Stored]  # in file order


@contextmanager
def collector_paused() -> Iterator[None]:
    """Records by the hundred thousand, none in a cycle, would have Python search its whole heap again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def truncated(blob: Blob, needed: int, tensor: str | None = None) -> CheckpointError:
    missing = f"{needed - blob.size} bytes are missing (it has {blob.size} of {needed})"
    return fault(blob, f"the file is truncated: {missing}; download it again", tensor)


def count_elements(blob: Blob, tensor: str, shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK:
        raise fault(blob, f"it has {len(shape)} dimensions, over the limit of {MAX_RANK}; {REDOWNLOAD}", tensor)
    extent = 1
    for size in shape:
        extent *= size or 1
    # torch computes strides for an empty tensor too.
    if extent >= 1 << 63:
        raise fault(blob, f"its shape {list(shape)} overflows 64 bits; {REDOWNLOAD}", tensor)
    return 0 if 0 in shape else extent
