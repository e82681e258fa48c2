"""The storage seam: a store lists and opens blobs, and a reader fills buffers from one."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from typing import NamedTuple, Protocol

PAGE = 4096  # direct reads are aligned to this, in the blob and in memory


class CannotListError(OSError):
    """The store serves a blob by its name, but cannot say which it has."""


class Tuning(NamedTuple):
    """How a store is best read."""

    window: int  # bytes that a thread fetches at once
    cpu_window: int  # the same for a load onto the CPU, which copies them out again while they are in its cache
    gap: int  # unwanted bytes between two tensors are read and dropped if there are fewer than this
    row_gap: int  # the same between the rows of a column shard, where the alternative is a read for each row
    least_depth: int  # a load begins with so many windows in flight, however few its cores, or half beside other ranks
    least_window: int = 512 << 10  # a small load is not cut finer than this to occupy more threads
    windows_for_a_thread: int = 4  # a small load is cut to give so many, as pinning a buffer takes several reads' time
    most_reads: int = 512  # ranges in one window, which one thread reads one after another


class Blob(NamedTuple):
    """One file of a store, at the version that it had when it was first looked at.

    For /models/llama/unet/model.safetensors, found through the store of /models/llama, `name` is
    "unet/model.safetensors", `basename` is "model.safetensors", and `folder` is the store of /models/llama/unet.
    """

    location: str  # how messages name it; no two blobs of one checkpoint may share it
    size: int
    version: object  # whatever the store needs to tell that the blob has changed
    store: Store
    name: str  # within the store

    def __str__(self) -> str:
        return self.location

    def read(self, offset: int, nbytes: int) -> bytes:
        """Read a small range, such as a header. It is cut short at the end of the blob."""
        return self.store.read(self, offset, nbytes)

    @property
    def folder(self) -> Store:
        """The store that holds its siblings."""
        return self.store.below(posixpath.dirname(self.name))

    @property
    def basename(self) -> str:
        return posixpath.basename(self.name)


class Found(NamedTuple):
    """The file or folder that a path or a URL names."""

    store: Store
    name: str  # of a file in the store, or "" for the store itself


class BlobReader(Protocol):
    """An open blob, for one thread. `tensor` is the name that an error is to carry."""

    direct: bool  # whether it reads around the page cache

    @property
    def retries(self) -> int:
        """How many of its requests failed, and were made again."""

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        """Fill the buffers in turn from one range, which may reach past the end of the blob."""

    def cancel(self) -> None:
        """From any thread: make the read in progress, and any later one, raise as soon as it can."""

    def close(self) -> None: ...


class Store(Protocol):
    """A folder of blobs. Names use `/`, and `str(store)` is how messages name it."""

    @property
    def tuning(self) -> Tuning: ...

    @property
    def is_local(self) -> bool:
        """Whether it is this machine's own disk or memory, so that a read never stalls."""

    def location(self, name: str) -> str:
        """How messages name a blob or a subfolder."""

    def below(self, folder: str) -> Store:
        """A subfolder, or for "" the store itself."""

    def names(self) -> list[str]:
        """What the folder and its direct subfolders, unless hidden, hold. May raise CannotListError."""

    def lists(self, name: str) -> bool:
        """Whether there is such an entry, even one that cannot be read."""

    def blob(self, name: str) -> Blob:
        """A file, at its present version. Raises FileNotFoundError if there is none."""

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        """A small range of the blob's own version, cut short at its end. Any thread may call this."""

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        """Raise unless all that readers have read so far came from the blob's own version."""

    def identity(self, blob: Blob) -> str:
        """Equal in two processes, on any machines, only if their blobs are certain to hold the same bytes."""

    def is_cached(self, blob: Blob) -> bool | None:
        """Whether it is mostly in this machine's memory. None if there is no telling."""

    def open(self, blob: Blob, direct: bool) -> BlobReader:
        """Open a reader for one thread. A direct reader is asked only for whole, aligned pages."""


def visible_from(folder: str, names: Iterable[str]) -> list[str]:
    """What `Store.names` gives for a folder, from the full names of all the files."""
    prefix = f"{folder}/" if folder else ""
    visible = []
    for full_name in names:
        if not full_name.startswith(prefix):
            continue
        name = full_name.removeprefix(prefix)
        depth = name.count("/")
        if depth == 0 or (depth == 1 and not name.startswith(".")):
            visible.append(name)
    return visible
