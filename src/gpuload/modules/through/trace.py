"""What each torch call does while a loader runs: take a view, defer a copy, or get real values."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpuload.modules.through import seals, torch_calls, views
from gpuload.modules.through.copies import SLAB_BYTES, Content
from gpuload.modules.through.pending import Pending, is_writable
from gpuload.modules.through.read_ahead import ValueReader
from gpuload.modules.through.stand_ins import (
    Arguments,
    Function,
    Keywords,
    LazyStorage,
    StandIn,
    get_metadata,
    tensors_in,
    with_real_tensors,
)
from gpuload.modules.through.views import View
from gpuload.runtime.devices import FORMATS

_CASTS = (torch.float32, torch.float16, torch.bfloat16)  # between these, every device rounds alike
_PLAIN = frozenset({int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, np.int64})
_UNHANDLED = object()  # from a handler: make the call for real


def _is_plain(value: Any) -> bool:
    """Whether an argument's `repr` describes it in full."""
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return all(map(_is_plain, value))
    if kind is slice:
        return type(value.start) in _PLAIN and type(value.stop) in _PLAIN and type(value.step) in _PLAIN
    return kind in _PLAIN


def _is_basic_index(index: Any) -> bool:
    """Whether indexing with this gives a view."""
    items = index if type(index) is tuple else (index,)
    return all(type(item) not in (list, tuple, bool, torch.Size) and _is_plain(item) for item in items)


def _is_unread(value: Any) -> bool:
    return type(value) is StandIn and value._memory.values is None


