"""Open a checkpoint or a state dict, with its tensors named and laid out as a given module holds them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of, tensors_of, with_experts
from gpuload.layout import experts
from gpuload.modules import adapters, state_dicts
from gpuload.modules.conversions import Converted, converted
from gpuload.modules.state_dicts import StateDict
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import Target
from gpuload.weights import load, load_targets

Shapes = Mapping[str, torch.Size]  # a module's, by key


class OpenSource(NamedTuple):
    where: str  # how messages name it
    stored: Converted
    state_dict: StateDict | None = None  # if it is in memory
    needed_keys: Collection[str] | None = None  # those that it ought to fill, if it is not for the whole module
    conflicts: Sequence[str] = ()

    def read(self, targets: Sequence[Target], kept_packed: Collection[str] = ()) -> Mapping[str, torch.Tensor]:
        """Look at some values ahead of the load itself: on this rank alone, and with no bar, log or kernel."""
        if self.state_dict is None:
            return load_targets(targets, Call(), "torch", quantizing=any(each.encoding for each in targets))
        return state_dicts.copy_targets(self.state_dict, targets, kept_packed)


def open_for(module: nn.Module, shapes: Shapes, source: Source | StateDict, options: Mapping[str, Any]) -> OpenSource:
    """`options` are those of `gpuload.open`."""
    if is_state_dict(source) and options:
        raise TypeError(f"{', '.join(options)} applies to files, and the source is a state dict")
    if is_state_dict(source):
        return _open_state_dict(module, shapes, cast(StateDict, source))
    return _open_files(module, shapes, cast(Source, source), options)


def is_state_dict(source: Source | StateDict) -> bool:
    return isinstance(source, Mapping) and not isinstance(source, Checkpoint)


def open_adapter(module: nn.Module, source: Source | StateDict, options: Mapping[str, Any]) -> OpenSource | None:
    """None unless the source is a PEFT adapter, and the module has one. Adapters are small, so it is read now."""
    adapter = adapters.active_adapter(module)
    if adapter is None:
        return None
    stored: Any = source
    if not isinstance(source, Mapping):
        stored = checkpoints.open_source(source, **{"experts": "separate", **options})
    if not adapters.is_saved_adapter(adapter, stored, module.state_dict()):
        return None

    where = state_dicts.NAME
    saved_config: Mapping[str, Any] = {}
    if isinstance(stored, Checkpoint):
        origin = origin_of(stored)
        where = str(origin.blob)
        saved_config = origin.sidecars.get("adapter_config.json") or {}
        stored = load(stored, "cpu", progress=False)
    conflicts = list(adapters.conflicts(module, adapter, saved_config))
    if conflicts:
        return OpenSource(where, Converted(), state_dict={}, needed_keys=(), conflicts=conflicts)
    state_dict = adapters.as_module_holds(module, adapter, stored, saved_config, where)
    tensors = Converted(state_dicts.described(state_dict), stored_names={name: name for name in state_dict})
    return OpenSource(where, tensors, state_dict, needed_keys=set(adapter.keys.values()))


def _unfused(layout: str) -> str:
    """Experts are fused last, by `converted`, since a transformers model may have its own way to do it."""
    return "stacked" if layout == "fused" else layout


def _open_files(module: nn.Module, shapes: Shapes, source: Source, options: Mapping[str, Any]) -> OpenSource:
    layout = experts.layout_of(shapes)
    if not isinstance(source, Checkpoint):
        options = {"experts": _unfused(layout), **options}
    checkpoint = checkpoints.open_source(source, **options)
    if layout != "fused":
        checkpoint = with_experts(checkpoint, layout)
    return OpenSource(str(origin_of(checkpoint).blob), converted(module, tensors_of(checkpoint), shapes))


def _open_state_dict(module: nn.Module, shapes: Shapes, state_dict: StateDict) -> OpenSource:
    tensors = state_dicts.described(state_dict)
    # What a module's `state_dict()` gives has been converted already, and must not be transposed a second time.
    if all(shapes.get(name) == tensor.shape for name, tensor in tensors.items()):
        stored = Converted(tensors, stored_names={name: name for name in tensors})
    else:
        layout = _unfused(experts.layout_of(shapes))
        stored = converted(module, experts.arranged(tensors, layout), shapes)
    return OpenSource(state_dicts.NAME, stored, state_dict=state_dict)
