"""The GGUF header: magic, version, two counts, typed metadata, a tensor table, then aligned data."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, file_error
from gpuload.formats import GGUF_TYPES, unknown_format
from gpuload.lazy import Stored
from gpuload.readers.header import MAX_RANK, REDOWNLOAD, Header, count_elements, is_shape, truncation_error
from gpuload.storage.store import Blob

MAX_TENSORS = 2_000_000
MAX_KEYS = 1_000_000
MAX_HEADER_BYTES = 256 << 20
MAX_NESTING = 16
MAX_ITEMS = 32_000_000  # in all arrays
MAX_DECODED_ITEMS = 1_000_000  # in the short and the nested ones, which are decoded on opening

# GGUF's value types. Each type of number has its code in `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9

_LENGTH = struct.Struct("<Q")  # comes before a string's bytes
_LENGTH_BYTES = _LENGTH.size
_LONG_ARRAY = 1024  # longer ones are vocabularies, which most callers never look at
_LEAST_READ_AHEAD = 256 << 10
_DEFAULT_ALIGNMENT = 32

# A tensor's offset within the data, name, type and shape. A plain tuple is quickest to make, and sorts by the offset.
_GgufEntry = tuple[int, str, int, tuple[int, ...]]


def read_header(blob: Blob, head: bytes) -> Header:
    """Parse and validate a header. `head` is the file's first bytes."""
    cursor = _Cursor(blob, head)
    _magic, version = cursor.unpack("<II")
    _require_version(blob, version)
    tensor_count, key_count = cursor.unpack("<QQ")
    if tensor_count > MAX_TENSORS:
        raise cursor.error(f"it claims {tensor_count} tensors, over the limit of {MAX_TENSORS}")
    if key_count > MAX_KEYS:
        raise cursor.error(f"it claims {key_count} metadata keys, over the limit of {MAX_KEYS}")

    values = _read_metadata(cursor, key_count)
    alignment = _alignment(blob, values)
    entries = _read_tensor_table(cursor, tensor_count, values)
    padding = -cursor.position % alignment
    return Header("gguf", blob, GgufMetadata(values), _place_tensors(blob, cursor.position + padding, entries))


def _require_version(blob: Blob, version: int) -> None:
    is_byte_swapped = version != 0 and version & 0xFFFF == 0
    if is_byte_swapped:
        raise file_error(blob, "this GGUF is big-endian; get a little-endian one, or run gguf-convert-endian")
    if version not in (2, 3):
        raise file_error(blob, f"GGUF version {version} is not supported, only 2 and 3; convert the model again")


def _read_metadata(cursor: _Cursor, key_count: int) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for number in range(key_count):
        cursor.context = f"metadata key {number}"
        key = cursor.string()
        if not key:
            raise cursor.error("the key is empty")
        if key in values:
            raise cursor.error(f"duplicate key '{key}'")
        cursor.context = f"metadata '{key}'"
        (value_type,) = cursor.unpack("<I")
        values[key] = cursor.value(value_type)
    return values


def _alignment(blob: Blob, values: dict[str, Any]) -> int:
    alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is int and alignment > 0 and alignment.bit_count() == 1:
        return alignment
    raise file_error(blob, f"general.alignment is {alignment!s:.40}, not a power of two; {REDOWNLOAD}")


def _read_tensor_table(cursor: _Cursor, tensor_count: int, values: dict[str, Any]) -> list[_GgufEntry]:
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


def _place_tensors(blob: Blob, data_start: int, entries: list[_GgufEntry]) -> dict[str, Stored]:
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
        raise truncation_error(blob, data_start + reached, first_truncated)
    return tensors


def _room(entries: list[_GgufEntry], number: int, data_bytes: int) -> int:
    """The bytes from one tensor's offset to the next one's, or to the end. They stand in for a size that is unknown."""
    offset, *_ = entries[number]
    if number + 1 == len(entries):
        return max(data_bytes - offset, 0)
    next_offset, *_ = entries[number + 1]
    return next_offset - offset


class _LongArray(NamedTuple):
    """An array whose bytes have been read and measured, but not yet decoded."""

    blob: Blob
    item_type: int
    length: int
    data: bytes

    def decode(self) -> list[Any]:
        return _Cursor(self.blob, self.data).items(self.item_type, self.length, depth=1)

    def __repr__(self) -> str:
        return repr(f"<{self.length} items>")


