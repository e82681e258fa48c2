"""From what the user typed to a checkpoint's files. A source is a local path, a URL, a Hub id, or a list of files."""

import importlib.util
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

from gpuload.errors import CheckpointError, file_error, listing, warn
from gpuload.readers import magic
from gpuload.readers.choose import choose, require_variant
from gpuload.readers.filenames import MAX_FILES, MOST_MISSING_LISTED, names_to_read
from gpuload.readers.sidecars import SIDECARS, read_json
from gpuload.storage import local, urls
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.store import Blob, CannotListError, Found, Store, visible_from
from gpuload.storage.waiting import REQUESTS_AT_ONCE, map_concurrently, map_files

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<variant>[\w.-]+))?", re.ASCII)
_HUB_ID_WITHOUT_OWNER = re.compile(r"\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")
_WILDCARD = re.compile(r"[*?\[]")
_USUAL_NAMES = [
    f"{label}.safetensors{ending}"
    for label in ("model", "diffusion_pytorch_model", "adapter_model")
    for ending in ("", ".index.json")
]


class Location(NamedTuple):
    """Where a checkpoint is: a file of a store, or with no name the store's own folder.

    "org/name:Q4_K_M" is located at the repository's folder in the Hub's cache, with no name and the variant "Q4_K_M".
    """

    store: Store
    name: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return self.store.location(self.name)


class CheckpointFiles(NamedTuple):
    """The files of weights that a source comes to, before their headers are read.

    A folder of two shards has both as `blobs`, model.safetensors.index.json as `index_file`, and the `weight_map`
    {"lm_head.weight": "model-00002-of-00002.safetensors", ...}.
    """

    blobs: list[Blob]
    index_file: Blob | None = None
    weight_map: Mapping[str, str] = {}
    are_named: bool = False  # whether the user named each file, so that they may be only some of a checkpoint's
    variant: str | None = None  # what named files must be a variant of


class _ParsedSource(NamedTuple):
    """What the user typed, taken apart."""

    path: str  # a local path, a URL, or the "org/name" of a repository
    variant: str | None
    is_hub_id: bool = False


def find_files(
    source: Location | PathLike | Sequence[PathLike], variant: str | None, access: Access
) -> CheckpointFiles:
    """Find the files of any source. A `Location` already has its variant and its access."""
    if isinstance(source, str | os.PathLike):
        source = locate(source, variant, access)
    if not isinstance(source, Location):
        return _files_of_list(source, variant, access)

    store, name, variant = source
    if not name:
        return _files_of_folder(store, variant)
    blob = store.blob(name)
    if name.lower().endswith(".json"):
        require_variant(blob, variant)
        return _files_of_index(blob, lone_files=[])
    return CheckpointFiles([blob], are_named=True, variant=variant)


def locate(
    source: PathLike, variant: str | None, access: Access = DEFAULT_ACCESS, also: Sequence[str] = ()
) -> Location:
    """Where a source's checkpoint is. A Hub id's is downloaded, along with the files that match the globs `also`."""
    parsed = _parse(source, variant)
    if parsed.is_hub_id:
        folder = _download(parsed, access, (*SIDECARS, *also), with_weights=True)
        return Location(folder, "", parsed.variant)
    return _find(parsed, access, roots={})


def locate_headers(source: PathLike, variant: str | None, access: Access) -> Location:
    """`locate`, for a caller that reads no weights. A Hub id is then read where it is."""
    parsed = _parse(source, variant)
    if parsed.is_hub_id:
        if importlib.util.find_spec("obstore"):
            return _find(_ParsedSource(f"hf://{parsed.path}", parsed.variant), access, roots={})
        warn(f"downloading {parsed.path}; with `pip install 'gpuload[remote]'`, only its headers would be read")
    return locate(source, variant, access)


def locate_companions(source: PathLike, globs: Sequence[str], access: Access = DEFAULT_ACCESS) -> Store:
    """The folder that a source is, or lies in. Of a Hub id, only the files that match are downloaded."""
    parsed = _parse(source, None)
    if parsed.is_hub_id:
        return _download(parsed, access, globs, with_weights=False)
    return _find(parsed, access, roots={}).store


def find_matching(store: Store, globs: Sequence[str]) -> list[str]:
    """A store's names that match the globs. Where nothing can be listed, the globs without a wildcard are tried."""
    try:
        names = store.names()
    except CannotListError:
        return [glob for glob in globs if not _WILDCARD.search(glob) and store.lists(glob)]
    return [name for name in names if _matches(name, globs)]


