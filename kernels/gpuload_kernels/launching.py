"""Launching from many threads, on many devices."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from gpuload_kernels.rounding import INTERPRETED

_locks: dict[object, threading.Lock] = {}
_compiled: set[object] = set()

# A child has none of the threads that held these, so they would never be released.
os.register_at_fork(after_in_child=_locks.clear)


@contextmanager
def launching(variant: object, tensor: torch.Tensor) -> Iterator[None]:
    """Select the tensor's device, as Triton does not, and let one thread compile a variant for all."""
    key = None if INTERPRETED else (variant, tensor.device)  # the interpreter is not thread-safe at all
    turn = nullcontext() if key in _compiled else _locks.setdefault(key, threading.Lock())
    with turn, torch.cuda.device_of(tensor):
        yield
    if key is not None:
        _compiled.add(key)
