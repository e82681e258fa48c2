"""A GGUF in several parts, as llama.cpp splits it. Each part's metadata gives its number and the count."""

from gpuload.errors import file_error, listing
from gpuload.readers.filenames import MAX_FILES, numbered_set
from gpuload.readers.header import REDOWNLOAD, Header
from gpuload.readers.parsers import MOST_MISSING_LISTED, all_present, read_headers


def all_parts(given: list[Header]) -> list[Header]:
    """All the parts of the GGUF that these belong to, in order. A GGUF that is not split is its only part."""
    first = given[0]
    total = first.metadata.get("split.count", 0)
    if type(total) is not int or not 0 <= total <= MAX_FILES:
        raise file_error(first.blob, f"split.count is not a number of parts; {REDOWNLOAD}")
    if total <= 1:
        if len(given) > 1:
            files = listing(header.blob for header in given)
            raise file_error(files, "these are not parts of one GGUF; load them separately")
        return given

    parts = _in_order(_with_siblings(given, total), total)
    held = sum(len(part.tensors) for part in parts)
    for part in parts:
        claimed = part.metadata.get("split.tensors.count", held)
        if claimed != held:
            raise file_error(part.blob, f"the parts hold {held} tensors, not {claimed}; they are from different sets")
    return parts


def _with_siblings(given: list[Header], total: int) -> list[Header]:
    """If parts are lacking, they are looked for beside the first one, by its name."""
    parts = {header.blob.location: header for header in given}
    if len(parts) >= total:
        return list(parts.values())
    first = given[0].blob
    siblings = all_present(first.folder, numbered_set(first.folder, [first.basename]))
    unread = [sibling for sibling in siblings if sibling.location not in parts]
    return [*parts.values(), *read_headers(unread)]


def _in_order(parts: list[Header], total: int) -> list[Header]:
    """By the numbers in their metadata, which count from 0, and not by their names."""
    by_number = {}
    for part in parts:
        number = part.metadata.get("split.no")
        if type(number) is int and part.metadata.get("split.count") == total:
            by_number[number] = part

    remedy = f"keep one whole set together, named NAME-00001-of-{total:05}.gguf and so on"
    missing = [number + 1 for number in range(total) if number not in by_number]
    if missing:
        cause = f"of its {total} parts, {listing(missing, MOST_MISSING_LISTED)} are missing"
        raise file_error(parts[0].blob, f"{cause}; {remedy}")
    if len(parts) > total:
        raise file_error(parts[0].blob, f"it has too many parts; {remedy}")
    return [by_number[number] for number in range(total)]
