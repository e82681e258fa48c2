"""Replace several files of a local folder in one step, so that no reader ever finds some old and some new.

A rename replaces only one name, and swapping the whole folder fails for a mount point and strands a shell inside it.
So for a moment every name is a symbolic link that leads through one more link, in a hidden scratch folder:

    config.json -> .gpuload-save-X/current/config.json        current -> old, and then current -> new

`old` holds hard links to the files that were there. Renaming `current` switches all the names at once, and after that
each link gives way to the file that it leads to. A process that dies leaves links that work, and the next save
settles them.
"""

import errno
import fcntl
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

_SCRATCH_PREFIX = ".gpuload-save-"
_FOLDER_LOCK = ".gpuload-lock"
_LONGEST_SAVE_SECONDS = 24 * 3600
# How file systems say that they have no links, no locks, or no way to sync a folder.
_UNSUPPORTED = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV}


def is_placeholder(path: str | os.PathLike[str]) -> bool:
    """Whether this is a save's link for a name that only the other of its two checkpoints has. It counts as absent."""
    return os.path.islink(path) and not os.path.exists(path) and _SCRATCH_PREFIX in os.readlink(path)


@contextmanager
def replacing(folder: Path, outdated: Callable[[], set[str]]) -> Iterator[Path]:
    """Yield an empty folder to write in. If the body returns, its files take their places in `folder` together.

    `outdated` names the files of `folder` that go in the same step, and raises if the save must not happen. It is
    called before the body and again after it, each time with other saves locked out.
    """
    _make_folder(folder)
    scratch = folder / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex[:12]}{_this_host()}"
    with ExitStack() as cleanup:
        with _folder_locked(folder):
            _tidy(folder)
            outdated()
            cleanup.callback(_remove_if_settled, scratch)
            (scratch / "new").mkdir(parents=True)
            # Other saves tell by this lock that the scratch folder is still in use.
            alive = cleanup.enter_context(open(scratch / "lock", "w"))
            _lock(alive.fileno())

        yield scratch / "new"

        for name in _files(scratch / "new"):
            _sync(scratch / "new" / name)
        with _folder_locked(folder):
            _tidy(folder)
            os.stat(scratch / "lock")  # if somebody cleared the scratch folder away, what is there now is only a part
            _commit(scratch, outdated())


def _commit(scratch: Path, outdated: set[str]) -> None:
    folder = scratch.parent
    names = sorted({*_files(scratch / "new"), *outdated})
    if len(names) == 1 and "/" not in names[0]:
        os.replace(scratch / "new" / names[0], folder / names[0])
        _sync_folder(folder)
        return
    try:
        if _link_old_files(scratch, names):
            _switch_links(scratch, names)
        else:
            _record_renames(scratch, names)
        _settle(scratch)
    except BaseException:
        _settle(scratch)  # backwards before the switch, and forwards after it
        raise


def _link_old_files(scratch: Path, names: list[str]) -> bool:
    """Make `current` show what the folder holds now. False if the file system has no links."""
    old = scratch / "old"
    old.mkdir()
    try:
        for name in names:
            present = scratch.parent / name
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            if present.is_symlink():  # as in the Hub's cache; a relative one would lead nowhere from here
                os.symlink(os.path.realpath(present), old / name)
            elif present.exists():
                os.link(present, old / name)
        os.symlink("old", scratch / "current")
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    _sync_tree(scratch)
    _sync_folder(scratch.parent)
    return True


def _switch_links(scratch: Path, names: list[str]) -> None:
    for name in names:
        (scratch.parent / name).parent.mkdir(parents=True, exist_ok=True)
        _place_link(scratch, scratch.parent / name, _link_text(scratch, name))
    _sync_parents(scratch.parent, names)
    _place_link(scratch, scratch / "current", "new")
    _sync_folder(scratch)


def _link_text(scratch: Path, name: str) -> str:
    return "../" * name.count("/") + f"{scratch.name}/current/{name}"


def _place_link(scratch: Path, path: Path, text: str) -> None:
    os.symlink(text, scratch / "link")
    os.replace(scratch / "link", path)


def _record_renames(scratch: Path, names: list[str]) -> None:
    """Without links there is no single step. Leave a record, from which whoever comes next can finish."""
    for name in names:
        marker = scratch / "outdated" / name
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    _sync_tree(scratch)
    os.rename(scratch / "new", scratch / "ready")
    _sync_folder(scratch)


