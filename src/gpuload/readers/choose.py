"""Decide, from file names alone, which files of a folder or a Hub repository are the checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

from gpuload.errors import CheckpointError, fault, listing
from gpuload.readers.sidecars import read_json
from gpuload.storage.store import Blob

JOIN_PARTS = "these parts are one file cut in pieces; join them first: cat NAME.gguf.part* > NAME.gguf"

_NUMBERED = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.|$)")
_EXTENSIONS = re.compile(r"\.(safetensors|index|json|gguf)(?=\.|$)")
_INDEX = re.compile(r"\.safetensors\b.*\.index\b.*\.json$|\.index\b.*\.safetensors\.json$")
_NOT_A_MODEL = re.compile(r"(^|[-_./])mmproj|(^|[./])imatrix[^/]*$")
_CAT_PART = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)$", re.IGNORECASE)
_STANDARD_LABELS = ("model", "diffusion_pytorch_model")


class Candidate(NamedTuple):
    """Files that belong together: an index, a numbered set, or one file."""

    kind: str  # "index", "safetensors" or "gguf"
    label: str  # the name, in lower case, without numbering and extensions
    total: int  # the N of "-of-N", or 0
    names: list[str]


def is_cat_part(name: str) -> bool:
    return bool(_CAT_PART.search(name))


def candidates(names: Iterable[str]) -> list[Candidate]:
    groups = defaultdict(list)
    for name in sorted(names):
        lower = name.lower()
        kind = "index" if _INDEX.search(lower) else lower.rpartition(".")[2]
        if kind in ("index", "safetensors", "gguf") and "." in name and "/." not in f"/{name}":
            numbered = _NUMBERED.search(lower)
            label = _EXTENSIONS.sub("", _NUMBERED.sub("", lower))
            groups[kind, label, int(numbered[2]) if numbered else 0].append(name)
    return [Candidate(*key, members) for key, members in groups.items()]


def _models(names: Iterable[str]) -> list[Candidate]:
    found = candidates(names)
    return [c for c in found if c.kind != "gguf" or not _NOT_A_MODEL.search(c.names[0].lower())]


def components(names: Iterable[str]) -> list[str]:
    """The subfolders that hold weights. Meta's `original` is a second copy of the model, not a part of it."""
    return sorted({c.names[0].partition("/")[0] for c in _models(names) if "/" in c.label} - {"original"})


def choose(where: object, names: list[str], variant: str | None) -> Candidate | None:
    """Pick from `names`, which reach one folder down from `where`. None if no name looks like weights."""
    if "model_index.json" in names and components(names):
        raise fault(where, f"this is a pipeline; load one of its components: {listing(components(names), 50)}")
    found = _models(names)
    here = [c for c in found if "/" not in c.label]
    below = [c for c in found if "/" in c.label and c.kind == "gguf"]  # large quantizations get a folder each
    if variant is not None:
        chosen = _with_variant(here, variant) or _with_variant(below, variant)
        if not chosen and (here or below):
            raise fault(where, f"it has no variant '{variant}'; it holds {_listed(here + below)}")
    elif here:
        chosen = [c for c in here if c.kind != "gguf"] or here
        labels = {c.label for c in chosen if c.kind != "gguf"}
        chosen = [c for c in chosen if c.label.rpartition(".")[0] not in labels]  # the plain one is the default
    else:
        chosen = below
    if not chosen:
        _explain_absence(where, names)
        return None
    chosen = _preferred([c for c in chosen if c.kind != "gguf"] or chosen)
    if len(chosen) > 1 and {c.kind for c in chosen} != {"index", "safetensors"}:
        raise ambiguous(where, chosen)
    indexes = [c for c in chosen if c.kind == "index"]
    if len(indexes) > 1:
        raise ambiguous(where, indexes)
    # An index takes along the lone files that it must account for.
    return chosen[0] if not indexes else indexes[0]._replace(names=[n for c in chosen for n in c.names])


def _with_variant(found: list[Candidate], variant: str) -> list[Candidate]:
    word = re.escape(variant.lower())
    for pattern in rf"(^|[./]){word}$", rf"[-_ ]{word}$", rf"(^|[-_./ ]){word}[-./ ]":
        if matches := [c for c in found if re.search(pattern, c.label)]:
            return matches
    return []


def _preferred(found: list[Candidate]) -> list[Candidate]:
    def standard(group: list[Candidate]) -> list[Candidate]:
        return [c for c in group if c.kind != "gguf" and c.label.partition(".")[0] in _STANDARD_LABELS]

    indexes = [c for c in found if c.kind == "index"]
    if not indexes:
        return standard(found) or found
    return (standard(indexes) or indexes) + [c for c in standard(found) if c.kind != "index" and not c.total]


def _listed(found: list[Candidate]) -> str:
    return listing((c.names[0] for c in found), 50)


def ambiguous(where: object, found: list[Candidate]) -> CheckpointError:
    return fault(where, f"it holds several checkpoints: {_listed(found)}; pick one with variant=, or name its file")


def _explain_absence(where: object, names: list[str]) -> None:
    if parts := [name for name in names if is_cat_part(name)]:
        raise fault(where, f"it holds {listing(parts)}: {JOIN_PARTS}")
    if components(names):
        raise fault(
            where, f"it has no weights of its own; load one of its components: {listing(components(names), 50)}"
        )
    if skipped := candidates(name for name in names if "/" not in name):
        raise fault(where, f"it holds no model, only {_listed(skipped)}; to load such a file, name it")
    if pickles := [name for name in names if name.lower().endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl"))]:
        remedy = "download the safetensors or GGUF version, or convert it"
        raise fault(where, f"it holds only pickles ({listing(pickles)}), which gpuload never unpickles; {remedy}")


def numbered_set(name: str, present: Iterable[str] = ()) -> list[str]:
    """All the names of the "-of-" set that `name` is in. Most sets count from 1, some from 0."""
    match = _NUMBERED.search(name)
    if not match:
        return [name]
    width, total, have = len(match[1]), int(match[2]), set(present)
    every = [f"{name[: match.start(1)]}{n:0{width}}{name[match.end(1) :]}" for n in range(total + 1)]
    if every[0] not in have:
        return every[1:]
    return every if every[-1] in have else every[:-1]


def read_index(index: Blob) -> dict[str, str]:
    """Tensor name to shard name."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(type(name) is str for name in shards.values()):
        raise fault(index, "this index has no weight_map from tensor names to files; download it again")
    for name in set(shards.values()):
        either_style = PureWindowsPath(name)
        if either_style.anchor or ".." in either_style.parts or not name.isprintable() or not either_style.name:
            raise fault(index, f"the shard name '{name}' is not a path inside the index's folder; correct the index")
    plain = {name: str(PurePosixPath(name.replace("\\", "/"))) for name in set(shards.values())}
    return {tensor: plain[name] for tensor, name in shards.items()}
