"""Open a checkpoint or a state dict, with its tensors named and laid out as a given module holds them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of, with_experts
from gpuload.layout import experts
from gpuload.modules import state_dicts
from gpuload.modules.conversions import Converted, converted
from gpuload.modules.state_dicts import StateDict
from gpuload.readers.sidecars import Sidecars
from gpuload.transfer.targets import Target
from gpuload.weights import load_targets

Shapes = Mapping[str, torch.Size]  # a module's, by key


class OpenSource(NamedTuple):
    where: str  # how messages name it
    stored: Converted
    state_dict: StateDict | None = None  # if it is in memory
    sidecars: Sidecars | None = None  # if it is in files

    def read(self, targets: Sequence[Target], dequantize: bool = True) -> Mapping[str, torch.Tensor]:
        """Look at some values ahead of the load itself: on this rank alone, and with no bar, log or kernel."""
        if self.state_dict is None:
            return load_targets(targets, "torch", progress=False)
        return state_dicts.copy_targets(self.state_dict, targets, dequantize)


def open_for(module: nn.Module, shapes: Shapes, source: Source | StateDict, options: Mapping[str, Any]) -> OpenSource:
    """`options` are those of `gpuload.open`."""
    if isinstance(source, Checkpoint) or not isinstance(source, Mapping):
        return _open_files(module, shapes, source, options)
    if options:
        raise TypeError(f"{', '.join(options)} applies to files, and the source is a state dict")
    return _open_state_dict(module, shapes, cast(StateDict, source))


def _unfused(layout: str) -> str:
    """Experts are fused last, by `converted`, since a transformers model may have its own way to do it."""
    return "stacked" if layout == "fused" else layout


def _open_files(module: nn.Module, shapes: Shapes, source: Source, options: Mapping[str, Any]) -> OpenSource:
    layout = experts.layout_of(shapes)
    if not isinstance(source, Checkpoint):
        options = {"experts": _unfused(layout), **options}
    checkpoint = checkpoints.opened(source, **options)
    if layout != "fused":
        checkpoint = with_experts(checkpoint, layout)
    origin = origin_of(checkpoint)
    return OpenSource(str(origin.blob), converted(module, checkpoint, shapes), sidecars=origin.sidecars)


def _open_state_dict(module: nn.Module, shapes: Shapes, state_dict: StateDict) -> OpenSource:
    tensors = state_dicts.described(state_dict)
    # What a module's `state_dict()` gives has been converted already, and must not be transposed a second time.
    if all(shapes.get(name) == tensor.shape for name, tensor in tensors.items()):
        stored = Converted(tensors, stored_names={name: name for name in tensors})
    else:
        layout = _unfused(experts.layout_of(shapes))
        stored = converted(module, experts.arranged(tensors, layout), shapes)
    return OpenSource(state_dicts.NAME, stored, state_dict=state_dict)