def _matches(name: str, globs: Sequence[str]) -> bool:
    """Whether a name matches one of the globs, in which a wildcard stays within one folder."""
    return any(fnmatchcase(name, glob) and name.count("/") == glob.count("/") for glob in globs)


def require_files(store: Store, names: Sequence[str]) -> list[Blob]:
    """The blobs of these names. One error lists all that are missing."""

    def if_present(name: str) -> Blob | None:
        try:
            return store.blob(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    blobs = map_files(if_present, names, [store])
    missing = [name for name, blob in zip(names, blobs, strict=True) if blob is None]
    if missing:
        count = f"{len(missing)} of its {len(names)} files are missing"
        raise file_error(store, f"{count}: {listing(missing, MOST_MISSING_LISTED)}; finish the download")
    return [blob for blob in blobs if blob is not None]


# From a source to a location


def _parse(source: PathLike, variant: str | None) -> _ParsedSource:
    """Tell a Hub id from a path or a URL. Only a string can be one, and only if no local path is meant by it."""
    path = os.fspath(source)
    hub_id = _HUB_ID.fullmatch(path)
    if hub_id is None or not isinstance(source, str) or local.exists(path):
        return _ParsedSource(path, variant)

    repo = hub_id["repo"]
    if hub_id["variant"]:
        if variant and variant.lower() != hub_id["variant"].lower():
            raise ValueError(f"'{path}' names one variant, and variant='{variant}' another")
        variant = hub_id["variant"]
    if local.exists(repo):  # a local folder, with a variant after it
        return _ParsedSource(repo, variant)

    # A mistyped path must not fetch a stranger's weights.
    is_mistyped_path = local.exists(hub_id["owner"]) or (path == repo and repo.endswith(_FILE_ENDINGS))
    if is_mistyped_path:
        return _ParsedSource(path, variant)
    return _ParsedSource(repo, variant, is_hub_id=True)


def _subfolder(access: Access) -> str:
    """The `subfolder` option with no slash at either end, or "" for none."""
    parts = PurePosixPath(access.subfolder or "").parts
    return "/".join(parts).lstrip("/")


def _find(source: _ParsedSource, access: Access, roots: urls.Roots) -> Location:
    """Locate a URL or a local path."""
    if urls.is_url(source.path):
        store, name = urls.find(source.path, access, roots)
    else:
        store, name = _find_local(source.path)
        store = roots.setdefault(str(store), store)  # which then looks up its mount only once

    is_on_the_hub = source.path.lower().startswith("hf://")
    if access.revision not in (None, "main") and not is_on_the_hub:
        raise ValueError(f"revision= picks a commit on the Hub, but {store.location(name)} is not on the Hub")
    subfolder = _subfolder(access)
    if name and subfolder:
        raise ValueError(f"{store.location(name)} is a file, so it has no subfolder '{subfolder}'")
    return Location(store.below(subfolder), name, source.variant)


def _find_local(path: str) -> Found:
    urls.require_intact(path)
    try:
        return local.find(path)
    except FileNotFoundError as error:
        if _HUB_ID_WITHOUT_OWNER.fullmatch(path) and not path.endswith(_FILE_ENDINGS):
            error.strerror = f"{error.strerror} (a Hub id has the form org/name)"
        raise


def _download(source: _ParsedSource, access: Access, globs: Sequence[str], with_weights: bool) -> Store:
    """Fetch the files of a Hub id that match, and if `with_weights`, those of the checkpoint that was asked for."""
    from gpuload.storage import hub  # slow to import

    subfolder = _subfolder(access)
    commit = hub.find_commit(source.path, access)
    if not isinstance(commit, hub.Commit):
        return commit.below(subfolder)

    def download(names: list[str]) -> Store:
        in_repository = [posixpath.join(subfolder, name) for name in names]
        return hub.download(commit, in_repository, access).below(subfolder)

    where = PurePosixPath(commit.repo, subfolder)
    names = visible_from(subfolder, sorted(commit.names))
    wanted = [name for name in names if _matches(name, globs)]
    if with_weights:
        chosen = choose(where, names, source.variant, lambda: download(["config.json"]))
        if chosen is None:
            raise file_error(where, "it holds no safetensors or GGUF files")
        wanted += chosen.names
        if chosen.kind == "index":
            index_name = chosen.names[0]
            weight_map = _read_index(download([index_name]).blob(index_name))
            shards = sorted(set(weight_map.values()))
            # Those that the repository lacks are left for the reader, which lists them all.
            wanted += [shard for shard in shards if posixpath.join(subfolder, shard) in commit.names]
    if not wanted:
        raise FileNotFoundError(f"{where} holds none of {', '.join(globs)}")
    return download(wanted)


# From a location to its files


def _files_of_list(paths: Sequence[PathLike], variant: str | None, access: Access) -> CheckpointFiles:
    """The files that the user listed, each once. None is taken for a Hub id."""
    texts = [os.fspath(path) for path in paths]
    if not texts:
        raise ValueError("the list of files is empty")
    roots: urls.Roots = {}

    def find(path: str) -> Location:
        return _find(_ParsedSource(path, variant), access, roots)

    # In a bucket each takes a request. The first makes the client that the others share.
    at_once = REQUESTS_AT_ONCE if all(map(urls.is_in_a_bucket, texts)) else 1
    files = list(dict.fromkeys([find(texts[0]), *map_concurrently(find, texts[1:], at_once)]))
    blobs = map_files(lambda file: file.store.blob(file.name), files, [file.store for file in files])
    return CheckpointFiles(blobs, are_named=True, variant=variant)


def _files_of_folder(store: Store, variant: str | None) -> CheckpointFiles:
    try:
        names = store.names()
    except CannotListError:
        names = [name for name in _USUAL_NAMES if variant is None and store.lists(name)]
        if not names:
            raise
    chosen = choose(store, names, variant, lambda: store)
    if chosen is None:
        blob = _only_file_by_content(store, names)
        require_variant(blob, variant)
        return CheckpointFiles([blob])
    if chosen.kind == "index":
        index, *lone_files = chosen.names
        return _files_of_index(store.blob(index), lone_files)
    return CheckpointFiles(require_files(store, names_to_read(store, chosen)))


def _only_file_by_content(store: Store, names: list[str]) -> Blob:
    """The one checkpoint among the files with no extension, such as Ollama's blobs."""
    found = []
    for name in sorted(names):
        if "/" in name or "." in name:  # other extensions mark unfinished downloads and backups
            continue
        with suppress(FileNotFoundError, CheckpointError):  # a dangling link, or a pipe
            blob = store.blob(name)
            if magic.detect_format(blob.read(0, magic.HEAD_BYTES)):
                found.append(blob)
    if len(found) > 1:
        raise file_error(store, f"it holds several checkpoints: {listing(blob.name for blob in found)}; name one")
    if not found:
        raise file_error(store, f"it holds no safetensors or GGUF files, only: {listing(sorted(names)) or 'nothing'}")
    return found[0]


def _files_of_index(index: Blob, lone_files: list[str]) -> CheckpointFiles:
    """The shards of an index. `lone_files` lie beside it, and are rival checkpoints unless it names them."""
    weight_map = _read_index(index)
    shards = sorted(set(weight_map.values()))
    if rivals := [name for name in lone_files if name not in shards]:
        cause = f"it is ambiguous: {index.basename} does not name {listing(rivals)}"
        raise file_error(index.folder, f"{cause}; name either file")
    return CheckpointFiles(require_files(index.folder, shards), index, weight_map)


def _read_index(index: Blob) -> dict[str, str]:
    """Read an index: each tensor's name, and the path of its shard within the index's folder."""
    weight_map = read_json(index).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(type(shard) is str for shard in weight_map.values())):
        remedy = "if it is an index, download it again, and otherwise name its folder instead"
        raise file_error(index, f"it has no weight_map from tensor names to files; {remedy}")

    shards = set(weight_map.values())
    if len(shards) > MAX_FILES:
        raise file_error(index, f"it names {len(shards)} files, over the limit of {MAX_FILES}; use larger shards")
    paths = {shard: _shard_path(index, shard) for shard in shards}
    return {tensor: paths[shard] for tensor, shard in weight_map.items()}


def _shard_path(index: Blob, shard: str) -> str:
    """A shard's name with `/` between its parts. It must not lead out of the index's folder."""
    path = PureWindowsPath(shard)  # which knows both kinds of slash
    leaves_the_folder = path.anchor or ".." in path.parts
    if leaves_the_folder or not path.name or not shard.isprintable():
        raise file_error(index, f"the shard name '{shard}' is not a path inside the index's folder; correct the index")
    return str(PurePosixPath(shard.replace("\\", "/")))
