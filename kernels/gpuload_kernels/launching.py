"""Launching from many threads, on many devices."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from gpuload_kernels.floats import INTERPRETED

_locks: dict[object, threading.Lock] = {}
compiled_variants: set[object] = set()

# A forked child has none of the threads that held these, so they would never be released.
os.register_at_fork(after_in_child=_locks.clear)


@contextmanager
def launch_guard(variant: object, tensor: torch.Tensor) -> Iterator[None]:
    """Surround a launch: select the tensor's device, which Triton does not, and let one thread compile for all.

    `variant` is any hashable value that tells this kernel's compiled variants apart.
    """
    # The interpreter is not thread-safe at all, so there every launch takes the same lock.
    key = None if INTERPRETED else (variant, tensor.device)
    lock = nullcontext() if key in compiled_variants else _locks.setdefault(key, threading.Lock())
    with lock, torch.cuda.device_of(tensor):
        yield
    if key is not None:
        compiled_variants.add(key)


class DirectLaunch:
    """A compiled kernel, to be launched on the current device without Triton's search for the variant.

    That search takes longer than a small kernel does. So the caller must pass arguments that suit the variant.
    """

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled  # Triton unloads the code once this is freed
        self._run = compiled.run  # this loads it onto the current device
        no_profiler = (None, None, None)  # its metadata, and its hooks for entry and exit
        self._kernel = (compiled.function, compiled.packed_metadata, *no_profiler)

    def launch(self, programs: int, stream: int, *arguments: object) -> None:
        """`arguments` are all of the kernel's, constants included, with an address for each tensor."""
        self._run(programs, 1, 1, stream, *self._kernel, *arguments)
