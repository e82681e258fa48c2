"""Which dimension of a fused tensor holds gate, then up. `shard` cuts the two halves separately.

With `names="stored"`, the codes, scales and zero points of a quantized layer are tensors of their own. All that
follow the layer's outputs must be cut alike.
"""

from dataclasses import replace

from gpuload.layout import Tensors

_FUSED_LAYERS = ("gate_up_proj", "ffn_gate_up_exps")
# For each tensor of a linear layer, the dimension that follows the outputs. It counts from the end, since stacked
# experts have one more dimension in front.
_OUTPUT_DIMS = {
    **dict.fromkeys(("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"), -2),
    **dict.fromkeys(("scale", "scales", "scale_weight", "qscale_weight", "biases"), -2),
    **dict.fromkeys(("bias", "qweight", "qzeros", "SCB"), -1),
}
# bitsandbytes' scales are flat, as its codes are.
_FLAT_SCALES = ("gate_up_proj.weight.absmax", "gate_up_proj.weight.nested_absmax")
# What follows `gate_up_proj` in the names of the tensors that lie as the experts' weight does.
_LIKE_THE_WEIGHT = ("", "_scale", "_scale_inv", "_weight_scale")


def marked(tensors: Tensors) -> Tensors:
    """The same tensors, each with its `fused_dim`."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        may_be_fused = "gate_up" in name or "ffn_up" in name
        if may_be_fused and tensor.fused_dim is None:
            result[name] = replace(tensor, fused_dim=_fused_dim(tensors, name))
    return result


def _fused_dim(tensors: Tensors, name: str) -> int | None:
    shape = tensors[name].shape
    if not shape:
        return None
    layer, _, attribute = name.rpartition(".")
    if layer.endswith(_FUSED_LAYERS) or _is_fused_under_the_name_of_up(tensors, layer):
        dim = _in_linear_layer(tensors, layer, attribute)
    elif name.endswith(_FLAT_SCALES):
        dim = 0
    else:
        dim = _in_fused_experts(tensors, name)
    if dim is None or shape[dim] <= 1:  # one scale for the whole layer has no halves
        return None
    return dim


def _is_fused_under_the_name_of_up(tensors: Tensors, layer: str) -> bool:
    """llama.cpp does that for Phi-3 and GLM. Up then has twice as many outputs as down has inputs."""
    if not layer.endswith("ffn_up"):
        return False
    block = layer.removesuffix("ffn_up")
    up = tensors.get(f"{block}ffn_up.weight")
    down = tensors.get(f"{block}ffn_down.weight")
    if up is None or down is None or len(down.shape) != 2:
        return False
    hidden, intermediate = down.shape
    return up.shape == (2 * intermediate, hidden)


def _in_linear_layer(tensors: Tensors, layer: str, attribute: str) -> int | None:
    """The dimension of the tensor `<layer>.<attribute>` that follows the layer's outputs."""
    rank = len(tensors[f"{layer}.{attribute}"].shape)
    if attribute not in _OUTPUT_DIMS or (attribute == "weight" and rank < 2):
        return None
    if attribute == "scales" and f"{layer}.qweight" in tensors:  # GPTQ's and AWQ's lie as their codes do
        return rank - 1
    if attribute == "weight_scale" and rank == 4:  # ModelOpt's [row blocks, 1, column blocks, 1]
        return 0
    return max(rank + _OUTPUT_DIMS[attribute], 0)  # a scale for each output may be a vector


def _in_fused_experts(tensors: Tensors, name: str) -> int | None:
    """The same for `experts.gate_up_proj`, and for the tensors whose names add a suffix to that."""
    experts, found, suffix = name.rpartition("gate_up_proj")
    weight_dim = _of_experts_weight(tensors, experts) if found else None
    if weight_dim is None:
        return None
    shape = tensors[name].shape
    if suffix in _LIKE_THE_WEIGHT and len(shape) == 3:
        return weight_dim
    outputs = tensors[f"{experts}gate_up_proj"].shape[weight_dim]
    if suffix in ("_bias", "_weight_scale") and shape[1:] == (outputs,):
        return 1
    return None


def _of_experts_weight(tensors: Tensors, experts: str) -> int | None:
    """Experts that are stored fused are [E, 2 * I, H] or [E, H, 2 * I], and only their down projection tells which."""
    gate_up = tensors.get(f"{experts}gate_up_proj")
    down = tensors.get(f"{experts}down_proj")
    if gate_up is None or down is None or len(gate_up.shape) != 3 or len(down.shape) != 3:
        return None
    _, rows, columns = gate_up.shape
    _, down_rows, down_columns = down.shape
    for values_per_column in 1, 2:  # raw FP4 codes hold two
        if rows == 2 * down_columns * values_per_column and columns * values_per_column == down_rows:
            return 1
    if f"{experts}gate_up_proj_bias" in tensors:  # gpt-oss, which interleaves gate and up
        return None
    return 2
