"""Tell the training libraries that a model's weights are packed or on disk, and cannot be trained themselves."""

import sys
from typing import Any

from torch import nn

from gpuload.modules.file_tensor import FileTensor
from gpuload.quant.tensor import QuantTensor

READ_ONLY = (QuantTensor, FileTensor)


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
