"""The `.scale` tensors that llama.cpp's converter writes beside NVFP4 and FP8 weights."""

from collections.abc import Collection

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.layout.llama_cpp.layers import Layer
from gpuload.layout.llama_cpp.settings import read_floats
from gpuload.lazy import Lazy

# FP8 codes times their scale. Under a name of its own, it is decoded like any quantized weight, and not left as FP8.
SCALED_FP8 = DENSE["F8_E4M3"]._replace(name="FP8")
# These serve only a runtime that quantizes activations or the cache too.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


def weight_scales(names: Collection[str]) -> list[str]:
    """Each "X.scale" among the names that has an "X.weight" beside it."""
    return [name for name in names if name.endswith(".scale") and weight_of(name) in names]


def apply_scales(layer: Layer, parameters: Collection[str]) -> None:
    """Fold each scale into its weight, unless it is one of the model's own `parameters`, as in Gemma 4's router."""
    for name in list(layer):
        if name.endswith(_ACTIVATION_SCALES):
            del layer[name]
    for name in weight_scales(layer):
        if name not in parameters:
            weight_name = weight_of(name)
            layer[weight_name] = _scaled(layer[weight_name], layer.pop(name))


def weight_of(scale_name: str) -> str:
    return scale_name.removesuffix(".scale") + ".weight"


def _scaled(weight: Lazy, scale: Lazy) -> Lazy:
    """`weight * scale`, with one scale for the whole weight, or one for each matrix of [experts, out, in]."""
    if weight.format == "F8_E4M3":
        (stored,) = weight.pieces[0].stored
        weight = lazy.from_stored(stored._replace(format=SCALED_FP8))

    factors = read_floats(scale)
    is_per_expert = len(weight.shape) == 3 and len(factors) == weight.shape[0] and 0 not in weight.shape
    if len(factors) > 1 and not is_per_expert:
        cause = f"its {len(factors)} scales are not one for each matrix of {list(weight.shape)}"
        raise lazy.tensor_error(scale, f"{cause}; names='stored' gives both tensors as they are")

    stored_factors = lazy.unbind(lazy.reshape(scale, [len(factors), 1]))
    fixups = [lazy.Fixup("scale", factor, source) for factor, source in zip(factors, stored_factors, strict=True)]
    if not is_per_expert:
        return lazy.apply_fixup(weight, fixups[0])
    experts = lazy.unbind(weight)
    return lazy.stack([lazy.apply_fixup(expert, fixup) for expert, fixup in zip(experts, fixups, strict=True)])