class GgufMetadata(Mapping[str, Any]):
    """A GGUF's keys and values. Long arrays are decoded on first use."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _LongArray):
            value = self._values[key] = value.decode()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class _Cursor:
    """Reads forward, and checks every length against what is left of the file before believing it."""

    def __init__(self, blob: Blob, first_bytes: bytes) -> None:
        self.blob = blob
        self.data = bytearray(first_bytes)  # the file, as far as it has been read
        self.position = 0
        self.context = "the header"  # what is being read, for messages
        self.claimed_items = 0
        self.decoded_items = 0

    def error(self, cause: str) -> CheckpointError:
        return file_error(self.blob, f"in {self.context}: {cause}; {REDOWNLOAD}")

    def need(self, nbytes: int) -> None:
        """Make sure that `data` holds this many bytes after the position."""
        end = self.position + nbytes
        if end <= len(self.data):
            return
        self._require_in_file(end)
        if end > MAX_HEADER_BYTES:
            raise self.error(f"the header is over the limit of {MAX_HEADER_BYTES} bytes")
        held = len(self.data)
        ahead = max(held // 2, _LEAST_READ_AHEAD)  # so that a long header takes few requests
        self.data += self.blob.read(held, min(end + ahead, MAX_HEADER_BYTES) - held)
        if end > len(self.data):
            raise self.error("the file ended before its stated size")

    def _require_in_file(self, end: int) -> None:
        if end > self.blob.size:
            missing = end - self.blob.size
            raise self.error(f"it is truncated, or a length is wrong: at least {missing} bytes are missing")

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """The next fields, by a layout of `struct`."""
        nbytes = struct.calcsize(layout)
        self.need(nbytes)
        self.position += nbytes
        return struct.unpack_from(layout, self.data, self.position - nbytes)

    def string(self) -> str:
        """Bytes that are not UTF-8 become escapes, so they stay distinct and visible."""
        self.need(_LENGTH_BYTES)
        (length,) = _LENGTH.unpack_from(self.data, self.position)
        self.need(_LENGTH_BYTES + length)
        start = self.position + _LENGTH_BYTES
        self.position = start + length
        return self.data[start : self.position].decode(errors="backslashreplace")

    def value(self, value_type: int) -> Any:
        """A metadata value. `GgufMetadata` decodes it further if it is a long array."""
        if value_type == _ARRAY:
            return self._array(depth=0)
        (value,) = self.items(value_type, 1, depth=0)
        return value

    def items(self, item_type: int, length: int, depth: int) -> list[Any]:
        """Values of one type. `depth` counts the arrays that they lie in."""
        if item_type in _NUMBERS:
            return list(self.unpack(f"<{length}{_NUMBERS[item_type]}"))
        if item_type not in (_STRING, _ARRAY):
            raise self.error(f"{item_type} is not a value type")
        self.need(_LENGTH_BYTES * length)  # each has at least a length
        if item_type == _STRING:
            return [self.string() for _ in range(length)]
        return [self._array(depth) for _ in range(length)]

    def _array(self, depth: int) -> list[Any] | _LongArray:
        if depth == MAX_NESTING:
            raise self.error(f"arrays are nested over the limit of {MAX_NESTING} deep")
        item_type, length = self.unpack("<IQ")
        self._require_in_file(self.position + length)  # each item takes at least a byte
        self.claimed_items += length
        if self.claimed_items > MAX_ITEMS:
            raise self.error(f"its arrays claim {self.claimed_items} items, over the limit of {MAX_ITEMS}")

        is_flat = depth == 0 and (item_type == _STRING or item_type in _NUMBERS)
        if is_flat and length > _LONG_ARRAY:
            return self._long_array(item_type, length)
        self.decoded_items += length
        if self.decoded_items > MAX_DECODED_ITEMS:
            raise self.error(f"its short and nested arrays are over the limit of {MAX_DECODED_ITEMS} items")
        return self.items(item_type, length, depth + 1)

    def _long_array(self, item_type: int, length: int) -> _LongArray:
        start = self.position
        if item_type == _STRING:
            nbytes = self._bytes_of_strings(length)
        else:
            nbytes = length * struct.calcsize(_NUMBERS[item_type])
        self.need(nbytes)
        self.position += nbytes
        return _LongArray(self.blob, item_type, length, bytes(self.data[start : self.position]))

    def _bytes_of_strings(self, count: int) -> int:
        """Hop from each string's length to the next. This is the hot loop of opening a GGUF, so it uses only locals."""
        self.need(_LENGTH_BYTES * count)
        data = self.data
        held = len(data)
        unpack_length = _LENGTH.unpack_from
        length_bytes = _LENGTH_BYTES
        position = self.position
        for _ in range(count):
            if position + length_bytes > held:
                self.need(position + length_bytes - self.position)
                held = len(data)
            position += length_bytes + unpack_length(data, position)[0]
        return position - self.position
