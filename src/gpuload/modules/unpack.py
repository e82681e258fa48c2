"""`unpack`: make a module's packed weights dense."""

from typing import TypeVar

import torch
from torch import nn

from gpuload.modules.match import slots_of
from gpuload.quant.tensor import QuantTensor

Module = TypeVar("Module", bound=nn.Module)


def unpack(module: Module, dtype: torch.dtype | None = None) -> Module:
    """Replace each packed parameter or buffer with its values, so that it can be trained, merged into or saved.

    Weights are replaced one at a time, so memory never holds the packed model and the dense one together. They keep
    their devices, their `requires_grad`, and their ties within `module`.

    Args:
        module: It is changed in place, and returned.
        dtype: That of the new weights. By default each keeps its own. Tensors that were dense are left as they are.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"unpack takes a torch module, not {type(module).__name__}; one weight has .dequantize()")
    slots, _ = slots_of(module)
    for slot in slots:
        packed = slot.tensor
        if not isinstance(packed, QuantTensor):
            continue
        with torch.inference_mode(False):  # or the new weights could not be trained
            dense = packed.dequantize(dtype)
            if isinstance(packed, nn.Parameter):
                dense = nn.Parameter(dense, requires_grad=packed.requires_grad)
        slot.replace(dense)
    return module
