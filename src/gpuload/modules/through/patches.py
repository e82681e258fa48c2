"""What the guard cannot see, and neither torch nor Python has a hook for. These are wrapped while any loader runs."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from gpuload.modules.through.stand_ins import DATA, Trace, with_real_tensors

_lock = threading.Lock()
_loaders = 0
_originals: dict[tuple[type, str], Any] = {}


def _after_pending_copies(method: Callable[..., Any]) -> Callable[..., Any]:
    """The guard sees only its own thread. So copies land before the loader can set another thread to work."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch._C._is_torch_function_mode_enabled():  # not while gpuload itself loads
            for mode in _get_current_function_mode_stack():
                if isinstance(mode, Trace):
                    with mode.pending.unobserved():
                        mode.pending.complete_early()
        return method(*args, **kwargs)

    return wrapper


def _on_real_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*with_real_tensors(args), **with_real_tensors(kwargs))

    return wrapper


def _patches() -> dict[tuple[type, str], Any]:
    return {
        (threading.Thread, "start"): _after_pending_copies(threading.Thread.start),
        # Queues, events, semaphores and barriers notify a condition, and pools make one for each task.
        (threading.Condition, "notify"): _after_pending_copies(threading.Condition.notify),
        (threading.Condition, "__init__"): _after_pending_copies(threading.Condition.__init__),
        # Given a subclass of Tensor, this would return one, and not the class that was asked for.
        (nn.Parameter, "__new__"): staticmethod(_on_real_tensors(nn.Parameter.__new__)),
        # On another thread, this would take a stand-in's null address.
        (Tensor, "data"): DATA,
    }


@contextmanager
def patched() -> Iterator[None]:
    global _loaders
    with _lock:
        if not _loaders:
            for (owner, name), patch in _patches().items():
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, patch)
        _loaders += 1
    try:
        yield
    finally:
        with _lock:
            _loaders -= 1
            while _originals and not _loaders:
                (owner, name), original = _originals.popitem()
                if original is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
