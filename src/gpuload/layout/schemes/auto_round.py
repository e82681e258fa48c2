"""Intel's AutoRound, which writes the tensors of other methods. Its `packing_format` and `data_type` say whose."""

import re

from gpuload.layout.schemes import awq, compressed_tensors, fp8, gptq
from gpuload.layout.schemes.configuration import setting
from gpuload.layout.schemes.layer import Config, Method, Recipe, StoredLayer, UnsupportedError, fingerprint_by_layer
from gpuload.layout.schemes.patterns import PatternTable

# What each `packing_format` makes of integer weights.
_INTEGER_PACKINGS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_FP8_SCALES = ("weight_scale", "weight_scale_inv")
# A key of `extra_config` that holds one of these is a pattern, and any other is a layer's name.
_PATTERN_MARKS = re.compile(r"[*+?^$()\[\]{}|\\]")


def method(config: Config) -> Method:
    overrides: dict[str, Config] = config.get("extra_config") or {}
    pattern_keys = [key for key in overrides if _PATTERN_MARKS.search(key)]
    patterns = PatternTable([(_anchor(key), overrides[key]) for key in pattern_keys])

    def overrides_of(layer_name: str) -> Config:
        found = overrides[layer_name] if layer_name in overrides else patterns.find(layer_name)
        return found or {}

    def recipe(layer: StoredLayer) -> Recipe | None:
        if layer.attribute == "qweight":
            make_recipe = _integer_recipe
        elif layer.attribute == "weight_packed":
            make_recipe = _fp4_recipe
        elif layer.attribute == "weight" and any(map(layer.has, _FP8_SCALES)):
            make_recipe = _fp8_recipe
        else:
            return None
        return make_recipe({**config, **overrides_of(layer.name)}, layer)

    fingerprint = fingerprint_by_layer(overrides_of, "qweight", *_FP8_SCALES) if overrides else None
    return Method(recipe, fingerprint)


def _anchor(pattern: str) -> str:
    """AutoRound searches a name for a pattern, where `PatternTable` matches from the start."""
    is_anchored = pattern.startswith((".*", "^")) and "|" not in pattern
    return pattern if is_anchored else f".*(?:{pattern})"


def _wrong_data_type(data_type: str, layer: StoredLayer) -> UnsupportedError:
    return UnsupportedError(f"data_type={data_type!r} is not supported in a {layer.attribute}")


def _integer_recipe(settings: Config, layer: StoredLayer) -> Recipe | None:
    older_key = settings.get("backend") or "auto"
    packing = _INTEGER_PACKINGS[setting(settings, "packing_format", *_INTEGER_PACKINGS, default=older_key)]
    data_type = str(settings.get("data_type") or "int")
    if "int" not in data_type or "dq" in data_type:  # "dq" has quantized scales, as GGUF's K types do
        raise _wrong_data_type(data_type, layer)
    common = {key: settings[key] for key in ("bits", "group_size", "sym", "desc_act") if key in settings}
    if packing == "awq":
        return awq.recipe(common, layer)
    return gptq.recipe({**common, "checkpoint_format": packing}, layer)


def _fp4_recipe(settings: Config, layer: StoredLayer) -> Recipe | None:
    setting(settings, "bits", 4)
    data_type = str(settings.get("data_type"))
    if data_type.startswith("mx_fp"):
        return compressed_tensors.mxfp4_recipe(settings, layer)
    if data_type.startswith("nv_fp"):
        return compressed_tensors.nvfp4_recipe(settings, layer)
    raise _wrong_data_type(data_type, layer)


def _fp8_recipe(settings: Config, layer: StoredLayer) -> Recipe | None:
    data_type = str(settings.get("data_type"))
    if data_type.startswith("mx_fp"):
        return fp8.recipe(fp8.MXFP8, layer)
    if not data_type.startswith("fp"):
        raise _wrong_data_type(data_type, layer)
    group = settings.get("group_size")
    block = group if isinstance(group, list) else None  # a number stands for a row, or for the whole tensor
    return fp8.recipe({"weight_block_size": block}, layer)
