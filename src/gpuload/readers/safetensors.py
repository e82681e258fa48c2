"""The safetensors header: a u64 length, a JSON table, then data that the tensors tile exactly."""

import json
from collections import Counter
from typing import Any, NamedTuple

from gpuload.errors import fault
from gpuload.formats import DENSE, Format, unknown_format
from gpuload.lazy import Stored
from gpuload.readers.header import MAX_TENSORS, REDOWNLOAD, Header, count_elements, truncated
from gpuload.readers.sidecars import require_modest
from gpuload.storage.store import Blob

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Kind(NamedTuple):
    """What tensors of one dtype, shape and size share. A giant header has few kinds, so each is checked once."""

    format: Format
    shape: tuple[int, ...]


def read_header(blob: Blob, head: bytes) -> Header:
    length = int.from_bytes(head[:8], "little")
    if length > MAX_HEADER_BYTES:
        cause = f"its header length of {length} bytes is over the limit of {MAX_HEADER_BYTES}"
        raise fault(blob, f"{cause}; it is damaged or not a safetensors file")
    start = 8 + length
    if start > blob.size:
        raise truncated(blob, start)
    table = _parse(blob, blob.read(8, length))
    metadata = table.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise fault(blob, f"__metadata__ is not a map of strings; {REDOWNLOAD}")
    if len(table) > MAX_TENSORS:
        raise fault(blob, f"it lists {len(table)} tensors, over the limit of {MAX_TENSORS}; shard it")
    return Header("safetensors", blob, metadata or {}, _tiled(blob, start, _entries(blob, table)))


def _parse(blob: Blob, text: bytes) -> dict[str, Any]:
    require_modest(blob, text, "its header")
    try:
        table = json.loads(text.decode())
        if isinstance(table, dict) and _may_have_dropped_keys(text, table):
            json.loads(text.decode(), object_pairs_hook=_refuse_duplicates)
    except RecursionError:
        raise fault(blob, f"its JSON header is nested too deeply; {REDOWNLOAD}") from None
    except ValueError as error:
        raise fault(blob, f"its header is not valid UTF-8 JSON ({error}); {REDOWNLOAD}") from None
    if not isinstance(table, dict):
        raise fault(blob, f"its header is not a JSON object; {REDOWNLOAD}")
    return table


def _may_have_dropped_keys(text: bytes, table: dict[str, Any]) -> bool:
    """`json` keeps the last of two equal keys. A colon follows every key, so counting spares most headers a search."""
    inner_keys = sum([len(entry) for entry in table.values() if type(entry) is dict])
    return text.count(b":") != len(table) + inner_keys


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"duplicate key '{repeated}'")


def _entries(blob: Blob, table: dict[str, Any]) -> list[tuple[int, int, str, _Kind]]:
    """Each tensor's begin, end, name and kind. This is the hot loop of opening."""
    kinds: dict[object, _Kind] = {}
    entries = []
    for name, entry in table.items():
        try:
            begin, end = entry["data_offsets"]
            shape = entry["shape"]
            # Types are part of the key, since 1, 1.0 and true are equal in Python.
            key = (entry["dtype"], end - begin, type(begin), type(end), type(shape), *shape, *map(type, shape))
            kind = kinds.get(key)
        except (KeyError, TypeError, ValueError, OverflowError):
            kind = None
        if kind is None or begin < 0:
            kind = kinds[key] = _checked_kind(blob, name, entry)  # this raises for whatever left `key` unset
        entries.append((begin, end, name, kind))
    return entries


def _naturals(value: object) -> bool:
    return type(value) is list and all(type(n) is int and n >= 0 for n in value)


def _checked_kind(blob: Blob, name: str, entry: Any) -> _Kind:
    try:
        dtype, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError):
        raise fault(blob, f"its entry is missing dtype, shape or data_offsets; {REDOWNLOAD}", name) from None
    if type(dtype) is not str:
        raise fault(blob, f"its dtype is not a string; {REDOWNLOAD}", name)
    if not _naturals(shape):
        raise fault(blob, f"its shape {str(shape)[:80]} is not a list of whole numbers; {REDOWNLOAD}", name)
    if not _naturals(offsets) or len(offsets) != 2 or not offsets[0] <= offsets[1] < 1 << 63:
        raise fault(blob, f"its data_offsets {str(offsets)[:80]} are not a begin and an end; {REDOWNLOAD}", name)
    if dtype == "F4":
        if not shape or shape[-1] % 2:
            raise fault(blob, f"torch holds F4 values in pairs, but the rows of shape {shape} are odd", name)
        shape = [*shape[:-1], shape[-1] // 2]
    elements = count_elements(blob, name, shape)
    nbytes = offsets[1] - offsets[0]
    if dtype not in DENSE:
        return _Kind(unknown_format(f"dtype {dtype}", elements, nbytes), tuple(shape))
    needed = elements * DENSE[dtype].block_bytes
    if needed != nbytes:
        cause = f"{dtype} of shape {shape} needs {needed} bytes, but its offsets span {nbytes}"
        raise fault(blob, f"{cause}; {REDOWNLOAD}", name)
    return _Kind(DENSE[dtype], tuple(shape))


def _tiled(blob: Blob, start: int, entries: list[tuple[int, int, str, _Kind]]) -> dict[str, Stored]:
    """The tensors in file order, if they cover the data from `start` to the end with no gap or overlap."""
    entries.sort()
    tensors: dict[str, Stored] = {}
    reached = 0
    for begin, end, name, kind in entries:
        if begin < reached:
            raise fault(blob, f"its data overlaps '{next(reversed(tensors))}'; {REDOWNLOAD}", name)
        if begin > reached:
            raise fault(blob, f"its data follows a gap of {begin - reached} bytes; {REDOWNLOAD}", name)
        tensors[name] = Stored(blob, start + begin, name, kind.format, kind.shape)
        reached = end
    if start + reached > blob.size:
        first_cut = next(name for _, end, name, _ in entries if start + end > blob.size)
        raise truncated(blob, start + reached, first_cut)
    if start + reached < blob.size:
        raise fault(blob, f"{blob.size - start - reached} stray bytes follow the last tensor; {REDOWNLOAD}")
    return tensors
