"""NVIDIA's Model Optimizer. A layer's dtypes say how it is stored, and its `quant_algo` has to agree."""

import math

from gpuload import lazy
from gpuload.formats import DECODABLE, WIDE_FLOATS, Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.configuration import (
    BY_COLUMN,
    BY_ROW,
    BY_TENSOR,
    MAY_BE_SWIZZLED,
    by_row_or_tensor,
    group_size,
    setting,
)
from gpuload.layout.schemes.layer import (
    Config,
    Method,
    Parts,
    Recipe,
    StoredLayer,
    UnsupportedError,
    ancestors,
    fingerprint_by_layer,
    reinterpret,
    stored_of,
)
from gpuload.lazy import Lazy

_FP8_BY_BLOCK = ("fp8_pb_wo", "fp8_pb_real", "fp8_block_scales")
# The kind of weight for each `quant_algo`. Those of one kind differ only in what they do to activations, or in how they
# found their scales.
_KINDS = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token", *_FP8_BY_BLOCK), "FP8"),
    **dict.fromkeys(("mxfp8",), "MXFP8"),
    **dict.fromkeys(("w8a16", "w8a8_sq_per_channel"), "INT8"),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq"), "INT4"),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "w4a8_nvfp4_fp8"), "NVFP4"),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), "MXFP4"),
}
# The kind of weight, by the dtypes of the codes and of the scales.
_STORED_KINDS = {
    ("F8_E4M3", "float"): "FP8",
    ("F8_E4M3", "U8"): "MXFP8",
    ("F8_E4M3", "F8_E8M0"): "MXFP8",
    ("I8", "float"): "INT8",
    ("U8", "float"): "INT4",
    ("U8", "F8_E4M3"): "NVFP4",
    ("U8", "U8"): "MXFP4",
    ("U8", "F8_E8M0"): "MXFP4",
}
# The `group_size` where none is configured: that of the algorithm, or else that of the kind.
_USUAL_GROUPS = {"w4a8_nvfp4_fp8": 32, "FP8": 128, "MXFP8": 32, "INT8": -1, "INT4": 128, "NVFP4": 16, "MXFP4": 32}
_MOST_EXPERTS = 1 << 16  # a scale that they share is repeated for each


def method(config: Config) -> Method:
    listed: dict[str, Config] = config.get("quantized_layers") or {}

    def settings_of(layer_name: str) -> Config:
        """An entry of `quantized_layers` may stand for a whole module, such as a layer's experts."""
        for name in layer_name, *ancestors(layer_name):
            if name in listed:
                return listed[name] or config
        return config

    def recipe(layer: StoredLayer) -> Recipe | Lazy | None:
        if layer.codes.format in WIDE_FLOATS:
            return None
        if layer.attribute == "weight" and layer.codes.format == "U8" and len(layer.codes.shape) == 3:
            return _ggml_weight(settings_of(layer.name), layer)
        if layer.has(f"{layer.attribute}_weight_scale"):
            found = _experts_recipe(settings_of(layer.codes_name), layer)
        elif layer.attribute == "weight" and layer.has("weight_scale"):
            found = _matrix_recipe(settings_of(layer.name), layer)
        else:
            return None
        if found.format_name == "NVFP4" and config.get(MAY_BE_SWIZZLED):
            raise UnsupportedError("the file does not say whether its scales are swizzled; export it without options")
        return found

    fingerprint = fingerprint_by_layer(settings_of, "weight") if listed else None
    return Method(recipe, fingerprint)


def _ggml_weight(settings: Config, layer: StoredLayer) -> Lazy | None:
    """Take a weight in one of GGUF's block types, which is stored as [rows, blocks, bytes]."""
    format = DECODABLE.get(settings.get("quant_algo", ""))
    if format is None:
        return None
    rows, blocks, block_bytes = layer.codes.shape
    if block_bytes != format.block_bytes:
        raise UnsupportedError(f"its blocks have {block_bytes} bytes, where {format} has {format.block_bytes}")
    stored = stored_of(layer.take(layer.attribute))
    return lazy.from_stored(stored._replace(format=format, shape=(rows, blocks * format.block)))


def _algorithm(settings: Config) -> str:
    algorithm: str = setting(settings, "quant_algo", *_KINDS, "mixed_precision")
    return algorithm


def _kind(settings: Config, codes: Lazy, scales: Lazy) -> str:
    """Return the kind of weight that the codes and scales make, such as "NVFP4". It must agree with `quant_algo`."""
    algorithm = _algorithm(settings)
    scales_format = "float" if scales.format in WIDE_FLOATS else scales.format
    kind = _STORED_KINDS.get((codes.format, scales_format))
    # `quantized_layers` may name layers as transformers does in memory, and so not name this one.
    agrees = algorithm == "mixed_precision" or kind == _KINDS[algorithm]
    if kind is None or not agrees:
        raise UnsupportedError(f"{codes.format} codes with {scales.format} scales are not quant_algo={algorithm!r}")
    return kind


