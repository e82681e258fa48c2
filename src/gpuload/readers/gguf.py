"""The GGUF header: magic, version, two counts, typed metadata, a tensor table, then aligned data."""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, fault
from gpuload.formats import GGUF_TYPES, unknown_format
from gpuload.lazy import Stored
from gpuload.readers.header import MAX_RANK, MAX_TENSORS, REDOWNLOAD, Header, count_elements, truncated
from gpuload.storage.store import Blob

MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 1_000_000
MAX_NESTING = 16
MAX_ITEMS = 32_000_000  # in all arrays
MAX_DECODED_ITEMS = 1_000_000  # in the short and the nested ones, which are decoded on opening

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # value type: struct code
_STRING, _ARRAY = 8, 9
_LONG_ARRAY = 1024  # longer ones are vocabularies, which most callers never look at
_LEAST_READ = 256 << 10
_LENGTH = struct.Struct("<Q")


class _Deferred(NamedTuple):
    blob: Blob
    kind: int
    length: int
    data: bytes


class Metadata(Mapping[str, Any]):
    """A GGUF's keys and values. Long arrays are decoded on first use."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _Deferred):
            value = self._values[key] = _Cursor(value.blob, value.data).items(value.kind, value.length, 1)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr({k: f"<{v.length} items>" if isinstance(v, _Deferred) else v for k, v in self._values.items()})


class _Cursor:
    """Reads forward, and checks every length against what is left of the file before believing it."""

    def __init__(self, blob: Blob, first_bytes: bytes) -> None:
        self.blob = blob
        self.data = bytearray(first_bytes)
        self.at = 0
        self.reading = "the header"
        self.claimed_items = 0
        self.decoded_items = 0

    def damaged(self, cause: str) -> CheckpointError:
        return fault(self.blob, f"in {self.reading}: {cause}; {REDOWNLOAD}")

    def need(self, nbytes: int) -> None:
        end = self.at + nbytes
        if end <= len(self.data):
            return
        if end <= min(self.blob.size, MAX_HEADER_BYTES):
            ahead = max(len(self.data) // 2, _LEAST_READ)  # so that a long header takes few requests
            self.data += self.blob.read(len(self.data), min(end + ahead, MAX_HEADER_BYTES) - len(self.data))
        elif end <= self.blob.size:
            raise self.damaged(f"the header is over the limit of {MAX_HEADER_BYTES} bytes")
        if end > len(self.data):
            missing = end - self.blob.size
            raise self.damaged(f"it is truncated, or a length is wrong: at least {missing} bytes are missing")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        self.need(struct.calcsize(code) * count)  # before `struct` is shown an absurd count
        return self.fields(f"<{count}{code}")

    def fields(self, layout: str) -> tuple[Any, ...]:
        nbytes = struct.calcsize(layout)
        self.need(nbytes)
        self.at += nbytes
        return struct.unpack_from(layout, self.data, self.at - nbytes)

    def text(self) -> str:
        self.need(8)
        start, (length,) = self.at + 8, _LENGTH.unpack_from(self.data, self.at)
        self.need(8 + length)
        self.at = start + length
        return self.data[start : self.at].decode(errors="backslashreplace")  # bad bytes stay distinct, and visible

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind != _ARRAY:
            return self.items(kind, 1, depth)[0]
        if depth == MAX_NESTING:
            raise self.damaged(f"arrays are nested over the limit of {MAX_NESTING} deep")
        kind, length = self.fields("<IQ")
        self.claimed_items += length
        if self.claimed_items > MAX_ITEMS:
            raise self.damaged(f"its arrays claim {self.claimed_items} items, over the limit of {MAX_ITEMS}")
        if depth or length <= _LONG_ARRAY or kind not in (_STRING, *_NUMBERS):
            self.decoded_items += length
            if self.decoded_items > MAX_DECODED_ITEMS:
                raise self.damaged(f"its short and nested arrays are over the limit of {MAX_DECODED_ITEMS} items")
            return self.items(kind, length, depth + 1)
        start = self.at
        self.skip(kind, length)
        return _Deferred(self.blob, kind, length, bytes(self.data[start : self.at]))

    def items(self, kind: int, length: int, depth: int) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], length))
        if kind not in (_STRING, _ARRAY):
            raise self.damaged(f"{kind} is not a value type")
        self.need(8 * length)
        return [self.text() if kind == _STRING else self.value(kind, depth) for _ in range(length)]

    def skip(self, kind: int, length: int) -> None:
        nbytes = length * struct.calcsize(_NUMBERS.get(kind, "Q"))
        self.need(nbytes)
        if kind in _NUMBERS:
            self.at += nbytes
            return
        at, data, unpack, end = self.at, self.data, _LENGTH.unpack_from, len(self.data)
        for _ in range(length):  # the hot loop of opening a GGUF
            if at + 8 > end:
                self.need(at + 8 - self.at)
                end = len(data)
            at += 8 + unpack(data, at)[0]
        self.need(at - self.at)
        self.at = at


def read_header(blob: Blob, head: bytes) -> Header:
    cursor = _Cursor(blob, head)
    _magic, version = cursor.numbers("I", 2)
    if version and not version & 0xFFFF:
        raise fault(blob, "this GGUF is big-endian; get a little-endian one, or run gguf-convert-endian")
    if version not in (2, 3):
        raise fault(blob, f"GGUF version {version} is not supported, only 2 and 3; convert the model again")
    tensor_count, key_count = cursor.numbers("Q", 2)
    for count, limit, what in (tensor_count, MAX_TENSORS, "tensors"), (key_count, MAX_KEYS, "metadata keys"):
        if count > limit:
            raise cursor.damaged(f"it claims {count} {what}, over the limit of {limit}")

    values: dict[str, Any] = {}
    for number in range(key_count):
        cursor.reading = f"metadata key {number}"
        key = cursor.text()
        if not key or key in values:
            raise cursor.damaged(f"duplicate key '{key}'" if key else "the key is empty")
        cursor.reading = f"metadata '{key}'"
        values[key] = cursor.value(*cursor.numbers("I"))
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise fault(blob, f"general.alignment is {str(alignment)[:40]}, not a power of two; {REDOWNLOAD}")

    rows = []
    for number in range(tensor_count):
        cursor.reading = f"entry {number} of the tensor table"
        name, (rank,) = cursor.text(), cursor.fields("<I")
        if rank > MAX_RANK:
            raise fault(blob, f"it has {rank} dimensions, over the limit of {MAX_RANK}; {REDOWNLOAD}", name)
        *dimensions, kind, offset = cursor.fields(f"<{rank}QIQ")
        shape = tuple(reversed(dimensions))
        format = GGUF_TYPES.get(kind)
        if format and math.prod(shape[-1:]) % format.block:
            cause = f"the rows of shape {list(shape)} are not whole {format} blocks of {format.block} values"
            raise fault(blob, f"{cause}; {REDOWNLOAD}", name)
        rows.append((offset, name, kind, _true_shape(blob, name, shape, values)))
    return Header("gguf", blob, Metadata(values), _tensors(blob, cursor.at + -cursor.at % alignment, sorted(rows)))


def _true_shape(blob: Blob, name: str, shape: tuple[int, ...], values: dict[str, Any]) -> tuple[int, ...]:
    """ComfyUI reshapes tensors to suit the blocks, and notes what they were."""
    true = values.get(f"comfy.gguf.orig_shape.{name}")
    if true is None:
        return shape
    if not (
        type(true) is list and all(type(n) is int and n >= 0 for n in true) and math.prod(true) == math.prod(shape)
    ):
        raise fault(blob, f"its comfy.gguf.orig_shape does not fit its shape {list(shape)}; {REDOWNLOAD}", name)
    return tuple(true)


def _tensors(blob: Blob, start: int, rows: list[tuple[int, str, int, tuple[int, ...]]]) -> dict[str, Stored]:
    size = blob.size
    tensors: dict[str, Stored] = {}
    reached, previous, first_cut = 0, "", None
    for index, (offset, name, kind, shape) in enumerate(rows):
        if name in tensors:
            raise fault(blob, f"duplicate tensor name; {REDOWNLOAD}", name)
        elements = count_elements(blob, name, shape)
        format = GGUF_TYPES.get(kind)
        if format is None:
            end = rows[index + 1][0] if index + 1 < len(rows) else size - start
            format = unknown_format(f"GGUF type {kind}", elements, max(end - offset, 0))
        tensors[name] = Stored(blob, start + offset, name, format, shape)
        if not elements:
            continue
        if offset < reached:
            raise fault(blob, f"its data overlaps '{previous}'; {REDOWNLOAD}", name)
        reached, previous = offset + elements // format.block * format.block_bytes, name
        if first_cut is None and start + reached > size:
            first_cut = name
    if first_cut is not None:
        raise truncated(blob, start + reached, first_cut)
    return tensors
