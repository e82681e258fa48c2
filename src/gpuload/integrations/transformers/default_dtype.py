"""`torch.set_default_dtype` for one thread. torch's own holds for the whole process."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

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
    """A mask stays one."""
    return tensor if tensor.dtype == torch.bool else tensor.float()
