"""A module's parameters and buffers, each with all the places that hold it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuload.modules import dtensors
from gpuload.modules.file_tensor import READ_ONLY


class Owner(NamedTuple):
    """A module, and the attribute in which it holds a parameter or buffer."""

    module: nn.Module
    attribute: str

    def set(self, tensor: torch.Tensor) -> None:
        """This avoids `setattr`, which puts a parameter on meta while any thread is in `init_empty_weights`."""
        is_parameter = self.attribute in self.module._parameters
        table: Any = self.module._parameters if is_parameter else self.module._buffers
        table[self.attribute] = tensor


@dataclass(eq=False)
class Slot:
    """One parameter or buffer. A tied one has several owners, paths and keys.

    An embedding that is tied to the head is one slot. Its paths and its keys are both ["embed.weight", "head.weight"],
    and its owners are `Owner(embed, "weight")` and `Owner(head, "weight")`.
    """

    tensor: torch.Tensor
    owners: list[Owner] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # the dotted attributes that lead to it
    keys: list[str] = field(default_factory=list)  # in the state dict; a buffer that is not saved has none

    def replace(self, tensor: torch.Tensor) -> None:
        """Give every owner this tensor, which ties them."""
        for owner in self.owners:
            owner.set(tensor)
        self.tensor = tensor


def slots_of(module: nn.Module) -> tuple[list[Slot], list[str]]:
    """The module's slots, and the keys of its state dict that belong to none, such as those of extra state."""
    state_dict = module.state_dict(keep_vars=True)  # first, as FSDP puts its shards back for it
    by_identity: dict[int, Slot] = {}
    for prefix, submodule in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*submodule._parameters.items(), *submodule._buffers.items()):
            if tensor is None:
                continue
            slot = by_identity.setdefault(id(tensor), Slot(tensor))
            slot.owners.append(Owner(submodule, attribute))
            slot.paths.append(f"{prefix}.{attribute}" if prefix else attribute)

    other_keys = []
    for key, value in state_dict.items():
        if id(value) in by_identity:
            by_identity[id(value)].keys.append(key)
        else:
            other_keys.append(key)
    return list(by_identity.values()), other_keys


def slots_by_key(slots: Iterable[Slot]) -> dict[str, Slot]:
    by_key = {}
    for slot in slots:
        for key in slot.keys:
            by_key[key] = slot
    return by_key


def unsaved_paths(slots: Iterable[Slot]) -> set[str]:
    """The paths of the buffers that the module computes, and leaves out of its state dict."""
    paths: set[str] = set()
    for slot in slots:
        if not slot.keys:
            paths.update(slot.paths)
    return paths


def install(slot: Slot, tensor: torch.Tensor) -> None:
    """Replace the slot's tensor with one of the same kind: a parameter or a buffer, distributed or not."""
    old = slot.tensor
    if dtensors.is_dtensor(old):
        tensor = dtensors.distribute_like(tensor, old)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad and not isinstance(tensor, READ_ONLY))
        if type(old) is nn.Parameter:  # keep the marks that libraries put on it; a subclass's attributes are its own
            tensor.__dict__.update(old.__dict__)
    slot.replace(tensor)
