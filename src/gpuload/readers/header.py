"""What both header parsers share: their result, their limits, and their messages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from gpuload.errors import CheckpointError, file_error
from gpuload.lazy import Stored
from gpuload.storage.store import Blob

MAX_RANK = 32
MAX_INT64 = (1 << 63) - 1
REDOWNLOAD = "the file is damaged, so download it again"


class Header(NamedTuple):
    """What the header of one file says: its metadata, and where each of its tensors lies."""

    kind: str  # "gguf" or "safetensors"
    blob: Blob
    metadata: Mapping[str, Any]
    tensors: dict[str, Stored]  # in file order


def is_shape(value: object) -> TypeGuard[list[int]]:
    """Whether a value from a file is a list of whole numbers. True and 1.0 do not count."""
    return type(value) is list and all(type(size) is int and size >= 0 for size in value)


def truncation_error(blob: Blob, needed: int, tensor: str | None = None) -> CheckpointError:
    """The error for a file that should have `needed` bytes."""
    missing = f"{needed - blob.size} bytes are missing (it has {blob.size} of {needed})"
    return file_error(blob, f"the file is truncated: {missing}; download it again", tensor)


def count_elements(blob: Blob, tensor: str, shape: Sequence[int]) -> int:
    """The product of a shape, if torch can make a tensor of that shape."""
    if len(shape) > MAX_RANK:
        raise file_error(blob, f"it has {len(shape)} dimensions, over the limit of {MAX_RANK}; {REDOWNLOAD}", tensor)
    extent = 1  # sizes of 0 are left out, since torch computes strides for an empty tensor too
    for size in shape:
        extent *= size or 1
    if extent > MAX_INT64:
        raise file_error(blob, f"its shape {list(shape)} overflows 64 bits; {REDOWNLOAD}", tensor)
    return 0 if 0 in shape else extent
