"""Calls that the guard cannot see. While any loader runs they are wrapped, to get values and not a refusal."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from gpuload.modules.through.seals import UNSEEN
from gpuload.modules.through.stand_ins import with_real_tensors
from gpuload.modules.through.trace import DATA, Trace

_COLLECTIVES = ["alltoall", "broadcast", "gather", "recv", "reduce", "scatter", "send"]  # torch 2.11 hides these
_PROGRESS_BARS = ("tqdm", "rich")  # their threads only draw, and would keep every copy from waiting

_lock = threading.Lock()
_refusals: dict[Trace, list[BaseException]] = {}  # for each loader that is running
_originals: dict[tuple[Any, str], Any] = {}


def _guards() -> list[Trace]:
    """The traces that watch this thread. None does while gpuload itself loads."""
    modes = _get_current_function_mode_stack() if torch._C._is_torch_function_mode_enabled() else []
    return [mode for mode in modes if isinstance(mode, Trace)]


def _land_copies_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for trace in _guards():
            with trace.pending.suspend_guard():
                trace.pending.complete_early()
        return method(*args, **kwargs)

    return wrapper


def _register_workers(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @functools.wraps(start)
    def wrapper(thread: threading.Thread) -> None:
        package = type(thread).__module__.partition(".")[0]
        if package not in _PROGRESS_BARS:
            for trace in _guards():
                trace.add_worker(thread)
        start(thread)

    return wrapper


def _note_refusals(excepthook: Callable[[Any], Any]) -> Callable[[Any], None]:
    def wrapper(failure: Any) -> None:
        if UNSEEN in str(failure.exc_value):
            for refusals in list(_refusals.values()):
                refusals.append(failure.exc_value)
        excepthook(failure)

    return wrapper


def _pass_real_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*with_real_tensors(args), **with_real_tensors(kwargs))

    return wrapper


def _make_patches() -> dict[tuple[Any, str], Any]:
    natives: list[tuple[Any, str]] = [(torch.ScriptFunction, "__call__"), (torch.ScriptMethod, "__call__")]
    natives += [(Tensor, "set_"), (torch.cuda.CUDAGraph, "replay")]
    if torch.distributed.is_available():
        natives += [(torch.distributed.ProcessGroup, name) for name in _COLLECTIVES]
    return {
        **{(owner, name): _land_copies_first(_pass_real_tensors(getattr(owner, name))) for owner, name in natives},
        (threading.Thread, "start"): _land_copies_first(_register_workers(threading.Thread.start)),
        # Queues, events, semaphores and barriers notify a condition, and pools make one for each task.
        (threading.Condition, "notify"): _land_copies_first(threading.Condition.notify),
        (threading.Condition, "__init__"): _land_copies_first(threading.Condition.__init__),
        (threading, "excepthook"): _note_refusals(threading.excepthook),
        # Given a subclass of Tensor, this would return one, and not the class that was asked for.
        (nn.Parameter, "__new__"): staticmethod(_pass_real_tensors(nn.Parameter.__new__)),
        # On another thread, this would take a stand-in's null address.
        (Tensor, "data"): DATA,
    }


@contextmanager
def patch_hidden_calls(trace: Trace) -> Iterator[None]:
    """Surround a loader. Raises if a seal has ended another thread, whose work on the model is then missing."""
    with _lock:
        if not _refusals:
            for (owner, name), patch in _make_patches().items():
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, patch)
        _refusals[trace] = []
    try:
        yield
        if _refusals[trace]:
            raise _refusals[trace][0]
    finally:
        with _lock:
            del _refusals[trace]
            while _originals and not _refusals:
                (owner, name), original = _originals.popitem()
                if original is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
