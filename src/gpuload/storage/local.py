"""Local files, read through the page cache or around it."""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import random
import resource
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec

from gpuload.errors import file_error
from gpuload.storage.mounts import LOCAL_FILE_SYSTEMS, SHARED_FILE_SYSTEMS, boot_id, call_interruptibly, file_system_of
from gpuload.storage.store import PAGE, Blob, Found, Tuning
from gpuload.storage.waiting import Result, call_in_background

Rest = ParamSpec("Rest")

SCRATCH_PREFIX = ".gpuload-save-"  # begins the name of a save's hidden folder

_MOST_BUFFERS = 1024  # IOV_MAX
_LEAST_PROBED_BYTES = 16 << 20  # a smaller file is read about as soon as it is probed
_PROBES = 8  # random places at which a file is tested for being in the page cache
_SAMPLES = 8  # places at which a file whose ctime has changed is compared with what it was
_SAMPLE_BYTES = 512
_DIRECT_REFUSALS = (errno.EINVAL, errno.EFAULT)  # how a file system, and pinned memory, refuse O_DIRECT


class _FileVersion(NamedTuple):
    """What tells that a file has changed."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    attributes: tuple[int, ...]  # those that change its ctime and none of its bytes
    samples: bytes | None  # a digest of some of its bytes


def _version_of(status: os.stat_result, samples: bytes | None = None) -> _FileVersion:
    attributes = (status.st_mode, status.st_uid, status.st_gid, status.st_nlink)
    return _FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, attributes, samples)


def _digest_samples(location: str, size: int) -> bytes:
    """A digest of a few hundred bytes at each of some places from the file's start to its end."""
    digest = hashlib.sha256()
    last = max(size - _SAMPLE_BYTES, 0)
    descriptor = open_without_blocking(location, os.O_RDONLY)
    try:
        for number in range(_SAMPLES):
            digest.update(os.pread(descriptor, _SAMPLE_BYTES, last * number // (_SAMPLES - 1)))
    finally:
        os.close(descriptor)
    return digest.digest()


def _is_unchanged(blob: Blob, now: _FileVersion) -> bool:
    """Whether a file still has the blob's bytes.

    `cp -p` and `rsync -t` restore the mtime. So a new ctime passes only where `chmod` or the like explains it.
    """
    then = blob.version
    assert isinstance(then, _FileVersion)
    if (now.size, now.mtime_ns) != (then.size, then.mtime_ns):
        return False
    if now.ctime_ns == then.ctime_ns:  # whatever the inode, as some FUSE mounts renumber files
        return True
    is_explained = now.inode == then.inode and now.attributes != then.attributes
    return is_explained and then.samples is not None and then.samples == _digest_samples(blob.location, blob.size)


def _blocks_read() -> int:
    """How many blocks this thread has had read from any disk."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def _require_unchanged(blob: Blob, status: os.stat_result, tensor: str | None) -> None:
    if _is_unchanged(blob, _version_of(status)):
        return
    change = "changed"
    if status.st_size < blob.size:
        change = f"shrank from {blob.size} to {status.st_size} bytes"
    raise file_error(blob, f"the file {change} after its header was read; open it again once it is complete", tensor)


def open_without_blocking(path: str, flags: int) -> int:
    """`os.open`, but a pipe that has taken a file's place does not make it wait for ever."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def _is_placeholder(path: Path) -> bool:
    """Whether this is a dangling link that a save made, for a file that only its old or its new checkpoint has."""
    return os.path.islink(path) and not os.path.exists(path) and SCRATCH_PREFIX in os.readlink(path)


def _interruptible(method: Callable[Concatenate[Folder, Rest], Result]) -> Callable[Concatenate[Folder, Rest], Result]:
    """Run a method on another thread unless the folder is local, since a mount that hangs ignores Ctrl-C."""

    @functools.wraps(method)
    def call(folder: Folder, /, *arguments: Rest.args, **keywords: Rest.kwargs) -> Result:
        if folder.is_local:
            return method(folder, *arguments, **keywords)
        return call_in_background(lambda: method(folder, *arguments, **keywords))

    return call


@dataclass(frozen=True)
class Folder:
    """A `Store` on a file system. Links stay unresolved: in the Hub's cache, siblings lie beside the link."""

    path: Path
    file: str = field(default="", compare=False, repr=False)  # a blob's name, which may link to another file system

    # A core reads 6 to 8 GB/s from the page cache, so a PCIe 5 bus takes eight lanes or more.
    tuning = Tuning(window=32 << 20, cpu_window=4 << 20, gap=PAGE, row_gap=128 << 10, least_depth=4)

    def __str__(self) -> str:
        return str(self.path)

    def location(self, name: str) -> str:
        return str(self.path / name)

    def below(self, folder: str) -> Folder:
        return Folder(self.path / folder)

    def names(self) -> list[str]:
        return call_in_background(self._names)  # any entry may be a link into a mount that hangs

    def _names(self) -> list[str]:
        names = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if not os.path.isdir(entry):
                    names.append(entry.name)
                elif not entry.name.startswith(".") and os.access(entry, os.R_OK | os.X_OK):
                    names += [f"{entry.name}/{name}" for name in os.listdir(entry)]
        return [name for name in names if not _is_placeholder(self.path / name)]

    def lists(self, name: str) -> bool:
        path = self.path / name
        return call_interruptibly(lambda: os.path.lexists(path) and not _is_placeholder(path), path)

    def blob(self, name: str) -> Blob:
        return Folder(self.path, name)._blob(name)

    @_interruptible
    def _blob(self, name: str) -> Blob:
        location = self.location(name)
        status = os.stat(location)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise file_error(location, "this is not a regular file; save it to disk first")
        # Through FUSE each sample may be a request to a bucket, and a large one. Buckets have no modes to change.
        samples = None if self._file_system == "fuse" else _digest_samples(location, status.st_size)
        return Blob(location, status.st_size, _version_of(status, samples), self, name)

    @_interruptible
    def read(self, blob: Blob, offset: int, nbytes: int) -> bytes:
        with open(blob.location, "rb", opener=open_without_blocking) as file:
            _require_unchanged(blob, os.fstat(file.fileno()), None)
            file.seek(offset)
            remaining = max(blob.size - offset, 0)
            data = file.read(min(nbytes, remaining))
            _require_unchanged(blob, os.fstat(file.fileno()), None)
        return data

    @_interruptible
    def require_unchanged(self, blob: Blob, tensor: str) -> None:
        _require_unchanged(blob, os.stat(blob.location), tensor)

    @functools.cached_property
    def _file_system(self) -> str:
        return file_system_of(self.path / self.file)

    @property
    def is_local(self) -> bool:
        return self._file_system in LOCAL_FILE_SYSTEMS

    @_interruptible
    def identity(self, blob: Blob) -> str:
        """Only one kernel's inode is sure to be one file. Other machines know a shared file by its path and times."""
        status = os.stat(blob.location)
        _require_unchanged(blob, status, None)
        if self._file_system in SHARED_FILE_SYSTEMS:
            return f"{os.path.realpath(blob.location)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return f"{boot_id()} {status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns}"

    @_interruptible
    def is_cached(self, blob: Blob) -> bool | None:
        if blob.size < _LEAST_PROBED_BYTES or not hasattr(os, "RWF_NOWAIT"):
            return None
        places = random.Random()  # a probe caches its page, so no two loads may probe the same ones
        misses = 0
        with open(blob.location, "rb", buffering=0, opener=open_without_blocking) as file:
            for _ in range(_PROBES):
                blocks_before = _blocks_read()
                try:
                    os.preadv(file.fileno(), [bytearray(1)], places.randrange(blob.size), os.RWF_NOWAIT)
                except BlockingIOError:  # the read would have had to wait for the disk
                    misses += 1
                except OSError:  # tmpfs, FUSE and network mounts refuse the flag
                    return None
                else:  # a probe starts a read, which a fast disk may finish in time
                    misses += _blocks_read() > blocks_before
        return misses <= _PROBES // 2

    def open(self, blob: Blob, direct: bool) -> FileReader:
        return FileReader(blob, direct)


class FileReader:
    """A `BlobReader` on one descriptor. Where O_DIRECT is refused, it goes on through the page cache."""

    retries = 0

    def __init__(self, blob: Blob, direct: bool) -> None:
        self.blob = blob
        self.direct = direct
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
                raise file_error(self.blob, "the file ended before its data did; check the disk or the mount", tensor)
            offset += nbytes
            while first < len(buffers) and nbytes >= len(buffers[first]):
                nbytes -= len(buffers[first])
                first += 1
            if nbytes:  # the read ended within a buffer
                buffers[first] = buffers[first][nbytes:]

    def _read_once(self, offset: int, buffers: list[memoryview]) -> int:
        """Make one system call, and return the bytes read, which may be fewer than the buffers hold."""
        try:
            return os.preadv(self.descriptor, buffers, offset)
        except OSError as error:
            if not (self.direct and error.errno in _DIRECT_REFUSALS):
                error.filename = self.blob.location
                raise
        direct_descriptor = self.descriptor
        self.direct = False
        self.descriptor = self._open()
        os.close(direct_descriptor)
        return self._read_once(offset, buffers)

    def cancel(self) -> None:
        """A system call cannot be stopped. On a mount that hangs, its thread is left behind with its buffer."""

    def close(self) -> None:
        os.close(self.descriptor)


def find(path: str | os.PathLike[str]) -> Found:
    """The file or folder that a path names, as a user typed it."""
    absolute = Path(os.path.expanduser(path)).absolute()
    return call_interruptibly(lambda: _find(absolute), absolute)


def exists(path: str) -> bool:
    return call_interruptibly(lambda: os.path.exists(path), path)


def _find(absolute: Path) -> Found:
    if absolute.is_dir():
        return Found(Folder(absolute), "")
    if absolute.exists():
        return Found(Folder(absolute.parent), absolute.name)
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(absolute))
