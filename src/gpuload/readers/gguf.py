"""The GGUF header: magic, version, two counts, typed metadata, a tensor table, then aligned data."""

import math
from typing import Any

from gpuload.errors import file_error
from gpuload.formats import GGUF_TYPES, unknown_format
from gpuload.lazy import Stored
from gpuload.readers.gguf_values import Cursor, Metadata
from gpuload.readers.header import MAX_RANK, MAX_TENSORS, REDOWNLOAD, Header, count_elements, is_shape, truncated
from gpuload.storage.store import Blob

MAX_KEYS = 1_000_000

_DEFAULT_ALIGNMENT = 32

# A tensor's offset within the data, name, type and shape. A plain tuple is quickest to make, and sorts by the offset.
_Entry = tuple[int, str, int, tuple[int, ...]]


def read_header(blob: Blob, head: bytes) -> Header:
    """Parse and validate a header. `head` is the file's first bytes."""
    cursor = Cursor(blob, head)
    _magic, version = cursor.unpack("<II")
    _require_version(blob, version)
    tensor_count, key_count = cursor.unpack("<QQ")
    if tensor_count > MAX_TENSORS:
        raise cursor.damaged(f"it claims {tensor_count} tensors, over the limit of {MAX_TENSORS}")
    if key_count > MAX_KEYS:
        raise cursor.damaged(f"it claims {key_count} metadata keys, over the limit of {MAX_KEYS}")

    values = _read_metadata(cursor, key_count)
    alignment = _alignment(blob, values)
    entries = _read_tensor_table(cursor, tensor_count, values)
    padding = -cursor.position % alignment
    return Header("gguf", blob, Metadata(values), _tensors(blob, cursor.position + padding, entries))


def _require_version(blob: Blob, version: int) -> None:
    is_byte_swapped = version != 0 and version & 0xFFFF == 0
    if is_byte_swapped:
        raise file_error(blob, "this GGUF is big-endian; get a little-endian one, or run gguf-convert-endian")
    if version not in (2, 3):
        raise file_error(blob, f"GGUF version {version} is not supported, only 2 and 3; convert the model again")


def _read_metadata(cursor: Cursor, key_count: int) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for number in range(key_count):
        cursor.context = f"metadata key {number}"
        key = cursor.string()
        if not key:
            raise cursor.damaged("the key is empty")
        if key in values:
            raise cursor.damaged(f"duplicate key '{key}'")
        cursor.context = f"metadata '{key}'"
        (value_type,) = cursor.unpack("<I")
        values[key] = cursor.value(value_type)
    return values


def _alignment(blob: Blob, values: dict[str, Any]) -> int:
    alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is int and alignment > 0 and alignment.bit_count() == 1:
        return alignment
    raise file_error(blob, f"general.alignment is {alignment!s:.40}, not a power of two; {REDOWNLOAD}")


def _read_tensor_table(cursor: Cursor, tensor_count: int, values: dict[str, Any]) -> list[_Entry]:
    blob = cursor.blob
    entries = []
    for number in range(tensor_count):
        cursor.context = f"entry {number} of the tensor table"
        name = cursor.string()
        (rank,) = cursor.unpack("<I")
        if rank > MAX_RANK:
            raise file_error(blob, f"it has {rank} dimensions, over the limit of {MAX_RANK}; {REDOWNLOAD}", name)
        *innermost_first, tensor_type, offset = cursor.unpack(f"<{rank}QIQ")
        shape = tuple(reversed(innermost_first))

        format = GGUF_TYPES.get(tensor_type)
        row_length = shape[-1] if shape else 1
        if format and row_length % format.block:
            cause = f"the rows of shape {list(shape)} are not whole {format} blocks of {format.block} values"
            raise file_error(blob, f"{cause}; {REDOWNLOAD}", name)
        entries.append((offset, name, tensor_type, _original_shape(blob, name, shape, values)))
    return entries


def _original_shape(blob: Blob, name: str, shape: tuple[int, ...], values: dict[str, Any]) -> tuple[int, ...]:
    """ComfyUI reshapes tensors to suit the blocks, and notes what they were."""
    original = values.get(f"comfy.gguf.orig_shape.{name}")
    if original is None:
        return shape
    if not is_shape(original) or math.prod(original) != math.prod(shape):
        raise file_error(blob, f"its comfy.gguf.orig_shape does not fit its shape {list(shape)}; {REDOWNLOAD}", name)
    return tuple(original)


def _tensors(blob: Blob, data_start: int, entries: list[_Entry]) -> dict[str, Stored]:
    """The tensors in file order, if none overlaps another and the file holds them all."""
    entries.sort()
    data_bytes = blob.size - data_start
    tensors: dict[str, Stored] = {}
    reached = 0  # the end of the previous tensor's data
    previous = ""
    first_truncated = None
    for number, (offset, name, tensor_type, shape) in enumerate(entries):
        if name in tensors:
            raise file_error(blob, f"duplicate tensor name; {REDOWNLOAD}", name)
        elements = count_elements(blob, name, shape)
        format = GGUF_TYPES.get(tensor_type)
        if format is None:
            format = unknown_format(f"GGUF type {tensor_type}", elements, _room(entries, number, data_bytes))
        tensors[name] = Stored(blob, data_start + offset, name, format, shape)
        if not elements:
            continue
        if offset < reached:
            raise file_error(blob, f"its data overlaps '{previous}'; {REDOWNLOAD}", name)
        reached = offset + elements // format.block * format.block_bytes
        previous = name
        if first_truncated is None and reached > data_bytes:
            first_truncated = name
    if first_truncated is not None:
        raise truncated(blob, data_start + reached, first_truncated)
    return tensors


def _room(entries: list[_Entry], number: int, data_bytes: int) -> int:
    """The bytes from one tensor's offset to the next one's, or to the end. They stand in for a size that is unknown."""
    offset, *_ = entries[number]
    if number + 1 == len(entries):
        return max(data_bytes - offset, 0)
    next_offset, *_ = entries[number + 1]
    return next_offset - offset
