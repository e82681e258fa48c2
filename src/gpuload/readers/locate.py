"""From what the user typed to a store: a local path, a URL, or a Hub id whose files are downloaded first."""

import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from gpuload.errors import fault, warn
from gpuload.readers.choose import choose, read_index
from gpuload.readers.sidecars import SIDECARS
from gpuload.storage import local, urls
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.store import CannotListError, Store, visible_from

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"((\w[\w.-]*)/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_BARE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_FILE_LIKE = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")


class Location(NamedTuple):
    """A file of a store, or with no name the store's own folder."""

    store: Store
    name: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return self.store.location(self.name)


class _Typed(NamedTuple):
    """A source, taken apart."""

    path: PathLike  # a local path, a URL or a repository
    is_hub_id: bool
    variant: str | None


def locate(
    source: PathLike, variant: str | None, access: Access = DEFAULT_ACCESS, also: Sequence[str] = ()
) -> Location:
    """`also` are globs for further files to download, if the source is a Hub id."""
    typed = _typed(source, variant)
    if typed.is_hub_id:
        return Location(_downloaded(typed, access, (*SIDECARS, *also), with_weights=True), "", typed.variant)
    return _found(typed, access, {})


def locate_headers(source: PathLike, variant: str | None, access: Access) -> Location:
    """For a caller that reads no weights. A Hub id is then read where it is."""
    typed = _typed(source, variant)
    if typed.is_hub_id and importlib.util.find_spec("obstore"):
        return _found(typed._replace(path=f"hf://{typed.path}"), access, {})
    if typed.is_hub_id:
        warn(f"downloading {typed.path}; with `pip install 'gpuload[remote]'`, only its headers would be read")
    return locate(source, variant, access)


def locate_files(paths: Iterable[PathLike], variant: str | None, access: Access) -> list[Location]:
    """Each once. URLs with the same root share a connection."""
    roots: urls.Roots = {}
    return list(dict.fromkeys(_found(_Typed(path, False, variant), access, roots) for path in paths))


def companions(source: PathLike, globs: Sequence[str], access: Access = DEFAULT_ACCESS) -> Store:
    """The folder that a source is, or lies in. Of a Hub id, only the files that match are downloaded."""
    typed = _typed(source, None)
    if typed.is_hub_id:
        return _downloaded(typed, access, globs, with_weights=False)
    return _found(typed, access, {}).store


def matching(store: Store, globs: Sequence[str]) -> list[str]:
    """The names that match. Where nothing can be listed, the globs that have no wildcard are tried."""
    try:
        return _matches(store.names(), globs)
    except CannotListError:
        return [glob for glob in globs if not set(glob) & set("*?[") and store.lists(glob)]


def _matches(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    """A wildcard stays within one folder."""
    return [name for name in names if any(fnmatchcase(name, g) and name.count("/") == g.count("/") for g in globs)]


def _typed(source: PathLike, variant: str | None) -> _Typed:
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id is None or os.path.exists(source):
        return _Typed(source, False, variant)

    repo, owner, named = hub_id.groups()
    if named and variant and named.lower() != variant.lower():
        raise ValueError(f"'{source}' names one variant, and variant='{variant}' another")
    variant = named or variant
    if os.path.exists(repo):
        return _Typed(repo, False, variant)
    # Beside a folder of the owner's name it is a mistyped path, which must not fetch a stranger's weights.
    if os.path.exists(owner) or (repo.endswith(_FILE_LIKE) and not named):
        return _Typed(source, False, variant)
    return _Typed(repo, True, variant)


def _subfolder(access: Access) -> str:
    return "/".join(PurePosixPath(access.subfolder or "").parts).lstrip("/")


def _found(typed: _Typed, access: Access, roots: urls.Roots) -> Location:
    path = os.fspath(typed.path)
    store: Store
    if urls.is_url(path):
        store, name = urls.find(path, access, roots)
    else:
        store, name = _local(path)
    if access.revision not in (None, "main") and not path.lower().startswith("hf://"):
        raise ValueError(f"revision= picks a commit on the Hub, but {store.location(name)} is not on the Hub")
    subfolder = _subfolder(access)
    if name and subfolder:
        raise ValueError(f"{store.location(name)} is a file, so it has no subfolder '{subfolder}'")
    return Location(store.below(subfolder), name, typed.variant)


def _local(path: str) -> tuple[Store, str]:
    try:
        return local.find(path)
    except FileNotFoundError as error:
        if _BARE_NAME.fullmatch(path) and not path.endswith(_FILE_LIKE):
            error.strerror = f"{error.strerror} (a Hub id has the form org/name)"
        raise


def _downloaded(typed: _Typed, access: Access, globs: Sequence[str], with_weights: bool) -> Store:
    """Fetch just the files that match, and those of the checkpoint that was asked for."""
    from gpuload.storage import hub  # slow to import

    subfolder = _subfolder(access)
    commit = hub.commit_or_cache(str(typed.path), access)
    if not isinstance(commit, hub.Commit):
        return commit.below(subfolder)

    def download(names: list[str]) -> Store:
        in_repository = [str(PurePosixPath(subfolder, name)) for name in names]
        return hub.download(commit, in_repository, access).below(subfolder)

    where = PurePosixPath(commit.repo, subfolder)
    names = visible_from(subfolder, commit.names)
    wanted = _matches(names, globs)
    if with_weights:
        chosen = choose(where, names, typed.variant)
        if chosen is None:
            raise fault(where, "it holds no safetensors or GGUF files")
        wanted += chosen.names
        if chosen.kind == "index":
            index = download(chosen.names[:1]).blob(chosen.names[0])
            shards = set(read_index(index).values())
            wanted += [name for name in sorted(shards) if str(PurePosixPath(subfolder, name)) in commit.names]
    if not wanted:
        raise FileNotFoundError(f"{where} holds none of {', '.join(globs)}")
    return download(wanted)