class Trace(TorchFunctionMode):
    """Makes the stand-ins of one load. As a mode, it is the guard on the loader's thread."""

    def __init__(self, reader: ValueReader) -> None:
        super().__init__()
        self.reader = reader
        self.pending = Pending(reader)
        self.thread = threading.current_thread()
        self._alive: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()
        self._results: dict[tuple[Function, View, str], Any] = {}  # like tensors take the same views

    def give(self, position: int) -> Tensor:
        """The loader's next tensor. Real values are always right, and cost less than a stand-in that gets them."""
        with self.pending.suspend_guard():
            values = self.reader.take_if_expected(position)
        return self.stand_in(position) if values is None else values

    def stand_in(self, position: int) -> StandIn:
        reader = self.reader
        reader.given = position + 1
        content = Content(reader.names[position], reader.lazy(position), reader.dtype(position), (), position)
        view = views.contiguous(content.tensor.shape, content.dtype)
        return self._make(LazyStorage(content, reader.device), view)

    def _make(self, memory: LazyStorage, view: View) -> StandIn:
        with torch._C.DisableTorchFunction():
            made: StandIn = Tensor._make_wrapper_subclass(
                StandIn, view.shape, view.strides, view.offset, dtype=view.dtype, device=memory.device
            )
        seals.seal_stand_in(made, memory.content.name)
        made._trace = self
        made._memory = memory
        made._view = view
        self._alive[id(made)] = made
        return made

    # Calls that need no values

    def __torch_function__(self, func: Function, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in torch_calls.METADATA and args:
            return get_metadata(func, args, kwargs)
        handle = _HANDLERS.get(func)
        if handle and args:
            result = handle(self, func, args, kwargs)
            if result is not _UNHANDLED:
                return result
        return self.run(func, args, kwargs)

    def _take_view(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor, *rest = args
        is_plain = _is_basic_index(rest[0]) if func is Tensor.__getitem__ else _is_plain([*rest, *kwargs.values()])
        if not is_plain:
            return _UNHANDLED
        if type(tensor) is not StandIn:
            is_a_view = func in torch_calls.VIEWS or (
                func in torch_calls.MAY_COPY and not kwargs and tensor.is_contiguous()
            )
            return func(*args, **kwargs) if is_a_view else _UNHANDLED
        if not _is_unread(tensor):
            return _UNHANDLED

        key = (func, tensor._view, repr((rest, kwargs)))
        if key not in self._results:
            with self.pending.suspend_guard():
                self._results[key] = _on_meta(func, tensor._view, rest, kwargs)
        result, is_a_view = self._results[key]
        if not is_a_view:
            return self._clone(tensor, result, tensor._memory.device)
        if not isinstance(result, View):
            return tuple([self._make(tensor._memory, part) for part in result])
        if result.dtype != tensor._view.dtype and not _can_reinterpret(tensor._memory.content, result.dtype):
            return _UNHANDLED
        return self._make(tensor._memory, result)

    def _data(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        return self._take_view(Tensor.detach, args, kwargs) if type(args[0]) is StandIn else func(*args)

    def _new_data(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Pending copies belong to a storage, and so go with it to its new tensor."""
        return _UNHANDLED if any(isinstance(tensor, StandIn) for tensor in args) else func(*args)

    def _view_as(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        if len(args) != 2 or not isinstance(args[1], Tensor):
            return _UNHANDLED
        shape = get_metadata(Tensor.size, args[1:], {})
        return self._take_view(torch_calls.LIKE_ANOTHER[func], (args[0], shape), {})

    def _to(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor, *rest = args
        if not _is_unread(tensor) or kwargs.keys() - {"device", "dtype", "non_blocking", "copy"}:
            return _UNHANDLED
        if any(isinstance(value, Tensor) and not torch_calls.has_no_override(value) for value in rest):
            return _UNHANDLED
        view, device = tensor._view, tensor._memory.device
        with self.pending.suspend_guard():
            empty = torch.empty(0, dtype=view.dtype, device=device)
            probe = func(empty, *rest, **kwargs)
            if probe is empty:
                return tensor
            if probe.device.type not in ("cpu", "cuda"):
                return _UNHANDLED
            if probe.dtype != view.dtype and not (probe.dtype in _CASTS and view.dtype in _CASTS):
                return _UNHANDLED
            layout = views.view_of(view.on_meta().to(probe.dtype, copy=True))
        return self._clone(tensor, layout, probe.device)

    def _clone(self, tensor: StandIn, layout: View, device: torch.device) -> Any:
        """A stand-in with memory of its own."""
        memory, view = tensor._memory, tensor._view
        content = memory.content
        casts = content.casts if layout.dtype == view.dtype else (*content.casts, layout.dtype)
        as_read = view._replace(dtype=content.dtype) if content.casts else view
        is_all_of_it = view == views.contiguous(content.tensor.shape, view.dtype) and as_read.dtype == content.dtype
        if is_all_of_it and layout.strides == view.strides:
            cloned = content._replace(casts=casts)
        elif copied := views.copy_of(content.tensor, as_read, layout):
            cloned = Content(content.name, copied, as_read.dtype, casts)
        else:
            return _UNHANDLED
        clone = LazyStorage(cloned, device)
        clone.original = (memory, view, layout)
        with self.pending.lock:
            if memory.values is not None:  # another thread has just read it
                return _UNHANDLED
            memory.clones.append(weakref.ref(clone))
        return self._make(clone, layout)

    def _new_like(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor, *rest = args
        if not _is_unread(tensor) or any(True for _ in tensors_in((rest, kwargs))):
            return _UNHANDLED
        with self.pending.suspend_guard():
            twin = tensor._view.on_meta()
        device = tensor._memory.device if kwargs.get("device") is None else kwargs["device"]
        return func(twin, *rest, **kwargs | {"device": device})

    def _copy(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        if len(args) < 2 or not isinstance(args[1], Tensor):
            return _UNHANDLED
        return args[0] if self._takes_on(args[0], args[1]) else self._write(func, args, kwargs)

    def _set_item(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor, index, value = args
        if not torch_calls.has_no_override(tensor) or not _is_basic_index(index):
            return _UNHANDLED
        if _is_unread(value) and self._takes_on(tensor[index], value):
            return None
        with torch._C.DisableTorchFunction():
            is_sealed = self.pending.waits_for(tensor) and not torch._C._len_torch_dispatch_stack()
        return self._write(func, (tensor[index], ..., value), {}) if is_sealed else _UNHANDLED

    def _write(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Set the first argument's elements for real, without landing the copies beside them."""
        destination, *rest = args
        if (
            not torch_calls.has_no_override(destination)
            or torch.is_grad_enabled()
            or torch._C._len_torch_dispatch_stack()
        ):
            return _UNHANDLED
        with self.pending.suspend_guard():
            if kwargs or not self.pending.waits_for(destination) or not is_writable(destination):
                return _UNHANDLED
            rest = with_real_tensors(rest)
            sources = list(tensors_in(rest))
            if not all(torch_calls.has_no_override(source) and is_writable(source) for source in sources):
                return _UNHANDLED
            self.pending.before_using(sources)
            result = func(self.pending.writable_view(destination), *rest)
        return None if result is None else destination

    def _takes_on(self, destination: Tensor, source: Tensor) -> bool:
        """Try to defer `destination.copy_(source)`. False if the copy has to be made for real."""
        if isinstance(destination, StandIn):
            return False
        if _is_unread(source) and destination.is_meta:
            assert isinstance(source, StandIn)
            with self.pending.suspend_guard():
                twin = source._view.on_meta()
            destination.copy_(twin)
            return True
        # A dispatch mode of the loader's, or a subclass, may give a copy any meaning.
        if torch._C._len_torch_dispatch_stack() or not torch_calls.has_no_override(destination):
            return False
        with self.pending.lock, torch._C.DisableTorchFunction():
            if not isinstance(source, StandIn):
                return torch_calls.has_no_override(source) and self.pending.forward(destination, source)
            if source._trace is not self or not _is_unread(source):
                return False
            return self.pending.defer(destination, source._memory.content, source._view)

    # Calls that need values

    def add_worker(self, thread: threading.Thread) -> None:
        """No copy waits while this thread lives."""
        with self.pending.suspend_guard():
            self.pending.workers.add(thread)
            self.pending.complete_early()

    def real(self, tensor: StandIn) -> Tensor:
        with self.pending.suspend_guard():
            if tensor._real is None:
                with torch.inference_mode(tensor.is_inference()):
                    tensor._real = tensor._view.on(tensor._memory.fill(self.reader))
            return tensor._real

    def run(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Make a call for real, once all that it could read or write is in memory."""
        tensors = list(tensors_in((*args, *kwargs.values())))
        has_stand_ins = any(isinstance(tensor, StandIn) for tensor in tensors)
        if not has_stand_ins and func not in torch_calls.EXPOSING and self.pending.is_idle:
            return func(*args, **kwargs)
        with self.pending.suspend_guard():
            self.pending.before_using(with_real_tensors([tensor for tensor in tensors if not _is_unread(tensor)]))
            if func in torch_calls.EXPOSING:
                self.pending.expose(with_real_tensors(tensors))
            real_args, real_kwargs = with_real_tensors((args, kwargs)) if has_stand_ins else (args, kwargs)
        result = func(*real_args, **real_kwargs)
        is_in_place = args and result is real_args[0]
        return args[0] if is_in_place else result

    # The end

    def make_survivors_real(self) -> None:
        """Turn each stand-in that the loader has kept into an ordinary tensor, in place."""
        unread = [tensor._view for tensor in self._alive.values() if tensor._memory.values is None]
        if sum(view.span * view.dtype.itemsize for view in unread) > SLAB_BYTES:
            gc.collect()  # some may be garbage, and this costs less than reading them
        survivors = list(self._alive.values())
        self._alive.clear()
        with self.pending.suspend_guard():
            for tensor in survivors:
                _become(tensor, self.real(tensor))


def _become(tensor: StandIn, real: Tensor) -> None:
    replacement = real.detach().requires_grad_(real.requires_grad)
    for name in "_trace", "_memory", "_view", "_real":
        del vars(tensor)[name]
    torch._C._swap_tensor_impl(tensor, replacement)
    tensor.__class__ = Tensor  # type: ignore[assignment]


def _on_meta(func: Function, view: View, args: list[Any], kwargs: Keywords) -> tuple[View | list[View], bool]:
    """The layout of a call's result or results, and whether they are views."""
    twin = view.on_meta()
    result = func(twin, *args, **kwargs)
    if isinstance(result, Tensor):
        return views.view_of(result), result.untyped_storage() is twin.untyped_storage()
    return [views.view_of(part) for part in result], True


def _can_reinterpret(content: Content, dtype: torch.dtype) -> bool:
    return dtype in FORMATS and not content.casts and views.is_verbatim(content.tensor)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    torch._C.TensorBase.data.__set__(tensor, with_real_tensors(value))  # type: ignore[attr-defined]


DATA = property(torch._C.TensorBase.data.__get__, _set_data)  # type: ignore[attr-defined]

_HANDLERS: dict[Function, Callable[[Trace, Function, Arguments, Keywords], Any]] = {
    **dict.fromkeys(torch_calls.VIEWS | torch_calls.MAY_COPY | torch_calls.CLONES, Trace._take_view),
    **dict.fromkeys(torch_calls.LIKE_ANOTHER, Trace._view_as),
    **dict.fromkeys(torch_calls.CONVERSIONS, Trace._to),
    **dict.fromkeys(torch_calls.NEW_LIKE, Trace._new_like),
    **dict.fromkeys(torch_calls.FILLS, Trace._write),
    DATA.__get__: Trace._data,
    DATA.__set__: Trace._new_data,
    Tensor.copy_: Trace._copy,
    Tensor.__setitem__: Trace._set_item,
}
