"""PEFT adapters. A module can hold several, each with its name in its keys. A file holds one, without that name.

PEFT's own loader turns a file's tensors into the module's, and is stopped before it writes. They then load as any state
dict does.
"""

import copy
import dataclasses
import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload.checkpoint import Checkpoint, Source, open_source, origin_of
from gpuload.errors import file_error
from gpuload.modules import state_dicts
from gpuload.modules.dtensors import is_dtensor
from gpuload.modules.match import names_by_key
from gpuload.modules.opening import OpenSource
from gpuload.modules.state_dicts import StateDict
from gpuload.weights import load

# Any other setting is taken to change what the same tensors compute.
_WITHOUT_EFFECT = re.compile(
    "task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode|runtime_config|megatron_core"
    # Which layers are adapted, and how they lie, shows in the names and shapes.
    "|(target|exclude)_modules|target_parameters|modules_to_save|layers_to_transform|layers_pattern|fan_in_fan_out"
    # These bear only on training.
    "|.*dropout.*|eva_config|tinit|tfinal|deltaT|beta[12]|orth_reg_weight|total_step"
)
_INITIALISATION = re.compile(r"init_(\w+_)?weights")
# Others, such as PiSSA, change the base weights or the adapter's form.
_ONLY_STARTING_VALUES = (True, False, "gaussian", "eva", "orthogonal")


class Adapter(NamedTuple):
    """A module's active adapter. For a LoRA named "mine", `keys` maps "q.lora_A.weight" to "q.lora_A.mine.weight"."""

    name: str
    config: Any
    keys: dict[str, str]  # the module's key for each name that PEFT saves


def has_adapter(module: nn.Module) -> bool:
    """Whether PEFT has adapted the module, or any part of it."""
    return any("base_layer" in each._modules or "peft_config" in vars(each) for each in module.modules())


def open_adapter(module: nn.Module, source: Source | StateDict, options: Mapping[str, Any]) -> OpenSource | None:
    """Open a source that is a PEFT adapter, if the module has one. Adapters are small, so it is read at once."""
    adapter = _active_adapter(module)
    if adapter is None:
        return None
    stored: Any = source
    if not isinstance(source, Mapping):
        stored = open_source(source, **{"experts": "separate", **options})
    if not _is_saved_adapter(adapter, stored, module.state_dict()):
        return None

    where = state_dicts.NAME
    saved_config: Mapping[str, Any] = {}
    if isinstance(stored, Checkpoint):
        origin = origin_of(stored)
        where = str(origin.blob)
        saved_config = origin.sidecars.get("adapter_config.json") or {}
        stored = load(stored, "cpu", progress=False)
    conflicts = list(_find_conflicts(module, adapter, saved_config))
    if conflicts:
        return OpenSource(where, tensors={}, state_dict={}, adapter_keys=(), conflicts=conflicts)
    state_dict = _convert_adapter(module, adapter, stored, saved_config, where)
    return OpenSource(where, state_dicts.describe(state_dict), state_dict, adapter_keys=set(adapter.keys.values()))


def _active_adapter(module: nn.Module) -> Adapter | None:
    """The module's adapter, if PEFT has adapted it and exactly one is active."""
    peft = sys.modules.get("peft")
    configs = getattr(module, "peft_config", None)
    if peft is None or not configs:
        return None
    active: Any = getattr(module, "active_adapters", list(configs))
    if callable(active):  # a method of a transformers model, and a property of PEFT's
        active = active()
    if len(active) != 1:
        return None
    (adapter_name,) = active

    # On meta, since PEFT would gather distributed tensors.
    state_dict = {key: torch.empty(tensor.shape, device="meta") for key, tensor in module.state_dict().items()}
    keys_by_identity = {id(tensor): key for key, tensor in state_dict.items()}
    saved = peft.get_peft_model_state_dict(module, state_dict, adapter_name, save_embedding_layers=False)
    keys = {name: keys_by_identity[id(tensor)] for name, tensor in saved.items() if id(tensor) in keys_by_identity}
    return Adapter(adapter_name, configs[adapter_name], keys)


