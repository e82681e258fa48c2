"""CUDA tensors whose memory is the host's. A kernel reads them across the bus, and only the bytes that it touches."""

import math
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpuload.runtime import native
from gpuload.runtime.host_buffers import HostBuffer


class HostTensor(NamedTuple):
    """Two tensors with the same memory, which lives as long as either does."""

    on_cpu: torch.Tensor
    on_gpu: torch.Tensor


class _Mapping:
    """Pinned memory, as NumPy and torch take it. They keep this object alive."""

    def __init__(self, nbytes: int, gpu: torch.device) -> None:
        buffer = HostBuffer(nbytes, gpu)
        if not buffer.is_pinned:
            remedy = "map fewer weights to 'cpu', or leave them in their file with 'disk'"
            raise MemoryError(f"the driver cannot map {nbytes} more bytes of host memory for {gpu}; {remedy}")
        self.device_address = native.device_address(buffer.address, gpu)
        as_bytes = {"shape": (nbytes,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = as_bytes | {"data": (buffer.address, False)}
        self.__cuda_array_interface__ = as_bytes | {"data": (self.device_address, False)}
        weakref.finalize(self, _release, buffer, gpu, os.getpid()).atexit = False


def _release(buffer: HostBuffer, gpu: torch.device, process: int) -> None:
    """The buffer goes when this returns. A kernel that is still queued may read it until then."""
    if os.getpid() == process:
        torch.cuda.synchronize(gpu)


_mappings = weakref.WeakValueDictionary[int, _Mapping]()  # by their address on the GPU


def empty(shape: Sequence[int], dtype: torch.dtype, gpu: torch.device) -> HostTensor:
    """Allocate host memory that a GPU can read. The shape must have elements."""
    mapping = _Mapping(math.prod(shape) * dtype.itemsize, gpu)
    _mappings[mapping.device_address] = mapping
    on_cpu = torch.from_numpy(np.asarray(mapping))
    with torch.cuda.device(gpu):
        on_gpu = torch.as_tensor(mapping, device=gpu)
    return HostTensor(on_cpu.view(dtype).view(tuple(shape)), on_gpu.view(dtype).view(tuple(shape)))


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether a plain CUDA tensor is a `HostTensor.on_gpu`, or a view of one."""
    return tensor.is_cuda and tensor.untyped_storage().data_ptr() in _mappings
