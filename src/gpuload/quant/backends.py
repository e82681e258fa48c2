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
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Result = TypeVar("Result")

# Whether Triton runs on a device. Its first real use there decides, so that nothing is compiled just to find out.
_runs_on: dict[torch.device, bool | str] = {}  # True, or why not


@functools.cache
def kernels(module: str) -> Any:
    """A module of `gpuload_kernels`. Importing one imports Triton, which a plain load does without."""
    return importlib.import_module(f"gpuload_kernels.{module}")


def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    if backend == "triton" and device.type != "cuda" and not kernels("rounding").INTERPRETED:
        raise RuntimeError("backend='triton' needs CUDA, or TRITON_INTERPRET=1 set before Triton is imported")


def choose_backend(backend: str, device: torch.device) -> str:
    """What "auto" stands for. On CUDA that is "triton", until Triton has been seen to fail there."""
    if backend != "auto":
        check_backend(backend, device)
        return backend
    return "triton" if device.type == "cuda" and _runs_on.get(device, True) is True else "torch"


def with_triton(backend: str, device: torch.device, use: Callable[[], Result]) -> Result | None:
    """`use()`, or None if torch is to do the work instead."""
    if choose_backend(backend, device) == "torch":
        return None
    try:
        result = use()
    except Exception as error:  # no Triton, no C compiler, no Python.h, an old card: each raises its own kind
        if backend == "triton" or _runs_on.get(device) is True or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = f"{type(error).__name__}: {error}"
        if _runs_on.setdefault(device, cause) is cause:  # once, whichever thread comes first
            warn(f"Triton cannot run on {device} ({cause}); decoding with torch, which is slower")
        return None
    _runs_on.setdefault(device, True)
    return result


@contextlib.contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Suspend the calling thread's modes that would change what torch's decoders compute."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.autocast(device.type, enabled=False))  # it would promote what they stack
        if sys.float_info.min / 2 == 0:  # torch has no way to ask whether subnormals are flushed
            torch.set_flush_denormal(False)
            modes.callback(torch.set_flush_denormal, True)
        yield
