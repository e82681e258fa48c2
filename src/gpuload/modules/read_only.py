"""Weights that are packed or on disk cannot be trained. What that means for the module that holds them."""

import sys
from typing import Any

from torch import nn

from gpuload.modules.file_tensor import FileTensor
from gpuload.quant.tensor import QuantTensor

READ_ONLY = (QuantTensor, FileTensor)


def is_trained_whole(module: nn.Module) -> bool:
    """Whether a read-only weight that turns dense is to require gradients. The other parameters must tell."""
    has_adapter = any("base_layer" in each._modules or "peft_config" in vars(each) for each in module.modules())
    others = [parameter for parameter in module.parameters() if not isinstance(parameter, READ_ONLY)]
    is_frozen = bool(others) and not any(parameter.requires_grad for parameter in others)
    return not has_adapter and not is_frozen


def declare(module: nn.Module) -> None:
    """Give each transformers model in the module a quantizer if it has such weights, and otherwise take ours away."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return
    if not isinstance(module, modeling.PreTrainedModel):
        for child in module.children():
            declare(child)
        return
    model: Any = module
    quantizer = getattr(model, "hf_quantizer", None)
    has_read_only = any(isinstance(parameter, READ_ONLY) for parameter in model.parameters())
    if has_read_only and quantizer is None:
        from gpuload.modules.hf_quantizer import Quantizer  # it imports transformers

        Quantizer().attach(model)
    elif not has_read_only and getattr(model, "quantization_method", None) == "gpuload":
        model.hf_quantizer.remove_quantization_config(model)
