"""Parameters that FSDP2 or tensor parallelism has distributed. Each rank reads only its own part."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from gpuload import lazy
from gpuload.lazy import Lazy


def is_dtensor(tensor: torch.Tensor) -> bool:
    # The package is slow to import, and there can be no DTensor until someone has imported it.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def local_tensor(tensor: Any) -> torch.Tensor:
    """What this rank holds of any tensor, detached."""
    local: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return local


def local_part(stored: Lazy, distributed: Any) -> Lazy:
    """The part of a stored tensor that this rank holds of a DTensor."""
    placements = distributed.placements
    if any(placement.is_partial() for placement in placements):
        raise lazy.tensor_error(stored, "its DTensor is Partial, so no rank holds stored values; shard or replicate it")

    part = stored
    sharded_dims = {placement.dim for placement in placements if not placement.is_replicate()}
    for sharded_dim in sharded_dims:
        dim = sharded_dim % len(part.shape)
        runs = consecutive_runs(_local_indices(distributed, sharded_dim)) or [range(0)]  # a rank may hold nothing
        part = lazy.cat([lazy.narrow(part, dim, run.start, run.stop) for run in runs], dim)

    local_shape = distributed.to_local().shape
    if part.shape != local_shape:
        raise lazy.tensor_error(
            stored, f"this rank's part is {list(part.shape)}, but its DTensor holds {list(local_shape)}"
        )
    return part


def _local_indices(distributed: Any, dim: int) -> list[int]:
    """The indices along `dim` that this rank holds of a DTensor.

    torch is asked to shard the indices themselves, which covers uneven and strided splits, and needs no collective.
    """
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = []
    for placement in distributed.placements:
        shards_this_dim = getattr(placement, "dim", None) == dim
        placements.append(placement if shards_this_dim else Replicate())
    shape = [1] * distributed.ndim
    shape[dim] = distributed.shape[dim]
    indices = torch.arange(shape[dim], device="cpu").view(shape)
    sharded = distribute_tensor(indices, distributed.device_mesh, placements, src_data_rank=None)
    return sharded.to_local().flatten().tolist()


def consecutive_runs(indices: Sequence[int]) -> list[range]:
    """The indices as runs of consecutive ones: [0, 1, 4] is [range(0, 2), range(4, 5)]."""
    runs: list[range] = []
    for index in indices:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs


def distribute_like(local: torch.Tensor, other: Any) -> torch.Tensor:
    """A DTensor that is sharded as `other` is, and of which this rank holds `local`."""
    distributed: torch.Tensor = type(other).from_local(
        local, other.device_mesh, other.placements, shape=other.shape, stride=other.stride()
    )
    return distributed
