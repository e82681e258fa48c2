"""The safetensors header: a u64 length, a JSON table, then data that the tensors tile exactly."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuload.errors import file_error, printable
from gpuload.formats import DENSE, Format, unknown_format
from gpuload.lazy import Stored
from gpuload.readers.header import MAX_INT64, REDOWNLOAD, Header, count_elements, is_shape, truncation_error
from gpuload.readers.sidecars import require_few_values
from gpuload.storage.store import Blob

MAX_HEADER_BYTES = 100_000_000  # the format's own limit, which leaves room for fewer than 2 million tensors

_LENGTH_BYTES = 8


class _TensorType(NamedTuple):
    """What tensors of one dtype, shape and size share. A giant header has few types, so each is checked once."""

    format: Format
    shape: tuple[int, ...]


# A tensor's begin and end within the data, name and type. A plain tuple is quickest to make, and sorts by the begin.
_SafetensorsEntry = tuple[int, int, str, _TensorType]


def read_header(blob: Blob, head: bytes) -> Header:
    """Parse and validate a header. `head` is the file's first bytes."""
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        cause = f"its header length of {length} bytes is over the limit of {MAX_HEADER_BYTES}"
        raise file_error(blob, f"{cause}; it is damaged or not a safetensors file")
    data_start = _LENGTH_BYTES + length
    if data_start > blob.size:
        raise truncation_error(blob, data_start)

    table = _parse_table(blob, blob.read(_LENGTH_BYTES, length))
    metadata = _parse_metadata(blob, table.pop("__metadata__", None))
    return Header("safetensors", blob, metadata, _place_tensors(blob, data_start, _parse_entries(blob, table)))


def _parse_metadata(blob: Blob, metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or any(type(value) is not str for value in metadata.values()):
        raise file_error(blob, f"__metadata__ is not a map of strings; {REDOWNLOAD}")
    return metadata


def _parse_table(blob: Blob, text: bytes) -> dict[str, Any]:
    require_few_values(blob, text, "its header")
    try:
        table = json.loads(text.decode())
        if isinstance(table, dict) and _may_have_dropped_keys(text, table):
            json.loads(text.decode(), object_pairs_hook=_refuse_duplicates)
    except (ValueError, RecursionError) as error:
        raise file_error(blob, f"its header is not valid UTF-8 JSON ({error}); {REDOWNLOAD}") from None
    if not isinstance(table, dict):
        raise file_error(blob, f"its header is not a JSON object; {REDOWNLOAD}")
    return table


def _may_have_dropped_keys(text: bytes, table: dict[str, Any]) -> bool:
    """`json` keeps the last of two equal keys. A colon follows every key, so counting spares most headers a search."""
    inner_keys = sum([len(entry) for entry in table.values() if type(entry) is dict])
    return text.count(b":") != len(table) + inner_keys


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"duplicate key '{repeated}'")


def _parse_entries(blob: Blob, table: dict[str, Any]) -> list[_SafetensorsEntry]:
    """Parse the table. This is the hot loop of opening, so only the first tensor of each type is checked in full."""
    types: dict[object, _TensorType] = {}
    entries = []
    for name, entry in table.items():
        try:
            begin, end = entry["data_offsets"]
            shape = entry["shape"]
            # Types are part of the key, since 1, 1.0 and true are equal in Python.
            key = (entry["dtype"], end - begin, type(begin), type(end), type(shape), *shape, *map(type, shape))
            tensor_type = types.get(key)
        except (KeyError, TypeError, ValueError, OverflowError):
            tensor_type = None  # the entry is malformed, which the full check will report
        if tensor_type is None or begin < 0:
            tensor_type = _parse_type(blob, name, entry)
            types[key] = tensor_type
        entries.append((begin, end, name, tensor_type))
    return entries


def _parse_type(blob: Blob, name: str, entry: Any) -> _TensorType:
    for key, (is_valid, meaning) in _FIELDS.items():
        if not isinstance(entry, dict) or key not in entry:
            raise file_error(blob, f"its entry is missing {key}; {REDOWNLOAD}", name)
        if not is_valid(entry[key]):
            raise file_error(blob, f"its {key} {entry[key]!s:.80} is not {meaning}; {REDOWNLOAD}", name)
    dtype = entry["dtype"]
    shape = entry["shape"]
    begin, end = entry["data_offsets"]
    nbytes = end - begin
    if dtype == "F4":
        shape = _shape_in_pairs(blob, name, shape)

    elements = count_elements(blob, name, shape)
    if dtype not in DENSE:
        return _TensorType(unknown_format(printable(f"dtype {dtype}"), elements, nbytes), tuple(shape))
    needed = elements * DENSE[dtype].block_bytes
    if needed != nbytes:
        cause = f"{dtype} of shape {shape} needs {needed} bytes, but its offsets span {nbytes}"
        raise file_error(blob, f"{cause}; {REDOWNLOAD}", name)
    return _TensorType(DENSE[dtype], tuple(shape))


def _is_span(offsets: object) -> bool:
    return is_shape(offsets) and len(offsets) == 2 and offsets[0] <= offsets[1] <= MAX_INT64


# Each field of a tensor's entry: its test, and what passes that.
_FIELDS: dict[str, tuple[Callable[[object], bool], str]] = {
    "dtype": (lambda dtype: type(dtype) is str, "a string"),
    "shape": (is_shape, "a list of whole numbers"),
    "data_offsets": (_is_span, "a begin and an end"),
}


def _shape_in_pairs(blob: Blob, name: str, shape: list[int]) -> list[int]:
    """The file counts F4 values, and torch counts the bytes that hold two each."""
    if not shape or shape[-1] % 2:
        raise file_error(blob, f"torch holds F4 values in pairs, but the rows of shape {shape} are odd", name)
    return [*shape[:-1], shape[-1] // 2]


def _place_tensors(blob: Blob, data_start: int, entries: list[_SafetensorsEntry]) -> dict[str, Stored]:
    """The tensors in file order, if they cover the data to its end with no gap or overlap."""
    entries.sort()
    tensors: dict[str, Stored] = {}
    reached = 0  # the end of the previous tensor's data
    for begin, end, name, tensor_type in entries:
        if begin < reached:
            previous = next(reversed(tensors))
            raise file_error(blob, f"its data overlaps '{previous}'; {REDOWNLOAD}", name)
        if begin > reached:
            raise file_error(blob, f"its data follows a gap of {begin - reached} bytes; {REDOWNLOAD}", name)
        tensors[name] = Stored(blob, data_start + begin, name, tensor_type.format, tensor_type.shape)
        reached = end

    data_bytes = blob.size - data_start
    if reached > data_bytes:
        first_truncated = next(name for _, end, name, _ in entries if end > data_bytes)
        raise truncation_error(blob, data_start + reached, first_truncated)
    if reached < data_bytes:
        raise file_error(blob, f"{data_bytes - reached} stray bytes follow the last tensor; {REDOWNLOAD}")
    return tensors
