"""From a location to the validated headers of all the files of its checkpoint."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, fault, listing, warn
from gpuload.lazy import LazyTensor, Stored
from gpuload.readers import choose, gguf, ranks, safetensors, sniff
from gpuload.readers.header import REDOWNLOAD, Header, collector_paused
from gpuload.readers.locate import Location, PathLike, locate, locate_files
from gpuload.readers.sidecars import Sidecars
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.store import Blob, CannotListError, Store, concurrently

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
    sliced: Mapping[str, LazyTensor] = {}  # the others, of which several ranks each saved a slice


@collector_paused()
def read(
    source: Location | PathLike | Sequence[PathLike], variant: str | None = None, access: Access = DEFAULT_ACCESS
) -> Contents:
    if isinstance(source, str | os.PathLike):
        source = locate(source, variant, access)
    if not isinstance(source, Location):
        return _read_named(locate_files(source, variant, access))
    if not source.name:
        return _read_folder(source.store, source.variant)
    if not source.name.lower().endswith(".json"):
        return _read_named([source])
    index = source.store.blob(source.name)
    choose.require_variant(index, source.variant)
    return _read_indexed(index, [])


def _read_named(files: list[Location]) -> Contents:
    if not files:
        raise ValueError("the list of files is empty")
    blobs = concurrently(lambda file: file.store.blob(file.name), files, files[0].store.tuning.headers_at_once)
    contents = _read_files(blobs, complete=False)
    choose.require_variant(contents.origin.blob, files[0].variant)
    return contents


def _read_folder(store: Store, variant: str | None) -> Contents:
    names = store.names()
    chosen = choose.choose(store, names, variant)
    if chosen is None:
        blob = _only_file_by_content(store, names)
        choose.require_variant(blob, variant)
        return _read_files([blob])
    if chosen.kind == "index":
        return _read_indexed(store.blob(chosen.names[0]), chosen.names[1:])
    if chosen.kind == "ranks":  # a rank writes only the files that it has tensors for
        parts = sorted({choose.without_rank(name) for name in chosen.names})
        if missing := sorted(set(choose.numbered_set(store, parts)) - set(parts)):
            raise fault(store, f"no rank's {listing(missing)} is here; put the files of every rank in one folder")
        return _read_files(_all_present(store, chosen.names))
    whole_set = choose.numbered_set(store, chosen.names)
    if chosen.kind == "gguf" and len(whole_set) > len(chosen.names):  # its header knows best what is missing
        whole_set = chosen.names[:1]
    return _read_files(_all_present(store, whole_set))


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
    if choose.is_cat_part(blob.name):
        raise fault(blob, choose.JOIN_PARTS)
    head = blob.read(0, sniff.HEAD_BYTES)
    if cause := sniff.impostor(head):
        raise fault(blob, cause)
    if not any(head):
        raise fault(blob, f"the file {'starts with zeros' if head else 'is empty'}; its download did not finish")
    kind = sniff.kind(head)
    if kind is None and not blob.name.lower().endswith(".safetensors"):
        raise fault(blob, "it has neither GGUF's magic nor a safetensors header; it is damaged, or another format")
    return _PARSERS[kind or "safetensors"](blob, head)  # that parser names the damage


def _read_headers(blobs: Sequence[Blob]) -> list[Header]:
    return concurrently(_read_header, blobs, blobs[0].store.tuning.headers_at_once) if blobs else []


def _all_present(store: Store, names: Sequence[str]) -> list[Blob]:
    def if_present(name: str) -> Blob | None:
        try:
            return store.blob(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    found = concurrently(if_present, names, store.tuning.headers_at_once)
    if missing := [name for name, blob in zip(names, found, strict=True) if blob is None]:
        count = f"{len(missing)} of its {len(names)} files are missing"
        raise fault(store, f"{count}: {listing(missing, 1000)}; finish the download")
    return [blob for blob in found if blob]


def _read_files(blobs: list[Blob], complete: bool = True) -> Contents:
    """The files are not taken as `complete` if the user picked them."""
    headers = _read_headers(blobs)
    if len({header.kind for header in headers}) > 1:
        raise fault(listing(blobs), "these mix safetensors and GGUF; load them separately")
    first = headers[0]
    if first.kind == "gguf":
        return _of_gguf(headers)
    origin = Origin("safetensors", first.blob, first.metadata, Sidecars(first.blob.folder))
    return _of_safetensors(origin, headers, {}, complete)


def _of_safetensors(origin: Origin, headers: list[Header], owners: Mapping[str, str], complete: bool) -> Contents:
    if not any(map(ranks.is_of_a_rank, headers)):
        return Contents(origin, _merged(headers, owners))
    boxes = ranks.boxes_of(headers)
    if not complete and _leaves_out_ranks([header.blob for header in headers], boxes):
        cause = "several ranks saved this checkpoint, and without all their files its tensors are only slices"
        warn(f"{origin.blob}: {cause}; name the folder that holds them all")
    if not any(any(box.corner) for group in boxes.values() for box in group):
        return Contents(origin, _merged(headers, owners))
    return Contents(origin, *ranks.assembled(boxes, complete))


def _leaves_out_ranks(blobs: list[Blob], boxes: Mapping[str, list[ranks.Box]]) -> bool:
    if any(all(any(box.corner) for box in group) for group in boxes.values()):
        return True
    named = {blob.basename for blob in blobs}
    parts = {choose.without_rank(name) for name in named} - named
    try:
        beside = set(blobs[0].folder.names()) - named - parts
    except CannotListError:
        return len(parts) == len(named)  # one rank's
    return any(choose.without_rank(name) in parts for name in beside)


def _of_gguf(headers: list[Header]) -> Contents:
    """A model, whole or in parts, and perhaps the mmproj that holds its towers."""
    towers = [header for header in headers if _is_mmproj(header)]
    parts = [header for header in headers if not _is_mmproj(header)]
    if len(towers) > 1:
        raise fault(listing(tower.blob for tower in towers), "these are several mmproj files; name one")
    if not parts:
        parts, towers = towers, []
    parts = _whole_split(parts)

    first = parts[0]
    metadata = first.metadata
    for tower in towers:
        tower_keys = {key: tower.metadata[key] for key in tower.metadata if key.startswith("clip.")}
        metadata = ChainMap(tower_keys, metadata)  # type: ignore[arg-type]
    origin = Origin("gguf", first.blob, metadata, Sidecars(first.blob.folder))
    return Contents(origin, _merged(parts + towers, {}))


def _is_mmproj(header: Header) -> bool:
    return header.metadata.get("general.architecture") == "clip"


def _whole_split(given: list[Header]) -> list[Header]:
    """All the parts of the GGUF that these belong to, in order."""
    blob = given[0].blob
    total = given[0].metadata.get("split.count", 0)
    if type(total) is not int or not 0 <= total <= choose.MAX_FILES:
        raise fault(blob, f"split.count is not a number of parts; {REDOWNLOAD}")
    if total <= 1:
        if len(given) > 1:
            raise fault(listing(h.blob for h in given), "these are not parts of one GGUF; load them separately")
        return given

    parts = {header.blob.location: header for header in given}
    if len(parts) < total:
        siblings = _all_present(blob.folder, choose.numbered_set(blob.folder, [blob.basename]))
        for header in _read_headers([sibling for sibling in siblings if sibling.location not in parts]):
            parts[header.blob.location] = header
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
    shards = choose.read_index(index)
    names = sorted(set(shards.values()))
    if rivals := [name for name in lone_files if name not in names]:
        raise fault(folder, f"it is ambiguous: {index.basename} does not name {listing(rivals)}; name either file")
    headers = {header.blob.name: header for header in _read_headers(_all_present(folder, names))}
    for header in headers.values():
        if header.kind != "safetensors":
            raise fault(index, f"{header.blob.name} is a GGUF, which has no index; name that file")
    for tensor, name in shards.items():
        if tensor not in headers[name].tensors:
            raise fault(index, f"the index puts it in {name}, which lacks it; download both again", tensor)
    origin = Origin("safetensors", index, headers[names[0]].metadata, Sidecars(folder))
    return _of_safetensors(origin, list(headers.values()), shards, complete=True)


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
                cause = f"{tensors[name].blob} holds it too, and no index decides"
                remedy = "keep copies in separate folders, and merge ranks' slices with the program that saved them"
                raise fault(header.blob, f"{cause}; {remedy}", name)
            tensors[name] = tensor
    return tensors
