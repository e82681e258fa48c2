"""Which file system a path lies on, and calls that cannot hang this thread even if that one does."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuload.storage.waiting import Result, call_in_background

LOCAL_FILE_SYSTEMS = {"btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
# With FUSE, which is named "fuse.PROGRAM", the path may also lead to a private disk, but then the times differ.
SHARED_FILE_SYSTEMS = {"beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre", "nfs", "nfs4", "smb3", "wekafs"}

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
MOUNT_TABLE = Path("/proc/self/mounts")
_MOST_LINKS = 40  # as in the kernel


def boot_id() -> str:
    """Text that tells this machine from every other."""
    return _BOOT_ID.read_text().strip()


def file_system_of(path: Path) -> str:
    """The type of the file system that a path lies on, such as "ext4", or "" where the system does not say."""
    real_path = Path(call_interruptibly(lambda: os.path.realpath(path), path))
    kinds = _read_mounts()
    return next((kinds[str(above)] for above in (real_path, *real_path.parents) if str(above) in kinds), "")


def call_interruptibly(call: Callable[[], Result], path: str | Path) -> Result:
    """Make a call on another thread unless the path is local, since a mount that hangs ignores Ctrl-C."""
    return call() if _stays_local(path) else call_in_background(call)


def _stays_local(path: str | Path) -> bool:
    """Follow the path and its links, and stop short of touching any file system that is not local."""
    kinds = _read_mounts()
    reached = "/"
    ahead = list(Path(path).absolute().parts)
    links = 0
    while ahead and kinds and links < _MOST_LINKS:
        step = os.path.normpath(os.path.join(reached, ahead.pop(0)))
        if step in kinds and kinds[step] not in LOCAL_FILE_SYSTEMS:
            return False
        try:
            ahead[:0] = Path(os.readlink(step)).parts
            links += 1
        except (OSError, ValueError):  # it is no link
            reached = step
    return not ahead


def _read_mounts() -> dict[str, str]:
    """Each file system's type, by its mount point."""
    with suppress(OSError):
        return _parse_mounts(MOUNT_TABLE.read_bytes())
    return {}


@functools.lru_cache(maxsize=1)
def _parse_mounts(table: bytes) -> dict[str, str]:
    kinds = {}  # a later mount hides an earlier one
    for line in os.fsdecode(table).split("\n")[:-1]:
        _, mount_point, kind, *_ = line.split(" ")
        kinds[mount_point.replace("\\040", " ")] = kind.partition(".")[0]
    return kinds
