"""The copies that have not landed yet, and when they must."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.modules.through import copies, views
from gpuload.modules.through.copies import Content, Copy
from gpuload.modules.through.reading import SMALL_BYTES, Reader
from gpuload.modules.through.views import View
from gpuload.transfer.call import Call

_FEW_COPIES = 8  # more are worth a load of their own


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its storage is all the memory that an operation on it can reach."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not wraps_others and torch._C._has_storage(tensor) and not tensor.is_nested


class Pending:
    """Use it only inside `unobserved`, since it calls torch itself."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        # While this is a list, it gets each copy, and each storage that is used in any other way, with None.
        self.journal: list[tuple[UntypedStorage, Copy | None]] | None = None
        # Copies into a tensor that the loader has dropped go with it, and are never read.
        self._copies: WeakKeyDictionary[UntypedStorage, list[Copy]] = WeakKeyDictionary()
        self._exposed: WeakSet[UntypedStorage] = WeakSet()
        self.lock = threading.RLock()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Surround our own use of torch, which neither the guard nor any mode of the loader's is to see."""
        modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
        with self.lock, torch._C.DisableTorchFunction(), modes:
            yield

    def defer(self, destination: Tensor, content: Content, source: View) -> bool:
        """Take on `destination.copy_(source)`, unless only torch can say what that does."""
        if not _is_writable(destination):
            return False
        move = copies.move_for(source, destination.shape, destination.stride(), destination.dtype)
        if move is None:
            return False
        storage = destination.untyped_storage()
        start = int(destination.storage_offset()) * destination.itemsize
        if move.span and start + move.span > storage.nbytes():  # it has been freed
            return False
        torch.autograd.graph.increment_version(destination)
        if move.span:
            self.add(storage, [Copy(start, move, content)])
        return True

    def add(self, storage: UntypedStorage, added: list[Copy]) -> None:
        self._copies.setdefault(storage, []).extend(added)
        if self.journal is not None:
            self.journal += [(storage, copy) for copy in added]
        # torch fixes the size of memory that it shares with NumPy, a mapped file or another library.
        if storage in self._exposed or not storage.resizable():
            self._complete(storage, len(self._copies[storage]))

    def forward(self, destination: Tensor, source: Tensor) -> bool:
        """Take on a copy of all of a storage that has pending copies, by repeating those in the destination."""
        if not _is_writable(destination) or not _is_writable(source) or source.requires_grad:
            return False
        storage = source.untyped_storage()
        view = views.view_of(source)
        is_whole = source.is_contiguous() and source.nbytes == storage.nbytes()
        if storage not in self._copies or not is_whole or views.view_of(destination) != view:
            return False
        if destination.untyped_storage() is storage:  # a copy onto itself
            return True
        self.before_using([destination])
        destination.copy_(source)  # for the bytes that no pending copy writes
        self.add(destination.untyped_storage(), self._copies[storage])
        return True

    def before_using(self, tensors: Iterable[Tensor]) -> None:
        """Complete the copies that write to any of these."""
        for tensor in tensors:
            if not is_ordinary(tensor):
                self.complete_early()
                continue
            storage = tensor.untyped_storage()
            if self.journal is not None:
                self.journal.append((storage, None))
            own = self._copies.get(storage)
            if not own:
                continue
            view = views.view_of(tensor)
            start = view.offset * tensor.itemsize
            stop = start + view.span * tensor.itemsize
            view = view._replace(offset=0)
            for count in range(len(own), 0, -1):
                copy = own[count - 1]
                if copy.start < stop and start < copy.start + copy.move.span and copies.writes_to(copy, start, view):
                    self._complete(storage, count)  # with all those before it, which keeps their order
                    break

    def before_exposing(self, tensors: Iterable[Tensor]) -> None:
        """Their storages may from now on be used behind torch's back."""
        for tensor in filter(is_ordinary, tensors):
            storage = tensor.untyped_storage()
            self._exposed.add(storage)
            if storage in self._copies:
                self._complete(storage, len(self._copies[storage]))

    def complete_all(self, call: Call) -> None:
        """With a group, every rank must do this with the same call."""
        copies.load_copies(dict(self._copies), call)
        self._copies.clear()

    def complete_early(self) -> None:
        """All of them, while the loader is still running."""
        if sum(map(len, self._copies.values())) > _FEW_COPIES:
            self.complete_all(Call())
        for storage, own in list(self._copies.items()):
            self._complete(storage, len(own))

    def discard(self) -> None:
        self._copies.clear()

    def _complete(self, storage: UntypedStorage, count: int) -> None:
        """A storage's first copies."""
        own = self._copies[storage]
        first = own[:count]
        if count <= _FEW_COPIES and all(map(self._is_worth_reading_whole, first)):
            # A loader that reads one parameter back tends to read them all, and the reader then streams ahead.
            _synchronize(storage.device)
            for copy in first:
                assert copy.content.position is not None
                values = self.reader.peek(copy.content.position)
                copies.finish(values, copy.move.source, copy.content.casts, copy.destination.on(storage))
            _synchronize(storage.device)
        else:
            copies.load_copies({storage: first}, Call())
        del own[:count]
        if not own:
            del self._copies[storage]

    def _is_worth_reading_whole(self, copy: Copy) -> bool:
        position = copy.content.position
        if position is None:
            return False
        nbytes = self.reader.nbytes(position)
        takes_it_all = math.prod(copy.move.source.shape) == math.prod(copy.content.tensor.shape)
        return nbytes <= SMALL_BYTES or (takes_it_all and nbytes <= copies.SLAB_BYTES)


def _is_writable(tensor: Tensor) -> bool:
    """Whether a copy into it does nothing but set its bytes."""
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
