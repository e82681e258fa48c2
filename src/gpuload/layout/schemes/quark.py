"""AMD's Quark, in its own format: codes in `weight`, beside `weight_scale` and perhaps `weight_zero_point`."""

from fnmatch import translate

from gpuload.formats import WIDE_FLOATS, Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.configuration import BY_ROW, BY_TENSOR, block_size, group_size, setting
from gpuload.layout.schemes.layer import Config, Method, Recipe, StoredLayer, UnsupportedError, fingerprint_by_layer
from gpuload.layout.schemes.patterns import PatternTable

_BYTE_DTYPES = {"fp8_e4m3": "F8_E4M3", "fp8_e5m2": "F8_E5M2", "int8": "I8"}  # from Quark's names to safetensors'
_CODES_PER_WORD = 8
# The settings of its rotation that turn activations at run time. The others are folded into the weights.
_ONLINE_ROTATIONS = ("r3", "r4", "online_r1_rotation", "online_config")


def method(config: Config) -> Method:
    export = config.get("export") or {}
    setting(export, "weight_format", "real_quantized", default="real_quantized")
    for algorithm in config.get("algo_config") or ():
        _require_folded(algorithm)
    by_glob: dict[str, Config] = config.get("layer_quant_config") or {}
    patterns = PatternTable([(translate(glob), settings) for glob, settings in by_glob.items()])
    by_class: dict[str, Config] = config.get("layer_type_quant_config") or {}
    usual = by_class.get("Linear") or config["global_quant_config"]

    def settings_of(layer_name: str) -> Config:
        settings: Config = patterns.find(layer_name, default=usual)
        return settings

    def recipe(layer: StoredLayer) -> Recipe | None:
        if layer.attribute != "weight" or layer.codes.format in WIDE_FLOATS or not layer.has("weight_scale"):
            return None
        settings = settings_of(layer.name)
        if settings.get("bias") or not isinstance(settings["weight"], dict):
            raise UnsupportedError("quantized biases, and weights that are quantized in two stages, are not supported")
        return _recipe(settings["weight"], export, layer)

    return Method(recipe, fingerprint_by_layer(settings_of, "weight") if by_glob else None)


def _require_folded(algorithm: Config) -> None:
    name = str(algorithm.get("name")).lower()
    if name == "quarot" or any(map(algorithm.get, _ONLINE_ROTATIONS)):
        raise UnsupportedError(f"rotations of activations at run time (algo_config's {name}) are not supported")


def _recipe(weight: Config, export: Config, layer: StoredLayer) -> Recipe:
    dtype = setting(weight, "dtype", *_BYTE_DTYPES, "uint4", "fp4")
    if dtype in _BYTE_DTYPES:
        return _byte_recipe(weight, layer, dtype)
    setting(weight, "qscheme", "per_group")
    group = _group(weight)
    if dtype == "fp4":
        return fp4.mxfp4_recipe(layer, group)

    setting(export, "pack_method", "reorder", default="reorder")  # which makes it AWQ's layout
    inputs, words = layer.codes_shape()
    parts = layer.take_parts(scales="weight_scale", zeros="weight_zero_point")
    scheme = Scheme(code="uint", bits=4, packing="awq", block=(1, group))
    return layer.recipe("AWQ4", scheme, (words * _CODES_PER_WORD, inputs), parts)


def _group(weight: Config) -> int:
    setting(weight, "ch_axis", 1, -1)
    return group_size(weight.get("group_size"))


def _byte_recipe(weight: Config, layer: StoredLayer, dtype: str) -> Recipe:
    parts = layer.take_parts(scales="weight_scale")
    if dtype == "int8":
        parts["zeros"] = layer.take("weight_zero_point")  # symmetric weights have zeros too

    sharing = setting(weight, "qscheme", "per_tensor", "per_channel", "per_group", "per_block")
    is_transposed = sharing == "per_group" and dtype == "int8"  # all its parts are then stored as [in, out]
    if sharing == "per_tensor":
        block = BY_TENSOR
    elif sharing == "per_channel":
        setting(weight, "ch_axis", 0, -2)
        block = BY_ROW
    elif sharing == "per_block":
        block = block_size(weight, "block_size")
    else:
        block = (_group(weight), 1) if is_transposed else (1, _group(weight))
    return layer.byte_recipe(_BYTE_DTYPES[dtype], block, parts)._replace(transposed=is_transposed)
