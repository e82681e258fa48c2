"""`unpack`: make a module's packed and on-disk weights dense."""

from typing import TypeVar

import torch
from torch import nn

from gpuload.modules import offload, read_only
from gpuload.modules.match import slots_of
from gpuload.modules.read_only import READ_ONLY
from gpuload.quant.writes import make_dense

Module = TypeVar("Module", bound=nn.Module)


def unpack(module: Module, dtype: torch.dtype | None = None) -> Module:
    """Replace each packed or on-disk weight with its values, so that it can be trained, merged into or saved.

    Weights are replaced one at a time, so memory never holds the packed model and the dense one together. They keep
    their devices and their ties. They require gradients, unless the module is frozen or has an adapter.

    Args:
        module: It is changed in place, and returned.
        dtype: That of the new weights. By default each keeps its own. Tensors that were dense are left as they are.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"unpack takes a torch module, not {type(module).__name__}; one weight has .dequantize()")
    requires_grad = read_only.is_trained_whole(module)
    slots, _ = slots_of(module)
    for slot in slots:
        if not isinstance(slot.tensor, READ_ONLY):
            continue
        if isinstance(slot.tensor, nn.Parameter):
            slot.replace(make_dense(slot.tensor, dtype, requires_grad))
        else:
            with torch.inference_mode(False):
                slot.replace(slot.tensor.dequantize(dtype))
    read_only.declare(module)
    if "offloaded_weights" in vars(module):
        offload.record(module, slots)
    return module
