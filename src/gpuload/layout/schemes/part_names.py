"""What a stored tensor's name says of its place in a quantized layer, in any library's format."""

import re
from collections.abc import Mapping

from gpuload.formats import WIDE_FLOATS
from gpuload.lazy import Lazy

Formats = Mapping[str, str]  # for each tensor's name, the name of its format

# Stacked experts are bare parameters, and each of their parts adds a suffix to the parameter's name.
_EXPERTS_PARAMETERS = ("gate_up_proj", "down_proj")
_EXPERTS_SUFFIXES = ("blocks", "scales", "scale", "scale_inv", "weight_scale", "weight_scale_2")
_EXPERTS_PARTS = {f"{name}_{suffix}": name for name in _EXPERTS_PARAMETERS for suffix in _EXPERTS_SUFFIXES}
_BITSANDBYTES_STATES = ("bitsandbytes__nf4", "bitsandbytes__fp4")
# The attributes that mark a part of a quantized weight.
PART_NAMES = {
    *("qweight", "qzeros", "g_idx"),  # GPTQ and AWQ
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),  # compressed-tensors
    *("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight"),  # FP8, and others
    *("weight_global_scale", "weight_scale_2", "pre_quant_scale"),  # NVFP4, and ModelOpt
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map", "SCB", *_BITSANDBYTES_STATES),  # bitsandbytes
    "W_q",  # HQQ
    *("_weight_qdata", "_weight_scale", "_weight_zero_point", "_weight_act_pre_scale"),  # torchao
    *_EXPERTS_PARTS,
}
_MARLIN_CODES = ("B", "B_24")
_MARLIN_SCALES = ("s", "s_channel")
# bitsandbytes hangs its parts below the weight's own name.
_BELOW_WEIGHT = re.compile(r"(^|\.)weight\.(quant_state\.)?[^.]+$")


def layer_of(name: str) -> str:
    """The name of the layer that a tensor belongs to."""
    if "weight." in name:  # much faster than the search
        below_weight = _BELOW_WEIGHT.search(name)
        if below_weight:
            return name[: below_weight.start()]
    return name.rpartition(".")[0]


def formats_of(tensors: Mapping[str, Lazy]) -> Formats:
    return {name: tensor.format for name, tensor in tensors.items()}


def _sibling_format(formats: Formats, name: str, attribute: str) -> str | None:
    """Return the format of another tensor of the same layer, or None if the layer has no such tensor."""
    layer = layer_of(name)
    return formats.get(f"{layer}.{attribute}" if layer else attribute)


def is_part(formats: Formats, name: str) -> bool:
    """Whether the tensor and its siblings show it to be part of a quantized weight, with no configuration to say so."""
    attribute = name.rpartition(".")[2]
    if attribute in _MARLIN_CODES:
        has_scales = any(_sibling_format(formats, name, scales) is not None for scales in _MARLIN_SCALES)
        return has_scales and formats[name] == "I32"
    if attribute in ("scale", "scales"):  # dense models use these names too
        return _sibling_format(formats, name, "weight") not in (None, *WIDE_FLOATS)
    if attribute not in PART_NAMES:
        return False
    if attribute in _BITSANDBYTES_STATES:  # their codes may pose as floats
        return True
    return _sibling_format(formats, name, _EXPERTS_PARTS.get(attribute, "weight")) not in WIDE_FLOATS


def foreign_format(formats: Formats, name: str) -> str | None:
    """Return why the tensor cannot be decoded, if it belongs to a well-known format that gpuload does not read."""
    attribute = name.rpartition(".")[2]
    if attribute in _MARLIN_CODES and is_part(formats, name):
        return "it is in Marlin's layout, which is not supported; get the GPTQ checkpoint that it was made from"
    if attribute == "SCB":
        return "it is in bitsandbytes' 8-bit format, which is not supported; get the original checkpoint"
    if attribute == "scales" and _sibling_format(formats, name, "weight") == "U32":
        return "it is in MLX's quantized format, which is not supported; get the checkpoint that it was converted from"
    return None
