"""Weights that a device computes with, but does not hold: those in host memory, and those in their file."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from gpuload import lazy
from gpuload.modules.destinations import parts_of
from gpuload.modules.file_tensor import FileTensor, is_in_files
from gpuload.modules.placement import Offload
from gpuload.modules.slots import Slot
from gpuload.modules.state_dicts import StateDict
from gpuload.quant.matmul import upload_codebook
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime import host_tensors, limits
from gpuload.transfer.plan import budget
from gpuload.transfer.plan.targets import Target

_CPU = torch.device("cpu")


def require_host_room(targets: list[Target]) -> None:
    """Raise unless the targets fit in host memory. Pinned memory is taken at once, and cannot be swapped."""
    if targets:
        budget.fit(budget.Budget(lanes=1, buffer=limits.MIB), [(_CPU, each.allocations) for each in targets])


def allocate_on_host(wanted: Target, packed_like: torch.Tensor | None) -> tuple[Target, torch.Tensor]:
    """Pin memory for a target that was meant for a GPU. `packed_like` has its packing, if it is to have any.

    Returns a target that fills the memory, and the tensor as which the GPU sees it.
    """
    gpu = wanted.device
    if isinstance(packed_like, QuantTensor):
        parts = {name: host_tensors.empty(part.shape, part.dtype, gpu) for name, part in packed_like.parts.items()}
        for_cpu = replace(packed_like._packed(), parts={name: part.on_cpu for name, part in parts.items()})
        for_gpu = replace(for_cpu, parts={name: part.on_gpu for name, part in parts.items()})
        upload_codebook(for_gpu)
        on_cpu: torch.Tensor = QuantTensor(for_cpu)
        on_gpu: torch.Tensor = QuantTensor(for_gpu)
    else:
        on_cpu, on_gpu = host_tensors.empty(wanted.tensor.shape, wanted.dtype, gpu)
    wanted = wanted._replace(into_is_new=True)
    if wanted.encoding:  # the GPU packs each slab, and writes it back across the bus
        return wanted._replace(into=on_gpu), on_gpu
    return wanted._replace(device=_CPU, into=on_cpu), on_gpu


def require_in_files(targets: Iterable[Target], state_dict: StateDict | None) -> None:
    """Raise unless the targets can stay on disk."""
    for wanted in targets:
        if state_dict is not None:
            raise ValueError(f"{wanted.name} cannot stay on 'disk', as the source is a state dict; pass its file")
        if not is_in_files(wanted.tensor):
            raise lazy.tensor_error(
                wanted.tensor, "it cannot stay on 'disk', as it is not in a local file; download it first"
            )


def record_offloads(module: torch.nn.Module, slots: Iterable[Slot]) -> None:
    """Say in `module.offloaded_weights` which weights live elsewhere."""
    offloads = {slot.paths[0]: offload_of(slot.tensor) for slot in slots}
    module.__dict__["offloaded_weights"] = {path: offload for path, offload in offloads.items() if offload}


def offload_of(tensor: torch.Tensor) -> Offload | None:
    """Where a weight lives, if it is offloaded."""
    if isinstance(tensor, FileTensor):
        return "disk"
    first_part = parts_of(tensor.detach())[0]
    return "cpu" if type(first_part) is torch.Tensor and host_tensors.is_on_host(first_part) else None
