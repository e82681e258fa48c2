"""Torch tensors that stand in for lazy ones, so that code which only rearranges tensors needs no values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gpuload import lazy
from gpuload.lazy import Lazy

aten = torch.ops.aten


class StandIn(torch.Tensor):
    """A lazy tensor that passes for a contiguous torch tensor. An operation that needs its values raises."""

    lazy: Lazy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: Lazy) -> "StandIn":
        stand_in = cls._make_wrapper_subclass(cls, tensor.shape, dtype=torch.float32, device=torch.device("meta"))
        stand_in.lazy = tensor
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in _LAZY_OPERATIONS:
            raise NotImplementedError(f"{func} needs the values")
        lazy_args = tree_map_only(StandIn, lambda stand_in: stand_in.lazy, args)
        result = _LAZY_OPERATIONS[func](*lazy_args)
        if isinstance(result, list):
            return [StandIn(part) for part in result]
        return StandIn(result)


# These take the arguments of torch's operations, in which a dimension may be negative.


def _cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return lazy.cat(tensors, dim % len(tensors[0].shape))


def _stack(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return lazy.stack(tensors, dim % (len(tensors[0].shape) + 1))


def _split(tensor: Lazy, sizes: Sequence[int], dim: int = 0) -> list[Lazy]:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"its shape {list(tensor.shape)} does not split into {list(sizes)}")
    return list(lazy.split(tensor, dim % len(tensor.shape), sizes))


def _split_evenly(tensor: Lazy, size: int, dim: int = 0) -> list[Lazy]:
    total = tensor.shape[dim]
    sizes = [min(size, total - start) for start in range(0, total, size)]
    return _split(tensor, sizes, dim)


def _slice(tensor: Lazy, dim: int = 0, start: int | None = None, stop: int | None = None) -> Lazy:
    kept = range(tensor.shape[dim])[start:stop]
    return lazy.narrow(tensor, dim % len(tensor.shape), kept.start, kept.stop)


def _transpose(tensor: Lazy, first: int, second: int) -> Lazy:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return lazy.permute(tensor, order)


def _view(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    viewed = torch.empty(tensor.shape, device="meta").view(shape)  # torch works out a size of -1
    return lazy.reshape(tensor, tuple(viewed.shape))


def _unchanged(tensor: Lazy) -> Lazy:
    return tensor


_LAZY_OPERATIONS: dict[Any, Callable[..., Lazy | list[Lazy]]] = {
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.split_with_sizes.default: _split,
    aten.split.Tensor: _split_evenly,
    aten.slice.Tensor: _slice,
    aten.transpose.int: _transpose,
    aten.view.default: _view,
    aten.alias.default: _unchanged,
    aten._to_copy.default: _unchanged,  # a cast; the module's dtype is applied as it loads
}
