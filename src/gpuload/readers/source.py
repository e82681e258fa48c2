"""From a location to the validated headers of all the files of its checkpoint."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, fault, listing
from gpuload.lazy import Stored
from gpuload.readers import gguf, safetensors, sniff
from gpuload.readers.choose import JOIN_PARTS, choose, is_cat_part, numbered_set, read_index
from gpuload.readers.header import REDOWNLOAD, Header, collector_paused
from gpuload.readers.locate import Location, PathLike, locate
from gpuload.readers.sidecars import Sidecars
from gpuload.storage import local
from gpuload.storage.store import Blob, Store

_PARSERS = {"gguf": gguf.read_header, "safetensors": safetensors.read_header}


class Origin(NamedTuple):
    """Where a checkpoint came from, and what its files say besides their tensors."""

    kind: str  # "gguf" or "safetensors"
    blob: Blob  # the file that stands for it in messages
    metadata: Mapping[str, Any]
    sidecars: Sidecars


class Contents(NamedTuple):
    """A checkpoint as its files have it."""

    origin: Origin
    tensors: dict[str, Stored]


@collector_paused()
def read(source: Location | PathLike | Sequence[PathLike], variant: str | None = None) -> Contents:
    if isinstance(source, str | os.PathLike):
        source = locate(source, variant)
    if not isinstance(source, Location):
        return _read_files(_listed(source))
    if not source.name:
        return _read_folder(source.store, source.variant)
    blob = source.store.blob(source.name)
    if source.name.lower().endswith(".json"):
        return _read_indexed(blob, [])
    return _read_files([blob])


def _listed(paths: Sequence[PathLike]) -> list[Blob]:
    locations = dict.fromkeys(Location(*local.find(path)) for path in paths)
    if not locations:
        raise ValueError("the list of files is empty")
    return [location.store.blob(location.name) for location in locations]


def _read_folder(store: Store, variant: str | None) -> Contents:
    names = store.names()
    chosen = choose(store, names, variant)
    if chosen is None:
        return _read_files([_only_file_by_content(store, names)])
    if chosen.kind == "index":
        return _read_indexed(store.blob(chosen.names[0]), chosen.names[1:])
    if chosen.kind == "gguf":
        return _read_files([store.blob(chosen.names[0])])
    return _read_files(_all_present(store, numbered_set(chosen.names[0], chosen.names)))


def _only_file_by_content(store: Store, names: list[str]) -> Blob:
    found = []
    for name in sorted(names):
        if "/" in name or "." in name:  # other extensions mark unfinished downloads and backups
            continue
        with suppress(FileNotFoundError, CheckpointError):  # a dangling link, or a pipe
            blob = store.blob(name)
            if sniff.kind(blob.read(0, sniff.HEAD_BYTES)):
                found.append(blob)
    if len(found) > 1:
        raise fault(store, f"it holds several checkpoints: {listing(blob.name for blob in found)}; name one")
    if not found:
        raise fault(store, f"it holds no safetensors or GGUF files, only: {listing(sorted(names)) or 'nothing'}")
    return found[0]


def _read_header(blob: Blob) -> Header:
    if is_cat_part(blob.name):
        raise fault(blob, JOIN_PARTS)
    head = blob.read(0, sniff.HEAD_BYTES)
    if cause := sniff.impostor(head):
        raise fault(blob, cause)
    if not any(head):
        raise fault(blob, f"the file {'starts with zeros' if head else 'is empty'}; its download did not finish")
    kind = sniff.kind(head)
    if kind is None and not blob.name.lower().endswith(".safetensors"):
        raise fault(blob, "it has neither GGUF's magic nor a safetensors header; it is damaged, or another format")
    return _PARSERS[kind or "safetensors"](blob, head)  # that parser names the damage


def _all_present(store: Store, names: Sequence[str]) -> list[Blob]:
    blobs, missing = [], []
    for name in names:
        try:
            blobs.append(store.blob(name))
        except (FileNotFoundError, NotADirectoryError):
            missing.append(name)
    if missing:
        count = f"{len(missing)} of its {len(names)} files are missing"
        raise fault(store, f"{count}: {listing(missing, 1000)}; finish the download")
    return blobs


def _read_files(blobs: list[Blob]) -> Contents:
    headers = [_read_header(blob) for blob in blobs]
    if len({header.kind for header in headers}) > 1:
        raise fault(listing(blobs), "these mix safetensors and GGUF; load them separately")
    if headers[0].kind == "gguf":
        headers = _whole_split(headers)
    first = headers[0]
    origin = Origin(first.kind, first.blob, first.metadata, Sidecars(first.blob.folder))
    return Contents(origin, _merged(headers, {}))


def _whole_split(given: list[Header]) -> list[Header]:
    """All the parts of the GGUF that these belong to, in order."""
    blob = given[0].blob
    total = given[0].metadata.get("split.count", 0)
    if type(total) is not int or not 0 <= total < 1 << 16:
        raise fault(blob, f"split.count is not a number of parts; {REDOWNLOAD}")
    if total <= 1:
        if len(given) > 1:
            raise fault(listing(h.blob for h in given), "these are not parts of one GGUF; load them separately")
        return given

    parts = {header.blob.location: header for header in given}
    if len(parts) < total:
        for sibling in _all_present(blob.folder, numbered_set(blob.basename)):
            if sibling.location not in parts:
                parts[sibling.location] = _read_header(sibling)
    by_number = {}
    for header in parts.values():
        number = header.metadata.get("split.no")
        if type(number) is int and header.metadata.get("split.count") == total:
            by_number[number] = header
    missing = [number + 1 for number in range(total) if number not in by_number]
    if missing or len(parts) != total:
        cause = f"of its {total} parts, {listing(missing, 1000)} are missing" if missing else "it has too many parts"
        raise fault(blob, f"{cause}; keep one whole set together, named NAME-00001-of-{total:05}.gguf and so on")

    ordered = [by_number[number] for number in range(total)]
    held = sum(len(header.tensors) for header in ordered)
    for header in ordered:
        claimed = header.metadata.get("split.tensors.count", held)
        if claimed != held:
            raise fault(header.blob, f"the parts hold {held} tensors, not {claimed}; they are from different sets")
    return ordered


def _read_indexed(index: Blob, lone_files: list[str]) -> Contents:
    folder = index.folder
    shards = read_index(index)
    names = sorted(set(shards.values()))
    if rivals := [name for name in lone_files if name not in names]:
        raise fault(folder, f"it is ambiguous: {index.basename} does not name {listing(rivals)}; name either file")
    headers = {blob.name: _read_header(blob) for blob in _all_present(folder, names)}
    for tensor, name in shards.items():
        if tensor not in headers[name].tensors:
            raise fault(index, f"the index puts it in {name}, which lacks it; download both again", tensor)
    origin = Origin("safetensors", index, headers[names[0]].metadata, Sidecars(folder))
    return Contents(origin, _merged(list(headers.values()), shards))


def _merged(headers: Sequence[Header], owners: Mapping[str, str]) -> dict[str, Stored]:
    """`owners` says which blob's copy of a tensor counts."""
    if len(headers) == 1:
        return headers[0].tensors
    tensors: dict[str, Stored] = {}
    for header in headers:
        own_name = header.blob.name
        for name, tensor in header.tensors.items():
            if owners.get(name, own_name) != own_name:
                continue
            if name in tensors:
                cause = f"{tensors[name].blob} holds it too, and no index decides; remove the stale file"
                raise fault(header.blob, cause, name)
            tensors[name] = tensor
    return tensors
