"""The numbers, strings and arrays that a GGUF's header is made of."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, file_error
from gpuload.readers.header import REDOWNLOAD
from gpuload.storage.store import Blob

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


class _LongArray(NamedTuple):
    """An array whose bytes have been read and measured, but not yet decoded."""

    blob: Blob
    item_type: int
    length: int
    data: bytes

    def decoded(self) -> list[Any]:
        return Cursor(self.blob, self.data).items(self.item_type, self.length, depth=1)

    def __repr__(self) -> str:
        return repr(f"<{self.length} items>")


class Metadata(Mapping[str, Any]):
    """A GGUF's keys and values. Long arrays are decoded on first use."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _LongArray):
            value = self._values[key] = value.decoded()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class Cursor:
    """Reads forward, and checks every length against what is left of the file before believing it."""

    def __init__(self, blob: Blob, first_bytes: bytes) -> None:
        self.blob = blob
        self.data = bytearray(first_bytes)  # the file, as far as it has been read
        self.position = 0
        self.context = "the header"  # what is being read, for messages
        self.claimed_items = 0
        self.decoded_items = 0

    def damaged(self, cause: str) -> CheckpointError:
        return file_error(self.blob, f"in {self.context}: {cause}; {REDOWNLOAD}")

    def need(self, nbytes: int) -> None:
        """Make sure that `data` holds this many bytes after the position."""
        end = self.position + nbytes
        if end <= len(self.data):
            return
        if end > self.blob.size:
            raise self._truncated(end)
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"the header is over the limit of {MAX_HEADER_BYTES} bytes")
        held = len(self.data)
        ahead = max(held // 2, _LEAST_READ_AHEAD)  # so that a long header takes few requests
        self.data += self.blob.read(held, min(end + ahead, MAX_HEADER_BYTES) - held)
        if end > len(self.data):
            raise self.damaged("the file ended before its stated size")

    def _truncated(self, end: int) -> CheckpointError:
        missing = end - self.blob.size
        return self.damaged(f"it is truncated, or a length is wrong: at least {missing} bytes are missing")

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
        """A metadata value. `Metadata` decodes it further if it is a long array."""
        if value_type == _ARRAY:
            return self._array(depth=0)
        (value,) = self.items(value_type, 1, depth=0)
        return value

    def items(self, item_type: int, length: int, depth: int) -> list[Any]:
        """Values of one type. `depth` counts the arrays that they lie in."""
        if item_type in _NUMBERS:
            return list(self.unpack(f"<{length}{_NUMBERS[item_type]}"))
        if item_type not in (_STRING, _ARRAY):
            raise self.damaged(f"{item_type} is not a value type")
        self.need(_LENGTH_BYTES * length)  # each has at least a length
        if item_type == _STRING:
            return [self.string() for _ in range(length)]
        return [self._array(depth) for _ in range(length)]

    def _array(self, depth: int) -> list[Any] | _LongArray:
        if depth == MAX_NESTING:
            raise self.damaged(f"arrays are nested over the limit of {MAX_NESTING} deep")
        item_type, length = self.unpack("<IQ")
        if self.position + length > self.blob.size:  # each item takes at least a byte
            raise self._truncated(self.position + length)
        self.claimed_items += length
        if self.claimed_items > MAX_ITEMS:
            raise self.damaged(f"its arrays claim {self.claimed_items} items, over the limit of {MAX_ITEMS}")

        is_flat = depth == 0 and (item_type == _STRING or item_type in _NUMBERS)
        if is_flat and length > _LONG_ARRAY:
            return self._long_array(item_type, length)
        self.decoded_items += length
        if self.decoded_items > MAX_DECODED_ITEMS:
            raise self.damaged(f"its short and nested arrays are over the limit of {MAX_DECODED_ITEMS} items")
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
