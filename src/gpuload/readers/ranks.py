"""What `torch.distributed.checkpoint` saves from several ranks: each file holds boxes of tensors, and says where."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import add
from typing import NamedTuple

from gpuload import lazy
from gpuload.errors import CheckpointError, fault
from gpuload.lazy import LazyTensor, Stored
from gpuload.readers.header import REDOWNLOAD, Header
from gpuload.readers.sidecars import parse_json

_KEY = "DCP_SHARDING_INFO"


class Box(NamedTuple):
    corner: tuple[int, ...]
    stored: Stored

    @property
    def far_corner(self) -> tuple[int, ...]:
        return tuple(map(add, self.corner, self.stored.shape))


class Assembled(NamedTuple):
    whole: dict[str, Stored]  # the tensors that one file holds
    sliced: dict[str, LazyTensor]


def is_of_a_rank(header: Header) -> bool:
    return _KEY in header.metadata


def boxes_of(headers: Sequence[Header]) -> dict[str, list[Box]]:
    """A tensor of which its file says nothing is whole."""
    boxes = defaultdict(list)
    for header in headers:
        text = header.metadata.get(_KEY, "{}")
        entries = parse_json(header.blob, text.encode(errors="replace"), f"its {_KEY}")
        for name, stored in header.tensors.items():
            corner = _corner(stored, entries[name]) if name in entries else (0,) * len(stored.shape)
            boxes[name].append(Box(corner, stored))
    return boxes


def _corner(stored: Stored, entry: object) -> tuple[int, ...]:
    offsets = entry.get("saved_offsets") if isinstance(entry, dict) else None
    if isinstance(offsets, list) and all(type(n) is int and n >= 0 for n in offsets):
        if not any(offsets):  # a script that reshapes a whole tensor may copy the metadata
            return (0,) * len(stored.shape)
        if len(offsets) == len(stored.shape):
            return tuple(offsets)
    raise fault(stored.blob, f"{_KEY} does not say where it belongs; {REDOWNLOAD}", stored.name)


def assembled(boxes: dict[str, list[Box]], complete: bool) -> Assembled:
    """If the files are not meant to be `complete`, each tensor begins where its first box does."""
    result = Assembled({}, {})
    for name, all_boxes in boxes.items():
        filled = [box for box in all_boxes if math.prod(box.stored.shape)]  # a rank's share may be empty
        if not filled:
            result.whole[name] = all_boxes[0].stored
            continue
        first = min(filled, key=lambda box: box.corner)
        if complete and any(first.corner):
            raise _misfit(first, "part of it is missing")
        for box in filled:
            if box.stored.format != first.stored.format or len(box.corner) != len(first.corner):
                raise _misfit(box, f"its dtype or shape does not go with that in {first.stored.blob}")
        if len(filled) == 1:
            result.whole[name] = first.stored
        else:
            result.sliced[name] = _joined(filled, first.corner)
    return result


def _misfit(box: Box, cause: str) -> CheckpointError:
    remedy = "put the files of every rank, from one save, in one folder"
    return fault(box.stored.blob, f"several ranks saved this tensor, and {cause}; {remedy}", box.stored.name)


def _joined(boxes: list[Box], start: tuple[int, ...]) -> LazyTensor:
    first = boxes[0]
    if first.stored.format.kind != "dense" or first.stored.format.name == "F4":  # whose offsets count halves of bytes
        raise fault(first.stored.blob, f"slices of {first.stored.format} cannot be joined", first.stored.name)
    stop = tuple(map(max, zip(*(box.far_corner for box in boxes), strict=True)))
    _require_tiling(boxes, start, stop, 0)

    pieces = []
    for box in boxes:
        (piece,) = lazy.whole(box.stored).pieces
        pieces.append(piece.moved(piece.axes, [at - origin for at, origin in zip(box.corner, start, strict=True)]))
    shape = tuple(end - origin for origin, end in zip(start, stop, strict=True))
    return replace(lazy.whole(first.stored), shape=shape, pieces=tuple(pieces))


def _require_tiling(boxes: list[Box], start: tuple[int, ...], stop: tuple[int, ...], dim: int) -> None:
    """The boxes must form slabs that follow one another along `dim`, and each slab likewise along the next."""
    if dim == len(start):
        if len(boxes) > 1:
            raise _misfit(boxes[1], f"its slice overlaps that in {boxes[0].stored.blob}")
        return

    def span(box: Box) -> tuple[int, int]:
        return box.corner[dim], box.corner[dim] + box.stored.shape[dim]

    reached = start[dim]
    for (begin, end), members in groupby(sorted(boxes, key=span), span):
        slab = list(members)
        if begin != reached:
            raise _misfit(slab[0], "part of it is missing" if begin > reached else "its slices overlap")
        _require_tiling(slab, start, stop, dim + 1)
        reached = end
    if reached < stop[dim]:
        raise _misfit(boxes[0], "part of it is missing")
