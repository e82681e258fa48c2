"""The copies that a loader has asked for, as the targets of a load."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch

from gpuload import lazy
from gpuload.errors import CheckpointError
from gpuload.lazy import Lazy, Stored
from gpuload.modules.through import views
from gpuload.modules.through.views import Selection, View
from gpuload.quant.geometry import footprint, has_distinct_elements
from gpuload.transfer.call import Call
from gpuload.transfer.plan.schedule import READ_AHEAD
from gpuload.transfer.plan.targets import Target, make_target
from gpuload.transfer.run.load import Load

SLAB_BYTES = 64 << 20  # a copy that torch has to finish is read in parts of about this size


class Content(NamedTuple):
    """What the memory behind a stand-in holds."""

    name: str  # in the checkpoint
    tensor: Lazy
    dtype: torch.dtype  # that it is read as
    casts: tuple[torch.dtype, ...] = ()  # that the loader has made since
    position: int | None = None  # among the tensors that the loader is given, unless it is the loader's copy of one

    def with_stored(self, stored: tuple[Stored, ...]) -> "Content":
        """The same part of other stored tensors."""
        pieces = tuple([piece._replace(stored=stored) for piece in self.tensor.pieces])
        name = stored[0].name if stored else ""
        return self._replace(name=name, tensor=replace(self.tensor, pieces=pieces), position=None)


@dataclass(frozen=True, eq=False)
class CopyLayout:
    """The two views of a copy. Like copies, such as those of a layer's experts, share one object."""

    source: View  # with as many dimensions as the destination
    destination: View  # from offset 0
    span: int  # the destination's, in bytes
    verbatim_from: int | None  # if stored bytes land unchanged: where the source's memory begins in its stored tensor


