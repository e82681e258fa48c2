"""A save's scratch folder, from its making to its removal, while other saves may run or may have died.

Files are written to a hidden scratch folder within their destination, and `switching` then puts them in place.
"""

import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpuload.saving import disk, switching
from gpuload.storage.local import SCRATCH_PREFIX

_LONGEST_SAVE_SECONDS = 24 * 3600


@contextmanager
def replace_files(folder: Path, outdated: Callable[[], set[str]]) -> Iterator[Path]:
    """Yield an empty folder to write in. If the body returns, its files take their places in `folder` together.

    `outdated` names the files of `folder` that go in the same step, and raises if the save must not happen. It is
    called before the body and again after it, each time with other saves locked out.
    """
    disk.make_folder(folder)
    scratch = folder / f"{SCRATCH_PREFIX}{uuid.uuid4().hex[:12]}{_host_suffix()}"
    new = scratch / "new"
    with ExitStack() as cleanup:
        with disk.lock_folder(folder):
            _clear_stopped_saves(folder)
            outdated()
            cleanup.callback(_remove_if_settled, scratch)
            new.mkdir(parents=True)
            # Other saves tell by this lock that the scratch folder is still in use.
            in_use = cleanup.enter_context(open(scratch / "lock", "w"))
            disk.lock(in_use)

        yield new

        for name in disk.files_below(new):
            disk.sync(new / name)
        with disk.lock_folder(folder):
            _clear_stopped_saves(folder)
            # This raises if somebody has cleared the scratch folder away, since `new` then lacks the first files.
            os.stat(scratch / "lock")
            switching.switch(scratch, outdated())


def _clear_stopped_saves(folder: Path) -> None:
    """Settle what killed saves have left, and free their space. The caller holds the folder's lock."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        if scratch.is_symlink() or not scratch.is_dir():
            continue
        with suppress(PermissionError):  # another user's
            switching.settle(scratch)
            if _is_abandoned(scratch):
                _remove_if_settled(scratch)


def _host_suffix() -> str:
    return f"@{socket.gethostname()}"


def _is_abandoned(scratch: Path) -> bool:
    """Whether the save that made this scratch folder is no longer running."""
    try:
        age = time.time() - scratch.stat().st_mtime
    except OSError:  # its own save has just removed it, or there is no telling
        return False
    # Some shared mounts keep each machine's locks to itself, so another machine's save gets time to finish.
    is_from_this_host = scratch.name.endswith(_host_suffix())
    if not is_from_this_host and age < _LONGEST_SAVE_SECONDS:
        return False
    return disk.is_unlocked(scratch / "lock")


def _remove_if_settled(scratch: Path) -> None:
    if switching.is_settled(scratch):
        shutil.rmtree(scratch, ignore_errors=True)
