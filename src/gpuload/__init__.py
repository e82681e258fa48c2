"""Stream safetensors and GGUF checkpoints into GPU memory."""

import importlib
from typing import TYPE_CHECKING, Any

from gpuload.checkpoint import Checkpoint, open
from gpuload.errors import CheckpointError
from gpuload.layout.roles import parse_name
from gpuload.lazy import Lazy

if TYPE_CHECKING:
    from gpuload.integrations.transformers.models import from_pretrained
    from gpuload.integrations.transformers.tokenizer import load_tokenizer
    from gpuload.modules.fill import load_into
    from gpuload.modules.through.load import load_through
    from gpuload.modules.unpack import unpack
    from gpuload.quant.encode import quantize
    from gpuload.quant.tensor import QuantTensor, dequantize
    from gpuload.weight_map import WeightMap
    from gpuload.weights import load, stream

__version__ = "0.2.0"

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "LazyTensor",
    "QuantTensor",
    "WeightMap",
    "dequantize",
    "from_pretrained",
    "load",
    "load_into",
    "load_through",
    "load_tokenizer",
    "open",
    "parse_name",
    "quantize",
    "stream",
    "unpack",
]

# These import torch, which reading headers does not need.
_ON_FIRST_USE = {
    "load_into": "modules.fill",
    "load_through": "modules.through.load",
    "from_pretrained": "integrations.transformers.models",
    "load_tokenizer": "integrations.transformers.tokenizer",
    "unpack": "modules.unpack",
    "QuantTensor": "quant.tensor",
    "dequantize": "quant.tensor",
    "quantize": "quant.encode",
    "WeightMap": "weight_map",
    "load": "weights",
    "stream": "weights",
}


def __getattr__(name: str) -> Any:
    if name == "onnx":
        return importlib.import_module("gpuload.onnx")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'gpuload' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpuload.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "onnx"]
