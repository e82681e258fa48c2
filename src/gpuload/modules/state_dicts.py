"""Tensors that are in memory already, as a source.

They are described as lazy tensors, so that they are matched, fused and sliced as a file's are. There is nothing to
fetch or decode, so torch copies them, from device to device.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import closing

import torch

from gpuload import lazy
from gpuload.errors import file_error
from gpuload.formats import Format
from gpuload.lazy import Lazy
from gpuload.modules.destinations import find_overwritten, parts_of
from gpuload.quant import encode
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime.devices import FORMATS
from gpuload.storage.local import Folder
from gpuload.storage.memory import MemoryStore
from gpuload.transfer.call import Meter, Progress
from gpuload.transfer.plan.targets import Target, result_dtype
from gpuload.transfer.run.place import assign, has_overflowed

StateDict = Mapping[str, torch.Tensor]

NAME = "the state dict"  # in messages, where a file's name would be
_BLOB = MemoryStore(b"", Folder.tuning).blob(NAME)  # a lazy tensor needs one, but only its name is ever used


def describe(state_dict: StateDict) -> dict[str, Lazy]:
    """A lazy tensor for each entry. Entries that are one tensor share one, so that they are known to be equal."""
    by_identity: dict[Hashable, Lazy] = {}
    tensors = {}
    for name, entry in state_dict.items():
        _check_entry(name, entry)
        stored = lazy.Stored(_BLOB, offset=0, name=name, format=FORMATS[entry.dtype], shape=tuple(entry.shape))
        tensors[name] = by_identity.setdefault(_identity(entry), lazy.from_stored(stored))
    return tensors


def is_in_state_dict(tensor: Lazy) -> bool:
    """Whether a lazy tensor was made from those that `describe` gives, and not from a file's."""
    return all(piece.stored[0].blob is _BLOB for piece in tensor.pieces)


def _check_entry(name: object, entry: object) -> None:
    if not isinstance(name, str) or not isinstance(entry, torch.Tensor):
        raise TypeError(f"a state dict maps names to tensors, but {name!r} is of type {type(entry).__name__}")
    is_known_class = isinstance(entry, QuantTensor) or type(entry.detach()) is torch.Tensor
    if not is_known_class or entry.is_meta or entry.layout != torch.strided or entry.dtype not in FORMATS:
        kind = f"a {type(entry).__name__} of {entry.dtype}, {entry.layout}, on {entry.device}"
        raise ValueError(f"{name!r} in {NAME} is {kind}; gpuload copies only what a file could hold")


def _identity(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tensors that are the same view of the same memory."""
    addresses = tuple(part.data_ptr() for part in parts_of(tensor))
    view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.dtype, addresses, view


def whole_entry(state_dict: StateDict, tensor: Lazy) -> torch.Tensor | None:
    """The entry that a lazy tensor describes. None if it has been joined, cut or reordered since."""
    if not tensor.pieces:
        return None
    stored = tensor.pieces[0].stored[0]
    if tensor.shape == stored.shape and tensor.pieces == lazy.from_stored(stored).pieces:
        return state_dict[stored.name]
    return None


def copy_targets(
    state_dict: StateDict, targets: Sequence[Target], kept_packed: Collection[str] = (), progress: Progress = False
) -> dict[str, torch.Tensor]:
    """Copy targets from a state dict, as `load_targets` reads them from files. No new tensor shares its memory.

    A packed entry stays packed if it is taken whole, and its target's name is in `kept_packed`.
    """
    results = {}
    pending = []
    entries = {}  # those that the pending targets are made of
    for target in targets:
        entry = whole_entry(state_dict, target.tensor)
        if entry is not None and target.into is not None and _identity(entry) == _identity(target.into):
            results[target.name] = target.into
            continue
        pending.append(target)
        for piece in target.tensor.pieces:
            entries[piece.name] = state_dict[piece.name].detach()

    # An entry may be the module's own, as when two layers are swapped, and be overwritten before it is read.
    for name in find_overwritten(pending, entries):
        entries[name] = entries[name].clone()

    done = 0
    with closing(Meter(progress, sum(target.tensor.nbytes for target in pending))) as meter:
        meter.show(done)
        for target in pending:
            entry = whole_entry(entries, target.tensor)
            if isinstance(entry, QuantTensor) and target.name in kept_packed:
                results[target.name] = _copy_packed(entry, target)
            elif target.encoding:
                results[target.name] = _copy_quantized(entries, target, target.encoding)
            else:
                results[target.name] = _copy_dense(entries, target)
            done += target.tensor.nbytes
            meter.show(done)
    return results


def _copy_packed(entry: QuantTensor, target: Target) -> torch.Tensor:
    if not isinstance(target.into, QuantTensor):
        return entry.to(target.device, target.dtype).clone()
    for name, part in target.into.parts.items():
        _overwrite(part, entry.parts[name])
    return target.into


def _copy_quantized(entries: StateDict, target: Target, format: Format) -> torch.Tensor:
    as_held = result_dtype(target.tensor.stored_as, None, torch.float32)
    values = _copy_dense(entries, target._replace(dtype=as_held, into=None))
    packed = target.into
    if not isinstance(packed, QuantTensor):
        packed = encode.empty_packed(format, values.shape, target.dtype, target.device)
    if cause := encode.why_out_of_range(format, encode.encode_into(format, values, packed.parts["blocks"])):
        raise file_error(NAME, f"it cannot be quantized: {cause}", target.name)
    return packed


def _copy_dense(entries: StateDict, target: Target) -> torch.Tensor:
    out = target.into
    if out is None:
        out = torch.empty(target.tensor.shape, dtype=target.dtype, device=target.device)
    for piece in target.tensor.pieces:
        entry = entries[piece.name]
        if isinstance(entry, QuantTensor):
            entry = entry.dequantize(torch.float32 if target.dtype == torch.float16 else target.dtype)
        box = _destination_box(piece, out)
        values = _source_box(piece, entry.contiguous())
        _overwrite(box, values)
        if has_overflowed(box, values):
            raise file_error(NAME, "it overflows float16; use bfloat16", piece.name)
    return out


def _source_box(piece: lazy.Piece, entry: torch.Tensor) -> torch.Tensor:
    """The piece's elements in a contiguous entry, with one dimension for each of its axes."""
    element_bytes = piece.format.block_bytes
    sizes = [axis.size for axis in piece.axes]
    strides = [axis.pitch // element_bytes for axis in piece.axes]
    return entry.as_strided(sizes, strides, entry.storage_offset() + piece.offset // element_bytes)


def _destination_box(piece: lazy.Piece, out: torch.Tensor) -> torch.Tensor:
    """Where the piece's elements land in `out`, with one dimension for each of its axes."""
    sizes = [axis.size for axis in piece.axes]
    strides = [axis.step * out.stride(axis.dim) for axis in piece.axes]
    corner = sum(index * stride for index, stride in zip(piece.corner, out.stride(), strict=True))
    return out.as_strided(sizes, strides, out.storage_offset() + corner)


def _overwrite(out: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(out.is_inference()):  # an inference tensor can be written only in that mode
        assign(out, values)
