"""Make a module's packed and on-disk weights dense."""

import torch
from torch import nn

from gpuload.modules.file_tensor import READ_ONLY
from gpuload.modules.offload import record_offloads
from gpuload.modules.slots import slots_of
from gpuload.quant.writes import make_dense


def is_frozen(module: nn.Module) -> bool:
    """Whether the module is not being trained. Read-only weights never require gradients, so the others must tell."""
    others = [parameter for parameter in module.parameters() if not isinstance(parameter, READ_ONLY)]
    return bool(others) and not any(parameter.requires_grad for parameter in others)


def unpack_weights(module: nn.Module, dtype: torch.dtype | None, has_adapter: bool) -> None:
    """Replace the read-only weights with their values, one at a time."""
    requires_grad = not has_adapter and not is_frozen(module)
    slots, _ = slots_of(module)
    for slot in slots:
        if not isinstance(slot.tensor, READ_ONLY):
            continue
        if isinstance(slot.tensor, nn.Parameter):
            slot.replace(make_dense(slot.tensor, dtype, requires_grad))
        else:
            with torch.inference_mode(False):
                slot.replace(slot.tensor.dequantize(dtype))
    if "offloaded_weights" in vars(module):
        record_offloads(module, slots)
