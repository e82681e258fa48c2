"""From a source to the tensors and the metadata of all the files of its checkpoint."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, file_error, listing
from gpuload.lazy import Lazy, Stored
from gpuload.readers import choose, filenames, ranks, sniff, splits
from gpuload.readers.header import Header
from gpuload.readers.index import read_index
from gpuload.readers.locate import Location, PathLike, locate, locate_files
from gpuload.readers.parsers import all_present, for_each_file, read_headers
from gpuload.readers.sidecars import Sidecars
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.collector import pause_collector
from gpuload.storage.store import Blob, CannotListError, Store

_USUAL_NAMES = [
    f"{label}.safetensors{ending}"
    for label in ("model", "diffusion_pytorch_model", "adapter_model")
    for ending in ("", ".index.json")
]


class Origin(NamedTuple):
    """Where a checkpoint came from, and what its files say besides their tensors."""

    kind: str  # "gguf" or "safetensors"
    blob: Blob  # the file that stands for it in messages
    metadata: Mapping[str, Any]
    sidecars: Sidecars


class Contents(NamedTuple):
    """A checkpoint as its files have it."""

    origin: Origin
    tensors: dict[str, Stored]  # those that one file holds whole
    sliced: Mapping[str, Lazy] = {}  # those of which several ranks each saved a slice


@pause_collector()
def read(
    source: Location | PathLike | Sequence[PathLike], variant: str | None = None, access: Access = DEFAULT_ACCESS
) -> Contents:
    """Find a checkpoint's files, and read their headers. A `Location` already has its variant and its access."""
    if isinstance(source, str | os.PathLike):
        source = locate(source, variant, access)
    if not isinstance(source, Location):
        return _read_named_files(locate_files(source, variant, access))
    if not source.name:
        return _read_folder(source.store, source.variant)
    if source.name.lower().endswith(".json"):
        index = source.store.blob(source.name)
        choose.require_variant(index, source.variant)
        return _read_indexed(index, lone_files=[])
    return _read_named_files([source])


def _read_named_files(files: list[Location]) -> Contents:
    if not files:
        raise ValueError("the list of files is empty")
    first = files[0]
    blobs = for_each_file(lambda file: file.store.blob(file.name), files, [file.store for file in files])
    contents = _read_files(blobs, complete=False)
    choose.require_variant(contents.origin.blob, first.variant)
    return contents


def _read_folder(store: Store, variant: str | None) -> Contents:
    names = _names_in(store, variant)
    chosen = choose.choose(store, names, variant, lambda: store)
    if chosen is None:
        blob = _only_file_by_content(store, names)
        choose.require_variant(blob, variant)
        return _read_files([blob], complete=True)
    if chosen.kind == "index":
        index, *lone_files = chosen.names
        return _read_indexed(store.blob(index), lone_files)
    return _read_files(all_present(store, _files_to_read(store, chosen)), complete=True)


def _names_in(store: Store, variant: str | None) -> list[str]:
    """Where a folder cannot be listed, the usual names are tried."""
    try:
        return store.names()
    except CannotListError:
        usual = [name for name in _USUAL_NAMES if variant is None and store.lists(name)]
        if not usual:
            raise
        return usual


def _files_to_read(store: Store, chosen: filenames.Candidate) -> list[str]:
    """The names that the chosen files' numbering calls for."""
    if chosen.kind == "ranks":
        # A rank writes only the files that it has tensors for, but each file must come from some rank.
        present = sorted({filenames.without_rank(name) for name in chosen.names})
        missing = sorted(set(filenames.numbered_set(store, present)) - set(present))
        if missing:
            raise file_error(store, f"no rank's {listing(missing)} is here; put the files of every rank in one folder")
        return chosen.names

    whole_set = filenames.numbered_set(store, chosen.names)
    if chosen.kind == "gguf" and len(whole_set) > len(chosen.names):
        return chosen.names[:1]  # its header knows better than its name whether parts are missing
    return whole_set


def _only_file_by_content(store: Store, names: list[str]) -> Blob:
    """The one checkpoint among the files with no extension, such as Ollama's blobs."""
    found = []
    for name in sorted(names):
        if "/" in name or "." in name:  # other extensions mark unfinished downloads and backups
            continue
        with suppress(FileNotFoundError, CheckpointError):  # a dangling link, or a pipe
            blob = store.blob(name)
            if sniff.kind(blob.read(0, sniff.HEAD_BYTES)):
                found.append(blob)
    if len(found) > 1:
        raise file_error(store, f"it holds several checkpoints: {listing(blob.name for blob in found)}; name one")
    if not found:
        raise file_error(store, f"it holds no safetensors or GGUF files, only: {listing(sorted(names)) or 'nothing'}")
    return found[0]


