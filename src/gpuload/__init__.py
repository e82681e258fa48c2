"""Stream safetensors and GGUF checkpoints into GPU memory."""

import importlib
from typing import TYPE_CHECKING, Any

from gpuload.checkpoint import Checkpoint, Stats, open
from gpuload.errors import CheckpointError
from gpuload.layout.roles import ParsedName, parse_name
from gpuload.lazy_tensor import LazyTensor

if TYPE_CHECKING:
    from gpuload.integrations.any_module import LoadResult, load_into, unpack
    from gpuload.integrations.transformers.models import from_pretrained
    from gpuload.integrations.transformers.tokenizer import load_tokenizer
    from gpuload.modules.through.load import load_through
    from gpuload.quant.encode import quantize
    from gpuload.quant.tensor import QuantTensor, dequantize
    from gpuload.transfer.report import Report
    from gpuload.weight_map import WeightMap
    from gpuload.weights import load, stream

__version__ = "0.2.0"

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "LazyTensor",
    "LoadResult",
    "ParsedName",
    "QuantTensor",
    "Report",
    "Stats",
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
    "load_into": "integrations.any_module",
    "LoadResult": "integrations.any_module",
    "Report": "transfer.report",
    "load_through": "modules.through.load",
    "from_pretrained": "integrations.transformers.models",
    "load_tokenizer": "integrations.transformers.tokenizer",
    "unpack": "integrations.any_module",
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
