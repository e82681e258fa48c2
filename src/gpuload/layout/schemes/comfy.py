"""ComfyUI's single files, which have no config.json.

Older ones hold a tensor named `scaled_fp8`, and call each scale `scale_weight`. Newer ones describe each layer in JSON,
either in a tensor `comfy_quant` or in the file's metadata, and call it `weight_scale`.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

from gpuload.formats import WIDE_FLOATS
from gpuload.layout.schemes.configuration import by_row_or_tensor, refuse_rotations, setting
from gpuload.layout.schemes.layer import (
    Config,
    Method,
    Recipe,
    StoredLayer,
    UnsupportedError,
    ancestors,
    fingerprint_by_layer,
    read_bytes,
    read_json,
)

MARKER = "scaled_fp8"
DESCRIPTION = "comfy_quant"
METADATA_KEY = "_quantization_metadata"

# The stored dtype for each `format` of a description.
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "fp8": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8_tensorwise": "I8"}
# The bytes of 1.0. A bfloat16 is the upper half of a float32.
_ONE = {"F32": struct.pack("<f", 1), "F16": struct.pack("<e", 1), "BF16": struct.pack("<f", 1)[2:]}
_LONGEST_PREFIX = 3  # segments, which the metadata may leave out of a layer's name


def method(metadata: Mapping[str, Any]) -> Method:
    """Make the method for a file whose `__metadata__` is `metadata`."""
    listed = json.loads(metadata[METADATA_KEY])["layers"] if METADATA_KEY in metadata else {}

    def listed_description(layer_name: str) -> Config | None:
        # Some writers leave out a prefix such as `model.diffusion_model.`.
        for dropped in range(_LONGEST_PREFIX + 1):
            ending = layer_name.split(".", dropped)[-1]
            if ending in listed:
                entry = listed[ending]
                return {"format": entry} if isinstance(entry, str) else entry
        return None

    def recipe(layer: StoredLayer) -> Recipe | None:
        if layer.attribute != "weight":
            return None
        if layer.has(DESCRIPTION):
            return _described_recipe(read_json(layer.take(DESCRIPTION)), layer)
        if description := listed_description(layer.name):
            return _described_recipe(description, layer)
        if layer.has("scale_weight") and _is_marked(layer):
            return _scaled_recipe(layer, "scale_weight")
        return None

    fingerprint = fingerprint_by_layer(listed_description, "weight") if listed else None
    return Method(recipe, fingerprint)


def _is_marked(layer: StoredLayer) -> bool:
    """Whether the file, or a module that holds the layer, has the marker."""
    if MARKER in layer.tensors:
        return True
    return any(f"{module}.{MARKER}" in layer.tensors for module in ancestors(layer.name))


def _described_recipe(description: Config, layer: StoredLayer) -> Recipe | None:
    format = setting(description, "format", *_FORMATS)
    refuse_rotations(description)
    if layer.codes.format not in (_FORMATS[format], *WIDE_FLOATS):
        raise UnsupportedError(f"it is {layer.codes.format}, but is described as {format}")
    if layer.codes.format != "I8" and not layer.has("weight_scale"):  # ComfyUI takes the scale to be 1
        return None
    return _scaled_recipe(layer, "weight_scale")


def _scaled_recipe(layer: StoredLayer, scale_attribute: str) -> Recipe | None:
    stored_as = layer.codes.format
    if stored_as in WIDE_FLOATS:  # a layer that was left dense may have a scale all the same
        scale = layer.take(scale_attribute)
        if read_bytes(scale) != _ONE.get(scale.format):
            raise UnsupportedError(f"it is {stored_as}, yet its {scale_attribute} is not 1")
        return None
    parts = layer.take_parts(scales=scale_attribute)
    return layer.byte_recipe(stored_as, by_row_or_tensor(parts["scales"].shape), parts)
