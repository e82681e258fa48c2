"""A transformers model with its parameters on meta, built without touching anything that other threads see."""

import inspect
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gpuload.errors import file_error
from gpuload.integrations.transformers.configuration import nested_configs
from gpuload.integrations.transformers.conventions import float32_paths
from gpuload.integrations.transformers.thread_modes import (
    INITIALISED,
    DefaultDtype,
    OriginalInitialisers,
    make_placeholder,
    parameters_on_meta,
)
from gpuload.modules.slots import Owner, Slot, install, slots_of

_MOST_COMPUTED_VALUES = 1 << 30  # in a buffer that is not saved, such as a causal mask

_lock = threading.RLock()  # transformers keeps some state of its own while it builds


def build(model_class: Any, config: Any, dtype: torch.dtype, **arguments: Any) -> Any:
    """A model whose parameters are on meta and untied. `initialise` computes the buffers that are never saved.

    The model keeps `config`, and changes it. `arguments` go to its constructor.
    """
    for part in nested_configs(config):
        part.dtype = None  # or transformers would make it torch's default
    # transformers' own models can compute their buffers again. Others may do so only in their constructors.
    device = "cpu" if model_class.is_custom_code() else "meta"
    mode = DefaultDtype(dtype)
    with _own_modes(device, mode), _drop_dtype_warning():
        with parameters_on_meta(mode):
            model = model_class._from_config(config, **arguments)
        _untie(model)
        _cast_sinusoids(model, dtype)
        _widen_float32_tensors(model, dtype)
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
            slot.tensor.__dict__[INITIALISED] = slot in stored
        for module in model.modules():
            module.__dict__.pop(INITIALISED, None)
        # Its wrapper guards loaded weights by replacing `torch.nn.init` for all threads. There are none yet.
        initialize_weights = inspect.unwrap(type(model).initialize_weights)
        with torch.no_grad():
            initialize_weights(model)


@contextmanager
def _own_modes(device: str, default_dtype: DefaultDtype) -> Iterator[None]:
    """Replace whatever device, default dtype, autocast and inference mode the caller is in."""
    with (
        _lock,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.device(device),
        default_dtype,
        OriginalInitialisers(),
    ):
        yield


@contextmanager
def _drop_dtype_warning() -> Iterator[None]:
    """transformers logs that flash attention was chosen with no dtype, as it cannot see that of `DefaultDtype`."""
    logger = logging.getLogger("transformers.modeling_utils")
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or "without specifying a dtype" not in record.getMessage()

    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)


def _require_small(computed: Sequence[Slot], config: Any) -> None:
    """Raise if a computed buffer is huge. No stored tensor bounds it, so a configuration could claim any size."""
    for slot in computed:
        if slot.tensor.numel() > _MOST_COMPUTED_VALUES:
            cause = f"it gives {slot.paths[0]} {slot.tensor.numel()} values, over the limit of {_MOST_COMPUTED_VALUES}"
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
            Owner(module, attribute).set(make_placeholder(parameter, parameter.dtype))


def _cast_sinusoids(model: Any, dtype: torch.dtype) -> None:
    """Cast sinusoidal embeddings. They call `torch.get_default_dtype`, which no mode can answer."""
    for module in model.modules():
        if "SinusoidalPositional" in type(module).__name__ and hasattr(module, "get_embedding"):
            module.to(dtype)


def _widen_float32_tensors(model: Any, dtype: torch.dtype) -> None:
    kept = float32_paths(model, dtype)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in kept:
            tensor.data = tensor.data.float()


def _record_dtype(model: Any, dtype: torch.dtype) -> None:
    """Set the dtype in every configuration of the model. Some submodules hold a copy."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if hasattr(config, "sub_configs"):
            for part in nested_configs(config):
                part.dtype = dtype
