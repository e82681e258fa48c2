"""Local files, read through the page cache or around it."""

from __future__ import annotations

import errno
import functools
import os
import random
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuload.errors import fault
from gpuload.storage.disk import open_without_blocking
from gpuload.storage.store import PAGE, Blob, Found, Tuning
from gpuload.storage.switching import is_placeholder

_MOST_BUFFERS = 1024  # IOV_MAX
_LEAST_PROBED_BYTES = 16 << 20  # a smaller file is read about as soon as it is probed
_PROBES = 8  # random places at which a file is tested for being in the page cache
_DIRECT_REFUSALS = (errno.EINVAL, errno.EFAULT)  # how a file system, and pinned memory, refuse O_DIRECT

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MOUNTS = Path("/proc/self/mounts")
_LOCAL_FILE_SYSTEMS = {"btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
# With FUSE, which is named "fuse.PROGRAM", the path may also lead to a private disk, but then the times differ.
_SHARED_FILE_SYSTEMS = {"beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre", "nfs", "nfs4", "smb3", "wekafs"}


def _file_system_of(path: Path) -> str:
    """Its type, such as "ext4". "" where the system does not say."""
    device = os.stat(path).st_dev
    return _file_system_at(os.path.realpath(path), device)


@functools.lru_cache(maxsize=1024)
def _file_system_at(real_path: str, device: int) -> str:
    """`device` makes a new mount miss the cache."""
    kinds = {}  # by mount point; a later mount hides an earlier one
    with suppress(OSError):
        for line in _MOUNTS.read_text(errors="surrogateescape").splitlines():
            _, mount_point, kind, *_ = line.split(" ")
            kinds[Path(mount_point.replace("\\040", " "))] = kind.partition(".")[0]
    path = Path(real_path)
    return next((kinds[above] for above in (path, *path.parents) if above in kinds), "")


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """What tells that a file has changed. `cp -p` over a file changes only its ctime.

    The inode is left out, as some FUSE mounts renumber files that have not changed.
    """
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_unchanged(blob: Blob, status: os.stat_result, tensor: str | None) -> None:
    if _version(status) == blob.version:
        return
    change = "changed"
    if status.st_size < blob.size:
        change = f"shrank from {blob.size} to {status.st_size} bytes"
    raise fault(blob, f"the file {change} after its header was read; open it again once it is complete", tensor)


@dataclass(frozen=True)
class Folder:
    """A `Store` on a file system. Links stay unresolved: in the Hub's cache, siblings lie beside the link."""

    path: Path

    # A core reads 6 to 8 GB/s from the page cache, so a PCIe 5 bus takes eight lanes or more.
    tuning = Tuning(window=16 << 20, cpu_window=4 << 20, gap=PAGE, row_gap=128 << 10, fewest_lanes=4, most_lanes=16)

    def __str__(self) -> str:
        return str(self.path)

    def location(self, name: str) -> str:
        return str(self.path / name)

    def below(self, folder: str) -> Folder:
        return Folder(self.path / folder)

    def names(self) -> list[str]:
        names = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if not os.path.isdir(entry):
                    names.append(entry.name)
                elif not entry.name.startswith(".") and os.access(entry, os.R_OK | os.X_OK):
                    names += [f"{entry.name}/{name}" for name in os.listdir(entry)]
        return [name for name in names if not is_placeholder(self.path / name)]

    def lists(self, name: str) -> bool:
        return os.path.lexists(self.path / name) and not is_placeholder(self.path / name)

    def blob(self, name: str) -> Blob:
        location = self.location(name)
        try:
            status = os.stat(location)
        except UnicodeEncodeError:  # the name came from an index
            raise fault(location, "this locale cannot spell the file's name; set PYTHONUTF8=1") from None
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise fault(location, "this is not a regular file; save it to disk first")
        return Blob(location, status.st_size, _version(status), self, name)

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        with open(blob.location, "rb", opener=open_without_blocking) as file:
            _require_unchanged(blob, os.fstat(file.fileno()), None)
            file.seek(offset)
            remaining = max(blob.size - offset, 0)
            data = file.read(min(nbytes, remaining))
            _require_unchanged(blob, os.fstat(file.fileno()), None)
        return data

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        _require_unchanged(blob, os.stat(blob.location), tensor)

    @property
    def is_local(self) -> bool:
        return _file_system_of(self.path) in _LOCAL_FILE_SYSTEMS

    def identity(self, blob: Blob) -> str:
        """Only one kernel's inode is sure to be one file. Other machines know a shared file by its path and times."""
        status = os.stat(blob.location)
        _require_unchanged(blob, status, None)
        if _file_system_of(Path(blob.location)) in _SHARED_FILE_SYSTEMS:
            return f"{os.path.realpath(blob.location)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        boot = _BOOT_ID.read_text().strip()
        return f"{boot} {status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns}"

    def is_cached(self, blob: Blob) -> bool | None:
        if blob.size < _LEAST_PROBED_BYTES or not hasattr(os, "RWF_NOWAIT"):
            return None
        places = random.Random()  # a probe caches its page, so no two loads may probe the same ones
        misses = 0
        with open(blob.location, "rb", buffering=0, opener=open_without_blocking) as file:
            for _ in range(_PROBES):
                try:
                    os.preadv(file.fileno(), [bytearray(1)], places.randrange(blob.size), os.RWF_NOWAIT)
                except BlockingIOError:  # the read would have had to wait for the disk
                    misses += 1
                except OSError:  # tmpfs, FUSE and network mounts refuse the flag
                    return None
        return misses <= _PROBES // 2

    def open(self, blob: Blob, direct: bool) -> FileReader:
        return FileReader(blob, direct)


class FileReader:
    """A `Reader` on one descriptor. Where O_DIRECT is refused, it goes on through the page cache."""

    retries = 0

    def __init__(self, blob: Blob, direct: bool) -> None:
        self.blob = blob
        self.direct = direct and hasattr(os, "O_DIRECT")
        self.descriptor = self._open()
        self.is_checked = False

    def _open(self) -> int:
        if self.direct:
            try:
                return open_without_blocking(self.blob.location, os.O_RDONLY | os.O_DIRECT)
            except OSError as error:
                if error.errno not in _DIRECT_REFUSALS:
                    raise
                self.direct = False
        return open_without_blocking(self.blob.location, os.O_RDONLY)

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        if not self.is_checked:  # a link may have led elsewhere just as it was opened, and lead back by the end
            _require_unchanged(self.blob, os.fstat(self.descriptor), tensor)
            self.is_checked = True
        first = 0  # the first buffer that is not full
        while first < len(buffers) and offset < self.blob.size:
            nbytes = self._read_once(offset, buffers[first : first + _MOST_BUFFERS])
            if not nbytes:
                _require_unchanged(self.blob, os.fstat(self.descriptor), tensor)
                raise fault(self.blob, "the file ended before its data did; check the disk or the mount", tensor)
            offset += nbytes
            while first < len(buffers) and nbytes >= len(buffers[first]):
                nbytes -= len(buffers[first])
                first += 1
            if nbytes:  # the read ended within a buffer
                buffers[first] = buffers[first][nbytes:]

    def _read_once(self, offset: int, buffers: list[memoryview]) -> int:
        """One system call. Returns the bytes read, which may be fewer than the buffers hold."""
        try:
            return os.preadv(self.descriptor, buffers, offset)
        except OSError as error:
            if not (self.direct and error.errno in _DIRECT_REFUSALS):
                error.filename = self.blob.location
                raise
        self._reopen_buffered()
        return self._read_once(offset, buffers)

    def _reopen_buffered(self) -> None:
        direct_descriptor = self.descriptor
        self.direct = False
        self.descriptor = self._open()
        os.close(direct_descriptor)

    def cancel(self) -> None:
        """A system call cannot be stopped. On a mount that hangs, its thread is left behind with its buffer."""

    def close(self) -> None:
        os.close(self.descriptor)


def find(path: str | os.PathLike[str]) -> Found:
    """The file or folder that a path names, as a user typed it."""
    absolute = Path(os.path.expanduser(path)).absolute()
    if absolute.is_dir():
        return Found(Folder(absolute), "")
    if absolute.exists():
        return Found(Folder(absolute.parent), absolute.name)
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(absolute))
