"""The `.scale` tensors that llama.cpp's converter writes beside NVFP4 and FP8 weights."""

from collections.abc import Collection

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.layout.llama_cpp.model import Block, floats
from gpuload.lazy import LazyTensor

# FP8 codes times their scale. Under a name of its own, it is decoded like any quantized weight, and not left as FP8.
SCALED_FP8 = DENSE["F8_E4M3"]._replace(name="FP8")
# These serve only a runtime that quantizes activations or the cache too.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


def weight_scales(names: Collection[str]) -> list[str]:
    return [name for name in names if name.endswith(".scale") and name.removesuffix("scale") + "weight" in names]


def apply_scales(block: Block, parameters: Collection[str]) -> None:
    """Fold each scale into its weight, unless it is one of the model's own `parameters`."""
    for name in list(block):
        if name.endswith(_ACTIVATION_SCALES):
            del block[name]
    for name in weight_scales(block):
        if name not in parameters:
            weight = name.removesuffix("scale") + "weight"
            block[weight] = _scaled(block[weight], block.pop(name))


def _scaled(weight: LazyTensor, scale: LazyTensor) -> LazyTensor:
    if weight.format == "F8_E4M3":
        weight = lazy.whole(weight.pieces[0].stored[0]._replace(format=SCALED_FP8))
    factors = floats(scale)
    is_per_expert = len(weight.shape) == 3 and len(factors) == weight.shape[0] and 0 not in weight.shape
    if len(factors) > 1 and not is_per_expert:
        cause = f"its {len(factors)} scales are not one for each matrix of {list(weight.shape)}"
        raise lazy.blame(scale, f"{cause}; names='stored' gives both tensors as they are")
    sources = lazy.unbind(lazy.reshape(scale, [len(factors), 1]))
    fixups = [lazy.Fixup("scale", factor, source) for factor, source in zip(factors, sources, strict=True)]
    if not is_per_expert:
        return lazy.fixed_up(weight, fixups[0])
    return lazy.stack([lazy.fixed_up(*pair) for pair in zip(lazy.unbind(weight), fixups, strict=True)])
