"""One rank's share of a tensor."""

from dataclasses import replace

from gpuload import lazy
from gpuload.lazy import LazyTensor


def share(name: str, tensor: LazyTensor, dim: int, rank: int, world_size: int) -> LazyTensor:
    """Cut as `torch.chunk` and DTensor do: the last ranks get less, or nothing. Gate and up are each cut alone."""
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise ValueError(f"{name!r} has shape {list(tensor.shape)}, so no dimension {dim}; narrow the pattern")
    dim %= len(tensor.shape)
    halves = 2 if dim == tensor.fused_dim else 1
    size, odd = divmod(tensor.shape[dim], halves)
    if odd:
        raise lazy.blame(tensor, f"its {tensor.shape[dim]} rows do not halve into gate and up")
    each = -(-size // world_size)
    start, stop = min(rank * each, size), min((rank + 1) * each, size)
    kept = [lazy.narrow(tensor, dim, half * size + start, half * size + stop) for half in range(halves)]
    return replace(lazy.cat(kept, dim), fused_dim=tensor.fused_dim, _share_of=tensor._share_of or tensor)
