"""AutoAWQ's GEMM layout: `qweight` [K, N / 8], `qzeros` [G, N / 8] and `scales` [G, N]."""

from gpuload.formats import Scheme
from gpuload.layout.schemes.configuration import group_size, setting
from gpuload.layout.schemes.layer import Config, Recipe, StoredLayer, UnsupportedError

# Where an MLP has no gate, AWQ multiplies its last layer's columns by a vector, and has the activation divide by it.
# The vector lies beside that layer, under one of these names.
DIVISOR_ENDINGS = (".act.scales", ".gelu_impl.scales")
_LAST_LAYERS_OF_MLPS = ("dense_4h_to_h", "c_proj", "fc_out", "down_proj", "fc2")
_CODES_PER_WORD = 8
_DEFAULT_GROUP = 128


def recipe(config: Config, layer: StoredLayer) -> Recipe | None:
    if layer.attribute != "qweight":
        return None
    _require_gemm(config)
    group = group_size(config.get("group_size", _DEFAULT_GROUP))
    inputs, words = layer.codes_shape()
    if group and inputs % group:
        raise UnsupportedError(f"its {inputs} inputs are not whole groups of the configured {group}")

    parts = layer.take_parts(scales="scales", zeros="qzeros")  # symmetric weights have zeros too
    divisor = _activation_divisor(layer)
    if divisor:
        parts["column_scales"] = layer.tensors.pop(divisor)
    scheme = Scheme(code="uint", bits=4, packing="awq", block=(1, group), columns_divide=bool(divisor))
    return layer.recipe("AWQ4", scheme, (words * _CODES_PER_WORD, inputs), parts)


def _require_gemm(config: Config) -> None:
    """AWQ's other layouts use the same names, so only the configuration tells them apart."""
    setting(config, "version", "gemm", default=config.get("format") or "gemm")
    setting(config, "checkpoint_format", "gemm", default="gemm")
    if str(config.get("backend")).lower() in ("llm-awq", "llm_awq"):
        raise UnsupportedError("the llm-awq layout is not supported")
    setting(config, "bits", 4, default=4)
    setting(config, "adapter", None)  # GPTQModel's low-rank correction, which lies in another file


def _activation_divisor(layer: StoredLayer) -> str | None:
    """Return the name of the vector by which the layer's inputs are divided, if there is one."""
    mlp, _, own_name = layer.name.rpartition(".")
    if own_name not in _LAST_LAYERS_OF_MLPS:
        return None
    for ending in DIVISOR_ENDINGS:
        name = (mlp + ending).removeprefix(".")  # the MLP may be the whole model
        if name in layer.tensors:
            return name
    return None
