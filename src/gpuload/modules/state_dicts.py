"""Tensors that are in memory already, as a source.

They are described as lazy tensors, so that they are matched, fused and sliced as a file's are. There is nothing to
fetch or decode, so torch copies them, from device to device.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from gpuload import lazy
from gpuload.formats import DENSE
from gpuload.lazy import LazyTensor
from gpuload.modules.destinations import memory_of
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime.devices import DTYPES
from gpuload.storage.store import Blob
from gpuload.transfer.targets import Target

StateDict = Mapping[str, torch.Tensor]

NAME = "the state dict"
_NO_STORE: Any = None
_BLOB = Blob(NAME, 0, None, _NO_STORE, "")  # only messages use it
_FORMATS = {dtype: DENSE[name] for name, dtype in DTYPES.items()}


def described(state_dict: StateDict) -> dict[str, LazyTensor]:
    """Entries that are one tensor get one description, so that they are known to be equal."""
    by_identity: dict[Hashable, LazyTensor] = {}
    tensors = {}
    for name, tensor in state_dict.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a state dict maps names to tensors, but {name!r} is of type {type(tensor).__name__}")
        is_ordinary = isinstance(tensor, QuantTensor) or type(tensor.detach()) is torch.Tensor
        if not is_ordinary or tensor.is_meta or tensor.layout != torch.strided or tensor.dtype not in _FORMATS:
            kind = f"a {type(tensor).__name__} of {tensor.dtype}, {tensor.layout}, on {tensor.device}"
            raise ValueError(f"{name!r} in {NAME} is {kind}; gpuload copies only what a file could hold")
        stored = lazy.Stored(_BLOB, 0, name, _FORMATS[tensor.dtype], tuple(tensor.shape))
        tensors[name] = by_identity.setdefault(_identity(tensor), lazy.whole(stored))
    return tensors


def _identity(tensor: torch.Tensor) -> Hashable:
    addresses = tuple(part.data_ptr() for part in memory_of(tensor))
    view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.dtype, addresses, view


def _storages(tensor: torch.Tensor) -> set[int]:
    return {part.untyped_storage().data_ptr() for part in memory_of(tensor)}


def unchanged(state_dict: StateDict, described: LazyTensor) -> torch.Tensor | None:
    """The entry that a lazy tensor describes, unless it has been joined, cut or reordered since."""
    if described.pieces and described.pieces == lazy.whole(described.pieces[0].stored[0]).pieces:
        entry = state_dict[described.pieces[0].name]
        return entry if entry.shape == described.shape else None
    return None


def copy_targets(state_dict: StateDict, targets: Sequence[Target], dequantize: bool = True) -> dict[str, torch.Tensor]:
    """What `load_targets` is to files. No result shares memory with the state dict."""
    written = set().union(*(_storages(target.into) for target in targets if target.into is not None))
    results = {}
    pending = []
    for target in targets:
        entry = unchanged(state_dict, target.tensor)
        if entry is not None and target.into is not None and _identity(entry) == _identity(target.into):
            results[target.name] = target.into
        else:
            pending.append(target)

    sources = {}
    for name in {piece.name for target in pending for piece in target.tensor.pieces}:
        entry = state_dict[name].detach()
        # It may be the module's own, as when two layers are swapped, and be overwritten before it is read.
        sources[name] = entry.clone() if _storages(entry) & written else entry
    return results | {target.name: _copied(sources, target, dequantize) for target in pending}


def _copied(sources: StateDict, target: Target, dequantize: bool) -> torch.Tensor:
    entry = unchanged(sources, target.tensor)
    out = target.into
    if isinstance(entry, QuantTensor) and not dequantize:
        if not isinstance(out, QuantTensor):
            return entry.to(target.device, target.dtype).clone()
        for name, part in out.parts.items():
            _overwrite(part, entry.parts[name])
        return out

    if out is None:
        out = torch.empty(target.tensor.shape, dtype=target.dtype, device=target.device)
    for piece in target.tensor.pieces:
        source = sources[piece.name]
        if isinstance(source, QuantTensor):
            source = source.dequantize(target.dtype)
        source = source.contiguous()
        sizes = [axis.size for axis in piece.axes]
        pitches = [axis.pitch // piece.format.block_bytes for axis in piece.axes]
        box = source.as_strided(sizes, pitches, source.storage_offset() + piece.offset // piece.format.block_bytes)
        steps = [axis.step * out.stride(axis.dim) for axis in piece.axes]
        corner = sum(index * stride for index, stride in zip(piece.corner, out.stride(), strict=True))
        _overwrite(out.as_strided(sizes, steps, out.storage_offset() + corner), box)
    return out


def _overwrite(out: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(out.is_inference()):
        out.copy_(values)