def _is_saved_adapter(adapter: Adapter, names: Collection[str], keys: Collection[str]) -> bool:
    """Whether these names are spelled as an adapter's file spells them, and not as the whole module's keys."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    mark = PEFT_TYPE_TO_PREFIX_MAPPING.get(adapter.config.peft_type)  # such as "lora_"
    matched = set(names_by_key(names, keys).values())
    return mark is not None and any(mark in name and name not in matched for name in names)


def _find_conflicts(module: nn.Module, adapter: Adapter, saved: Mapping[str, Any]) -> Iterator[str]:
    """Why a file's adapter would not compute here what it did there. `saved` is its adapter_config.json, if any."""
    if any(getattr(layer, "merged_adapters", None) for layer in module.modules()):
        yield "adapter: the module's is merged into its base weights; call unmerge_adapter() first"
    if not saved:
        return
    ours = _as_json(adapter.config.to_dict())
    theirs = _as_json(_complete_settings(saved, module, adapter))
    for field, value in theirs.items():
        if _effect(field, value) != _effect(field, ours.get(field)):
            yield f"adapter: {field} is {value} in adapter_config.json and {ours.get(field)} in the module"


def _complete_settings(saved: Mapping[str, Any], module: nn.Module, adapter: Adapter) -> Mapping[str, Any]:
    """The saved settings with their defaults, and with the ranks that they come to where experts are now fused."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config_class = type(adapter.config)
    if saved.get("peft_type") != adapter.config.peft_type:
        return {"peft_type": saved.get("peft_type")}
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    try:
        config = config_class(**config_class.check_kwargs(**{key: saved[key] for key in known & saved.keys()}))
        convert_peft_config_for_transformers(config, module, conversions=None)
    except (TypeError, ValueError) as error:
        raise file_error("adapter_config.json", f"PEFT refuses it ({error}); mend it, or upgrade PEFT") from None
    return {**saved, **config.to_dict()}


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they would be once saved, so that a tuple equals a list."""
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=_as_json_value))
    return plain


def _as_json_value(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _effect(field: str, value: Any) -> Any:
    """A setting's value, or None if that has no effect on what the adapter computes."""
    if _WITHOUT_EFFECT.fullmatch(field):
        return None
    if _INITIALISATION.fullmatch(field) and value in _ONLY_STARTING_VALUES:
        return None
    return value or None  # False, 0 and {} all mean that it is not set


class _AboutToWriteError(Exception):
    """Stops PEFT's loader."""


def _convert_adapter(
    module: nn.Module, adapter: Adapter, stored: Mapping[str, torch.Tensor], saved: Mapping[str, Any], where: str
) -> dict[str, torch.Tensor]:
    """An adapter's stored tensors by the module's keys, renamed and fused by PEFT. `saved` is its configuration."""
    import peft

    respelled = {name: saved_name for saved_name, name in names_by_key(stored, adapter.keys).items()}
    tensors = {respelled.get(name, name): tensor for name, tensor in stored.items()}
    for name in list(tensors):  # with `save_embedding_layers`, PEFT writes a retrained embedding under two names
        if ".modules_to_save." in name and name.replace(".modules_to_save.", ".") in tensors:
            del tensors[name]
    translated: dict[str, torch.Tensor] = {}

    def capture(state_dict: Mapping[str, torch.Tensor], *_: Any, **__: Any) -> None:
        translated.update(state_dict)
        raise _AboutToWriteError

    # PEFT corrects what its older versions saved, so it is to go by the file's version.
    config = copy.copy(adapter.config)
    if saved:
        config.peft_version = saved.get("peft_version") or "0"
    configs: Any = module.peft_config
    configs[adapter.name] = config
    module.__dict__["load_state_dict"] = capture
    try:
        peft.set_peft_model_state_dict(module, tensors, adapter.name)
    except _AboutToWriteError:
        pass
    except (KeyError, ValueError, RuntimeError) as error:
        cause = f"PEFT cannot fit it to the module ({type(error).__name__}: {error})"
        raise file_error(where, f"{cause}; build the module from the adapter's own configuration") from None
    finally:
        del module.__dict__["load_state_dict"]
        configs[adapter.name] = adapter.config

    for key, tensor in translated.items():
        if is_dtensor(tensor):  # PEFT has cut it for this rank, and so will the load
            translated[key] = tensor.full_tensor()  # type: ignore[attr-defined]
    return translated