def _group(settings: Config, kind: str) -> int:
    usual = _USUAL_GROUPS.get(_algorithm(settings), _USUAL_GROUPS[kind])
    return group_size(settings.get("group_size") or usual)


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


# Linear layers.


def _matrix_recipe(settings: Config, layer: StoredLayer) -> Recipe:
    kind = _kind(settings, layer.codes, layer.tensors[f"{layer.prefix}weight_scale"])
    group = _group(settings, kind)
    if kind == "NVFP4":
        recipe = fp4.nvfp4_recipe(layer, group, "weight_scale_2", global_divides=False)
    elif kind == "MXFP4":
        recipe = fp4.mxfp4_recipe(layer, group)
    elif kind == "INT4":
        recipe = _int4_recipe(layer, group)
    else:
        recipe = _byte_recipe(layer, kind, group, _algorithm(settings))
    if layer.has("pre_quant_scale"):  # it multiplies the layer's inputs
        recipe.parts["column_scales"] = layer.take("pre_quant_scale")
    return recipe


def _int4_recipe(layer: StoredLayer, group: int) -> Recipe:
    row_pairs, columns = layer.codes_shape()
    parts = layer.take_parts(scales="weight_scale")
    if layer.has("weight_scale_2"):  # W4A8 takes the decoded weight to FP8 by this, and back again
        layer.take("weight_scale_2")
    scheme = Scheme(code="int4", bits=4, packing="rows", block=(1, group))
    return layer.recipe("INT4", scheme, (2 * row_pairs, columns), parts)


def _byte_recipe(layer: StoredLayer, kind: str, group: int, algorithm: str) -> Recipe:
    """The recipe for FP8, MXFP8 and INT8, which have a byte for each value."""
    rows, columns = layer.codes_shape()
    parts = layer.take_parts(scales="weight_scale")
    scales = parts["scales"]
    if kind == "MXFP8":
        block = (1, group)
    elif algorithm in _FP8_BY_BLOCK or len(scales.shape) == 4:
        block = (group, group)
        grid = (math.ceil(rows / group), math.ceil(columns / group))
        if _squeeze(scales.shape) == _squeeze(grid):  # it is written as [down, 1, across, 1], or squeezed
            parts["scales"] = reinterpret(scales, grid)
    else:
        block = by_row_or_tensor(scales.shape)
    return layer.byte_recipe(layer.codes.format, block, parts)


# Stacked experts. Llama 4 and gpt-oss hold them as one parameter [E, in, out], and ModelOpt writes them that way round.


def _experts_recipe(settings: Config, layer: StoredLayer) -> Recipe:
    if len(layer.codes.shape) != 3 or not 0 < layer.codes.shape[0] <= _MOST_EXPERTS:
        raise UnsupportedError(f"its shape {list(layer.codes.shape)} is not that of stacked experts")
    parts = layer.take_parts(scales=f"{layer.attribute}_weight_scale")
    kind = _kind(settings, layer.codes, parts["scales"])
    if kind == "FP8":
        return _fp8_experts_recipe(layer, parts)
    if kind == "NVFP4":
        return _nvfp4_experts_recipe(layer, parts, _group(settings, kind))
    raise UnsupportedError(f"stacked experts are supported in FP8 and NVFP4, and not in {kind}")


def _fp8_experts_recipe(layer: StoredLayer, parts: Parts) -> Recipe:
    experts, rows, columns = layer.codes.shape
    scales = parts["scales"]
    if _squeeze(scales.shape) in ([], [experts]):
        block = BY_TENSOR
        parts["scales"] = _repeat_for_experts(scales, experts)
    elif scales.shape == (experts, columns) and rows != columns:
        block = BY_COLUMN
        parts["scales"] = reinterpret(scales, (experts, 1, columns))
    elif scales.shape == (experts, rows) and rows != columns:
        block = BY_ROW
    else:
        raise UnsupportedError(f"its scales {list(scales.shape)} are not one for each expert, nor plainly for one side")
    scheme = Scheme(code="e4m3", bits=8, packing="rows", block=block)
    return Recipe(layer.codes_name, "FP8", scheme, (rows, columns), parts, batched=True)


def _nvfp4_experts_recipe(layer: StoredLayer, parts: Parts, group: int) -> Recipe:
    """The recipe for codes [E, in / 2, out] and scales [E, in / group, out], whose groups run down the columns."""
    experts, row_pairs, columns = layer.codes.shape
    parts["global_scale"] = _repeat_for_experts(layer.take(f"{layer.attribute}_weight_scale_2"), experts)
    scheme = Scheme(code="e2m1_rows", bits=4, packing="rows", block=(group, 1))
    return Recipe(layer.codes_name, "NVFP4", scheme, (2 * row_pairs, columns), parts, batched=True)


def _repeat_for_experts(scales: Lazy, experts: int) -> Lazy:
    """Repeat a scale that all the experts share, as [E, 1]. Other scales stay as they are, and are checked later."""
    if _squeeze(scales.shape):
        return scales
    return lazy.stack([reinterpret(scales, (1,))] * experts)
