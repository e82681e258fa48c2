"""NVIDIA's Model Optimizer."""

import functools

from gpuload.layout.schemes import fp4, fp8
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, setting


def method(config: Config) -> Method:
    return Method(functools.partial(_recipe, config))


def _recipe(config: Config, layer: Layer) -> Recipe | None:
    if setting(config, "quant_algo", "nvfp4", "fp8") == "fp8":
        return fp8.recipe({}, layer)
    if layer.last != "weight" or not layer.has("weight_scale"):
        return None
    return fp4.recipe(layer, "NVFP4", setting(config, "group_size", 16, default=16), "weight_scale_2")
