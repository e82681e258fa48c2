"""What the names of files say: their format, their variant, and which of them belong together."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuload.errors import file_error, listing

MAX_FILES = 20_000
MOST_MISSING_LISTED = 1000
JOIN_PARTS = "these parts are one file cut in pieces; join them first: cat NAME.gguf.part* > NAME.gguf"

# As in model-00001-of-00002.safetensors. A variant may follow, or the " (1)" that a browser adds.
_NUMBERING = re.compile(
    r"""
    ([-_.]|(?<![^/]))  # a separator, or the start of the name
    (?P<number>\d{1,6}) [-_]?of[-_]? (?P<total>\d{1,6})
    (?=([-_.\ ][^/]*)?$)  # in the file's own name, not in its folder's
    """,
    re.IGNORECASE | re.VERBOSE,
)
_EXTENSIONS = re.compile(r"\.(safetensors|index|json|gguf)(?=\.|$)", re.IGNORECASE)
# As in model.safetensors.index.json, with a variant in any place.
_INDEX = re.compile(r"\.safetensors\b.*\.index\b.*\.json$|\.index\b.*\.safetensors\.json$")
_CAT_PART = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)$", re.IGNORECASE)
# As in shard-00003-model-00001-of-00002.safetensors, which torch.distributed.checkpoint writes on the third rank.
_RANK_PREFIX = re.compile(r"(?<![^/])shard-\d+-(?=model-\d+-of-\d+\.safetensors$)", re.IGNORECASE)


class Candidate(NamedTuple):
    """Files that belong together: an index, a numbered set, one file, or what several ranks saved.

    Llama-Q4_0-00001-of-00003.gguf and its siblings have the kind "gguf", the label "llama-q4_0" and the total 3.
    """

    kind: str  # "index", "safetensors", "ranks" or "gguf"
    label: str  # the name, in lower case, without numbering and extensions
    total: int  # the N of "-of-N", or 0
    names: list[str]

    @property
    def is_in_subfolder(self) -> bool:
        return "/" in self.names[0]


def is_cat_part(name: str) -> bool:
    """Whether this is a piece of a GGUF that was cut at arbitrary bytes, and not a part of a proper split."""
    return bool(_CAT_PART.search(name))


def without_rank(name: str) -> str:
    """The name of one rank's file, less the prefix that says which rank."""
    return _RANK_PREFIX.sub("", name)


def find_candidates(names: Iterable[str]) -> list[Candidate]:
    """Group the names that look like weights. Hidden files are left out."""
    groups = defaultdict(list)
    for name in sorted(names):
        lower = name.lower()
        kind = _kind_of(lower)
        is_hidden = name.startswith(".") or "/." in name
        if kind is None or is_hidden:
            continue
        numbering = _NUMBERING.search(lower)
        total = int(numbering["total"]) if numbering else 0
        groups[kind, label_of(lower), total].append(name)
    return [Candidate(kind, label, total, members) for (kind, label, total), members in groups.items()]


def _kind_of(name: str) -> str | None:
    if _INDEX.search(name):
        return "index"
    if _RANK_PREFIX.search(name):
        return "ranks"
    if name.endswith(".safetensors"):
        return "safetensors"
    if name.endswith(".gguf"):
        return "gguf"
    return None


def label_of(name: str) -> str:
    """A file's name without its numbering and extensions."""
    label = _RANK_PREFIX.sub("shard-", name)
    label = _NUMBERING.sub("", label)
    return _EXTENSIONS.sub("", label)


def names_to_read(where: object, chosen: Candidate) -> list[str]:
    """The names that the chosen files' numbering calls for. `where` names their folder in messages."""
    if chosen.kind == "ranks":
        # A rank writes only the files that it has tensors for, but each file must come from some rank.
        present = sorted({without_rank(name) for name in chosen.names})
        missing = sorted(set(numbered_set(where, present)) - set(present))
        if missing:
            raise file_error(where, f"no rank's {listing(missing)} is here; put the files of every rank in one folder")
        return chosen.names

    whole_set = numbered_set(where, chosen.names)
    if chosen.kind == "gguf" and len(whole_set) > len(chosen.names):
        return chosen.names[:1]  # its header knows better than its name whether parts are missing
    return whole_set


def numbered_set(where: object, present: list[str]) -> list[str]:
    """All the names of the "-of-" set that these are in, present or not. A name with no numbering is a set of one."""
    example = _NUMBERING.search(present[0])
    if example is None:
        if len(present) > 1:
            raise file_error(where, f"{listing(present)} differ only in their spelling; name one")
        return present
    total = int(example["total"])
    if total > MAX_FILES:
        raise file_error(where, f"{present[0]} claims {total} files, over the limit of {MAX_FILES}; correct its name")

    by_number = {}
    for name in present:
        if numbering := _NUMBERING.search(name):
            by_number[int(numbering["number"])] = name
    if len(by_number) < len(present) or max(by_number) > total:
        raise file_error(where, f"{listing(present)} are not one set of {total} files; keep each set in its own folder")

    if 0 not in by_number:
        numbers = range(1, total + 1)
    elif total in by_number:  # some count from 0, and give the last number in place of the count
        numbers = range(total + 1)
    else:
        numbers = range(total)
    return [by_number.get(number) or _renumber(example, number) for number in numbers]


def _renumber(example: re.Match[str], number: int) -> str:
    """The example's name, with another number in the place of its own."""
    start, stop = example.span("number")
    digits = str(number).zfill(stop - start)
    return example.string[:start] + digits + example.string[stop:]
