"""ComfyUI's single files, which have no config.json.

Older ones hold a tensor named `scaled_fp8`, and call each scale `scale_weight`. Newer ones describe each layer in JSON,
either in a tensor `comfy_quant` or in the file's metadata, and call it `weight_scale`.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

from gpuload.formats import WIDE_FLOATS, Scheme
from gpuload.layout.schemes.layer import (
    Config,
    Layer,
    Method,
    Recipe,
    UnsupportedError,
    ancestors,
    bytes_held,
    json_held,
    row_or_tensor,
    setting,
)
from gpuload.lazy import Stored

MARKER = "scaled_fp8"
DESCRIPTION = "comfy_quant"
METADATA_KEY = "_quantization_metadata"

_CODES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "I8": "int8"}
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "fp8": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8_tensorwise": "I8"}
_ONE = {"F32": struct.pack("<f", 1), "F16": struct.pack("<e", 1), "BF16": struct.pack("<f", 1)[2:]}


def method(metadata: Mapping[str, Any]) -> Method:
    layers = json.loads(metadata[METADATA_KEY])["layers"] if METADATA_KEY in metadata else {}

    def listed(layer_name: str) -> Any:
        """Some writers leave out a prefix such as `model.diffusion_model.`."""
        endings = (layer_name.split(".", dropped)[-1] for dropped in range(4))
        return next((layers[ending] for ending in endings if ending in layers), None)

    def recipe(layer: Layer) -> Recipe | None:
        if layer.last != "weight":
            return None
        if layer.has(DESCRIPTION):
            return _described(json_held(layer.remove(DESCRIPTION)), layer)
        if description := listed(layer.name):
            return _described({"format": description} if isinstance(description, str) else description, layer)
        if layer.has("scale_weight") and _is_marked(layer):
            return _scaled(layer, "scale_weight")
        return None

    def variation(stored: Stored) -> object:
        return listed(stored.name.rpartition(".")[0])

    return Method(recipe, variation if layers else None)


def _is_marked(layer: Layer) -> bool:
    markers = [MARKER, *(f"{name}.{MARKER}" for name in ancestors(layer.name))]
    return any(marker in layer.tensors for marker in markers)


def _described(description: Config, layer: Layer) -> Recipe | None:
    format = setting(description, "format", *_FORMATS)
    for settings in description, description.get("params") or {}:
        setting(settings, "convrot", False, default=False)  # a rotation
    if layer.codes.format not in (_FORMATS[format], *WIDE_FLOATS):
        raise UnsupportedError(f"it is {layer.codes.format}, but is described as {format}")
    if layer.codes.format != "I8" and not layer.has("weight_scale"):  # ComfyUI takes the scale to be 1
        return None
    return _scaled(layer, "weight_scale")


def _scaled(layer: Layer, scales: str) -> Recipe | None:
    if layer.codes.format in WIDE_FLOATS:
        scale = layer.remove(scales)
        if bytes_held(scale) != _ONE.get(scale.format):
            raise UnsupportedError(f"it is {layer.codes.format}, yet its {scales} is not 1")
        return None
    code = _CODES.get(layer.codes.format)
    if code is None:
        raise UnsupportedError(f"it is {layer.codes.format}, where ComfyUI has {' or '.join(_CODES)}")
    parts = layer.take(scales=scales)
    scheme = Scheme(code, 8, "rows", row_or_tensor(parts["scales"].shape))
    return layer.recipe("INT8" if code == "int8" else "FP8", scheme, layer.codes.shape, parts)
