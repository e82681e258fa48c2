"""The copies that have not landed yet, and when they must."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.modules.through import copies, seals, views
from gpuload.modules.through.copies import Content, PendingCopy
from gpuload.modules.through.read_ahead import SMALL_BYTES, ValueReader
from gpuload.modules.through.views import View
from gpuload.transfer.call import Call

_FEW_COPIES = 8  # more are worth a load of their own


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor's storage is all the memory that an operation on it can reach."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not wraps_others and torch._C._has_storage(tensor) and not tensor.is_nested


class _StorageCopies(NamedTuple):
    """One storage's pending copies."""

    copies: list[PendingCopy]
    memory: UntypedStorage  # the way in for our own writes, so that the seal holds until they have landed


class Pending:
    """A load's copies that have not landed. Call it only inside `suspend_guard`, since it calls torch itself."""

    def __init__(self, reader: ValueReader) -> None:
        self.reader = reader
        # While this is a list, it gets each copy, and each storage that is used in any other way, with None.
        self.journal: list[tuple[UntypedStorage, PendingCopy | None]] | None = None
        # Copies into a tensor that the loader has dropped go with it, and are never read.
        self._waiting: WeakKeyDictionary[UntypedStorage, _StorageCopies] = WeakKeyDictionary()
        self._exposed: WeakSet[UntypedStorage] = WeakSet()
        self.workers: set[threading.Thread] = set()  # the loader's own, which may use any tensor while they live
        self.lock = threading.RLock()

    @property
    def is_idle(self) -> bool:
        """Whether `before_using` has nothing to do, whatever the tensors."""
        return not self._waiting and self.journal is None

    @contextmanager
    def suspend_guard(self) -> Iterator[None]:
        """Surround our own use of torch, which neither the guard nor any mode of the loader's is to see."""
        modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
        with self.lock, torch._C.DisableTorchFunction(), modes:
            yield

    def defer(self, destination: Tensor, content: Content, source: View) -> bool:
        """Take on `destination.copy_(source)`, unless only torch can say what that does."""
        if not is_writable(destination):
            return False
        layout = copies.layout_for(content, source, destination)
        if layout is None:
            return False
        storage = destination.untyped_storage()
        start = int(destination.storage_offset()) * destination.itemsize
        if layout.span and start + layout.span > storage.nbytes():  # it has been freed
            return False
        torch.autograd.graph.increment_version(destination)
        if layout.span:
            self.add(storage, [PendingCopy(start, layout, content)])
        return True

    def add(self, storage: UntypedStorage, added: list[PendingCopy]) -> None:
        if self.journal is not None:
            self.journal += [(storage, copy) for copy in added]
        with self.lock:
            if waiting := self._waiting.get(storage):
                waiting.copies.extend(added)
            elif self._is_used_unseen(storage):
                self._complete_under(storage)
                self._land(_StorageCopies(added, storage))
            else:
                self._waiting[storage] = _StorageCopies(list(added), seals.alias_of(storage))
                seals.seal(storage, added[0].content_to_read.name)

    def _is_used_unseen(self, storage: UntypedStorage) -> bool:
        self.workers = set(filter(threading.Thread.is_alive, self.workers))
        # torch fixes the size of memory that it shares with NumPy, a mapped file or another library.
        is_shared = not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared())
        return is_shared or storage in self._exposed or bool(self.workers)

    def forward(self, destination: Tensor, source: Tensor) -> bool:
        """Take on a copy of all of a storage that has pending copies, by repeating those in the destination."""
        if not is_writable(destination) or not is_writable(source) or source.requires_grad:
            return False
        storage = source.untyped_storage()
        view = views.view_of(source)
        is_whole = source.is_contiguous() and source.nbytes == storage.nbytes()
        if storage not in self._waiting or not is_whole or views.view_of(destination) != view:
            return False
        if destination.untyped_storage() is storage:  # a copy onto itself
            return True
        waiting = self._waiting[storage]
        place = self.writable_view(destination)
        place.copy_(view.on(waiting.memory))  # for the bytes that no pending copy writes
        self.add(destination.untyped_storage(), waiting.copies)
        return True

    def writable_view(self, destination: Tensor) -> Tensor:
        """A view to write the destination through. Copies into the rest of its storage stay pending."""
        storage = destination.untyped_storage()
        view = views.view_of(destination)
        start = view.offset * destination.itemsize
        stop = start + view.span * destination.itemsize
        from_zero = view._replace(offset=0)
        waiting = self._waiting.get(storage)
        own = waiting.copies if waiting else []
        near = [copy for copy in own if copy.start < stop and start < copy.start + copy.layout.span]
        is_overwritten = any(copies.writes_to(copy, start, from_zero) for copy in near)
        if not waiting or is_overwritten or not _is_kept(storage, waiting):
            self.before_using([destination])
            return destination
        if self.journal is not None:
            self.journal.append((storage, None))
        torch.autograd.graph.increment_version(destination)
        return view.on(waiting.memory)

    def waits_for(self, tensor: Tensor) -> bool:
        """Whether a tensor's storage has pending copies."""
        return is_ordinary(tensor) and tensor.untyped_storage() in self._waiting

    def before_using(self, tensors: Iterable[Tensor]) -> None:
        """Land the copies into these tensors' storages."""
        for tensor in tensors:
            if not is_ordinary(tensor):
                self.complete_early()
                continue
            storage = tensor.untyped_storage()
            if self.journal is not None:
                self.journal.append((storage, None))
            self._complete_under(storage)

    def expose(self, tensors: Iterable[Tensor]) -> None:
        """Note that these tensors' storages may from now on be used behind torch's back."""
        self._exposed.update([tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor)])

    def complete_all(self, call: Call) -> None:
        """Land every copy by one load. With a group, every rank must do this in the same call."""
        waiting = dict(self._waiting)  # which keeps the storages alive
        copies.load_copies({own.memory: own.copies for storage, own in waiting.items() if _is_kept(storage, own)}, call)
        self.discard()

    def complete_early(self) -> None:
        """Land every copy while the loader is still running, without the group."""
        if sum([len(waiting.copies) for waiting in self._waiting.values()]) > _FEW_COPIES:
            self.complete_all(Call())
        for storage in list(self._waiting):
            self._complete(storage)

    def discard(self) -> None:
        with self.lock:
            for storage in self._waiting:
                seals.unseal(storage)
            self._waiting.clear()

    def _complete_under(self, storage: UntypedStorage) -> None:
        """Land the copies into a storage's memory, which may be another storage's too, as after `from_dlpack`."""
        if storage in self._waiting:
            self._complete(storage)
        elif self._waiting and not storage.resizable() and storage.device.type != "meta":
            start = storage.data_ptr()
            for owner, (_, memory) in list(self._waiting.items()):
                if -storage.nbytes() < start - memory.data_ptr() < memory.nbytes():
                    self._complete(owner)

    def _complete(self, storage: UntypedStorage) -> None:
        waiting = self._waiting[storage]
        if _is_kept(storage, waiting):
            self._land(waiting)
        seals.unseal(storage)
        del self._waiting[storage]

    def _land(self, waiting: _StorageCopies) -> None:
        own, memory = waiting
        if len(own) > _FEW_COPIES or not all(map(self._is_worth_reading_whole, own)):
            copies.load_copies({memory: own}, Call())
            return
        # A loader that reads one parameter back tends to read them all, and the reader then streams ahead.
        _synchronize(memory.device)
        for copy in own:
            assert copy.content.position is not None
            values = self.reader.peek(copy.content.position)
            copies.finish(values, copy.layout.source, copy.content.casts, copy.destination.on(memory))
        _synchronize(memory.device)

    def _is_worth_reading_whole(self, copy: PendingCopy) -> bool:
        position = copy.content.position
        if position is None:
            return False
        nbytes = self.reader.nbytes(position)
        takes_it_all = math.prod(copy.layout.source.shape) == math.prod(copy.content.tensor.shape)
        return nbytes <= SMALL_BYTES or (takes_it_all and nbytes <= copies.SLAB_BYTES)


def _is_kept(storage: UntypedStorage, waiting: _StorageCopies) -> bool:
    """A seal does not stop `resize_(0)` from freeing the memory."""
    return storage.nbytes() == waiting.memory.nbytes()


def is_writable(tensor: Tensor) -> bool:
    """Whether a copy into a tensor does nothing but set its bytes."""
    if not is_ordinary(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return tensor.is_cpu or tensor.is_cuda


def _synchronize(device: torch.device) -> None:
    """The loader may have asked for a copy on one stream, and use its result on another."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
