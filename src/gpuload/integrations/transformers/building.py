"""A transformers model with its parameters on meta, built without touching anything that other threads see.

To build one, transformers sets torch's default dtype and accelerate replaces `Module.register_parameter`, both for the
whole process. Here a torch function mode, which is its thread's own, and a hook do those jobs.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gpuload.errors import file_error
from gpuload.integrations.transformers.configuration import nested_configs
from gpuload.integrations.transformers.default_dtype import DefaultDtype
from gpuload.modules.fill import install
from gpuload.modules.float32 import kept_in_float32
from gpuload.modules.logs import unlogged
from gpuload.modules.match import Owner, Slot, slots_of

MAX_COMPUTED_VALUES = 1 << 30  # in a buffer that is not saved, such as a causal mask
# transformers does not initialise a tensor or a module on which this attribute is true.
_INITIALISED = "_is_hf_initialized"
# The functions of `torch.nn.init` that a mode sees, each by a keyword that only it passes. A replacement has no name
# to go by.
_INITIALISERS = {"val": "constant_", "std": "normal_", "b": "uniform_", "nonlinearity": "kaiming_uniform_"}


class _ThisThread(threading.local):
    building: DefaultDtype | None = None  # the mode in which it is constructing a model, if it is


_this_thread = _ThisThread()
_lock = threading.RLock()  # transformers keeps some state of its own while it builds


def _renew_lock() -> None:
    """In a forked child, the thread that held it is gone."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def build(model_class: Any, config: Any, dtype: torch.dtype, **arguments: Any) -> Any:
    """A model whose parameters are on meta and untied. `initialise` computes the buffers that are never saved.

    The model keeps `config`, and changes it. `arguments` go to its constructor.
    """
    for part in nested_configs(config):
        part.dtype = None  # or transformers would make it torch's default
    # transformers' own models can compute their buffers again. Others may do so only in their constructors.
    device = "cpu" if model_class.is_custom_code() else "meta"
    mode = DefaultDtype(dtype)
    with _own_modes(device, mode), unlogged("transformers.modeling_utils", "without specifying a dtype"):
        with _parameters_on_meta(mode):
            model = model_class._from_config(config, **arguments)
        _untie(model)
        _cast_sinusoids(model, dtype)
        _widen_sensitive_tensors(model, dtype)
        slots, _ = slots_of(model)
        computed = [slot for slot in slots if slot.tensor.is_meta and not slot.keys]
        _require_small(computed, config)
        for slot in computed:
            _allocate(slot)
    _record_dtype(model, dtype)
    return model


def initialise(model: Any, slots: Sequence[Slot], stored: Collection[Slot]) -> None:
    """Give every slot that is not stored the values that transformers would.

    This comes before the load, so it cannot touch a stored weight.
    """
    with _own_modes("cpu", DefaultDtype(torch.float32)):
        for slot in slots:
            if slot.tensor.is_meta and slot not in stored:
                _allocate(slot)
            slot.tensor.__dict__[_INITIALISED] = slot in stored
        for module in model.modules():
            module.__dict__.pop(_INITIALISED, None)
        # Its wrapper guards loaded weights by replacing `torch.nn.init` for all threads. There are none yet.
        initialize_weights = inspect.unwrap(type(model).initialize_weights)
        with torch.no_grad():
            initialize_weights(model)


@contextmanager
def _own_modes(device: str, default_dtype: DefaultDtype) -> Iterator[None]:
    """Whatever device, autocast and inference mode the caller is in, they end here."""
    with (
        _lock,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.device(device),
        default_dtype,
        _OriginalInitialisers(),
    ):
        yield


class _OriginalInitialisers(TorchFunctionMode):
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


@contextmanager
def _parameters_on_meta(mode: DefaultDtype) -> Iterator[None]:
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
    """It is added once and stays, since another thread may be going through the hooks at any time."""
    nn.modules.module.register_module_parameter_registration_hook(_to_meta)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """torch calls this as any module registers a parameter, and keeps that parameter if it returns None."""
    mode = _this_thread.building
    if mode is None or getattr(parameter, _INITIALISED, False):
        return None
    with torch._C.DisableTorchFunction():
        dtype = parameter.dtype
        # The mode never sees `torch.Tensor(size)`, which also means the default dtype.
        if parameter.is_floating_point() and not mode.has_made(parameter):
            dtype = mode.dtype
        return _placeholder(parameter, dtype)


def _placeholder(parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    """A new parameter like this one, on meta, which transformers will leave alone."""
    empty = torch.empty(parameter.shape, dtype=dtype, device="meta")
    placeholder = nn.Parameter(empty, parameter.requires_grad)
    placeholder.__dict__.update(parameter.__dict__)
    placeholder.__dict__[_INITIALISED] = True
    return placeholder


def _require_small(computed: Sequence[Slot], config: Any) -> None:
    """No stored tensor bounds these buffers, so a configuration could claim any size for them."""
    for slot in computed:
        if slot.tensor.numel() > MAX_COMPUTED_VALUES:
            cause = f"it gives {slot.paths[0]} {slot.tensor.numel()} values, over the limit of {MAX_COMPUTED_VALUES}"
            model = config.name_or_path or config.model_type
            raise file_error(f"the configuration of {model}", f"{cause}; correct its sizes")


def _allocate(slot: Slot) -> None:
    install(slot, torch.zeros(slot.tensor.shape, dtype=slot.tensor.dtype, device="cpu"))


def _untie(model: Any) -> None:
    """Give each tied copy a parameter of its own. Whether they are one weight depends on the checkpoint."""
    for key in getattr(model, "all_tied_weights_keys", ()):
        path, _, attribute = key.rpartition(".")
        module = model.get_submodule(path)
        parameter = module._parameters.get(attribute)
        if parameter is not None:
            Owner(module, attribute).set(_placeholder(parameter, parameter.dtype))


def _cast_sinusoids(model: Any, dtype: torch.dtype) -> None:
    """These modules call `torch.get_default_dtype`, which no mode can answer."""
    for module in model.modules():
        if "SinusoidalPositional" in type(module).__name__ and hasattr(module, "get_embedding"):
            module.to(dtype)


def _widen_sensitive_tensors(model: Any, dtype: torch.dtype) -> None:
    """A model lists the few tensors that stay in float32 when the rest are narrower."""
    kept = kept_in_float32(model, dtype)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in kept:
            tensor.data = tensor.data.float()


def _record_dtype(model: Any, dtype: torch.dtype) -> None:
    """In every configuration of the model. Some submodules hold a copy."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if hasattr(config, "sub_configs"):
            for part in nested_configs(config):
                part.dtype = dtype
