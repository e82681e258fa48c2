"""A transformers model with its parameters on meta, built without touching anything that other threads see.

To build one, transformers sets torch's default dtype and accelerate replaces `Module.register_parameter`, both for the
whole process. Here a torch function mode, which is its thread's own, and a hook do those jobs.
"""

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuload.integrations.transformers.classes import parts_of
from gpuload.modules.fill import install
from gpuload.modules.match import Slot, assign, slots_of
from gpuload.modules.placement import unlogged

_FLOAT_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.eye, torch.rand, torch.randn, torch.linspace}
_FLOAT_FACTORIES |= {torch.logspace, torch.hann_window, torch.hamming_window, torch.kaiser_window}
_FACTORIES_BY_VALUE = {torch.tensor, torch.as_tensor, torch.full, torch.arange}
_CASTS = {torch.Tensor.float, torch.Tensor.double, torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.type}


class _Thread(threading.local):
    default: "_DefaultDtype | None" = None  # while it builds a model


_thread = _Thread()
_lock = threading.RLock()  # transformers keeps some state of its own while it builds


def _renew_lock() -> None:
    """In a forked child, the thread that held it is gone."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _implies_a_dtype(argument: Any) -> bool:
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype | type | np.ndarray | np.floating)


def _as_float(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.bool else tensor.float()


class _DefaultDtype(TorchFunctionMode):
    """`torch.set_default_dtype`, for one thread."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        arguments = tree_leaves((args, kwargs))
        is_open = func not in _CASTS and not any(map(_implies_a_dtype, arguments))
        if is_open and (func in _FLOAT_FACTORIES or (func in _FACTORIES_BY_VALUE and float in map(type, arguments))):
            kwargs["dtype"] = self.dtype
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or result.layout != torch.strided:
            return result
        if is_open and result.dtype != self.dtype:  # torch has promoted integers to its own default
            result = func(*tree_map_only(torch.Tensor, _as_float, args), **kwargs).to(self.dtype)
        if not (args and result is args[0]):
            self.made.add(result.untyped_storage())
        return result


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """torch calls this for each parameter of every module. It acts only in a thread that is building."""
    default = _thread.default
    if default is None or getattr(parameter, "_is_hf_initialized", False):
        return None
    with torch._C.DisableTorchFunction():
        # The mode never sees `torch.Tensor(size)`, which also means the default dtype.
        is_default = parameter.is_floating_point() and parameter.untyped_storage() not in default.made
        return _placeholder(parameter, default.dtype if is_default else parameter.dtype)


def _placeholder(parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    empty = nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"), parameter.requires_grad)
    empty.__dict__.update(parameter.__dict__, _is_hf_initialized=True)  # transformers then leaves it alone
    return empty


@functools.cache
def _add_hook() -> None:
    """It stays, since another thread may be going through the hooks at any time."""
    nn.modules.module.register_module_parameter_registration_hook(_to_meta)


@contextmanager
def _own_modes(device: str, default: _DefaultDtype) -> Iterator[None]:
    """Whatever device, autocast and inference mode the caller is in, they end here."""
    with _lock, torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device(device), default:
        yield


def build(model_class: Any, config: Any, dtype: torch.dtype, **arguments: Any) -> Any:
    """A model whose parameters are on meta and untied. `initialise` computes the buffers that are never saved."""
    for part in parts_of(config):
        part.dtype = None  # or transformers would make it torch's default
    # transformers' own models can compute their buffers again. Others may do so only in their constructors.
    device = "cpu" if model_class.is_custom_code() else "meta"
    default = _DefaultDtype(dtype)
    with _own_modes(device, default), unlogged("transformers.modeling_utils", "without specifying a dtype"):
        _add_hook()
        _thread.default = default
        try:
            model = model_class._from_config(config, **arguments)
        finally:
            _thread.default = None
        _untie(model)
        _match_dtypes(model, dtype)
        for slot in slots_of(model)[0]:
            if slot.tensor.is_meta and not slot.keys:
                _allocate(slot)
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "sub_configs"):  # some hold a copy
            for part in parts_of(module.config):
                part.dtype = dtype
    return model


def _allocate(slot: Slot) -> None:
    install(slot, torch.zeros(slot.tensor.shape, dtype=slot.tensor.dtype, device="cpu"))


def _untie(model: Any) -> None:
    """Whether they are one weight depends on the checkpoint."""
    for key in getattr(model, "all_tied_weights_keys", ()):
        path, _, attribute = key.rpartition(".")
        owner = model.get_submodule(path)
        if (parameter := owner._parameters.get(attribute)) is not None:
            assign(owner, attribute, _placeholder(parameter, parameter.dtype))


def _match_dtypes(model: Any, dtype: torch.dtype) -> None:
    """The few tensors that transformers holds in another dtype than they were made in."""
    from transformers.core_model_loading import build_glob_alternation

    for module in model.modules():
        if "SinusoidalPositional" in type(module).__name__ and hasattr(module, "get_embedding"):
            # These ask torch for its default dtype.
            module.to(dtype)
    if wider := list(model._get_dtype_plan(dtype)):
        pattern = build_glob_alternation(wider)[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and pattern.search(name):
                tensor.data = tensor.data.float()


def initialise(model: Any, slots: Sequence[Slot], stored: Collection[Slot]) -> None:
    """Give every slot that is not stored the values that transformers would.

    This comes before the load, so it cannot touch a stored weight.
    """
    with _own_modes("cpu", _DefaultDtype(torch.float32)):
        for slot in slots:
            if slot.tensor.is_meta and slot not in stored:
                _allocate(slot)
            slot.tensor.__dict__["_is_hf_initialized"] = slot in stored
        for module in model.modules():
            module.__dict__.pop("_is_hf_initialized", None)
        # Its wrapper guards loaded weights by replacing `torch.nn.init` for all threads. There are none yet.
        with torch.no_grad():
            inspect.unwrap(type(model).initialize_weights)(model)
