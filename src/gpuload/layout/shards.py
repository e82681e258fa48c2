"""One rank's share of a tensor."""

from dataclasses import replace

from gpuload import lazy
from gpuload.lazy import Lazy


def share(name: str, tensor: Lazy, dim: int, rank: int, world_size: int) -> Lazy:
    """Cut as `torch.chunk` and DTensor do: the last ranks get less, or nothing. Gate and up are each cut alone."""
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
