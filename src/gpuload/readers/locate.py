"""From what the user typed to a store: a local path, a URL, or a Hub id whose files are downloaded first."""

import importlib.util
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from gpuload.errors import file_error, warn
from gpuload.readers.choose import choose
from gpuload.readers.index import read_index
from gpuload.readers.sidecars import SIDECARS
from gpuload.storage import local, urls
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.store import CannotListError, Found, Store, visible_from
from gpuload.storage.waiting import REQUESTS_AT_ONCE, concurrently

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<variant>[\w.-]+))?", re.ASCII)
_HUB_ID_WITHOUT_OWNER = re.compile(r"\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")
_WILDCARD = re.compile(r"[*?\[]")


class Location(NamedTuple):
    """A file of a store, or with no name the store's own folder."""

    store: Store
    name: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return self.store.location(self.name)


class _Source(NamedTuple):
    """What the user typed, taken apart."""

    path: str  # a local path, a URL, or the "org/name" of a repository
    variant: str | None
    is_hub_id: bool = False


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
            return _find(_Source(f"hf://{parsed.path}", parsed.variant), access, roots={})
        warn(f"downloading {parsed.path}; with `pip install 'gpuload[remote]'`, only its headers would be read")
    return locate(source, variant, access)


def locate_files(paths: Iterable[PathLike], variant: str | None, access: Access) -> list[Location]:
    """Where the files of a list are, each once. None is taken for a Hub id."""
    roots: urls.Roots = {}
    sources = [_Source(os.fspath(path), variant) for path in paths]

    def find(source: _Source) -> Location:
        return _find(source, access, roots)

    # In a bucket each takes a request. The first makes the client that the others share.
    at_once = REQUESTS_AT_ONCE if all(urls.is_in_a_bucket(source.path) for source in sources) else 1
    locations = [*map(find, sources[:1]), *concurrently(find, sources[1:], at_once)]
    return list(dict.fromkeys(locations))


def companions(source: PathLike, globs: Sequence[str], access: Access = DEFAULT_ACCESS) -> Store:
    """The folder that a source is, or lies in. Of a Hub id, only the files that match are downloaded."""
    parsed = _parse(source, None)
    if parsed.is_hub_id:
        return _download(parsed, access, globs, with_weights=False)
    return _find(parsed, access, roots={}).store


def matching(store: Store, globs: Sequence[str]) -> list[str]:
    """The names that match. Where nothing can be listed, the globs that have no wildcard are tried."""
    try:
        names = store.names()
    except CannotListError:
        return [glob for glob in globs if not _WILDCARD.search(glob) and store.lists(glob)]
    return [name for name in names if _matches(name, globs)]


def _matches(name: str, globs: Sequence[str]) -> bool:
    """A wildcard stays within one folder."""
    return any(fnmatchcase(name, glob) and name.count("/") == glob.count("/") for glob in globs)


def _parse(source: PathLike, variant: str | None) -> _Source:
    """Only a string can be a Hub id, and only if no local path is meant by it."""
    path = os.fspath(source)
    hub_id = _HUB_ID.fullmatch(path)
    if hub_id is None or not isinstance(source, str) or local.exists(path):
        return _Source(path, variant)

    repo = hub_id["repo"]
    if hub_id["variant"]:
        if variant and variant.lower() != hub_id["variant"].lower():
            raise ValueError(f"'{path}' names one variant, and variant='{variant}' another")
        variant = hub_id["variant"]
    if local.exists(repo):  # a local folder, with a variant after it
        return _Source(repo, variant)

    # A mistyped path must not fetch a stranger's weights.
    is_mistyped_path = local.exists(hub_id["owner"]) or (path == repo and repo.endswith(_FILE_ENDINGS))
    if is_mistyped_path:
        return _Source(path, variant)
    return _Source(repo, variant, is_hub_id=True)


def _subfolder(access: Access) -> str:
    """With no slash at either end, or "" for none."""
    parts = PurePosixPath(access.subfolder or "").parts
    return "/".join(parts).lstrip("/")


def _find(source: _Source, access: Access, roots: urls.Roots) -> Location:
    """A URL or a local path."""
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


def _download(source: _Source, access: Access, globs: Sequence[str], with_weights: bool) -> Store:
    """Fetch the files of a Hub id that match, and if `with_weights`, those of the checkpoint that was asked for."""
    from gpuload.storage import hub  # slow to import

    subfolder = _subfolder(access)
    commit = hub.commit_or_cache(source.path, access)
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
            weight_map = read_index(download([index_name]).blob(index_name))
            shards = sorted(set(weight_map.values()))
            # Those that the repository lacks are left for the reader, which lists them all.
            wanted += [shard for shard in shards if posixpath.join(subfolder, shard) in commit.names]
    if not wanted:
        raise FileNotFoundError(f"{where} holds none of {', '.join(globs)}")
    return download(wanted)
