"""The safetensors header: a u64 length, a JSON table, then data that the tensors tile exactly."""

import json
from collections import Counter
from typing import Any, BinaryIO

from gpuload.errors import fault
from gpuload.formats import DENSE, unknown_format
from gpuload.lazy import File, LazyTensor, stored
from gpuload.readers.header import MAX_TENSORS, REDOWNLOAD, Header, count_elements, truncated

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_header(stream: BinaryIO, file: File) -> Header:
    size = file.identity[0]
    length = int.from_bytes(stream.read(8), "little")
    if length > MAX_HEADER_BYTES:
        cause = f"its header length of {length} bytes is over the limit of {MAX_HEADER_BYTES}"
        raise fault(file.path, f"{cause}; it is damaged or not a safetensors file")
    if 8 + length > size:
        raise truncated(file, 8 + length)
    table = _parse(file, stream.read(length))
    metadata = table.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise fault(file.path, f"__metadata__ is not a map of strings; {REDOWNLOAD}")
    if len(table) > MAX_TENSORS:
        raise fault(file.path, f"it lists {len(table)} tensors, over the limit of {MAX_TENSORS}; shard it")

    start = 8 + length
    found = {name: _tensor(file, start, name, entry) for name, entry in table.items()}
    tensors, reached, previous = {}, 0, ""
    for (begin, end), name in sorted((entry["data_offsets"], name) for name, entry in table.items()):
        if begin != reached:
            cause = f"overlaps '{previous}'" if begin < reached else f"follows a gap of {begin - reached} bytes"
            raise fault(file.path, f"its data {cause}; {REDOWNLOAD}", name)
        tensors[name], reached, previous = found[name], end, name
    if start + reached > size:
        first_cut = next(name for name in tensors if start + table[name]["data_offsets"][1] > size)
        raise truncated(file, start + reached, first_cut)
    if start + reached < size:
        raise fault(file.path, f"{size - start - reached} stray bytes follow the last tensor; {REDOWNLOAD}")
    return Header(file, metadata or {}, tensors)


def _parse(file: File, text: bytes) -> dict[str, Any]:
    try:
        table = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise fault(file.path, f"its JSON header is nested too deeply; {REDOWNLOAD}") from None
    except ValueError as error:
        raise fault(file.path, f"its header is not valid UTF-8 JSON ({error}); {REDOWNLOAD}") from None
    if not isinstance(table, dict):
        raise fault(file.path, f"its header is not a JSON object; {REDOWNLOAD}")
    return table


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError(f"duplicate key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}'")
    return table


def _naturals(value: object) -> bool:
    if type(value) is not list:
        return False
    for n in value:  # noqa: SIM110  (twice as fast as all() on such short lists)
        if type(n) is not int or n < 0:
            return False
    return True


def _tensor(file: File, start: int, name: str, entry: Any) -> LazyTensor:
    try:
        dtype, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError):
        raise fault(file.path, f"its entry is missing dtype, shape or data_offsets; {REDOWNLOAD}", name) from None
    if type(dtype) is not str:
        raise fault(file.path, f"its dtype is not a string; {REDOWNLOAD}", name)
    if not _naturals(shape):
        raise fault(file.path, f"its shape {str(shape)[:80]} is not a list of whole numbers; {REDOWNLOAD}", name)
    if not _naturals(offsets) or len(offsets) != 2 or not offsets[0] <= offsets[1] < 1 << 63:
        raise fault(file.path, f"its data_offsets {str(offsets)[:80]} are not a begin and an end; {REDOWNLOAD}", name)
    if dtype == "F4":
        if not shape or shape[-1] % 2:
            raise fault(file.path, f"torch holds F4 values in pairs, but the rows of shape {shape} are odd", name)
        shape = [*shape[:-1], shape[-1] // 2]
    elements, nbytes = count_elements(file, name, shape), offsets[1] - offsets[0]
    format = DENSE.get(dtype) or unknown_format(f"dtype {dtype}", elements, nbytes)
    if format.known and elements * format.block_bytes != nbytes:
        cause = f"{dtype} of shape {shape} needs {elements * format.block_bytes} bytes, but its offsets span {nbytes}"
        raise fault(file.path, f"{cause}; {REDOWNLOAD}", name)
    return stored(file, start + offsets[0], name, format, shape)