def _read_files(blobs: list[Blob], complete: bool) -> Contents:
    """`complete` says that these are meant to be the whole checkpoint, and not some files that the user picked."""
    headers = read_headers(blobs)
    first = headers[0]
    if any(header.kind != first.kind for header in headers):
        raise file_error(listing(blobs), "these mix safetensors and GGUF; load them separately")
    if first.kind == "gguf":
        return _gguf_contents(headers)
    origin = Origin("safetensors", first.blob, first.metadata, Sidecars(first.blob.folder))
    return _safetensors_contents(origin, headers, weight_map={}, complete=complete)


def _read_indexed(index: Blob, lone_files: list[str]) -> Contents:
    """`lone_files` lie beside the index, and could be the checkpoint themselves unless it names them."""
    folder = index.folder
    weight_map = read_index(index)
    shards = sorted(set(weight_map.values()))
    rivals = [name for name in lone_files if name not in shards]
    if rivals:
        raise file_error(folder, f"it is ambiguous: {index.basename} does not name {listing(rivals)}; name either file")

    headers = read_headers(all_present(folder, shards))
    for header in headers:
        if header.kind != "safetensors":
            raise file_error(index, f"{header.blob.name} is a GGUF, which has no index; name that file")
    tensors_by_shard = {header.blob.name: header.tensors for header in headers}
    for tensor, shard in weight_map.items():
        if tensor not in tensors_by_shard[shard]:
            raise file_error(index, f"the index puts it in {shard}, which lacks it; download both again", tensor)

    origin = Origin("safetensors", index, headers[0].metadata, Sidecars(folder))
    return _safetensors_contents(origin, headers, weight_map, complete=True)


def _safetensors_contents(
    origin: Origin, headers: list[Header], weight_map: Mapping[str, str], complete: bool
) -> Contents:
    if any(map(ranks.is_of_a_rank, headers)):
        boxes = ranks.boxes_of(headers)
        if not complete:
            ranks.warn_of_omitted_ranks(headers, boxes)
        if ranks.has_slices(boxes):
            assembled = ranks.assembled(boxes, complete)
            return Contents(origin, assembled.whole, assembled.sliced)
    return Contents(origin, _merged(headers, weight_map))


def _gguf_contents(headers: list[Header]) -> Contents:
    """A model, whole or in parts, and perhaps the mmproj that holds its towers."""
    mmprojs = [header for header in headers if _is_mmproj(header)]
    given_parts = [header for header in headers if not _is_mmproj(header)]
    if len(mmprojs) > 1:
        raise file_error(listing(header.blob for header in mmprojs), "these are several mmproj files; name one")
    if not given_parts:  # alone, an mmproj is the checkpoint
        given_parts.append(mmprojs.pop())
    parts = splits.all_parts(given_parts)

    first = parts[0]
    metadata = first.metadata
    for mmproj in mmprojs:
        tower_keys = {key: mmproj.metadata[key] for key in mmproj.metadata if key.startswith("clip.")}
        metadata = ChainMap(tower_keys, metadata)  # type: ignore[arg-type]
    origin = Origin("gguf", first.blob, metadata, Sidecars(first.blob.folder))
    return Contents(origin, _merged(parts + mmprojs, weight_map={}))


def _is_mmproj(header: Header) -> bool:
    return header.metadata.get("general.architecture") == "clip"


def _merged(headers: Sequence[Header], weight_map: Mapping[str, str]) -> dict[str, Stored]:
    """The tensors of all the files. Where `weight_map` names a tensor's shard, only that copy counts."""
    if len(headers) == 1:
        return headers[0].tensors
    tensors: dict[str, Stored] = {}
    for header in headers:
        shard = header.blob.name
        for name, tensor in header.tensors.items():
            if weight_map.get(name, shard) != shard:
                continue
            if name in tensors:
                cause = f"{tensors[name].blob} holds it too, and no index decides"
                remedy = "keep copies in separate folders, and merge ranks' slices with the program that saved them"
                raise file_error(header.blob, f"{cause}; {remedy}", name)
            tensors[name] = tensor
    return tensors
