"""The choice between Triton and torch."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from gpuload.errors import warn

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # what both backends decode to directly

Result = TypeVar("Result")

# How Triton's first use on each device went: _WORKED, or else its error. Nothing is compiled just to find out.
_first_use: dict[torch.device, str] = {}
_WORKED = "worked"


@functools.cache
def kernels(module: str) -> Any:
    """A module of `gpuload_kernels`. Importing one imports Triton, which a plain load does without."""
    return importlib.import_module(f"gpuload_kernels.{module}")


def check_backend(backend: str, device: torch.device) -> None:
    """Raise if a user's `backend` is unknown, or cannot run on that device."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    if backend == "triton" and device.type != "cuda" and not kernels("rounding").INTERPRETED:
        raise RuntimeError("backend='triton' needs CUDA, or TRITON_INTERPRET=1 set before Triton is imported")


def choose_backend(backend: str, device: torch.device) -> str:
    """Either "triton" or "torch". On CUDA, "auto" means "triton" unless Triton has been seen to fail there."""
    if backend != "auto":
        check_backend(backend, device)
        return backend
    if device.type == "cuda" and _first_use.get(device, _WORKED) == _WORKED:
        return "triton"
    return "torch"


def with_triton(backend: str, device: torch.device, use: Callable[[], Result]) -> Result | None:
    """The result of `use()`, which calls Triton, or None if torch is to do the work instead.

    With "auto", a failure of Triton's first use on a device gives a warning, and leaves all later work there to torch.
    """
    if choose_backend(backend, device) == "torch":
        return None
    try:
        result = use()
    except Exception as error:  # no Triton, no C compiler, no Python.h, an old card: each raises its own kind
        has_worked = _first_use.get(device) == _WORKED
        if backend == "triton" or has_worked or isinstance(error, torch.OutOfMemoryError):
            raise
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # the capture may be the cause
            raise
        cause = f"{type(error).__name__}: {error}"
        is_first_thread = _first_use.setdefault(device, cause) is cause
        if is_first_thread:
            warn(f"Triton cannot run on {device} ({cause}); decoding with torch, which is slower")
        return None
    if result is not None:  # else nothing was launched
        _first_use.setdefault(device, _WORKED)
    return result


@contextlib.contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Suspend the calling thread's modes that would change what torch's decoders compute."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.autocast(device.type, enabled=False))  # it would promote what they stack
        flushes_subnormals = sys.float_info.min / 2 == 0  # torch has no way to ask
        if flushes_subnormals:
            torch.set_flush_denormal(False)
            modes.callback(torch.set_flush_denormal, True)
        yield
