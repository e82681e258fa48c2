"""Intel's AutoRound, which writes the tensors of other methods. Its `packing_format` and `data_type` say whose."""

import re

from gpuload.layout.schemes import awq, compressed_tensors, fp8, gptq
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, UnsupportedError, variation_by_layer
from gpuload.layout.schemes.patterns import Patterns
from gpuload.layout.schemes.settings import overridden, setting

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
    patterns = Patterns([_from_the_start(key) for key in pattern_keys])

    def overrides_of(layer_name: str) -> Config:
        if layer_name in overrides:
            return overrides[layer_name]
        number = patterns.first_match(layer_name)
        return {} if number is None else overrides[pattern_keys[number]]

    def recipe(layer: Layer) -> Recipe | None:
        if layer.attribute == "qweight":
            make_recipe = _integer_recipe
        elif layer.attribute == "weight_packed":
            make_recipe = _fp4_recipe
        elif layer.attribute == "weight" and any(map(layer.has, _FP8_SCALES)):
            make_recipe = _fp8_recipe
        else:
            return None
        return make_recipe(overridden(config, overrides_of(layer.name)), layer)

    variation = variation_by_layer(overrides_of, "qweight", *_FP8_SCALES) if overrides else None
    return Method(recipe, variation)


def _from_the_start(pattern: str) -> str:
    """AutoRound searches a name for a pattern, where `Patterns` matches from the start."""
    is_anchored = pattern.startswith((".*", "^")) and "|" not in pattern
    return pattern if is_anchored else f".*(?:{pattern})"


def _wrong_data_type(data_type: str, layer: Layer) -> UnsupportedError:
    return UnsupportedError(f"data_type={data_type!r} is not supported in a {layer.attribute}")


def _integer_recipe(settings: Config, layer: Layer) -> Recipe | None:
    older_key = settings.get("backend") or "auto"
    packing = _INTEGER_PACKINGS[setting(settings, "packing_format", *_INTEGER_PACKINGS, default=older_key)]
    data_type = str(settings.get("data_type") or "int")
    if "int" not in data_type or "dq" in data_type:  # "dq" has quantized scales, as GGUF's K types do
        raise _wrong_data_type(data_type, layer)
    common = {key: settings[key] for key in ("bits", "group_size", "sym", "desc_act") if key in settings}
    if packing == "awq":
        return awq.recipe(common, layer)
    return gptq.recipe({**common, "checkpoint_format": packing}, layer)


def _fp4_recipe(settings: Config, layer: Layer) -> Recipe | None:
    setting(settings, "bits", 4)
    data_type = str(settings.get("data_type"))
    if data_type.startswith("mx_fp"):
        return compressed_tensors.mxfp4_recipe(settings, layer)
    if data_type.startswith("nv_fp"):
        return compressed_tensors.nvfp4_recipe(settings, layer)
    raise _wrong_data_type(data_type, layer)


def _fp8_recipe(settings: Config, layer: Layer) -> Recipe | None:
    data_type = str(settings.get("data_type"))
    if data_type.startswith("mx_fp"):
        return fp8.recipe(fp8.MXFP8, layer)
    if not data_type.startswith("fp"):
        raise _wrong_data_type(data_type, layer)
    group = settings.get("group_size")
    block = group if isinstance(group, list) else None  # a number stands for a row, or for the whole tensor
    return fp8.recipe({"weight_block_size": block}, layer)
