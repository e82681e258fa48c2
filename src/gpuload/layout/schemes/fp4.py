"""MXFP4 and NVFP4 matrices, as compressed-tensors, AutoRound and ModelOpt store them: codes [N, K / 2]."""

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Layer, Parts, Recipe, UnsupportedError

# The columns that share a scale.
MXFP4_GROUP = 32
NVFP4_GROUP = 16


def mxfp4_scheme(group: int = MXFP4_GROUP) -> Scheme:
    return Scheme(code="e2m1", bits=4, packing="rows", block=(1, group))


def mxfp4_recipe(layer: Layer, group: int) -> Recipe:
    """Each scale is a power of two."""
    parts = layer.take_parts(scales="weight_scale")
    require_scale_format(parts, "U8", "F8_E8M0")
    rows, row_bytes = layer.codes_shape()
    return layer.recipe("MXFP4", mxfp4_scheme(group), (rows, 2 * row_bytes), parts)


def nvfp4_recipe(layer: Layer, group: int, global_scale: str, global_divides: bool) -> Recipe:
    """Each scale is an FP8 value. ModelOpt multiplies it by the sibling `global_scale`, and the others divide."""
    parts = layer.take_parts(scales="weight_scale", global_scale=global_scale)
    require_scale_format(parts, "F8_E4M3")
    rows, row_bytes = layer.codes_shape()
    scheme = Scheme(code="e2m1", bits=4, packing="rows", block=(1, group), global_divides=global_divides)
    return layer.recipe("NVFP4", scheme, (rows, 2 * row_bytes), parts)


def require_scale_format(parts: Parts, *allowed: str) -> None:
    """The decoders go by the scales' dtype, so NVFP4's scales stored as bytes would be read as MXFP4's."""
    format = parts["scales"].format
    if format not in allowed:
        raise UnsupportedError(f"its scales are {format}, and should be {' or '.join(allowed)}")
