"""FP8 codes, with a scale for each block, row or tensor."""

import functools

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, UnsupportedError, block_size


def method(config: Config) -> Method:
    return Method(functools.partial(recipe, config))


def recipe(config: Config, layer: Layer) -> Recipe | None:
    spellings = [f"{layer.last}_scale_inv", f"{layer.last}_scale"]
    if layer.last == "weight":
        spellings += ["scale", "qscale_weight"]
    scales = next(filter(layer.has, spellings), None)
    if scales is None or layer.codes.format in ("F32", "F16", "BF16"):
        return None

    shape = layer.codes.shape
    if len(shape) not in (2, 3):
        raise UnsupportedError(f"its shape {list(shape)} is not a matrix's")
    batched = len(shape) == 3
    parts = layer.take(scales=scales)
    if config.get("weight_block_size"):
        block = block_size(config, "weight_block_size")
    else:
        each_matrix = parts["scales"].shape[1:] if batched else parts["scales"].shape
        per_row = bool(each_matrix) and each_matrix[0] != 1
        block = (1, 0) if per_row else (0, 0)
    scheme = Scheme("e4m3", 8, "rows", block)
    return Recipe(layer.prefix + layer.last, "FP8", scheme, (shape[-2], shape[-1]), parts, batched)
