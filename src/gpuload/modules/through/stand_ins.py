"""Tensors that have not been read, and the way from each to its real values."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gpuload.modules.through import torch_calls
from gpuload.modules.through.copies import Content
from gpuload.modules.through.read_ahead import ValueReader
from gpuload.modules.through.views import View

if TYPE_CHECKING:
    from gpuload.modules.through.trace import Trace

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class LazyStorage:
    """What a stand-in and its views share. Once it has values they all alias those, as views of a real tensor do."""

    __slots__ = ("__weakref__", "clones", "content", "device", "original", "values")

    def __init__(self, content: Content, device: torch.device) -> None:
        self.content = content
        self.device = device
        self.values: torch.UntypedStorage | None = None
        self.clones: list[weakref.ref[LazyStorage]] = []  # made by `clone`, `contiguous`, `to` or `reshape`
        self.original: tuple[LazyStorage, View, View] | None = None  # for a clone: what it copies, and its own layout

    def fill(self, reader: ValueReader) -> torch.UntypedStorage:
        if self.values is None and self.original:
            self.original[0].fill(reader)
        elif self.values is None:
            assert self.content.position is not None
            self._receive(reader.take(self.content.position))
        assert self.values is not None
        return self.values

    def _receive(self, values: Tensor) -> None:
        """Take real values. Clones get theirs at once, before the loader can change these."""
        self.values = values.untyped_storage()
        self.original = None
        for reference in self.clones:
            clone = reference()
            if clone and clone.original:
                _, source, layout = clone.original
                made = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=clone.device)
                made.view(source.shape).copy_(source.on(self.values))
                clone._receive(made)


class StandIn(Tensor):
    """A tensor that has not been read. It has a real one's shape, strides, dtype and device."""

    _trace: Trace
    _memory: LazyStorage
    _view: View
    _real: Tensor | None = None  # from when its values are needed, every call goes to this

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        """This runs only where the guard is not watching, such as on another thread, so it leaves nothing pending."""
        if func in torch_calls.METADATA and args:
            return get_metadata(func, args, kwargs or {})
        trace = _trace_of(args, kwargs)
        if threading.current_thread() is not trace.thread:
            trace.add_worker(threading.current_thread())
        return trace.run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _trace_of(args, kwargs).run(func, args, kwargs or {})


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def _trace_of(args: Arguments, kwargs: Keywords | None) -> Trace:
    return next(tensor._trace for tensor in tensors_in((args, kwargs)) if isinstance(tensor, StandIn))


def with_real_tensors(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value._trace.real(value)
    if isinstance(value, list):
        return [with_real_tensors(item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple([with_real_tensors(item) for item in value])
    if isinstance(value, dict):
        return {key: with_real_tensors(item) for key, item in value.items()}
    return value


def get_metadata(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    if not isinstance(tensor, StandIn):
        return func(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        return func(tensor if tensor._real is None else tensor._real, *args[1:], **kwargs)
