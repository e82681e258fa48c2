"""Intel's AutoRound, which writes the tensors of other methods. Its `packing_format` says whose."""

import re
from collections import ChainMap

from gpuload.layout.schemes import awq, fp4, fp8, gptq
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, UnsupportedError, setting
from gpuload.layout.schemes.patterns import Patterns
from gpuload.lazy import Stored

_INTEGER_PACKINGS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_PATTERN_MARKS = re.compile(r"[*+?^$()\[\]{}|\\]")


def method(config: Config) -> Method:
    if config.get("rotation_config") or config.get("spinquant_config"):
        raise UnsupportedError("rotations are not supported")
    overrides = config.get("extra_config") or {}
    keys = [key for key in overrides if _PATTERN_MARKS.search(key)]
    patterns = Patterns([_anywhere(key) for key in keys])

    def own_settings(layer_name: str) -> Config:
        number = None if layer_name in overrides else patterns.first_match(layer_name)
        found: Config = overrides.get(layer_name if number is None else keys[number], {})
        return found

    def recipe(layer: Layer) -> Recipe | None:
        is_float = layer.last == "weight_packed" or (layer.last == "weight" and layer.has("weight_scale"))
        if layer.last != "qweight" and not is_float:
            return None
        settings: Config = ChainMap(own_settings(layer.name), config)  # type: ignore[arg-type]
        if settings.get("rotation_config"):
            raise UnsupportedError("rotations are not supported")
        return _float_recipe(settings, layer) if is_float else _integer_recipe(settings, layer)

    def variation(stored: Stored) -> object:
        layer_name, _, last = stored.name.rpartition(".")
        return own_settings(layer_name) if last in ("qweight", "weight_scale") else None

    return Method(recipe, variation if overrides else None)


def _anywhere(pattern: str) -> str:
    """AutoRound searches for a pattern, where `Patterns` matches from the start."""
    is_anchored = pattern.startswith((".*", "^")) and "|" not in pattern
    return pattern if is_anchored else f".*(?:{pattern})"


def _integer_recipe(settings: Config, layer: Layer) -> Recipe | None:
    packing = setting(settings, "packing_format", *_INTEGER_PACKINGS, default=settings.get("backend") or "auto")
    data_type = str(settings.get("data_type") or "int")
    if "int" not in data_type or "dq" in data_type:
        raise UnsupportedError(f"data_type={data_type!r} is not supported in a qweight")
    common = {key: settings[key] for key in ("bits", "group_size", "sym") if key in settings}
    if _INTEGER_PACKINGS[packing] == "awq":
        return awq.recipe(common, layer)
    return gptq.recipe({**common, "checkpoint_format": _INTEGER_PACKINGS[packing]}, layer)


def _float_recipe(settings: Config, layer: Layer) -> Recipe | None:
    data_type = str(settings.get("data_type"))
    if layer.last == "weight_packed":
        setting(settings, "bits", 4)
        if data_type.startswith("mx_fp"):
            return fp4.recipe(layer, "MXFP4", setting(settings, "group_size", 32))
        if data_type.startswith("nv_fp"):
            return fp4.recipe(layer, "NVFP4", setting(settings, "group_size", 16), "weight_global_scale", divides=True)
    elif data_type.startswith("mx_fp"):
        return fp8.recipe({"weight_block_size": [1, 32]}, layer)
    elif data_type.startswith("fp"):
        return fp8.recipe({}, layer)
    raise UnsupportedError(f"data_type={data_type!r} is not supported in a {layer.last}")
