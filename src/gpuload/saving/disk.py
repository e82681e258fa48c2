"""Syncing and locking, on file systems that may support neither in full.

`filelock` does not suit a checkpoint's folder. It leaves its file behind, and where there is no `flock` it either
raises, or falls back on a marker that outlives a killed save and then blocks every other machine's.
"""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from gpuload.storage.local import open_without_blocking

# How file systems say that they have no links, no locks, or no way to sync a folder.
UNSUPPORTED = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV}

_FOLDER_LOCK = ".gpuload-lock"


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def files_below(root: Path) -> list[str]:
    """The relative names of all that lies below `root`, other than folders."""
    names = []
    for parent, _, files in os.walk(root):
        names += [Path(parent, file).relative_to(root).as_posix() for file in files]
    return names


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def make_parents(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut."""
    with _where_supported():
        sync(folder)


def sync_parents(folder: Path, names: Iterable[str]) -> None:
    """Sync a folder, and those of its subfolders that the names lie in."""
    parents = {(folder / name).parent for name in names}
    for parent in parents | {folder}:
        if parent.is_dir():
            sync_folder(parent)


def sync_tree(root: Path) -> None:
    """Sync the folders at and below `root`."""
    for parent, _, _ in os.walk(root):
        sync_folder(Path(parent))


def lock(file: IO[str], operation: int = fcntl.LOCK_EX) -> None:
    """Wait for a lock that lasts until the file is closed, or its process dies."""
    with _where_supported():
        fcntl.flock(file.fileno(), operation)


def is_unlocked(path: Path) -> bool:
    """Whether it is certain that no process holds this lock."""
    try:
        with open(path, "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except OSError:  # it is held, or is another user's, or there is no telling
        return False
    return True


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other saves out of a folder. The lock is a file, since NFS locks no folders, and its holder removes it."""
    path = folder / _FOLDER_LOCK
    while True:
        with _open_lock(path) as file:
            lock(file)
            if not _is_still_at(file, path):  # the holder that was waited for has removed it
                continue
            try:
                yield
            finally:
                with suppress(FileNotFoundError, PermissionError):
                    path.unlink()
                lock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
            return


def _open_lock(path: Path) -> IO[str]:
    try:
        return open(path, "a", opener=open_without_blocking)
    except PermissionError:
        if not path.exists():
            raise
        return open(path, opener=open_without_blocking)  # another user's, in a folder such as /tmp


def _is_still_at(file: IO[str], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False
