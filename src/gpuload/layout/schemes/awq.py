"""AutoAWQ's GEMM layout."""

import functools

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, UnsupportedError, group_size, setting

# Where an MLP has no gate, AWQ multiplies its last layer's columns by a vector, and has the activation divide by it.
_AFTER_ACTIVATION = ("dense_4h_to_h", "c_proj", "fc_out", "down_proj", "fc2")
_ACTIVATIONS = ("act", "gelu_impl")


def method(config: Config) -> Method:
    return Method(functools.partial(recipe, config))


def recipe(config: Config, layer: Layer) -> Recipe | None:
    if layer.last != "qweight":
        return None
    setting(config, "version", "gemm", default=config.get("format") or "gemm")
    setting(config, "checkpoint_format", "gemm", default="gemm")
    if str(config.get("backend")).lower() in ("llm-awq", "llm_awq"):
        raise UnsupportedError("the llm-awq layout is not supported")
    setting(config, "bits", 4, default=4)
    group = group_size(config.get("group_size", 128))
    inputs = layer.codes.shape[0]
    outputs = 8 * layer.codes.shape[1]
    if group and inputs % group:
        raise UnsupportedError(f"its {inputs} inputs are not whole groups of the configured {group}")
    parts = layer.take(scales="scales", zeros="qzeros")  # symmetric weights store them too, whatever `zero_point` says
    if divisor := _activation_divisor(layer):
        parts["column_scales"] = layer.tensors.pop(divisor)
    scheme = Scheme("uint", 4, "awq", (1, group), columns_divide=bool(divisor))
    return layer.recipe("AWQ4", scheme, (outputs, inputs), parts)


def _activation_divisor(layer: Layer) -> str | None:
    mlp, dot, own_name = layer.name.rpartition(".")
    if own_name not in _AFTER_ACTIVATION:
        return None
    names = (f"{mlp}{dot}{activation}.scales" for activation in _ACTIVATIONS)
    return next((name for name in names if name in layer.tensors), None)
