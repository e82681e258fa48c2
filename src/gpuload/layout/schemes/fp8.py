"""FP8 codes, with a scale for each block, row or tensor: the methods `fp8`, `mxfp8` and `fbgemm_fp8`."""

from gpuload.formats import WIDE_FLOATS, Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.configuration import BY_COLUMN, block_size, by_row_or_tensor
from gpuload.layout.schemes.layer import Config, Recipe, StoredLayer, UnsupportedError, reinterpret

MXFP8: Config = {"weight_block_size": [1, 32]}
_FP4_PAIRS = ("I8", "F4")  # the dtypes in which DeepSeek V4 stores its experts


def mxfp8_recipe(config: Config, layer: StoredLayer) -> Recipe | None:
    return recipe(config if config.get("weight_block_size") else MXFP8, layer)


def recipe(config: Config, layer: StoredLayer) -> Recipe | None:
    """The recipe for an FP8 matrix, or for stacked FP8 experts. The weight keeps the name of its codes."""
    if layer.codes.format in WIDE_FLOATS:
        return None
    scales = _scales_attribute(layer)
    if scales is None:
        return None
    if len(layer.codes.shape) not in (2, 3):
        raise UnsupportedError(f"its shape {list(layer.codes.shape)} is not a matrix's")
    *batch, rows, columns = layer.codes.shape
    parts = layer.take_parts(scales=scales)

    if layer.codes.format in _FP4_PAIRS:  # whatever the configured block
        parts["codes"] = reinterpret(layer.codes, layer.codes.shape, "U8")
        return Recipe(layer.codes_name, "MXFP4", fp4.mxfp4_scheme(), (rows, 2 * columns), parts, batched=bool(batch))

    if config.get("weight_block_size"):
        block = block_size(config, "weight_block_size")
    else:
        block = by_row_or_tensor(parts["scales"].shape[len(batch) :])
    code = "e5m2" if layer.codes.format == "F8_E5M2" else "e4m3"
    scheme = Scheme(code, bits=8, packing="rows", block=block)
    return Recipe(layer.codes_name, "FP8", scheme, (rows, columns), parts, batched=bool(batch))


def _scales_attribute(layer: StoredLayer) -> str | None:
    """Find the scales, whose name differs between writers. They always multiply, even if named `scale_inv`."""
    spellings = [f"{layer.attribute}_scale_inv", f"{layer.attribute}_scale"]
    if layer.attribute == "weight":
        spellings += ["scale", "qscale_weight"]
    for attribute in spellings:
        if layer.has(attribute):
            return attribute
    return None


def fbgemm_recipe(layer: StoredLayer) -> Recipe | None:
    """The recipe of `fp8`, except for Llama 4's experts, which are [E, in, out] with a scale for each output."""
    scales = f"{layer.attribute}_scale"
    are_experts = len(layer.codes.shape) == 3 and layer.has(scales) and layer.codes.format not in WIDE_FLOATS
    if not are_experts:
        return recipe({}, layer)
    experts, inputs, outputs = layer.codes.shape
    parts = layer.take_parts(scales=scales)
    if parts["scales"].shape == (experts, outputs, 1):  # as down_proj has them
        parts["scales"] = reinterpret(parts["scales"], (experts, 1, outputs))
    scheme = Scheme(code="e4m3", bits=8, packing="rows", block=BY_COLUMN)
    return Recipe(layer.codes_name, "FP8", scheme, (inputs, outputs), parts, batched=True)
