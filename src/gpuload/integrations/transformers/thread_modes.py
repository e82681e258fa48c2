"""`torch.set_default_dtype` and accelerate's `init_empty_weights`, for one thread.

The libraries' own hold for the whole process. A module that another thread made meanwhile would silently be in
bfloat16, or on meta. Here torch function modes, which are their thread's own, and one hook do those jobs.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

# transformers does not initialise a tensor or a module on which this attribute is true.
INITIALISED = "_is_hf_initialized"
# The functions of `torch.nn.init` that a mode sees, each by a keyword that only it passes. A replacement has no name
# to go by.
_INITIALISERS = {"val": "constant_", "std": "normal_", "b": "uniform_", "nonlinearity": "kaiming_uniform_"}
# These always make floats.
_FLOAT_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.eye, torch.rand, torch.randn, torch.linspace, torch.logspace),
    *(torch.hann_window, torch.hamming_window, torch.kaiser_window),
}
# These make floats if they are given one of Python's.
_FACTORIES_BY_VALUE = {torch.tensor, torch.as_tensor, torch.full, torch.arange}
_CASTS = {torch.Tensor.float, torch.Tensor.double, torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.type}


class DefaultDtype(TorchFunctionMode):
    """Within this mode, a floating result whose dtype the call does not decide is of `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def has_made(self, tensor: torch.Tensor) -> bool:
        """Whether a floating tensor came from a call that this mode saw, and so has the dtype that it should."""
        return tensor.untyped_storage() in self._made

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        arguments = tree_leaves((args, kwargs))
        uses_default = func not in _CASTS and not any(map(_decides_the_dtype, arguments))
        if uses_default and _is_float_factory(func, arguments):
            kwargs["dtype"] = self.dtype

        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or result.layout != torch.strided:
            return result
        if uses_default and result.dtype != self.dtype:
            # torch has promoted integers to its own default, as in `log`, and another thread may have narrowed that.
            float_args = tree_map_only(torch.Tensor, _as_float32, args)
            result = func(*float_args, **kwargs).to(self.dtype)

        is_in_place = bool(args) and result is args[0]
        if not is_in_place:
            self._made.add(result.untyped_storage())
        return result


def _decides_the_dtype(argument: Any) -> bool:
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype | type | np.ndarray | np.floating)  # a type, as in `dtype=bool`


def _is_float_factory(func: Callable[..., Any], arguments: Sequence[Any]) -> bool:
    if func in _FACTORIES_BY_VALUE:
        return any(type(argument) is float for argument in arguments)
    return func in _FLOAT_FACTORIES


def _as_float32(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in float32, unless it is a mask."""
    return tensor if tensor.dtype == torch.bool else tensor.float()


class OriginalInitialisers(TorchFunctionMode):
    """Keeps transformers' initialisers working while any thread has replaced torch's, as `no_init_weights` does.

    transformers calls the originals. But under any mode, four of those hand the call to whatever now has their name in
    `torch.nn.init`. Gemma's embedding scale would then stay zero.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from transformers.initialization import TORCH_INIT_FUNCTIONS

        kwargs = kwargs or {}
        if "tensor" in kwargs:
            for keyword, name in _INITIALISERS.items():
                if keyword in kwargs:
                    original: Any = TORCH_INIT_FUNCTIONS[name]
                    with torch._C.DisableTorchFunction():
                        return original(**kwargs)
        return func(*args, **kwargs)


class _ThisThread(threading.local):
    building: DefaultDtype | None = None  # the mode in which it is constructing a model, if it is


_this_thread = _ThisThread()


@contextmanager
def parameters_on_meta(mode: DefaultDtype) -> Iterator[None]:
    """accelerate's `init_empty_weights`, for this thread alone."""
    _add_hook()
    outer = _this_thread.building
    _this_thread.building = mode
    try:
        yield
    finally:
        _this_thread.building = outer


@functools.cache
def _add_hook() -> None:
    """Add the hook once and leave it, since another thread may be going through the hooks at any time."""
    nn.modules.module.register_module_parameter_registration_hook(_to_meta)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """torch calls this as any module registers a parameter, and keeps that parameter if it returns None."""
    mode = _this_thread.building
    if mode is None or getattr(parameter, INITIALISED, False):
        return None
    with torch._C.DisableTorchFunction():
        dtype = parameter.dtype
        # The mode never sees `torch.Tensor(size)`, which also means the default dtype.
        if parameter.is_floating_point() and not mode.has_made(parameter):
            dtype = mode.dtype
        return make_placeholder(parameter, dtype)


def make_placeholder(parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    """A new parameter like this one, on meta, which transformers will leave alone."""
    empty = torch.empty(parameter.shape, dtype=dtype, device="meta")
    placeholder = nn.Parameter(empty, parameter.requires_grad)
    placeholder.__dict__.update(parameter.__dict__)
    placeholder.__dict__[INITIALISED] = True
    return placeholder
