"""From what the user typed to a store: a local path, or a Hub id whose files are downloaded first."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpuload.errors import fault
from gpuload.readers.choose import choose, read_index
from gpuload.readers.sidecars import SIDECARS
from gpuload.storage import local
from gpuload.storage.store import Store

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"((\w[\w.-]*)/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_FILE_LIKE = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")


class Location(NamedTuple):
    """A file of a store, or with no name the store's own folder."""

    store: Store
    name: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return self.store.location(self.name)


def locate(source: PathLike, variant: str | None, also: Sequence[str] = ()) -> Location:
    """`also` are globs for further files to download, if the source is a Hub id."""
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if hub_id is None or os.path.exists(source):
        return Location(*local.find(source), variant)

    repo, owner, named = hub_id.groups()
    if named and variant and named.lower() != variant.lower():
        raise ValueError(f"'{source}' names one variant, and variant='{variant}' another")
    variant = named or variant
    if os.path.exists(repo):
        return Location(*local.find(repo), variant)
    # Beside a folder of the owner's name it is a mistyped path, which must not fetch a stranger's weights.
    if os.path.exists(owner) or (repo.endswith(_FILE_LIKE) and not named):
        return Location(*local.find(source), variant)
    return Location(_downloaded(repo, variant, also), "", variant)


def _downloaded(repo: str, variant: str | None, also: Sequence[str]) -> Store:
    """Fetch just the files of the checkpoint that was asked for."""
    from gpuload.storage import hub  # slow to import

    names = hub.names_or_cache(repo)
    if not isinstance(names, list):
        return names
    chosen = choose(repo, names, variant)
    if chosen is None:
        raise fault(repo, "this repository holds no safetensors or GGUF files")

    wanted = list(chosen.names)
    if chosen.kind == "index":
        index = hub.download(repo, wanted[:1]).blob(wanted[0])
        wanted += sorted(set(read_index(index).values()))
    for name in names:
        if "/" not in name and any(fnmatchcase(name, glob) for glob in (*SIDECARS, *also)):
            wanted.append(name)
    return hub.download(repo, wanted)