class PendingCopy(NamedTuple):
    """One `copy_` into a storage that has not happened yet.

    For `qkv[64:96].copy_(k)` with bfloat16 rows of 128, `start` is 16384, both views are [32, 128], and `content` is k.
    """

    start: int  # the byte of the storage at which the destination begins
    layout: CopyLayout
    content: Content
    repeated_for: Stored | None = None  # read in place of the content's own stored tensor, which it is like

    @property
    def content_to_read(self) -> Content:
        return self.content.with_stored((self.repeated_for,)) if self.repeated_for else self.content

    @property
    def destination(self) -> View:
        view = self.layout.destination
        return view._replace(offset=self.start // view.dtype.itemsize)


Copies = Mapping[torch.UntypedStorage, Sequence[PendingCopy]]  # each storage's, in the loader's order


def layout_for(content: Content, source: View, destination: torch.Tensor) -> CopyLayout | None:
    """The layout of a copy. None if torch would refuse it, or its result would depend on the order of its writes."""
    is_verbatim = not content.casts and views.is_verbatim(content.tensor)
    verbatim_from = content.tensor.pieces[0].offset if is_verbatim else None
    return _layout_for(source, destination.shape, destination.stride(), destination.dtype, verbatim_from)


@functools.lru_cache(maxsize=1 << 14)
def _layout_for(
    source: View, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, verbatim_from: int | None
) -> CopyLayout | None:
    added = len(shape) - len(source.shape)
    if added < 0:
        return None
    source = source._replace(shape=(1,) * added + source.shape, strides=(1,) * added + source.strides)
    if any(own not in (1, size) for own, size in zip(source.shape, shape, strict=True)):
        return None

    if not has_distinct_elements(shape, strides):
        return None
    destination = View(tuple(shape), strides, 0, dtype)
    if not _keeps_its_bits(source, destination):
        verbatim_from = None
    return CopyLayout(source, destination, destination.span * dtype.itemsize, verbatim_from)


def _keeps_its_bits(source: View, destination: View) -> bool:
    return source.dtype == destination.dtype and source.shape == destination.shape


# Order


def writes_to(copy: PendingCopy, start: int, view: View) -> bool:
    """Whether the copy writes a byte of a view that has offset 0, and is laid at byte `start`."""
    return _share_a_byte(copy.layout.destination, view, start - copy.start)


@functools.lru_cache(maxsize=1 << 14)
def _share_a_byte(first: View, second: View, distance: int) -> bool:
    address = 1 << 48
    earlier = footprint(address, first.shape, first.strides, first.dtype.itemsize)
    later = footprint(address + distance, second.shape, second.strides, second.dtype.itemsize)
    return bool(np.shares_memory(earlier, later))


def _sort_into_waves(copies: Sequence[PendingCopy]) -> list[Sequence[PendingCopy]]:
    """Sort a storage's copies so that each is in a later wave than any earlier copy that shares a byte with it."""
    by_start = sorted(copies, key=itemgetter(0))
    if all(first.start + first.layout.span <= second.start for first, second in itertools.pairwise(by_start)):
        return [copies]

    latest: dict[tuple[int, View], PendingCopy] = {}  # of the copies to one place, only the last counts
    for copy in copies:
        place = (copy.start, copy.layout.destination)
        latest.pop(place, None)
        latest[place] = copy
    copies = list(latest.values())

    earlier: dict[int, list[int]] = defaultdict(list)
    reaching: list[int] = []  # those whose spans reach this copy's start
    for number, copy in sorted(enumerate(copies), key=lambda numbered: numbered[1].start):
        reaching = [other for other in reaching if copies[other].start + copies[other].layout.span > copy.start]
        for other in reaching:
            if writes_to(copies[other], copy.start, copy.layout.destination):
                earlier[max(number, other)].append(min(number, other))
        reaching.append(number)

    wave_of: list[int] = []
    waves: dict[int, list[PendingCopy]] = defaultdict(list)
    for number, copy in enumerate(copies):
        wave_of.append(max([wave_of[other] + 1 for other in earlier[number]], default=0))
        waves[wave_of[number]].append(copy)
    return list(waves.values())


# Targets


class _Finish(NamedTuple):
    """What torch does with a target that cannot be read into place: a cast, a broadcast, or a cut within blocks."""

    source: View
    casts: tuple[torch.dtype, ...]
    destination: torch.Tensor


def finish(values: torch.Tensor, source: View, casts: Sequence[torch.dtype], destination: torch.Tensor) -> None:
    """Do a copy by torch, from values as they were read."""
    for dtype in casts:
        values = values.to(dtype)
    destination.copy_(source.on(values.untyped_storage()))


class _Wave:
    """Targets that share no byte, and so may land in any order."""

    def __init__(self) -> None:
        self.targets: dict[str, Target] = {}
        self.finishes: dict[str, _Finish] = {}

    def add(self, storage: torch.UntypedStorage, copies: Sequence[PendingCopy]) -> None:
        alike: dict[CopyLayout, list[PendingCopy]] = defaultdict(list)
        for copy in copies:
            if copy.layout.verbatim_from is None:
                self._add_one(storage, copy)
            else:
                alike[copy.layout].append(copy)
        for members in alike.values():
            for run in _find_even_runs(sorted(members, key=itemgetter(0))):
                self._add_run(storage, run)

    def _add_run(self, storage: torch.UntypedStorage, run: Sequence[PendingCopy]) -> None:
        """Like copies at even distances, such as a layer's experts, are one target with one piece."""
        first = run[0]
        taken = views.cut(first.content_to_read.tensor, first.layout.source)
        tensor = taken.tensor
        into = _match_destination(taken, first.destination)
        assert into
        if len(run) > 1:
            stored = tuple([copy.repeated_for or copy.content.tensor.pieces[0].stored[0] for copy in run])
            tensor = lazy.stack_alike(tensor, {stored[0].name: stored})
            distance = (run[1].start - first.start) // into.dtype.itemsize
            into = into._replace(shape=tensor.shape, strides=(distance, *into.strides))
        self._add_target(tensor, storage.device, into.dtype, into.on(storage))

    def _add_one(self, storage: torch.UntypedStorage, copy: PendingCopy) -> None:
        content = copy.content_to_read
        if _keeps_its_bits(copy.layout.source, copy.layout.destination) and not content.casts:
            taken = views.cut(content.tensor, copy.layout.source)
            into = _match_destination(taken, copy.destination)
            if into and _has_whole_rows(taken.tensor):
                self._add_target(taken.tensor, storage.device, into.dtype, into.on(storage))
                return

        source = copy.layout.source
        as_read = source._replace(dtype=content.dtype) if content.casts else source
        for taken, destination in _cut_slabs(content.tensor, as_read, copy.destination):
            name = self._add_target(taken.tensor, storage.device, as_read.dtype, None)
            self.finishes[name] = _Finish(
                taken.view._replace(dtype=source.dtype), content.casts, destination.on(storage)
            )

    def _add_target(self, tensor: Lazy, device: torch.device, dtype: torch.dtype, into: torch.Tensor | None) -> str:
        name = tensor.pieces[0].name
        if name in self.targets:
            name = f"{name} (part {len(self.targets)})"
        self.targets[name] = make_target(name, tensor, device, dtype, into=into)
        return name

    def load(self, call: Call) -> None:
        targets = list(self.targets.values())
        for device in {wanted.device for wanted in targets if wanted.device.type == "cuda"}:
            torch.cuda.synchronize(device)  # the loader may have queued work on any stream
        temporary_bytes = sum([sum(self.targets[name].allocations) for name in self.finishes])
        streaming = any(call.ranks.gather(temporary_bytes > READ_AHEAD, call.ranks.check))
        with Load(targets, call, streaming=streaming) as load:
            for name, values in load:
                if name in self.finishes:
                    finish(values, *self.finishes[name])
        for device in {step.destination.device for step in self.finishes.values() if step.destination.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def _has_whole_rows(tensor: Lazy) -> bool:
    try:
        lazy.require_whole_rows(tensor)
    except CheckpointError:
        return False
    return True


def _match_destination(taken: Selection, destination: View) -> View | None:
    """The destination with the dimensions of the tensor that is read, if that is no more than the destination takes."""
    dims = taken.dims()
    if dims is None:
        return None
    strides = tuple([1 if dim is None else destination.strides[dim] for dim in dims])
    return destination._replace(shape=taken.tensor.shape, strides=strides)


def _find_even_runs(copies: Sequence[PendingCopy]) -> Iterator[Sequence[PendingCopy]]:
    first = 0
    while first < len(copies):
        stop = min(first + 2, len(copies))
        distance = copies[stop - 1].start - copies[first].start
        while stop < len(copies) and copies[stop].start - copies[stop - 1].start == distance:
            stop += 1
        yield copies[first:stop]
        first = stop


def _cut_slabs(tensor: Lazy, source: View, destination: View) -> Iterator[tuple[Selection, View]]:
    """Halve a copy until each half is small, or halving no longer makes it smaller."""
    taken = views.cut(tensor, source)
    elements = math.prod(taken.tensor.shape)
    if elements * source.dtype.itemsize > SLAB_BYTES:
        for dim in source.dims_by_stride()[:1]:
            size = source.shape[dim]
            middle = 1 << ((size - 1).bit_length() - 1)  # a power of two falls between blocks
            if math.prod(views.cut(tensor, source.narrow(dim, 0, middle)).tensor.shape) < elements:
                for half in (0, middle), (middle, size):
                    yield from _cut_slabs(tensor, source.narrow(dim, *half), destination.narrow(dim, *half))
                return
    yield taken, destination


def load_copies(copies: Copies, call: Call) -> None:
    """Land the copies. The call has exactly one load, of all but the copies that write over others."""
    waves: dict[int, _Wave] = defaultdict(_Wave)
    for storage, own in copies.items():
        for number, some in enumerate(_sort_into_waves(own)):
            waves[number].add(storage, some)
    waves[0].load(call)
    for number in range(1, len(waves)):
        waves[number].load(Call())
