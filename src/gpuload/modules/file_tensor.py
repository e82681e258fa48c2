"""FileTensor: a weight that stays in its checkpoint, and is read when an operation needs its values.

A lookup reads only its rows, and a mixture only the experts that have tokens. Each read is an ordinary load of a
smaller lazy tensor, so it serves every format, and notices a file that has changed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from gpuload import lazy
from gpuload.lazy import Lazy, Piece, least_cut
from gpuload.modules.dtensors import consecutive_runs
from gpuload.quant.geometry import contiguous_strides, reach
from gpuload.quant.tensor import QuantTensor
from gpuload.quant.writes import Trainable, is_idle_copy, written_arguments
from gpuload.storage.local import Folder
from gpuload.storage.memory import MemoryStore
from gpuload.storage.store import PAGE, Blob, Store
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import Target, make_target
from gpuload.weights import load_targets

aten = torch.ops.aten

_REMEDY = "read a module's weights into memory with gpuload.unpack(module), or map this one to a device"


class _SparseReads:
    """A store that is read through the page cache, which then keeps the busy rows, and bridges no wide gaps."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.tuning = store.tuning._replace(gap=PAGE, row_gap=PAGE)

    def is_cached(self, blob: Blob) -> bool | None:
        return True if self._store.is_local else None  # a network mount gains from many reads at once

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def _stores_of(tensor: Lazy) -> list[Store]:
    return [stored.blob.store for piece in tensor.pieces for stored in piece.stored]


def is_in_files(tensor: Lazy) -> bool:
    """Whether a tensor is on a file system, even a network's. A constant from its configuration is in `MemoryStore`."""
    return all(isinstance(store, Folder | MemoryStore) for store in _stores_of(tensor))


def is_local(tensor: Lazy) -> bool:
    """Whether a tensor is on this machine's own disk, from which a read never stalls."""
    return all(store.is_local for store in _stores_of(tensor))


def _for_sparse_reads(tensor: Lazy) -> Lazy:
    @functools.cache
    def new_blob(blob: Blob) -> Blob:
        store: Any = _SparseReads(blob.store)
        return blob._replace(store=store)

    def new_piece(piece: Piece) -> Piece:
        stored = tuple(each._replace(blob=new_blob(each.blob)) for each in piece.stored)
        return piece._replace(stored=stored, parts=tuple(map(_for_sparse_reads, piece.parts)))

    return replace(tensor, pieces=tuple(map(new_piece, tensor.pieces)))


class _DiskWeight(NamedTuple):
    """A whole weight in its file. An entry is one index of its first dimension: a row or an expert.

    Usually each entry can be read alone, and `unit` is 1. Where 128 rows share a scale it is 128, and run 2 is the rows
    from 256 to 384.
    """

    target: Target
    unit: int  # entries are read in runs of this many

    @property
    def entry_values(self) -> int:
        return math.prod(self.target.tensor.shape[1:])

    def read(self, runs: Sequence[int]) -> torch.Tensor:
        """Read the runs of these numbers, which must ascend, into one tensor."""
        whole = self.target
        entries = whole.tensor.shape[0]
        spans = [(run.start * self.unit, min(run.stop * self.unit, entries)) for run in consecutive_runs(runs)]
        part = whole.tensor
        if spans != [(0, entries)]:
            part = lazy.cat([lazy.narrow(whole.tensor, 0, start, stop) for start, stop in spans], 0)
        wanted = make_target(whole.name, part, whole.device, whole.dtype, dequantize=not whole.packed)
        return load_targets([wanted], Call())[whole.name]


def make_file_tensor(wanted: Target) -> FileTensor:
    """A tensor that stands for a target, which is a matrix or a stack of them. Nothing is read."""
    tensor = _for_sparse_reads(wanted.tensor)
    source = _DiskWeight(wanted._replace(tensor=tensor, encoding=None, into=None), least_cut(tensor))
    return FileTensor(source, tensor.shape, contiguous_strides(tensor.shape), 0)


