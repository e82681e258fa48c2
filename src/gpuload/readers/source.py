"""Read the headers of a checkpoint's files, and join them into its tensors and its metadata."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuload.errors import file_error, listing
from gpuload.lazy import Lazy, Stored
from gpuload.readers import filenames, gguf, magic, rank_slices, safetensors
from gpuload.readers.choose import require_variant
from gpuload.readers.header import REDOWNLOAD, Header
from gpuload.readers.locate import CheckpointFiles, Location, PathLike, find_files, require_files
from gpuload.readers.sidecars import Sidecars
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.collector import pause_collector
from gpuload.storage.store import Blob
from gpuload.storage.waiting import map_files

_PARSERS = {"gguf": gguf.read_header, "safetensors": safetensors.read_header}


class Origin(NamedTuple):
    """Where a checkpoint came from, and what its files say besides their tensors.

    For a folder of shards, `blob` is the index, `metadata` is the first shard's `__metadata__`, and
    `sidecars.get("config.json")` is the configuration beside them.
    """

    kind: str  # "gguf" or "safetensors"
    blob: Blob  # the file that stands for it in messages
    metadata: Mapping[str, Any]
    sidecars: Sidecars


class Contents(NamedTuple):
    """A checkpoint as its files have it, before any tensor is renamed, stacked or paired with its scales."""

    origin: Origin
    tensors: dict[str, Stored]  # the tensors that one file holds whole
    sliced: Mapping[str, Lazy] = {}  # the tensors of which several ranks each saved a slice


@pause_collector()
def read_contents(
    source: Location | PathLike | Sequence[PathLike], variant: str | None = None, access: Access = DEFAULT_ACCESS
) -> Contents:
    """Find a checkpoint's files, and read their headers. A `Location` already has its variant and its access."""
    files = find_files(source, variant, access)
    headers = _read_headers(files.blobs)
    if files.index_file is not None:
        _check_index(files.index_file, files.weight_map, headers)
    if any(header.kind != headers[0].kind for header in headers):
        raise file_error(listing(files.blobs), "these mix safetensors and GGUF; load them separately")
    contents = _join_ggufs(headers) if headers[0].kind == "gguf" else _join_safetensors(files, headers)
    require_variant(contents.origin.blob, files.variant)
    return contents


def _read_headers(blobs: Sequence[Blob]) -> list[Header]:
    return map_files(_read_header, blobs, [blob.store for blob in blobs])


@pause_collector()
def _read_header(blob: Blob) -> Header:
    """Parse a file as its content demands, whatever its name."""
    if filenames.is_cat_part(blob.name):
        raise file_error(blob, filenames.JOIN_PARTS)
    head = blob.read(0, magic.HEAD_BYTES)
    if not head:
        raise file_error(blob, "the file is empty; its download did not finish")
    if not any(head):
        raise file_error(blob, "the file starts with zeros; its download did not finish")
    if cause := magic.explain_impostor(head):
        raise file_error(blob, cause)

    kind = magic.detect_format(head)
    if kind is None and blob.name.lower().endswith(".safetensors"):
        kind = "safetensors"  # its parser can say what the damage is
    if kind is None:
        raise file_error(blob, "it has neither GGUF's magic nor a safetensors header; it is damaged, or another format")
    return _PARSERS[kind](blob, head)


def _merge_tensors(headers: Sequence[Header], weight_map: Mapping[str, str]) -> dict[str, Stored]:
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


# safetensors


def _check_index(index: Blob, weight_map: Mapping[str, str], headers: list[Header]) -> None:
    tensors_by_shard = {header.blob.name: header.tensors for header in headers}
    for tensor, shard in weight_map.items():
        if tensor not in tensors_by_shard[shard]:
            raise file_error(index, f"the index puts it in {shard}, which lacks it; download both again", tensor)