def _settle(scratch: Path) -> None:
    """Leave the folder with plain files, and in no need of `scratch`. This may be stopped and run again."""
    if (scratch / "current").is_symlink():
        _settle_links(scratch)
    elif (scratch / "ready").is_dir():
        _finish_renames(scratch)


def _settle_links(scratch: Path) -> None:
    folder = scratch.parent
    names = sorted({*_files(scratch / "old"), *_files(scratch / "new")})
    for name in names:
        link = folder / name
        if not link.is_symlink() or os.readlink(link) != _link_text(scratch, name):
            continue
        if os.path.lexists(scratch / "current" / name):
            os.replace(scratch / "current" / name, link)
        else:
            _remove(folder, name)
    _sync_parents(folder, names)
    (scratch / "current").unlink()


def _finish_renames(scratch: Path) -> None:
    """Weights leave first and arrive last, so in between the folder does not open at all, rather than as a mixture."""
    folder = scratch.parent

    def weights_last(name: str) -> tuple[bool, str]:
        return ".safetensors" in name.lower(), name

    for name in sorted(_files(scratch / "outdated"), key=weights_last, reverse=True):
        _remove(folder, name)
        (scratch / "outdated" / name).unlink()
    _sync_tree(scratch / "outdated")
    names = sorted(_files(scratch / "ready"), key=weights_last)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(scratch / "ready" / name, folder / name)
    _sync_parents(folder, names)
    shutil.rmtree(scratch / "ready")


def _tidy(folder: Path) -> None:
    """Settle what stopped saves have left, and free their space. The caller holds the folder's lock."""
    for scratch in folder.glob(f"{_SCRATCH_PREFIX}*"):
        if scratch.is_symlink() or not scratch.is_dir():
            continue
        with suppress(PermissionError):  # another user's
            _settle(scratch)
            if _is_abandoned(scratch):
                _remove_if_settled(scratch)


def _this_host() -> str:
    return f"@{socket.gethostname()}"


def _is_abandoned(scratch: Path) -> bool:
    try:
        # Some shared mounts keep each machine's locks to itself, so another machine's save gets time to finish.
        age = time.time() - scratch.stat().st_mtime
        if not scratch.name.endswith(_this_host()) and age < _LONGEST_SAVE_SECONDS:
            return False
        with open(scratch / "lock", "r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except OSError:  # it is held, or is another user's, or there is no telling
        return False
    return True


def _remove_if_settled(scratch: Path) -> None:
    if not (scratch / "current").is_symlink() and not (scratch / "ready").is_dir():
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _folder_locked(folder: Path) -> Iterator[None]:
    """The lock is a file, since NFS locks no folders, and its holder removes it."""
    path = folder / _FOLDER_LOCK
    while True:
        with _open_lock(path) as lock:
            _lock(lock.fileno())
            try:
                is_current = os.path.samestat(os.fstat(lock.fileno()), os.stat(path))
            except FileNotFoundError:
                is_current = False
            if not is_current:  # the holder that was waited for has removed this one
                continue
            try:
                yield
            finally:
                with suppress(FileNotFoundError, PermissionError):
                    path.unlink()
                _lock(lock.fileno(), fcntl.LOCK_UN)  # closing is not enough if another thread has forked
            return


def _open_lock(path: Path) -> IO[str]:
    try:
        return open(path, "a")
    except PermissionError:
        if not path.exists():
            raise
        return open(path)  # another user's, in a folder such as /tmp


def _lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> None:
    with _where_supported():
        fcntl.flock(descriptor, operation)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _files(root: Path) -> list[str]:
    """The names of all that lies below `root`, other than folders."""
    names = []
    for parent, _, files in os.walk(root):
        names += [Path(parent, file).relative_to(root).as_posix() for file in files]
    return names


def _remove(folder: Path, name: str) -> None:
    """A file, and its subfolder if it was the last one there."""
    path = folder / name
    path.unlink(missing_ok=True)
    if path.parent != folder:
        with suppress(OSError):
            path.parent.rmdir()


def _make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_folder(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    with _where_supported():
        _sync(folder)


def _sync_parents(folder: Path, names: list[str]) -> None:
    for parent in {folder, *((folder / name).parent for name in names)}:
        if parent.is_dir():
            _sync_folder(parent)


def _sync_tree(root: Path) -> None:
    """The folders at and below `root`."""
    for parent, _, _ in os.walk(root):
        _sync_folder(Path(parent))
