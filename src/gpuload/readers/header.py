"""What both header parsers share: their result, their limits, and small reads."""

import gc
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, fault
from gpuload.lazy import File, LazyTensor

MAX_TENSORS = 2_000_000
MAX_RANK = 32
QUANTIZATION_SIDECARS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
SIDECARS = ("config.json", "generation_config.json", *QUANTIZATION_SIDECARS)
REDOWNLOAD = "the file is damaged, so download it again"


class Header(NamedTuple):
    file: File
    metadata: Mapping[str, Any]
    tensors: dict[str, LazyTensor]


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


def identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_ino, status.st_mtime_ns


def require_unchanged(file: File, tensor: str) -> None:
    now = identity(os.stat(file.path))
    if now != file.identity:
        change = f"shrank from {file.identity[0]} to {now[0]} bytes" if now[0] < file.identity[0] else "changed"
        raise fault(
            file.path, f"the file {change} after its header was read; open it again once it is complete", tensor
        )


def truncated(file: File, needed: int, tensor: str | None = None) -> CheckpointError:
    size = file.identity[0]
    cause = f"the file is truncated: {needed - size} bytes are missing (it has {size} of {needed}); download it again"
    return fault(file.path, cause, tensor)


def count_elements(file: File, tensor: str, shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK:
        raise fault(file.path, f"it has {len(shape)} dimensions, over the limit of {MAX_RANK}; {REDOWNLOAD}", tensor)
    extent = 1
    for size in shape:
        extent *= size or 1
    # torch computes strides for an empty tensor too.
    if extent >= 1 << 63:
        raise fault(file.path, f"its shape {list(shape)} overflows 64 bits; {REDOWNLOAD}", tensor)
    return 0 if 0 in shape else extent


def peek(tensor: LazyTensor) -> bytes:
    """The bytes of a small stored tensor that describes others."""
    (piece,) = tensor.pieces
    with open(piece.file.path, "rb", buffering=0) as stream:
        data = os.pread(stream.fileno(), piece.nbytes, piece.offset)
    require_unchanged(piece.file, piece.name)
    return data


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise fault(path, f"this is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(content, dict):
        raise fault(path, "this is not a JSON object; mend it or download it again")
    return content


def sidecar(folder: Path, name: str) -> dict[str, Any] | None:
    # A dangling link is an unfinished download, not an absent file.
    return read_json(folder / name) if os.path.lexists(folder / name) else None
