"""From what the user named to the validated headers of all its files."""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuload.errors import fault, listing
from gpuload.lazy import File, LazyTensor
from gpuload.readers import gguf, safetensors, sniff
from gpuload.readers.choose import JOIN_PARTS, choose, is_cat_part, numbered_set, read_index
from gpuload.readers.header import REDOWNLOAD, Header, collector_paused, identity

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_FILE_LIKE = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")
_PARSERS = {"gguf": gguf.read_header, "safetensors": safetensors.read_header}


class Stored(NamedTuple):
    """A checkpoint as its files have it."""

    kind: str  # "gguf" or "safetensors"
    path: Path  # the file that stands for it in messages; its folder holds the configuration
    metadata: Mapping[str, Any]
    tensors: dict[str, LazyTensor]


def locate(source: PathLike, variant: str | None, also: Sequence[str] = ()) -> tuple[Path, str | None]:
    """A local path, downloading first if the source is a Hub id, and the variant, which the id may name."""
    # Links stay unresolved: in the Hub's cache, siblings lie beside the link and not beside the blob.
    path = Path(os.path.expanduser(source)).absolute()
    if path.exists():
        return path, variant
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match:
        repo, named = match.groups()
        if named and variant and named.lower() != variant.lower():
            raise ValueError(f"'{source}' names one variant, and variant='{variant}' another")
        if Path(repo).exists():
            return Path(repo).absolute(), named or variant
        # Beside a folder of the owner's name it is a mistyped path, which must not fetch a stranger's weights.
        if not Path(repo).parent.exists() and not (repo.endswith(_FILE_LIKE) and not named):
            from gpuload.readers.hub import download  # slow to import

            return download(repo, named or variant, also), named or variant
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))


def file_names(folder: Path) -> list[str]:
    """What a folder and its direct subfolders hold."""
    names = []
    for entry in folder.iterdir():
        if not entry.is_dir():
            names.append(entry.name)
        elif os.access(entry, os.R_OK | os.X_OK):
            names += [f"{entry.name}/{name}" for name in os.listdir(entry)]
    return names


def read(source: PathLike | Sequence[PathLike], variant: str | None = None) -> Stored:
    if not isinstance(source, str | os.PathLike):
        paths = list(dict.fromkeys(locate(Path(item), None)[0] for item in source))
        if not paths:
            raise ValueError("the list of files is empty")
        return _read_files(paths)
    path, variant = locate(source, variant)
    if not path.is_dir():
        return _read_indexed(path, []) if path.name.lower().endswith(".json") else _read_files([path])
    names = file_names(path)
    chosen = choose(path, names, variant)
    if chosen is None:
        return _read_files([_only_file_by_content(path, names)])
    if chosen.kind == "index":
        return _read_indexed(path / chosen.names[0], chosen.names[1:])
    if chosen.kind == "gguf":
        return _read_files([path / chosen.names[0]])
    return _read_files(_all_present(path, numbered_set(chosen.names[0], chosen.names)))


def _only_file_by_content(folder: Path, names: list[str]) -> Path:
    def holds_weights(path: Path) -> bool:
        with path.open("rb") as stream:
            return sniff.kind(stream.read(sniff.HEAD_BYTES)) is not None

    # Other extensions mark unfinished downloads and backups.
    found = sorted(name for name in names if not {"/", "."} & set(name) and (folder / name).is_file())
    found = [name for name in found if holds_weights(folder / name)]
    if len(found) > 1:
        raise fault(folder, f"it holds several checkpoints: {listing(found)}; name one")
    if not found:
        raise fault(folder, f"it holds no safetensors or GGUF files, only: {listing(sorted(names)) or 'nothing'}")
    return folder / found[0]