class FileTensor(Trainable):
    """A read-only view of a weight in a file. Its `device` is where it is read to, and it has no memory there."""

    _source: _DiskWeight

    def __new__(cls, source: _DiskWeight, size: Sequence[int], stride: Sequence[int], offset: int) -> FileTensor:
        whole = source.target
        tensor = cls._make_wrapper_subclass(cls, size, stride, offset, dtype=whole.dtype, device=whole.device)
        no_memory = f"{whole.name} is on disk, so it has no memory to save or export; {_REMEDY}"
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, no_memory)
        return tensor

    def __init__(self, source: _DiskWeight, *_: Any) -> None:
        self._source = source

    @property
    def reads_packed(self) -> bool:
        return self._source.target.packed is not None

    def read(self) -> torch.Tensor:
        """Read the entries that this view covers. They are packed if the load was to keep them so."""
        source = self._source
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        run_values = source.unit * source.entry_values
        offset = int(self.storage_offset())
        first = offset // run_values
        last = (offset + reach(self.shape, self.stride())) // run_values
        return source.read(range(first, last + 1)).as_strided(self.shape, self.stride(), offset - first * run_values)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Read this view's values into a new dense tensor."""
        values = self.read()
        return values.dequantize(dtype) if isinstance(values, QuantTensor) else values.to(dtype or self.dtype)

    def tolist(self) -> Any:
        return self.read().tolist()

    def data_ptr(self) -> int:
        """A number that tells weights apart, which is how accelerate finds ties. No real address has its top bit."""
        return id(self._source) | 1 << 62

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        stored = self._source.target.tensor.format
        return f"FileTensor({stored}, {list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __setattr__(self, name: str, value: Any) -> None:
        """`Module.to` assigns `.data`, which changes the dtype and the device, but not our attribute."""
        if name == "data":
            if not isinstance(value, FileTensor):
                _refuse_write(self, "assigning .data")
            self._source = value._source
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved weight must not depend on another file, so it is saved with its values."""
        values = self.read().cpu()
        if isinstance(self, torch.nn.Parameter):
            values = torch.nn.Parameter(values, requires_grad=False)
        return values.__reduce_ex__(protocol)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @_disable_dynamo  # a compiled model breaks its graph here, and must not trace the load
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _OPERATIONS[func](*args, **kwargs) if func in _OPERATIONS else None
        if result is not None:
            return result
        result = func.decompose(*args, **kwargs)  # inference mode hands over composite operations whole
        if result is not NotImplemented:
            return result
        for written in written_arguments(func, args, kwargs):
            if isinstance(written, FileTensor):
                return written if is_idle_copy(func, args) else _refuse_write(written, func)
        if func.is_view and isinstance(args[0], FileTensor):
            return _view(func, *args, **kwargs)
        args, kwargs = tree_map_only(FileTensor, FileTensor.read, (args, kwargs))
        return func(*args, **kwargs)


READ_ONLY = (QuantTensor, FileTensor)  # the weights that can be neither written nor trained


def _refuse_write(weight: FileTensor, writer: object) -> NoReturn:
    raise RuntimeError(f"{weight._source.target.name} is on disk, so {writer} cannot write to it; {_REMEDY}")


def _view(func: Any, weight: FileTensor, *args: Any, **kwargs: Any) -> Any:
    """Views read nothing, so what autograd saves for the backward pass takes no memory."""
    source = weight._source
    with torch.inference_mode(False):
        whole = torch.empty(source.target.tensor.shape, dtype=weight.dtype, device="meta")
        shadows = func(whole.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *args, **kwargs)

    def like(shadow: torch.Tensor) -> FileTensor:
        if shadow.dtype != weight.dtype or shadow.is_neg():
            raise RuntimeError(f"the bits of a weight on disk cannot be read in another way; {_REMEDY}")
        return FileTensor(source, shadow.shape, shadow.stride(), int(shadow.storage_offset()))

    with torch.inference_mode(weight.is_inference()):  # torch requires a view to be of its base's kind
        return tree_map_only(torch.Tensor, like, shadows)


def _to(weight: FileTensor, *, dtype: Any = None, device: Any = None, **options: Any) -> FileTensor | None:
    """A cast or a move only says what the weight is to be read as."""
    whole = weight._source.target
    dtype = dtype or whole.dtype
    device = torch.empty(0, device=device or whole.device).device  # with its index
    keeps_strides = options.get("memory_format") in (None, torch.preserve_format)
    if not (dtype.is_floating_point and whole.dtype.is_floating_point and keeps_strides) or device.type == "meta":
        return None
    source = weight._source._replace(target=whole._replace(dtype=dtype, device=device))
    return FileTensor(source, weight.shape, weight.stride(), int(weight.storage_offset()))


def _read_entries(weight: Any, indices: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Read the entries at `indices`, and say where each is in the result. None if the view's are not the file's."""
    if not isinstance(weight, FileTensor) or not isinstance(indices, torch.Tensor):
        return None
    source = weight._source
    entries = source.target.tensor.shape[0]
    shares_first_dim = weight.shape[:1] == (entries,) and weight.stride(0) == source.entry_values
    if not shares_first_dim or weight.storage_offset() or indices.dtype not in (torch.int32, torch.int64):
        return None

    wanted = indices.cpu().long()
    if ((wanted < 0) | (wanted >= entries)).any():
        raise IndexError(f"an index is out of range for the {entries} rows of {source.target.name}")
    runs, ranks = (wanted // source.unit).unique(return_inverse=True)
    values = source.read(runs.tolist() or [0])
    positions = ranks * source.unit + wanted % source.unit
    return values.as_strided((len(values), *weight.shape[1:]), weight.stride()), positions.to(weight.device)


def _embedding(weight: Any, indices: Any, *_: Any) -> torch.Tensor | None:
    """Look rows up. torch's other arguments affect only the gradient."""
    found = _read_entries(weight, indices)
    if found is None:
        return None
    rows, positions = found
    return F.embedding(positions, rows)


def _index(weight: Any, indices_by_dim: list[Any]) -> torch.Tensor | None:
    indices, *other_dims = indices_by_dim
    if indices is None or other_dims or indices.dtype not in (torch.int32, torch.int64):
        return None
    found = _read_entries(weight, torch.where(indices < 0, indices + len(weight), indices))
    if found is None:
        return None
    entries, positions = found
    return entries[positions]


def _index_select(weight: Any, dim: int, indices: Any) -> torch.Tensor | None:
    return _index(weight, [indices.reshape(-1)]) if dim == 0 else None


def _grouped_mm(x: Any, experts: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor | None:
    """x [tokens, K], sorted by expert; experts [E, K, N]; offs [E], where each expert's tokens end."""
    if not isinstance(experts, FileTensor) or experts._source.unit != 1 or offs is None or bias is not None:
        return None
    if x.dim() != 2 or experts.dim() != 3 or offs.shape != experts.shape[:1]:
        return None
    ends = offs.cpu()
    used = ends.diff(prepend=ends.new_zeros(1)).nonzero().flatten()
    found = _read_entries(experts, used) if len(used) else None
    if found is None:
        return None
    used_experts, _ = found
    return F.grouped_mm(x, used_experts, offs=ends[used].to(offs.device), out_dtype=out_dtype)


# Each may return None, which leaves the operation to read all that the view covers.
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _to,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten._grouped_mm.default: _grouped_mm,
}
