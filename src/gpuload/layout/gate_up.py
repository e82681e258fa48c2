"""Which dimension of a fused tensor holds gate, then up. `shard` cuts the two halves separately."""

from dataclasses import replace

from gpuload.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

# For each tensor of a linear layer, the dimension that follows the outputs. Those of stacked experts lead with another.
_OUTPUT_DIMS = {
    **dict.fromkeys(("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"), -2),
    **dict.fromkeys(("scale", "scale_weight", "biases"), -2),
    **dict.fromkeys(("bias", "qweight", "qzeros", "SCB"), -1),
}


def marked(tensors: Tensors) -> Tensors:
    """The same tensors, each with its `fused_dim`."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.fused_dim is None and ("gate_up" in name or "ffn_up" in name):
            result[name] = replace(tensor, fused_dim=_fused_dim(tensors, name))
    return result


def _fused_dim(tensors: Tensors, name: str) -> int | None:
    layer, _, last = name.rpartition(".")
    if layer.endswith(("gate_up_proj", "ffn_gate_up_exps")) or _is_doubled_up(tensors, layer):
        return _of_linear(tensors, layer, last)
    prefix, found, suffix = name.rpartition("gate_up_proj")
    if not found:
        return None
    dim = _of_experts(tensors, prefix)
    if suffix == "_bias":
        return 1 if dim == 1 else None
    follows_weight = suffix in ("", "_scale", "_scale_inv") and len(tensors[name].shape) == 3
    return dim if follows_weight and dim and tensors[name].shape[dim] > 1 else None


def _is_doubled_up(tensors: Tensors, layer: str) -> bool:
    """llama.cpp keeps the fused tensor of Phi-3 or GLM under the name of up."""
    block = layer.removesuffix("ffn_up")
    up = tensors.get(f"{block}ffn_up.weight")
    down = tensors.get(f"{block}ffn_down.weight")
    if block == layer or up is None or down is None or len(down.shape) != 2:
        return False
    return up.shape == (2 * down.shape[1], down.shape[0])


def _of_linear(tensors: Tensors, layer: str, last: str) -> int | None:
    shape = tensors[f"{layer}.{last}"].shape
    dim = _OUTPUT_DIMS.get(last)
    if last == "scales":  # GPTQ's and AWQ's lie as their codes do
        dim = -1 if f"{layer}.qweight" in tensors else -2
    if dim is None or not shape:
        return None
    if last == "weight" and len(shape) < 2:
        return None
    dim = max(dim + len(shape), 0)  # a scale for each output may be a vector
    return dim if shape[dim] > 1 else None  # one scale for the whole layer has no halves


def _of_experts(tensors: Tensors, prefix: str) -> int | None:
    """Experts that are stored fused are [E, 2I, H] or [E, H, 2I], and only their down projection tells which."""
    fused = tensors.get(f"{prefix}gate_up_proj")
    down = tensors.get(f"{prefix}down_proj")
    if fused is None or down is None or len(fused.shape) != 3 or len(down.shape) != 3:
        return None
    if fused.shape[1:] == (2 * down.shape[2], down.shape[1]):
        return 1
    return None if f"{prefix}gate_up_proj_bias" in tensors else 2  # gpt-oss, which has this bias, interleaves them