def _read_header(path: Path) -> tuple[str, Header]:
    if is_cat_part(path.name):
        raise fault(path, JOIN_PARTS)
    if not path.is_file() and not path.is_dir():  # opening a pipe would block
        raise fault(path, "this is not a regular file; save it to disk first")
    with path.open("rb") as stream:
        file = File(str(path), identity(os.fstat(stream.fileno())))
        head = stream.read(sniff.HEAD_BYTES)
        stream.seek(0)
        if cause := sniff.impostor(head):
            raise fault(path, cause)
        if not any(head):
            raise fault(path, f"the file {'starts with zeros' if head else 'is empty'}; its download did not finish")
        kind = sniff.kind(head)
        if kind is None and path.suffix.lower() != ".safetensors":
            raise fault(path, "it has neither GGUF's magic nor a safetensors header; it is damaged, or another format")
        kind = kind or "safetensors"  # its parser names the damage
        return kind, _PARSERS[kind](stream, file)


def _all_present(folder: Path, names: Sequence[str]) -> list[Path]:
    if missing := [name for name in names if not os.path.exists(folder / name)]:
        count = f"{len(missing)} of its {len(names)} files are missing"
        raise fault(folder, f"{count}: {listing(missing, 1000)}; finish the download")
    return [folder / name for name in names]


@collector_paused()
def _read_files(paths: list[Path]) -> Stored:
    kinds, headers = zip(*map(_read_header, paths), strict=True)
    if len(set(kinds)) > 1:
        raise fault(listing(paths), "these mix safetensors and GGUF; load them separately")
    if kinds[0] == "gguf":
        headers = _whole_split(headers)
    return Stored(kinds[0], Path(headers[0].file.path), headers[0].metadata, _merged(headers, {}))


def _whole_split(given: Sequence[Header]) -> tuple[Header, ...]:
    path, total = Path(given[0].file.path), given[0].metadata.get("split.count", 0)
    if type(total) is not int or not 0 <= total < 1 << 16:
        raise fault(path, f"split.count is not a number of parts; {REDOWNLOAD}")
    if total <= 1:
        if len(given) > 1:
            raise fault(listing(h.file.path for h in given), "these are not parts of one GGUF; load them separately")
        return tuple(given)
    parts = {header.file.path: header for header in given}
    if len(parts) < total:
        for sibling in _all_present(path.parent, numbered_set(path.name)):
            parts[str(sibling)] = parts.get(str(sibling)) or _read_header(sibling)[1]
    by_number = {repr(h.metadata.get("split.no")): h for h in parts.values() if h.metadata.get("split.count") == total}
    missing = [number + 1 for number in range(total) if repr(number) not in by_number]
    if missing or len(parts) != total:
        cause = f"of its {total} parts, {listing(missing, 1000)} are missing" if missing else "it has too many parts"
        raise fault(path, f"{cause}; keep one whole set together, named NAME-00001-of-{total:05}.gguf and so on")
    ordered = tuple(by_number[repr(number)] for number in range(total))
    held = sum(len(header.tensors) for header in ordered)
    for header in ordered:
        if (claimed := header.metadata.get("split.tensors.count", held)) != held:
            raise fault(header.file.path, f"the parts hold {held} tensors, not {claimed}; they are from different sets")
    return ordered


@collector_paused()
def _read_indexed(index: Path, lone_files: list[str]) -> Stored:
    shards = read_index(index)
    names = sorted(set(shards.values()))
    if rivals := [name for name in lone_files if name not in names]:
        raise fault(index.parent, f"it is ambiguous: {index.name} does not name {listing(rivals)}; name either file")
    headers = {name: _read_header(path)[1] for name, path in zip(names, _all_present(index.parent, names), strict=True)}
    for tensor, name in shards.items():
        if tensor not in headers[name].tensors:
            raise fault(index, f"the index puts it in {name}, which lacks it; download both again", tensor)
    owners = {tensor: headers[name].file for tensor, name in shards.items()}
    return Stored("safetensors", index, headers[names[0]].metadata, _merged(list(headers.values()), owners))


def _merged(headers: Sequence[Header], owners: dict[str, File]) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for header in headers:
        for name, tensor in header.tensors.items():
            if owners.get(name, header.file) is not header.file:
                continue
            if name in tensors:
                other = tensors[name].pieces[0].file.path
                raise fault(
                    header.file.path, f"{other} holds it too, and no index decides; remove the stale file", name
                )
            tensors[name] = tensor
    return tensors