def _join_safetensors(files: CheckpointFiles, headers: list[Header]) -> Contents:
    blob = files.index_file or headers[0].blob
    origin = Origin("safetensors", blob, headers[0].metadata, Sidecars(blob.folder))
    if any(map(rank_slices.is_of_a_rank, headers)):
        slices = rank_slices.slices_of(headers)
        if files.are_named:
            rank_slices.warn_of_omitted_ranks(headers, slices)
        if rank_slices.needs_joining(slices):
            return Contents(origin, *rank_slices.assemble(slices, complete=not files.are_named))
    return Contents(origin, _merge_tensors(headers, files.weight_map))


# GGUF. When llama.cpp splits a model, each part's metadata gives its number and the count.


def _join_ggufs(headers: list[Header]) -> Contents:
    """Join a model, whole or in parts, and perhaps the mmproj that holds its towers."""
    mmprojs = [header for header in headers if _is_mmproj(header)]
    given_parts = [header for header in headers if not _is_mmproj(header)]
    if len(mmprojs) > 1:
        raise file_error(listing(header.blob for header in mmprojs), "these are several mmproj files; name one")
    if not given_parts:  # alone, an mmproj is the checkpoint
        given_parts.append(mmprojs.pop())
    parts = _all_parts(given_parts)

    first = parts[0]
    metadata = first.metadata
    for mmproj in mmprojs:
        tower_keys = {key: mmproj.metadata[key] for key in mmproj.metadata if key.startswith("clip.")}
        metadata = ChainMap(tower_keys, metadata)  # type: ignore[arg-type]
    origin = Origin("gguf", first.blob, metadata, Sidecars(first.blob.folder))
    return Contents(origin, _merge_tensors(parts + mmprojs, weight_map={}))


def _is_mmproj(header: Header) -> bool:
    return header.metadata.get("general.architecture") == "clip"


def _all_parts(given: list[Header]) -> list[Header]:
    """All the parts of the GGUF that these belong to, in order. A GGUF that is not split is its only part."""
    first = given[0]
    total = first.metadata.get("split.count", 0)
    if type(total) is not int or not 0 <= total <= filenames.MAX_FILES:
        raise file_error(first.blob, f"split.count is not a number of parts; {REDOWNLOAD}")
    if total <= 1:
        if len(given) > 1:
            files = listing(header.blob for header in given)
            raise file_error(files, "these are not parts of one GGUF; load them separately")
        return given

    parts = _sort_parts(_add_siblings(given, total), total)
    held = sum(len(part.tensors) for part in parts)
    for part in parts:
        claimed = part.metadata.get("split.tensors.count", held)
        if claimed != held:
            raise file_error(part.blob, f"the parts hold {held} tensors, not {claimed}; they are from different sets")
    return parts


def _add_siblings(given: list[Header], total: int) -> list[Header]:
    """Add the parts that were not given. They are looked for beside the first one, by its name."""
    parts = {header.blob.location: header for header in given}
    if len(parts) >= total:
        return list(parts.values())
    first = given[0].blob
    siblings = require_files(first.folder, filenames.numbered_set(first.folder, [first.basename]))
    unread = [sibling for sibling in siblings if sibling.location not in parts]
    return [*parts.values(), *_read_headers(unread)]


def _sort_parts(parts: list[Header], total: int) -> list[Header]:
    """Sort parts by the numbers in their metadata, which count from 0, and not by their names."""
    by_number = {}
    for part in parts:
        number = part.metadata.get("split.no")
        if type(number) is int and part.metadata.get("split.count") == total:
            by_number[number] = part

    remedy = f"keep one whole set together, named NAME-00001-of-{total:05}.gguf and so on"
    missing = [number + 1 for number in range(total) if number not in by_number]
    if missing:
        cause = f"of its {total} parts, {listing(missing, filenames.MOST_MISSING_LISTED)} are missing"
        raise file_error(parts[0].blob, f"{cause}; {remedy}")
    if len(parts) > total:
        raise file_error(parts[0].blob, f"it has too many parts; {remedy}")
    return [by_number[number] for number in range(total)]
