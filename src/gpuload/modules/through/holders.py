"""Memory that native code holds, such as an array exported by DLPack. Reference counts give it away."""

import gc
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gpuload.modules.through.pending import is_ordinary


def held_outside_python(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose storage has a reference that no Python tensor explains. Call it with torch functions off."""
    own = _with_memory(tensors)
    if not _with_unexplained_references(own, own):
        return []
    # Mostly the other holders are Python's too, such as a state dict. Finding them costs a search of the heap.
    classes = {Tensor, *map(type, own)}
    others = _with_memory([value for value in gc.get_referrers(*classes) if type(value) in classes])
    return _with_unexplained_references(own, own + others)


def _with_memory(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor) and is_ordinary(tensor)]


def _with_unexplained_references(tensors: list[Tensor], known: list[Tensor]) -> list[Tensor]:
    """Each count leaves out the reference that the Python object itself is."""
    bases = [tensor._base for tensor in known if tensor._base is not None]
    distinct = {id(tensor): tensor for tensor in known + bases}
    found: Counter[int] = Counter()  # by storage: the references to it, and to its tensors
    explained: Counter[int] = Counter()
    for tensor in distinct.values():
        storage = tensor.untyped_storage()._cdata
        if storage not in found:
            found[storage] = torch._C._storage_Use_Count(storage) - 1
        found[storage] += tensor._use_count() - 1  # type: ignore[attr-defined]
        explained[storage] += 1 if tensor._base is None else 2  # a view holds its base too
    unexplained = found - explained
    return [tensor for tensor in tensors if tensor.untyped_storage()._cdata in unexplained]
