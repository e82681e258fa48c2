"""MXFP4 and NVFP4 matrices, as compressed-tensors, AutoRound and ModelOpt store them: codes [N, K / 2]."""

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Parts, Recipe, StoredLayer, UnsupportedError

# The columns that share a scale.
MXFP4_GROUP = 32
NVFP4_GROUP = 16


def mxfp4_scheme(group: int = MXFP4_GROUP) -> Scheme:
    return Scheme(code="e2m1", bits=4, packing="rows", block=(1, group))


def mxfp4_recipe(layer: StoredLayer, group: int) -> Recipe:
    """The recipe for MXFP4, whose scales are powers of two."""
    parts = layer.take_parts(scales="weight_scale")
    _require_scale_format(parts, "U8", "F8_E8M0")
    rows, row_bytes = layer.codes_shape()
    return layer.recipe("MXFP4", mxfp4_scheme(group), (rows, 2 * row_bytes), parts)


def nvfp4_recipe(layer: StoredLayer, group: int, global_scale: str, global_divides: bool) -> Recipe:
    """The recipe for NVFP4, whose scales are FP8. ModelOpt multiplies them by `global_scale`, and others divide."""
    parts = layer.take_parts(scales="weight_scale", global_scale=global_scale)
    _require_scale_format(parts, "F8_E4M3")
    rows, row_bytes = layer.codes_shape()
    scheme = Scheme(code="e2m1", bits=4, packing="rows", block=(1, group), global_divides=global_divides)
    return layer.recipe("NVFP4", scheme, (rows, 2 * row_bytes), parts)


def _require_scale_format(parts: Parts, *allowed: str) -> None:
    """The decoders go by the scales' dtype, so NVFP4's scales stored as bytes would be read as MXFP4's."""
    format = parts["scales"].format
    if format not in allowed:
        raise UnsupportedError(f"its scales are {format}, and should be {' or '.join(allowed)}")
