"""What transformers, Trainer, PEFT and accelerate ask of a quantized model."""

import itertools
import weakref
from typing import Any

import torch
from torch import nn
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gpuload.integrations.peft import has_adapter
from gpuload.modules.file_tensor import READ_ONLY, FileTensor
from gpuload.modules.unpack import unpack_weights

_METHOD: Any = "gpuload"


class Quantizer(HfQuantizer):
    """Marks a model as quantized, and quantizes nothing. No configuration mentions it, since a saved model is dense."""

    def __init__(self) -> None:
        super().__init__(QuantizationConfigMixin(quant_method=_METHOD))

    def attach(self, model: Any) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a deleted model on the GPU until the next collection
        model.hf_quantizer = self
        model.is_quantized = True
        model.quantization_method = _METHOD
        # PEFT's `prepare_model_for_kbit_training` knows only a list of methods. This is the one flag on it that
        # nothing else reads. It turns on checkpointing, and keeps the model in the dtype that tensor cores take.
        model.hqq_quantized = True
        model.get_memory_footprint = self._memory_footprint
        self._hooks = [
            model.register_state_dict_post_hook(_leave_out_base),
            model.register_load_state_dict_pre_hook(_keep_base),
        ]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model gets a quantizer that refers to the copy."""
        return vars(self) | {"_model": self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=weakref.ref(state["_model"]))

    def remove_quantization_config(self, model: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        for name in "hf_quantizer", "is_quantized", "quantization_method", "hqq_quantized", "get_memory_footprint":
            vars(model).pop(name, None)

    def _memory_footprint(self, return_buffers: bool = True) -> int:
        """The bytes of the model's tensors. transformers' own method would count a packed weight as dense."""
        model: Any = self._model()
        tensors = itertools.chain(model.parameters(), model.buffers() if return_buffers else ())
        return sum(tensor.nbytes for tensor in tensors if not isinstance(tensor, FileTensor))

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        unpack_weights(model, dtype, has_adapter(model))
        self.remove_quantization_config(model)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """An adapter can be saved. For a whole model, the weights' own error names the remedy."""
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        model: Any = self._model()
        return not any(isinstance(parameter, FileTensor) for parameter in model.parameters())


def _base_weights(model: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    """The read-only weights beneath an adapter, by key. They cannot change, and safetensors cannot hold them."""
    if not getattr(model, "peft_config", None):
        return {}
    parameters = model.named_parameters(remove_duplicate=False)
    return {prefix + path: each for path, each in parameters if isinstance(each, READ_ONLY)}


def _leave_out_base(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, weight in _base_weights(model, prefix).items():
        if state_dict.get(key) is not weight:  # `keep_vars=True` is for looking at the module, and not for saving it
            state_dict.pop(key, None)


def _keep_base(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, weight in _base_weights(model, prefix).items():
        state_dict.setdefault(key, weight)
