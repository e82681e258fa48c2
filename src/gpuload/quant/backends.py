"""The choice between Triton and torch. Triton is imported late, since a plain load does without it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from gpuload.errors import warn

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # what both backends decode to directly

Result = TypeVar("Result")

# For each device on which Triton has been tried: the error of its first use, or None if that worked.
triton_errors: dict[torch.device, str | None] = {}


def check_backend(backend: str, device: torch.device) -> None:
    """Raise if a user's `backend` is unknown, or cannot run on that device."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    if backend == "triton" and device.type != "cuda":
        from gpuload_kernels.floats import INTERPRETED

        if not INTERPRETED:
            raise RuntimeError("backend='triton' needs CUDA, or TRITON_INTERPRET=1 set before Triton is imported")


def choose_backend(backend: str, device: torch.device) -> str:
    """Either "triton" or "torch". On CUDA, "auto" means "triton" unless Triton has been seen to fail there."""
    if backend != "auto":
        check_backend(backend, device)
        return backend
    return "triton" if device.type == "cuda" and triton_errors.get(device) is None else "torch"


def with_triton(backend: str, device: torch.device, use: Callable[[], Result]) -> Result | None:
    """The result of `use()`, which calls Triton, or None if torch is to do the work instead.

    With "auto", a failure of Triton's first use on a device gives a warning, and leaves all later work there to torch.
    """
    if choose_backend(backend, device) == "torch":
        return None
    try:
        result = use()
    except Exception as error:  # no Triton, no C compiler, no Python.h, an old card: each raises its own kind
        has_worked = device in triton_errors and triton_errors[device] is None
        if backend == "triton" or has_worked or isinstance(error, torch.OutOfMemoryError):
            raise
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # the capture may be the cause
            raise
        cause = f"{type(error).__name__}: {error}"
        is_first_thread = triton_errors.setdefault(device, cause) is cause
        if is_first_thread:
            warn(f"Triton cannot run on {device} ({cause}); decoding with torch, which is slower")
        return None
    if result is not None:  # else nothing was launched
        triton_errors.setdefault(device, None)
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
