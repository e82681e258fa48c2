"""Writes to a read-only weight: how to spot them, which are harmless, and how a weight becomes writable."""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gpuload.errors import warn


def written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation's schema marks as written."""
    parameters = func._schema.arguments
    names = [parameter.name for parameter in parameters]
    given = dict(zip(names, args, strict=False)) | kwargs
    return tree_leaves([given.get(parameter.name) for parameter in parameters if parameter.is_write])


def is_idle_copy(func: Any, args: Any) -> bool:
    """Whether an operation gives a weight its own values again, as DDP's first broadcast and `load_state_dict` do."""
    if func is torch.ops.aten.set_.source_Tensor:  # torch's `parametrize` sets a weight to itself
        return args[0] is args[1]
    if func is not torch.ops.aten.copy_.default:
        return False
    weight, values, *_ = args
    if weight is values:
        return True
    if not isinstance(values, torch.Tensor) or values.shape != weight.shape or weight.is_meta or values.is_meta:
        return False
    return torch.equal(weight, values.to(weight.device, weight.dtype))


def make_dense(parameter: Any, dtype: torch.dtype | None, requires_grad: bool) -> nn.Parameter:
    """A dense parameter with a read-only one's values. Where torch allows, it is the same object, so all ties hold."""
    with torch.inference_mode(False):  # or it could not be trained
        dense = nn.Parameter(parameter.dequantize(dtype), requires_grad)
    try:
        torch.utils.swap_tensors(parameter, dense)
    except RuntimeError:  # a view, a graph or a compiler refers to it
        return dense
    return parameter  # type: ignore[no-any-return]


class Trainable(torch.Tensor):
    """A read-only weight that turns dense if, as a parameter, it is set to require gradients.

    PEFT does that to the modules in `modules_to_save`. No optimizer could write to the weight as it is.
    """

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        self.requires_grad = mode
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "requires_grad" or not value or not isinstance(self, nn.Parameter):
            super().__setattr__(name, value)
        elif make_dense(self, None, requires_grad=True) is self:
            warn("a packed or on-disk weight is to be trained, so it is now dense and in memory")
        else:
            raise RuntimeError("a packed or on-disk weight cannot be trained; call gpuload.unpack on its module first")
