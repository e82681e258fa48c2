"""Cut one rank's shard of a tensor. Where a tensor holds gate and up fused, each half is cut separately."""

from dataclasses import replace

from gpuload import lazy
from gpuload.layout import Tensors
from gpuload.lazy import Lazy


def shard(name: str, tensor: Lazy, dim: int, rank: int, world_size: int) -> Lazy:
    """Cut a rank's shard as `torch.chunk` and DTensor do, so that the last ranks may get less, or nothing."""
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise ValueError(f"{name!r} has shape {list(tensor.shape)}, so no dimension {dim}; narrow the pattern")
    dim %= len(tensor.shape)
    sections = 2 if dim == tensor.fused_dim else 1
    section_size, odd = divmod(tensor.shape[dim], sections)
    if odd:
        raise lazy.tensor_error(tensor, f"its {tensor.shape[dim]} rows do not halve into gate and up")

    chunk_size = (section_size + world_size - 1) // world_size
    start = min(rank * chunk_size, section_size)
    stop = min(start + chunk_size, section_size)
    chunks = []
    for section in range(sections):
        offset = section * section_size
        chunks.append(lazy.narrow(tensor, dim, offset + start, offset + stop))
    return replace(lazy.cat(chunks, dim), fused_dim=tensor.fused_dim, share_of=tensor.share_of or tensor)


# Which dimension of a fused tensor holds gate and then up. With stored names, a quantized layer's codes, scales and
# zero points are tensors of their own, and all that follow the layer's outputs must be cut alike.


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


def mark_fused_dims(tensors: Tensors) -> Tensors:
    """Set `fused_dim` on each tensor that holds a gate projection and then an up projection."""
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
        dim = _linear_output_dim(tensors, layer, attribute)
    elif name.endswith(_FLAT_SCALES):
        dim = 0
    else:
        dim = _experts_output_dim(tensors, name)
    if dim is None or shape[dim] <= 1:  # one scale for the whole layer has no halves
        return None
    return dim


def _is_fused_under_the_name_of_up(tensors: Tensors, layer: str) -> bool:
    """Whether a GGUF's `ffn_up` holds gate too, as in Phi-3 and GLM. Its outputs are then twice down's inputs."""
    if not layer.endswith("ffn_up"):
        return False
    block = layer.removesuffix("ffn_up")
    up = tensors.get(f"{block}ffn_up.weight")
    down = tensors.get(f"{block}ffn_down.weight")
    if up is None or down is None or len(down.shape) != 2:
        return False
    hidden, intermediate = down.shape
    return up.shape == (2 * intermediate, hidden)


def _linear_output_dim(tensors: Tensors, layer: str, attribute: str) -> int | None:
    """Return the dimension of the tensor `<layer>.<attribute>` that follows the layer's outputs."""
    rank = len(tensors[f"{layer}.{attribute}"].shape)
    if attribute not in _OUTPUT_DIMS or (attribute == "weight" and rank < 2):
        return None
    if attribute == "scales" and f"{layer}.qweight" in tensors:  # GPTQ's and AWQ's lie as their codes do
        return rank - 1
    if attribute == "weight_scale" and rank == 4:  # ModelOpt's [row blocks, 1, column blocks, 1]
        return 0
    return max(rank + _OUTPUT_DIMS[attribute], 0)  # a scale for each output may be a vector


def _experts_output_dim(tensors: Tensors, name: str) -> int | None:
    """Return the dimension that follows the outputs in `experts.gate_up_proj`, or in its bias or scales."""
    experts, found, suffix = name.rpartition("gate_up_proj")
    weight_dim = _experts_weight_dim(tensors, experts) if found else None
    if weight_dim is None:
        return None
    shape = tensors[name].shape
    if suffix in _LIKE_THE_WEIGHT and len(shape) == 3:
        return weight_dim
    outputs = tensors[f"{experts}gate_up_proj"].shape[weight_dim]
    if suffix in ("_bias", "_weight_scale") and shape[1:] == (outputs,):
        return 1
    return None


def _experts_weight_dim(tensors: Tensors, experts: str) -> int | None:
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
