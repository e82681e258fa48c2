"""From the names of files to their headers, each parsed as the file's content demands."""

import resource
from collections.abc import Callable, Iterable, Sequence

from gpuload.errors import file_error, listing
from gpuload.readers import filenames, gguf, safetensors, sniff
from gpuload.readers.header import Header
from gpuload.storage.collector import pause_collector
from gpuload.storage.store import Blob, Store
from gpuload.storage.waiting import REQUESTS_AT_ONCE, Item, Result, concurrently

MOST_MISSING_LISTED = 1000
_MOST_SLEEPS = 3

_PARSERS = {"gguf": gguf.read_header, "safetensors": safetensors.read_header}


def for_each_file(function: Callable[[Item], Result], items: Sequence[Item], stores: Iterable[Store]) -> list[Result]:
    """Each item's result, in order. Threads only slow cached files down, so local ones get them once they wait."""
    results = []
    if all(store.is_local for store in set(stores)):
        sleeps_before = _sleeps()
        for item in items:
            results.append(function(item))
            if _sleeps() - sleeps_before > _MOST_SLEEPS:
                break
    return results + concurrently(function, items[len(results) :], REQUESTS_AT_ONCE)


def _sleeps() -> int:
    """How often this thread has had to wait, as for a disk. A clock would also count the turns of other processes."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def all_present(store: Store, names: Sequence[str]) -> list[Blob]:
    """The files of these names. One error lists all that are missing."""

    def if_present(name: str) -> Blob | None:
        try:
            return store.blob(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    blobs = for_each_file(if_present, names, [store])
    missing = [name for name, blob in zip(names, blobs, strict=True) if blob is None]
    if missing:
        count = f"{len(missing)} of its {len(names)} files are missing"
        raise file_error(store, f"{count}: {listing(missing, MOST_MISSING_LISTED)}; finish the download")
    return [blob for blob in blobs if blob is not None]


def read_headers(blobs: Sequence[Blob]) -> list[Header]:
    return for_each_file(_read_header, blobs, [blob.store for blob in blobs])


@pause_collector()
def _read_header(blob: Blob) -> Header:
    if filenames.is_cat_part(blob.name):
        raise file_error(blob, filenames.JOIN_PARTS)
    head = blob.read(0, sniff.HEAD_BYTES)
    if not head:
        raise file_error(blob, "the file is empty; its download did not finish")
    if not any(head):
        raise file_error(blob, "the file starts with zeros; its download did not finish")
    if cause := sniff.impostor(head):
        raise file_error(blob, cause)

    kind = sniff.kind(head)
    if kind is None and blob.name.lower().endswith(".safetensors"):
        kind = "safetensors"  # its parser can say what the damage is
    if kind is None:
        raise file_error(blob, "it has neither GGUF's magic nor a safetensors header; it is damaged, or another format")
    return _PARSERS[kind](blob, head)
