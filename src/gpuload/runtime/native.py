"""All use of ctypes. A lane copies by address, because a tensor view for each copy costs more than the bus allows."""

import ctypes
import functools
import mmap
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import torch

# Everything that the process has linked, which includes torch's own CUDA runtime and OpenMP. Calls drop the GIL.
_process = ctypes.CDLL(None)
_set_omp_threads = getattr(_process, "omp_set_num_threads", None)
CAN_RUN_ALONE = _set_omp_threads is not None

_ViewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_size_t, c_int)
_view_of_memory = _ViewFunction(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200  # PyBUF_WRITE

_TO_HOST = 2  # cudaMemcpyDeviceToHost
_BY_ADDRESS = 4  # cudaMemcpyDefault, with which the source may be on the host or on the GPU
_NON_BLOCKING = 1  # such a stream does not wait for the default one


def run_alone() -> None:
    """Keep this thread's torch operations on this thread, where `torch.set_num_threads` would reach others too.

    An operation on several threads ends only when the slowest does. Where lanes already occupy every core, that wait
    can be ten times as long as the work.
    """
    torch.set_flush_denormal(False)  # a thread inherits this from the one that started it, and it would change values
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    if _set_omp_threads is not None:
        _set_omp_threads(1)


def advise_huge_pages(address: int, nbytes: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _process.madvise(c_void_p(address + skipped), c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Give the C heap's free pages back to the system, where the C library can."""
    with suppress(AttributeError):
        _process.malloc_trim(0)


def memory_at(address: int, nbytes: int) -> memoryview:
    """Host memory that something else keeps alive."""
    view: memoryview = _view_of_memory(address, nbytes, _WRITABLE)
    return view


@functools.cache
def _cuda(name: str, *argument_types: Any, result: Any = c_int) -> Any:
    """A function of the CUDA runtime, or its twin in ROCm."""
    prefix = "hip" if torch.version.hip else "cuda"
    function = _process[prefix + name]
    function.argtypes = argument_types
    function.restype = result
    return function


def _cuda_error(code: int) -> RuntimeError:
    _cuda("GetLastError")()  # or torch would report it again, for some other call
    describe = _cuda("GetErrorString", c_int, result=c_char_p)
    return RuntimeError(f"CUDA error: {describe(code).decode()}")


@functools.cache
def side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """A stream that lives as long as the process. It is not from torch's pool, so no caller can be given it too."""
    handle = c_void_p()
    create = _cuda("StreamCreateWithFlags", c_void_p, c_uint)
    with torch.cuda.device(device):
        if code := create(ctypes.byref(handle), _NON_BLOCKING):
            raise _cuda_error(code)
    return torch.cuda.ExternalStream(handle.value, device)


class HostCopier:
    """Copies to the CPU's own memory, each done when its call returns."""

    handle = 0  # of a stream

    def send(self, destination: int, source: int, nbytes: int) -> None:
        """From the host to the device, by address."""
        ctypes.memmove(destination, source, nbytes)

    def send_rows(self, destination: int, source: int, rows: int, row_bytes: int, pitch: int) -> None:
        """Rows that lie `pitch` apart in the source land back to back."""
        shape = (rows, row_bytes)
        spaced = np.ndarray(shape, np.uint8, memory_at(source, (rows - 1) * pitch + row_bytes), strides=(pitch, 1))
        dense = np.ndarray(shape, np.uint8, memory_at(destination, rows * row_bytes))
        dense[:] = spaced

    def receive(self, destination: int, source: int, nbytes: int) -> None:
        """From the device to the host."""
        ctypes.memmove(destination, source, nbytes)

    def wait_for(self, event: Any) -> None:
        """Make later copies wait for an event."""

    def synchronize(self) -> None:
        """Wait for every copy, and every kernel, so far."""


class CudaCopier(HostCopier):
    """The same between pinned memory and a GPU, queued on a side stream."""

    def __init__(self, device: torch.device, number: int) -> None:
        self._stream = side_stream(device, number)
        self.handle = self._stream.cuda_stream
        self._copy = _cuda("MemcpyAsync", c_void_p, c_void_p, c_size_t, c_int, c_void_p)
        self._synchronize = _cuda("StreamSynchronize", c_void_p)

    def send(self, destination: int, source: int, nbytes: int) -> None:
        if code := self._copy(destination, source, nbytes, _BY_ADDRESS, self.handle):
            raise _cuda_error(code)

    def send_rows(self, destination: int, source: int, rows: int, row_bytes: int, pitch: int) -> None:
        copy = _cuda("Memcpy2DAsync", c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int, c_void_p)
        if code := copy(destination, row_bytes, source, pitch, row_bytes, rows, _BY_ADDRESS, self.handle):
            raise _cuda_error(code)

    def receive(self, destination: int, source: int, nbytes: int) -> None:
        if code := self._copy(destination, source, nbytes, _TO_HOST, self.handle):
            raise _cuda_error(code)

    def wait_for(self, event: Any) -> None:
        self._stream.wait_event(event)

    def synchronize(self) -> None:
        if code := self._synchronize(self.handle):
            raise _cuda_error(code)


def copier(device: torch.device, number: int) -> HostCopier:
    """For lane `number`."""
    return CudaCopier(device, number) if device.type == "cuda" else HostCopier()
