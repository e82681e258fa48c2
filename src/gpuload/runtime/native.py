"""All use of ctypes. A lane copies by address, because a tensor view for each copy costs more than the bus allows."""

import ctypes
import functools
import mmap
import os
from contextlib import suppress
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import torch

# What torch is linked to, which includes its own CUDA runtime and OpenMP. The process may hold others of each.
# Calls drop the GIL.
_torch = ctypes.CDLL(torch._C.__file__)
_process = ctypes.CDLL(None, use_errno=True)
_set_omp_threads = getattr(_torch, "omp_set_num_threads", None)
CAN_RUN_ALONE = _set_omp_threads is not None

_ViewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_size_t, c_int)
_view_of_memory = _ViewFunction(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200  # PyBUF_WRITE
_move_with_the_gil = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_size_t)(("memmove", _process))
_QUICK_BYTES = 64 << 10  # copying fewer takes less time than passing the GIL to another thread

_TO_HOST = 2  # cudaMemcpyDeviceToHost
_BY_ADDRESS = 4  # cudaMemcpyDefault, with which the source may be on the host or on the GPU
_NON_BLOCKING = 1  # such a stream does not wait for the default one
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister: every GPU may copy from the memory, and its kernels read it
_RELAXED = 2  # cudaStreamCaptureModeRelaxed

_map = _process["mmap"]
_map.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_map.restype = c_void_p
_MAP_FAILED = c_void_p(-1).value


def run_alone() -> None:
    """Keep this thread's torch operations on this thread, where `torch.set_num_threads` would reach others too.

    An operation on several threads ends only when the slowest does. Where lanes already occupy every core, that wait
    can be ten times as long as the work.
    """
    torch.set_flush_denormal(False)  # a thread inherits this from the one that started it, and it would change values
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    if _set_omp_threads is not None:
        _set_omp_threads(1)


def map_memory(nbytes: int) -> int:
    """The address of new, zeroed pages. A forked child does not get them, so a fork cannot move them from under DMA."""
    address: int = _map(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == _MAP_FAILED:
        raise MemoryError(f"no buffer of {nbytes} bytes could be mapped: {os.strerror(ctypes.get_errno())}")
    if hasattr(mmap, "MADV_DONTFORK"):
        _process.madvise(c_void_p(address), c_size_t(nbytes), mmap.MADV_DONTFORK)
    return address


def unmap_memory(address: int, nbytes: int) -> None:
    _process.munmap(c_void_p(address), c_size_t(nbytes))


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
    function = _torch[prefix + name]
    function.argtypes = argument_types
    function.restype = result
    return function


def _cuda_error(code: int) -> RuntimeError:
    _cuda("GetLastError")()  # or torch would report it again, for some other call
    describe = _cuda("GetErrorString", c_int, result=c_char_p)
    return RuntimeError(f"CUDA error: {describe(code).decode()}")


def pin(address: int, nbytes: int, gpu: torch.device) -> bool:
    """Let GPUs reach this host memory, through that one's context. False if the driver cannot, as on some boards."""
    with torch.cuda.device(gpu):
        if _cuda("HostRegister", c_void_p, c_size_t, c_uint)(address, nbytes, _PORTABLE_AND_MAPPED):
            _cuda("GetLastError")()
            return False
    return True


def unpin(address: int, gpu: torch.device) -> None:
    with torch.cuda.device(gpu):
        if _cuda("HostUnregister", c_void_p)(address):  # only a context that is already broken refuses
            _cuda("GetLastError")()


def ignore_captures() -> None:
    """By default, this thread's waits and allocations would spoil a graph that any other thread is capturing."""
    if code := _cuda("ThreadExchangeStreamCaptureMode", c_void_p)(ctypes.byref(c_int(_RELAXED))):
        raise _cuda_error(code)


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
        """Copy from the host to the device, by address."""
        move = _move_with_the_gil if nbytes < _QUICK_BYTES else ctypes.memmove
        move(destination, source, nbytes)

    def send_rows(self, destination: int, source: int, rows: int, row_bytes: int, pitch: int) -> None:
        """Rows that lie `pitch` apart in the source land back to back."""
        shape = (rows, row_bytes)
        spaced = np.ndarray(shape, np.uint8, memory_at(source, (rows - 1) * pitch + row_bytes), strides=(pitch, 1))
        dense = np.ndarray(shape, np.uint8, memory_at(destination, rows * row_bytes))
        dense[:] = spaced

    def receive(self, destination: int, source: int, nbytes: int) -> None:
        """Copy from the device to the host."""
        ctypes.memmove(destination, source, nbytes)

    def wait_for(self, event: Any) -> None:
        """Make later copies wait for an event."""

    def synchronize(self) -> None:
        """Wait for every copy, and every kernel, so far."""


class CudaCopier(HostCopier):
    """Copies between pinned memory and a GPU, queued on a side stream."""

    def __init__(self, device: torch.device, number: int) -> None:
        self.stream = side_stream(device, number)
        self.handle = self.stream.cuda_stream
        # To wait for a stream is to spin. A thread that waits for this kind of event sleeps.
        self._event = self.stream.record_event(torch.cuda.Event(blocking=True))
        self._event_handle = self._event.cuda_event
        self._copy = _cuda("MemcpyAsync", c_void_p, c_void_p, c_size_t, c_int, c_void_p)
        self._record = _cuda("EventRecord", c_void_p, c_void_p)
        self._wait = _cuda("EventSynchronize", c_void_p)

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
        self.stream.wait_event(event)

    def synchronize(self) -> None:
        if code := self._record(self._event_handle, self.handle) or self._wait(self._event_handle):
            raise _cuda_error(code)


def copier(device: torch.device, number: int) -> HostCopier:
    """What copies to and from a device. On a GPU, each `number` has a stream of its own."""
    return CudaCopier(device, number) if device.type == "cuda" else HostCopier()


def device_address(address: int, gpu: torch.device) -> int:
    """Where a GPU's kernels find pinned host memory. Under WSL, that is not where the host does."""
    mapped = c_void_p()
    with torch.cuda.device(gpu):
        if code := _cuda("HostGetDevicePointer", c_void_p, c_void_p, c_uint)(ctypes.byref(mapped), address, 0):
            raise _cuda_error(code)
    return mapped.value or 0
