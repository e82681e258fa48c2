"""FP8 codes, with a scale for each block, row or tensor: the methods `fp8`, `mxfp8` and `fbgemm_fp8`."""

import functools

from gpuload.formats import WIDE_FLOATS, Scheme
from gpuload.layout.schemes.layer import (
    Config,
    Layer,
    Method,
    Recipe,
    UnsupportedError,
    block_size,
    reshaped,
    row_or_tensor,
)


def method(config: Config) -> Method:
    return Method(functools.partial(recipe, config))


def mxfp8_method(config: Config) -> Method:
    return method({"weight_block_size": config.get("weight_block_size") or [1, 32]})


def fbgemm_method(config: Config) -> Method:
    return Method(_fbgemm_recipe)


def recipe(config: Config, layer: Layer) -> Recipe | None:
    spellings = [f"{layer.last}_scale_inv", f"{layer.last}_scale"]
    if layer.last == "weight":
        spellings += ["scale", "qscale_weight"]
    scales = next(filter(layer.has, spellings), None)
    if scales is None or layer.codes.format in WIDE_FLOATS:
        return None

    if len(layer.codes.shape) not in (2, 3):
        raise UnsupportedError(f"its shape {list(layer.codes.shape)} is not a matrix's")
    *batch, rows, columns = layer.codes.shape
    weight = layer.prefix + layer.last
    parts = layer.take(scales=scales)
    if layer.codes.format in ("I8", "F4"):  # DeepSeek V4's experts, whatever the configured block
        parts["codes"] = reshaped(layer.codes, layer.codes.shape, "U8")
        scheme = Scheme("e2m1", 4, "rows", (1, 32))
        return Recipe(weight, "MXFP4", scheme, (rows, 2 * columns), parts, bool(batch))

    if config.get("weight_block_size"):
        block = block_size(config, "weight_block_size")
    else:
        block = row_or_tensor(parts["scales"].shape[len(batch) :])
    code = "e5m2" if layer.codes.format == "F8_E5M2" else "e4m3"
    return Recipe(weight, "FP8", Scheme(code, 8, "rows", block), (rows, columns), parts, bool(batch))


def _fbgemm_recipe(layer: Layer) -> Recipe | None:
    scales = f"{layer.last}_scale"
    if len(layer.codes.shape) != 3 or not layer.has(scales) or layer.codes.format in WIDE_FLOATS:
        return recipe({}, layer)
    # Llama 4's experts are [experts, in, out], with a scale for each output, which down_proj lays the other way.
    experts, rows, columns = layer.codes.shape
    parts = layer.take(scales=scales)
    if parts["scales"].shape == (experts, columns, 1):
        parts["scales"] = reshaped(parts["scales"], (experts, 1, columns))
    scheme = Scheme("e4m3", 8, "rows", (0, 1))
    return Recipe(layer.prefix + layer.last, "FP8", scheme, (rows, columns), parts, batched=True)
