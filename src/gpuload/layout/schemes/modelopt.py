"""NVIDIA's Model Optimizer. A layer's dtypes say how it is stored, and its `quant_algo` has to agree."""

from gpuload import lazy
from gpuload.formats import DECODABLE, WIDE_FLOATS, Format, Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.layer import (
    Config,
    Layer,
    Method,
    Recipe,
    UnsupportedError,
    ancestors,
    group_size,
    reshaped,
    row_or_tensor,
    setting,
    stored_of,
)
from gpuload.lazy import LazyTensor, Stored

_BY_BLOCK = ("fp8_pb_wo", "fp8_pb_real", "fp8_block_scales")
# The algorithms of one row differ only in what they do to activations, or in how they found their scales.
_ALGORITHMS = {
    "FP8": ("fp8", "fp8_per_channel_per_token", *_BY_BLOCK),
    "MXFP8": ("mxfp8",),
    "INT8": ("w8a16", "w8a8_sq_per_channel"),
    "INT4": ("w4a16_awq", "w4a8_awq"),
    "NVFP4": ("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "w4a8_nvfp4_fp8"),
    "MXFP4": ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
}
_KINDS = {algorithm: kind for kind, algorithms in _ALGORITHMS.items() for algorithm in algorithms}
# By the dtypes of the codes and of the scales.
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
_USUAL_GROUPS = {"FP8": 128, "MXFP8": 32, "INT8": -1, "INT4": 128, "NVFP4": 16, "MXFP4": 32}
_MOST_EXPERTS = 1 << 16
# Set where a file's metadata shows that it was reworked for ComfyUI, which may or may not have tiled its scales.
REWORKED = "reworked"


def method(config: Config) -> Method:
    layers = config.get("quantized_layers") or {}

    def own_settings(layer_name: str) -> Config:
        """An entry may stand for a whole module, such as a layer's experts."""
        return next((layers[name] for name in (layer_name, *ancestors(layer_name)) if name in layers), {})

    def recipe(layer: Layer) -> Recipe | LazyTensor | None:
        if layer.last == "weight" and layer.codes.format == "U8" and len(layer.codes.shape) == 3:
            algorithm = (own_settings(layer.name) or config).get("quant_algo")
            return _blocks(layer, DECODABLE[algorithm]) if algorithm in DECODABLE else None
        if layer.codes.format == "F8_E4M3" and layer.has(f"{layer.last}_weight_scale"):
            return _stacked_fp8(layer)
        if layer.last != "weight" or not layer.has("weight_scale") or layer.codes.format in WIDE_FLOATS:
            return None
        found = _recipe(own_settings(layer.name) or config, layer)
        if found.name == "NVFP4" and config.get(REWORKED):
            raise UnsupportedError("the file does not say whether its scales are swizzled; export it without options")
        if layer.has("pre_quant_scale"):  # it multiplies the layer's inputs
            found.parts["column_scales"] = layer.remove("pre_quant_scale")
        return found

    def variation(stored: Stored) -> object:
        layer_name, _, last = stored.name.rpartition(".")
        return own_settings(layer_name) if last == "weight" else None

    return Method(recipe, variation if layers else None)


def _blocks(layer: Layer, format: Format) -> LazyTensor:
    """One of ggml's types, as [rows, blocks, bytes]."""
    rows, blocks, block_bytes = layer.codes.shape
    if block_bytes != format.block_bytes:
        raise UnsupportedError(f"its blocks have {block_bytes} bytes, where {format} has {format.block_bytes}")
    stored = stored_of(layer.remove(layer.last))
    return lazy.whole(stored._replace(format=format, shape=(rows, blocks * format.block)))


def _stacked_fp8(layer: Layer) -> Recipe:
    """Llama 4's experts, which share one scale."""
    parts = layer.take(scales=f"{layer.last}_weight_scale")
    shape = layer.codes.shape
    if len(shape) != 3 or not 0 < shape[0] <= _MOST_EXPERTS or _squeezed(parts["scales"].shape):
        raise UnsupportedError("stacked experts are supported only with one scale for all")
    experts, rows, columns = shape
    parts["scales"] = lazy.stack([reshaped(parts["scales"], (1,))] * experts)
    scheme = Scheme("e4m3", 8, "rows", (0, 0))
    return Recipe(layer.prefix + layer.last, "FP8", scheme, (rows, columns), parts, batched=True)


def _kind(settings: Config, layer: Layer) -> tuple[str, str]:
    """The kind of weight that the tensors hold, and its algorithm."""
    algorithm = setting(settings, "quant_algo", *_KINDS, "mixed_precision")
    scales = layer.tensors[f"{layer.prefix}weight_scale"].format
    kind = _STORED_KINDS.get((layer.codes.format, "float" if scales in WIDE_FLOATS else scales))
    # `quantized_layers` may name layers as transformers does in memory, and so not name this one.
    if kind is None or kind != _KINDS.get(algorithm, kind):
        raise UnsupportedError(f"{layer.codes.format} codes with {scales} scales are not quant_algo={algorithm!r}")
    return kind, algorithm


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _recipe(settings: Config, layer: Layer) -> Recipe:
    kind, algorithm = _kind(settings, layer)
    if len(layer.codes.shape) != 2:
        raise UnsupportedError(f"its shape {list(layer.codes.shape)} is not a matrix's")
    rows, columns = layer.codes.shape
    usual_group = 32 if algorithm == "w4a8_nvfp4_fp8" else _USUAL_GROUPS[kind]
    group = group_size(settings.get("group_size") or usual_group)
    if kind == "NVFP4":
        return fp4.recipe(layer, kind, group, "weight_scale_2")
    if kind == "MXFP4":
        return fp4.recipe(layer, kind, group)

    parts = layer.take(scales="weight_scale")
    scales = parts["scales"]
    if kind == "INT4":
        if layer.has("weight_scale_2"):  # W4A8 takes the decoded weight to FP8 by this, and back again
            layer.remove("weight_scale_2")
        return layer.recipe(kind, Scheme("int4", 4, "rows", (1, group)), (2 * rows, columns), parts)
    if kind == "MXFP8":
        block = (1, group)
    elif algorithm in _BY_BLOCK or len(scales.shape) == 4:
        block = (group, group)
        grid = (-(-rows // group), -(-columns // group))
        if _squeezed(scales.shape) == _squeezed(grid):  # it is written as [down, 1, across, 1], or squeezed
            parts["scales"] = reshaped(scales, grid)
    else:
        block = row_or_tensor(scales.shape)
    if kind == "INT8":
        return layer.recipe("INT8", Scheme("int8", 8, "rows", block), (rows, columns), parts)
    return layer.recipe("FP8", Scheme("e4m3", 8, "rows", block), (rows, columns), parts)
