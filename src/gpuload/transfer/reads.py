"""File reads: through the page cache into any buffers, or around it into an aligned one."""

import errno
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpuload.lazy import Piece
from gpuload.readers.header import require_unchanged
from gpuload.transfer.settings import PAGE

_MOST_BUFFERS = 1024  # IOV_MAX
_SMALL_FILE = 16 << 20
_PROBES = 8


def is_cold(path: str, size: int) -> bool:
    """Whether this is a local file that is mostly not in the page cache, the one case where O_DIRECT wins."""
    if size < _SMALL_FILE or not hasattr(os, "RWF_NOWAIT"):
        return False
    misses, places = 0, random.Random()  # a probe caches its page, so no two loads may probe the same ones
    with open(path, "rb", buffering=0) as stream:
        for _ in range(_PROBES):
            try:
                os.preadv(stream.fileno(), [bytearray(1)], places.randrange(size), os.RWF_NOWAIT)
            except BlockingIOError:
                misses += 1
            except OSError:  # tmpfs, FUSE and network mounts refuse the flag
                return False
    return misses > _PROBES // 2


@contextmanager
def _opened(piece: Piece, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(piece.file.path, os.O_RDONLY | flags)
    try:
        yield descriptor
    except OSError as error:
        error.filename = piece.file.path
        raise
    finally:
        os.close(descriptor)
    require_unchanged(piece.file, piece.name)


def _ended_early(piece: Piece) -> Exception:
    require_unchanged(piece.file, piece.name)
    return piece.fault("the file ended before its data did; check the disk or the mount")


def _fill(descriptor: int, piece: Piece, offset: int, buffers: list[memoryview]) -> None:
    buffers, first = [buffer for buffer in buffers if buffer], 0
    while first < len(buffers):
        got = os.preadv(descriptor, buffers[first : first + _MOST_BUFFERS], offset)
        if not got:
            raise _ended_early(piece)
        offset += got
        while first < len(buffers) and got >= len(buffers[first]):
            got, first = got - len(buffers[first]), first + 1
        if got:
            buffers[first] = buffers[first][got:]


def read_scattered(piece: Piece, offset: int, buffers: list[memoryview]) -> None:
    """One range of the piece's file, dealt into the buffers in turn."""
    with _opened(piece) as descriptor:
        _fill(descriptor, piece, offset, buffers)


def read_runs(piece: Piece, offsets: Sequence[int], run: int, into: memoryview) -> None:
    """Equal runs, packed back to back. A gap under a page is read and dropped, as it would spare the disk nothing."""
    dropped = memoryview(bytearray(PAGE))
    with _opened(piece) as descriptor:
        start, end, buffers = offsets[0], offsets[0], list[memoryview]()
        for index, offset in enumerate(offsets):
            if offset - end >= PAGE:
                _fill(descriptor, piece, start, buffers)
                start, end, buffers = offset, offset, []
            buffers += dropped[: offset - end], into[index * run : (index + 1) * run]
            end = offset + run
        _fill(descriptor, piece, start, buffers)


def read_direct(piece: Piece, offset: int, nbytes: int, aligned: memoryview) -> int | None:
    """Read the pages around a range. Returns where in the buffer the range starts, or None if O_DIRECT is refused."""
    skew, done = offset % PAGE, 0
    end = skew + nbytes + -(skew + nbytes) % PAGE
    try:
        with _opened(piece, getattr(os, "O_DIRECT", 0)) as descriptor:
            while done < skew + nbytes:
                got = os.preadv(descriptor, [aligned[done:end]], offset - skew + done)
                if not got:
                    raise _ended_early(piece)
                done += got
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):  # the file system's refusal, and the pinned memory's
            raise
        return None
    return skew
