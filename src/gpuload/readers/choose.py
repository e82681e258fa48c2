"""Decide, from file names alone, which files of a folder or a Hub repository are the checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

from gpuload.errors import CheckpointError, fault, listing
from gpuload.readers.sidecars import read_json
from gpuload.storage.store import Blob

MAX_FILES = 20_000
JOIN_PARTS = "these parts are one file cut in pieces; join them first: cat NAME.gguf.part* > NAME.gguf"
# Meta's second copy of a model, and the ranks' files beside the ones that torch consolidated from them.
SECOND_COPIES = frozenset({"original", "sharded"})

_NUMBERED = re.compile(r"[-_](\d{1,6})[-_]of[-_](\d{1,6})(?=\.| \(|$)", re.IGNORECASE)  # a browser adds " (1)"
_EXTENSIONS = re.compile(r"\.(safetensors|index|json|gguf)(?=\.|$)")
_INDEX = re.compile(r"\.safetensors\b.*\.index\b.*\.json$|\.index\b.*\.safetensors\.json$")
_NOT_A_MODEL = re.compile(r"(^|[-_./])mmproj|(^|[./])imatrix[^/]*$|(^|/)(mtp|dflash|eagle3|dspark)-[^/]*$")
_CAT_PART = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)$", re.IGNORECASE)
_RANK_PREFIX = re.compile(r"(?<![^/])shard-\d+-(?=model-\d+-of-\d+\.safetensors$)", re.IGNORECASE)
_OF_A_RANK = re.compile(r"(?<![a-z])(rank|mp|tp)[-_]?\d|consolidated\.\d")
_STANDARD_LABELS = ("model", "diffusion_pytorch_model")


class Candidate(NamedTuple):
    """Files that belong together: an index, a numbered set, one file, or what several ranks saved."""

    kind: str  # "index", "safetensors", "ranks" or "gguf"
    label: str  # the name, in lower case, without numbering and extensions
    total: int  # the N of "-of-N", or 0
    names: list[str]


def is_cat_part(name: str) -> bool:
    return bool(_CAT_PART.search(name))


def without_rank(name: str) -> str:
    """torch.distributed.checkpoint puts "shard-RANK-" before the usual name."""
    return _RANK_PREFIX.sub("", name)


def candidates(names: Iterable[str]) -> list[Candidate]:
    groups = defaultdict(list)
    for name in sorted(names):
        lower = name.lower()
        kind = "index" if _INDEX.search(lower) else lower.rpartition(".")[2]
        is_hidden = "/." in f"/{name}"
        if kind not in ("index", "safetensors", "gguf") or "." not in name or is_hidden:
            continue
        if _RANK_PREFIX.search(lower):
            kind = "ranks"
            lower = _RANK_PREFIX.sub("shard-", lower)
        numbered = _NUMBERED.search(lower)
        label = _EXTENSIONS.sub("", _NUMBERED.sub("", lower))
        groups[kind, label, int(numbered[2]) if numbered else 0].append(name)
    return [Candidate(*key, members) for key, members in groups.items()]


def _models(names: Iterable[str]) -> list[Candidate]:
    found = candidates(names)
    return [c for c in found if c.kind != "gguf" or not _NOT_A_MODEL.search(c.names[0].lower())]


def components(names: Iterable[str]) -> list[str]:
    """The subfolders that hold weights."""
    return sorted({c.names[0].partition("/")[0] for c in _models(names) if "/" in c.label} - SECOND_COPIES)


def choose(where: object, names: list[str], variant: str | None) -> Candidate | None:
    """Pick from `names`, which reach one folder down from `where`. None if no name looks like weights."""
    if "model_index.json" in names and components(names):
        raise fault(where, f"this is a pipeline; load one of its components: {listing(components(names), 50)}")
    # Large quantizations get a folder each.
    found = [c for c in _models(names) if "/" not in c.label or c.kind == "gguf"]
    if not found:
        _explain_absence(where, names)
        return None

    chosen = _by_default(found) if variant is None else _with_variant(found, variant)
    if not chosen:
        raise fault(where, f"it has no variant '{variant}'; it holds {_listed(found)}")
    chosen = _preferred(chosen)
    indexes = [c for c in chosen if c.kind == "index"]
    if len(indexes) == 1:  # it takes along the lone files that it must account for
        return indexes[0]._replace(names=[name for c in chosen for name in c.names])
    if len(chosen) > 1:
        raise _ambiguous(where, indexes or chosen)
    return chosen[0]


def _by_default(found: list[Candidate]) -> list[Candidate]:
    """All but the variants of a plain safetensors checkpoint. In "v1.5" the 5 is no variant."""
    labels = {c.label for c in found if c.kind != "gguf"}
    kept = []
    for candidate in found:
        plain, _, variant = candidate.label.rpartition(".")
        if plain not in labels or variant[:1].isdigit():
            kept.append(candidate)
    return kept


def _with_variant(found: list[Candidate], variant: str) -> list[Candidate]:
    """Names that end in the variant come before those that only hold it, and a folder's own before a subfolder's."""
    word = re.escape(variant.lower())
    dotted, dashed, within = rf"(^|[./]){word}$", rf"[-_ ]{word}$", rf"(^|[-_./ ]){word}[-./ ]"
    here = [c for c in found if "/" not in c.label]
    searches = (dotted, here), (dashed, here), (dotted, found), (dashed, found), (within, here), (within, found)
    for pattern, group in searches:
        if matches := [c for c in group if re.search(pattern, c.label)]:
            return matches
    return []


def require_variant(blob: Blob, variant: str | None) -> None:
    """A file that was named must not pass for another variant than its own."""
    if variant is None or _with_variant(candidates([blob.basename]), variant):
        return
    raise fault(blob, f"its name is not that of a variant '{variant}'; name its folder, or leave out variant=")


def _preferred(found: list[Candidate]) -> list[Candidate]:
    """An index before loose files, the standard names before others, and a model in safetensors before a GGUF."""

    def standard(group: list[Candidate]) -> list[Candidate]:
        return [c for c in group if c.label.partition(".")[0] in _STANDARD_LABELS]

    safetensors = [c for c in found if c.kind != "gguf"]
    if all(c.label.startswith("adapter") for c in safetensors):
        return found
    indexes = [c for c in safetensors if c.kind == "index"]
    if not indexes:
        return standard(safetensors) or safetensors
    lone_files = [c for c in standard(safetensors) if c.kind != "index" and not c.total]
    return (standard(indexes) or indexes) + lone_files


def _listed(found: list[Candidate]) -> str:
    return listing((c.names[0] for c in found), 50)


def _ambiguous(where: object, found: list[Candidate]) -> CheckpointError:
    if all(c.kind == "safetensors" and _OF_A_RANK.search(c.label) for c in found):
        cause = f"{_listed(found)} look like the slices of several ranks, and do not say where each belongs"
        return fault(where, f"{cause}; merge them with the program that saved them")
    remedy = "pick one with variant=, or name its file"
    if any(c.kind == "safetensors" for c in found):
        remedy = f"if these are parts of one model, pass them all as a list; otherwise {remedy}"
    return fault(where, f"it holds several checkpoints: {_listed(found)}; {remedy}")


def _explain_absence(where: object, names: list[str]) -> None:
    if parts := [name for name in names if is_cat_part(name)]:
        raise fault(where, f"it holds {listing(parts)}: {JOIN_PARTS}")
    if subfolders := components(names):
        raise fault(where, f"it has no weights of its own; load one of its components: {listing(subfolders, 50)}")
    if skipped := candidates(name for name in names if "/" not in name):
        raise fault(where, f"it holds no model, only {_listed(skipped)}; to load such a file, name it")
    if pickles := [name for name in names if name.lower().endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl"))]:
        remedy = "download the safetensors or GGUF version, or convert it"
        raise fault(where, f"it holds only pickles ({listing(pickles)}), which gpuload never unpickles; {remedy}")


def numbered_set(where: object, present: list[str]) -> list[str]:
    """All the names of the "-of-" set that these are in. Most sets count from 1, some from 0."""
    example = present[0]
    match = _NUMBERED.search(example)
    if not match:
        if len(present) > 1:
            raise fault(where, f"{listing(present)} differ only in their spelling; name one")
        return present
    total = int(match[2])
    if total > MAX_FILES:
        raise fault(where, f"{example} claims {total} files, over the limit of {MAX_FILES}; correct its name")

    by_number = {int(_NUMBERED.findall(name)[0][0]): name for name in present}
    if len(by_number) < len(present) or max(by_number) > total:
        raise fault(where, f"{listing(present)} are not one set of {total} files; keep each set in its own folder")
    first = 0 if 0 in by_number else 1
    last = total if first or total in by_number else total - 1
    before, width, after = example[: match.start(1)], len(match[1]), example[match.end(1) :]
    return [by_number.get(number, f"{before}{number:0{width}}{after}") for number in range(first, last + 1)]


def read_index(index: Blob) -> dict[str, str]:
    """Tensor name to shard name."""
    shards = read_json(index).get("weight_map")
    if shards is None and "index" not in index.basename.lower():
        raise fault(index, "this JSON file is neither weights nor an index of them; name its folder instead")
    if not isinstance(shards, dict) or not shards or not all(type(name) is str for name in shards.values()):
        remedy = "name its folder instead" if index.basename == "model_index.json" else "download it again"
        raise fault(index, f"this index has no weight_map from tensor names to files; {remedy}")

    names = set(shards.values())
    if len(names) > MAX_FILES:
        raise fault(index, f"it names {len(names)} files, over the limit of {MAX_FILES}; use larger shards")
    for name in names:
        either_style = PureWindowsPath(name)
        if either_style.anchor or ".." in either_style.parts or not name.isprintable() or not either_style.name:
            raise fault(index, f"the shard name '{name}' is not a path inside the index's folder; correct the index")
    plain = {name: str(PurePosixPath(name.replace("\\", "/"))) for name in names}
    return {tensor: plain[name] for tensor, name in shards.items()}
