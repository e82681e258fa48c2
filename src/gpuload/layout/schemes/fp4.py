"""MXFP4 and NVFP4 matrices, as compressed-tensors and ModelOpt both store them."""

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Layer, Recipe, setting


def recipe(layer: Layer, name: str, group: int, global_scale: str | None = None, divides: bool = False) -> Recipe:
    parts = layer.take(scales="weight_scale", global_scale=global_scale)
    scale_formats = ["f8_e4m3"] if global_scale else ["u8", "f8_e8m0"]
    setting({"scale dtype": parts["scales"].format}, "scale dtype", *scale_formats)
    scheme = Scheme("e2m1", 4, "rows", (1, group), global_divides=divides)
    return layer.recipe(name, scheme, (layer.codes.shape[0], 2 * layer.codes.shape[1]), parts)
