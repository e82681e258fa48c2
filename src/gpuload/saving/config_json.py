"""config.json and its kin, made true of the weights that are written."""

import json
from collections.abc import Mapping
from typing import Any

import torch

# The fields that say how weights are quantized.
QUANTIZATION_FIELDS = ("quantization_config", "compression_config")
_DTYPE_FIELDS = ("dtype", "torch_dtype")


def as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()


def _parts(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The configurations of a multimodal model's language model and towers."""
    nested = {key: part for key, part in fields.items() if isinstance(part, dict) and key not in QUANTIZATION_FIELDS}
    return [part for key, part in nested.items() if key == "text_config" or part.keys() & _DTYPE_FIELDS]


def copy_quantization(fields: dict[str, Any], source: Mapping[str, Any]) -> None:
    """Make a configuration say of quantization just what `source` says. For dense weights, that is empty."""
    for key in QUANTIZATION_FIELDS:
        if key in source:
            fields[key] = source[key]
        else:
            fields.pop(key, None)
    for key, part in fields.items():
        if isinstance(part, dict) and key not in QUANTIZATION_FIELDS:
            source_part = source.get(key)
            copy_quantization(part, source_part if isinstance(source_part, dict) else {})


def set_dtype(fields: dict[str, Any], dtype: torch.dtype) -> None:
    """Set the dtype wherever a configuration names one, since transformers casts the weights to it."""
    for key in fields.keys() & _DTYPE_FIELDS:
        fields[key] = str(dtype).removeprefix("torch.")
    for part in _parts(fields):
        set_dtype(part, dtype)
