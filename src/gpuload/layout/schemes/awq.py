"""AutoAWQ's GEMM layout."""

import functools

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, UnsupportedError, group_size, setting


def method(config: Config) -> Method:
    return Method(functools.partial(_recipe, config))


def _recipe(config: Config, layer: Layer) -> Recipe | None:
    if layer.last != "qweight":
        return None
    setting(config, "version", "gemm", default=config.get("format") or "gemm")
    setting(config, "checkpoint_format", "gemm", default="gemm")
    if str(config.get("backend")).lower() in ("llm-awq", "llm_awq"):
        raise UnsupportedError("the llm-awq layout is not supported")
    setting(config, "bits", 4, default=4)
    setting(config, "zero_point", True, default=True)
    group = group_size(config.get("group_size", 128))
    inputs = layer.codes.shape[0]
    outputs = 8 * layer.codes.shape[1]
    if group and inputs % group:
        raise UnsupportedError(f"its {inputs} inputs are not whole groups of the configured {group}")
    parts = layer.take(scales="scales", zeros="qzeros")
    return layer.recipe("AWQ4", Scheme("uint", 4, "awq", (1, group)), (outputs, inputs), parts)
