"""What a tensor's name says of its place in a quantized layer, in any library's scheme."""

import re
from collections.abc import Mapping

from gpuload.formats import WIDE_FLOATS
from gpuload.lazy import LazyTensor

# Last segments that mark a part of a quantized weight.
PART_NAMES = {
    *("qweight", "qzeros", "g_idx", "scale_weight", "qscale_weight", "pre_quant_scale", "SCB", "W_q"),
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    *(f"weight_{end}" for end in ("packed", "shape", "zero_point", "g_idx")),
    *(f"weight_{end}" for end in ("scale", "scale_inv", "scale_2", "global_scale")),
    *(
        f"{stem}_proj_{end}"
        for stem in ("gate_up", "down")
        for end in ("blocks", "scales", "scale", "scale_inv", "weight_scale", "weight_scale_2")
    ),
}
_MARLIN_CODES = ("B", "B_24")
# bitsandbytes hangs its parts below the weight's own name.
_BELOW_WEIGHT = re.compile(r"(^|\.)weight\.(quant_state\.)?[^.]+$")

_ACTIVATION_PART = re.compile(
    r"""(^|\.)(
        input_(scale|zero_point|global_scale|scale_ub) | scale_input | (activation|act)_scale | qscale_act
        | (q|k|v|kv|prob)_scale | [qkv]_zero_point
        | \w+_proj\.output_(scale|zero_point) | k_proj\.k_bias | v_proj\.v_bias
        | \w+_proj_(input|activation)_scale
        | (input|output|weight|[qkv]_bmm)_quantizer\._amax
    )$""",
    re.VERBOSE,
)


def is_activation_part(name: str) -> bool:
    """These quantize a layer's inputs, outputs or cache, and play no part in its weight."""
    return _ACTIVATION_PART.search(name) is not None


def is_narrow(tensor: LazyTensor | None) -> bool:
    return tensor is not None and tensor.format not in WIDE_FLOATS


def layer_of(name: str) -> str:
    if "weight." in name and (below := _BELOW_WEIGHT.search(name)):
        return name[: below.start()]
    return name.rpartition(".")[0]


def _sibling(tensors: Mapping[str, LazyTensor], name: str, last: str) -> LazyTensor | None:
    layer = layer_of(name)
    return tensors.get(f"{layer}.{last}" if layer else last)


def is_part(tensors: Mapping[str, LazyTensor], name: str) -> bool:
    """Whether the tensor and its siblings show it to be part of a quantized weight, with no configuration to say so."""
    last = name.rpartition(".")[2]
    if last in _MARLIN_CODES:
        return tensors[name].format == "I32" and any(_sibling(tensors, name, s) is not None for s in ("s", "s_channel"))
    if last in ("scale", "scales"):
        return is_narrow(_sibling(tensors, name, "weight"))
    if last not in PART_NAMES:
        return False
    if last.startswith(("gate_up_proj_", "down_proj_")):
        codes = _sibling(tensors, name, last.partition("_proj_")[0] + "_proj")
    else:
        codes = _sibling(tensors, name, "weight")
    return codes is None or is_narrow(codes) or last.startswith("bitsandbytes__")  # its codes may pose as floats


def foreign_format(tensors: Mapping[str, LazyTensor], name: str) -> str | None:
    """Why the tensor cannot be decoded, if it belongs to a well-known format that gpuload does not read."""
    last = name.rpartition(".")[2]
    if last in _MARLIN_CODES and is_part(tensors, name):
        return "it is in Marlin's layout, which is not supported; get the GPTQ checkpoint that it was made from"
    if last == "SCB":
        return "it is in bitsandbytes' 8-bit format, which is not supported; get the original checkpoint"
    weight = _sibling(tensors, name, "weight") if last == "scales" else None
    if weight is not None and weight.format == "U32":
        return "it is in MLX's quantized format, which is not supported; get the checkpoint that it was converted from"
    return None
