"""Local files, read through the page cache or around it."""

from __future__ import annotations

import errno
import os
import random
import stat
from dataclasses import dataclass
from pathlib import Path

from gpuload.errors import fault
from gpuload.storage.replacing import is_placeholder
from gpuload.storage.store import PAGE, Blob, Tuning

_MOST_BUFFERS = 1024  # IOV_MAX
_SMALL_FILE = 16 << 20
_PROBES = 8
_DIRECT_REFUSALS = (errno.EINVAL, errno.EFAULT)  # the file system's, and the pinned memory's


def _version(status: os.stat_result) -> tuple[int, int, int]:
    # `cp -p` over a file changes only its ctime. The inode is left out, as some FUSE mounts renumber unchanged files.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_unchanged(blob: Blob, status: os.stat_result, tensor: str | None) -> None:
    if _version(status) == blob.version:
        return
    change = "changed"
    if status.st_size < blob.size:
        change = f"shrank from {blob.size} to {status.st_size} bytes"
    raise fault(blob, f"the file {change} after its header was read; open it again once it is complete", tensor)


def _opener(path: str, flags: int) -> int:
    """The path may have become a pipe since it was looked at, and opening that must not block."""
    return os.open(path, flags | os.O_NONBLOCK)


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
        status = os.stat(location)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise fault(location, "this is not a regular file; save it to disk first")
        return Blob(location, status.st_size, _version(status), self, name)

    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        with open(blob.location, "rb", opener=_opener) as file:
            _require_unchanged(blob, os.fstat(file.fileno()), None)
            file.seek(offset)
            data = file.read(min(nbytes, max(blob.size - offset, 0)))
            _require_unchanged(blob, os.fstat(file.fileno()), None)
        return data

    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        _require_unchanged(blob, os.stat(blob.location), tensor)

    def is_cold(self, blob: Blob) -> bool:
        """O_DIRECT wins only for a file on a local disk that is mostly not in the page cache."""
        if blob.size < _SMALL_FILE or not hasattr(os, "RWF_NOWAIT"):
            return False
        places = random.Random()  # a probe caches its page, so no two loads may probe the same ones
        misses = 0
        with open(blob.location, "rb", buffering=0, opener=_opener) as file:
            for _ in range(_PROBES):
                try:
                    os.preadv(file.fileno(), [bytearray(1)], places.randrange(blob.size), os.RWF_NOWAIT)
                except BlockingIOError:
                    misses += 1
                except OSError:  # tmpfs, FUSE and network mounts refuse the flag
                    return False
        return misses > _PROBES // 2

    def open(self, blob: Blob, direct: bool) -> FileReader:
        return FileReader(blob, direct)


class FileReader:
    """A `Reader` on one descriptor. Where O_DIRECT is refused, it goes on through the page cache."""

    def __init__(self, blob: Blob, direct: bool) -> None:
        self.blob = blob
        self.direct = direct and hasattr(os, "O_DIRECT")
        self.descriptor = self._open()
        self.is_checked = False

    def _open(self) -> int:
        if self.direct:
            try:
                return _opener(self.blob.location, os.O_RDONLY | os.O_DIRECT)
            except OSError as error:
                if error.errno not in _DIRECT_REFUSALS:
                    raise
                self.direct = False
        return _opener(self.blob.location, os.O_RDONLY)

    def read(self, offset: int, buffers: list[memoryview], tensor: str) -> None:
        if not self.is_checked:  # a link may have led elsewhere just as it was opened, and lead back by the end
            _require_unchanged(self.blob, os.fstat(self.descriptor), tensor)
            self.is_checked = True
        first = 0  # the first buffer that is not full
        while first < len(buffers) and offset < self.blob.size:
            got = self._read_once(offset, buffers[first : first + _MOST_BUFFERS])
            if not got:
                _require_unchanged(self.blob, os.fstat(self.descriptor), tensor)
                raise fault(self.blob, "the file ended before its data did; check the disk or the mount", tensor)
            offset += got
            while first < len(buffers) and got >= len(buffers[first]):
                got -= len(buffers[first])
                first += 1
            if got:  # a read may be short
                buffers[first] = buffers[first][got:]

    def _read_once(self, offset: int, buffers: list[memoryview]) -> int:
        try:
            return os.preadv(self.descriptor, buffers, offset)
        except OSError as error:
            if not (self.direct and error.errno in _DIRECT_REFUSALS):
                error.filename = self.blob.location
                raise
        self.direct = False
        refused, self.descriptor = self.descriptor, self._open()
        os.close(refused)
        return self._read_once(offset, buffers)

    def close(self) -> None:
        os.close(self.descriptor)


def find(path: str | os.PathLike[str]) -> tuple[Folder, str]:
    """The store for a path as a user typed it, and the file's name in it, which is "" for a folder."""
    found = Path(os.path.expanduser(path)).absolute()
    if found.is_dir():
        return Folder(found), ""
    if found.exists():
        return Folder(found.parent), found.name
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(found))
