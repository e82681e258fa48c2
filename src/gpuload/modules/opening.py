"""Open a checkpoint or a state dict, and give its tensors the names and forms that a module holds."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from gpuload.checkpoint import Checkpoint, Source, open_source, origin_of, tensors_of, with_experts
from gpuload.layout import experts
from gpuload.lazy import Lazy
from gpuload.modules import state_dicts
from gpuload.modules.conventions import Conventions, Conversion
from gpuload.modules.state_dicts import StateDict
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import Target
from gpuload.weights import load_targets

Shapes = Mapping[str, torch.Size]  # a module's, by key

# The commonest renamings, for a module that only wraps or imitates a transformers model.
_RENAMED_SEGMENTS = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}


class OpenSource(NamedTuple):
    """Files or a state dict, as lazy tensors.

    A file is `OpenSource("m.gguf", {"w": lazy})`, and a state dict is `OpenSource(NAME, {"w": lazy}, {"w": tensor})`.
    """

    where: str  # how messages name it
    tensors: Mapping[str, Lazy]
    state_dict: StateDict | None = None  # the values, if they are in memory
    adapter_keys: Collection[str] | None = None  # an adapter ought to fill only these, and is in the module's form
    conflicts: Sequence[str] = ()  # why the adapter cannot be loaded

    def read(self, targets: Sequence[Target], kept_packed: Collection[str] = ()) -> Mapping[str, torch.Tensor]:
        """Look at some values ahead of the load itself: on this rank alone, and with no bar, log or kernel."""
        if self.state_dict is None:
            return load_targets(targets, Call(), "torch", quantizing=any(each.encoding for each in targets))
        return state_dicts.copy_targets(self.state_dict, targets, kept_packed)


def is_state_dict(source: Source | StateDict) -> bool:
    return isinstance(source, Mapping) and not isinstance(source, Checkpoint)


def open_for_module(source: Source | StateDict, keys: Collection[str], options: Mapping[str, Any]) -> OpenSource:
    """Open a source for a module that has these keys. `options` are those of `gpuload.open`."""
    if is_state_dict(source):
        if options:
            raise TypeError(f"{', '.join(options)} applies to files, and the source is a state dict")
        state_dict = cast(StateDict, source)
        return OpenSource(state_dicts.NAME, state_dicts.describe(state_dict), state_dict)

    layout = experts.layout_of(keys)
    if not isinstance(source, Checkpoint):
        options = {"experts": _layout_before_fusing(layout), **options}
    checkpoint = open_source(cast(Source, source), **options)
    if layout != "fused":
        checkpoint = with_experts(checkpoint, layout)
    return OpenSource(str(origin_of(checkpoint).blob), tensors_of(checkpoint))


def _layout_before_fusing(layout: str) -> str:
    """Experts are fused last, since a module's library may have its own way to do it."""
    return "stacked" if layout == "fused" else layout


def convert_source(source: OpenSource, shapes: Shapes, conventions: Conventions) -> Conversion:
    """The source's tensors as a module of these shapes holds them."""
    tensors = dict(source.tensors)
    layout = experts.layout_of(shapes)
    if source.state_dict is not None:
        # What a module's `state_dict()` gives has been converted already, and must not be transposed a second time.
        has_the_modules_shapes = all(shapes.get(name) == tensor.shape for name, tensor in tensors.items())
        if has_the_modules_shapes or source.adapter_keys is not None:
            return Conversion(tensors, stored_names={name: name for name in tensors})
        tensors = experts.arrange_experts(tensors, _layout_before_fusing(layout))

    if conventions.convert is None:
        return _rename_segments(experts.arrange_experts(tensors, layout) if layout == "fused" else tensors, shapes)
    conversion = conventions.convert(tensors, shapes)
    if layout != "fused":
        return conversion
    # Fuse the experts for which the library has no rule, such as a GGUF's.
    fused = experts.arrange_experts(conversion.tensors, layout)
    stored_names = {name: conversion.stored_names.get(name, name) for name in fused}
    return Conversion(fused, stored_names, conversion.errors)


def _rename_segments(stored: Mapping[str, Lazy], keys: Collection[str]) -> Conversion:
    result = Conversion()
    for name, tensor in stored.items():
        renamed = ".".join(_RENAMED_SEGMENTS.get(segment, segment) for segment in name.split("."))
        needs_renaming = renamed in keys and name not in keys
        result.add(renamed if needs_renaming else name, tensor, name)
    return result
