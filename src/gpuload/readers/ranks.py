"""What `torch.distributed.checkpoint` saves from several ranks: each file holds boxes of tensors, and says where."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby
from operator import add, sub
from typing import NamedTuple

from gpuload import lazy
from gpuload.errors import CheckpointError, file_error, warn
from gpuload.lazy import Lazy, Stored
from gpuload.readers.filenames import without_rank
from gpuload.readers.header import REDOWNLOAD, Header, is_shape
from gpuload.readers.sidecars import parse_json
from gpuload.storage.store import CannotListError

METADATA_KEY = "DCP_SHARDING_INFO"

Corner = tuple[int, ...]  # an index for each dimension


class Box(NamedTuple):
    """One rank's slice of a tensor."""

    corner: Corner  # where its first element lies in the whole tensor
    stored: Stored

    @property
    def far_corner(self) -> Corner:
        return tuple(map(add, self.corner, self.stored.shape))

    @property
    def is_at_origin(self) -> bool:
        return not any(self.corner)


Boxes = dict[str, list[Box]]  # by the tensor's name


class Assembled(NamedTuple):
    whole: dict[str, Stored]  # the tensors that one file holds
    sliced: dict[str, Lazy]  # those that were joined from several


def is_of_a_rank(header: Header) -> bool:
    return METADATA_KEY in header.metadata


def boxes_of(headers: Sequence[Header]) -> Boxes:
    """A tensor of which its file says nothing is taken to be whole."""
    boxes = defaultdict(list)
    for header in headers:
        text = header.metadata.get(METADATA_KEY, "{}")
        entries = parse_json(header.blob, text.encode(errors="replace"), f"its {METADATA_KEY}")
        for name, stored in header.tensors.items():
            entry = entries.get(name, {"saved_offsets": []})
            boxes[name].append(Box(_corner(stored, entry), stored))
    return boxes


def _corner(stored: Stored, entry: object) -> Corner:
    offsets = entry.get("saved_offsets") if isinstance(entry, dict) else None
    if is_shape(offsets):
        if not any(offsets):  # of any length, since a script that reshapes a whole tensor may copy the metadata
            return (0,) * len(stored.shape)
        if len(offsets) == len(stored.shape):
            return tuple(offsets)
    raise file_error(stored.blob, f"{METADATA_KEY} does not say where it belongs; {REDOWNLOAD}", stored.name)


def has_slices(boxes: Boxes) -> bool:
    """Whether there is anything to join. A single rank writes the same metadata for its whole tensors."""
    return not all(box.is_at_origin for box in chain.from_iterable(boxes.values()))


def warn_of_omitted_ranks(headers: Sequence[Header], boxes: Boxes) -> None:
    """For files that the user picked."""
    if any(map(_lacks_its_beginning, boxes.values())) or _omits_siblings(headers):
        cause = "several ranks saved this checkpoint, and without all their files its tensors are only slices"
        warn(f"{headers[0].blob}: {cause}; name the folder that holds them all")


def _lacks_its_beginning(tensor_boxes: list[Box]) -> bool:
    return not any(box.is_at_origin for box in tensor_boxes)


def _omits_siblings(headers: Sequence[Header]) -> bool:
    """Whether the folder holds another rank's counterpart of one of these files."""
    named = {header.blob.basename for header in headers}
    unprefixed = {without_rank(name) for name in named} - named
    try:
        others = set(headers[0].blob.folder.names()) - named - unprefixed
    except CannotListError:  # then it is enough that no file comes from two ranks
        return len(unprefixed) == len(named)
    return any(without_rank(name) in unprefixed for name in others)


def assembled(boxes: Boxes, complete: bool) -> Assembled:
    """Join each tensor's boxes. If the files are not meant to be `complete`, it begins where its first box does."""
    result = Assembled({}, {})
    for name, tensor_boxes in boxes.items():
        filled = [box for box in tensor_boxes if math.prod(box.stored.shape)]  # a rank's share may be empty
        if not filled:
            result.whole[name] = tensor_boxes[0].stored
            continue
        first = min(filled, key=lambda box: box.corner)
        if complete and not first.is_at_origin:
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
    return file_error(box.stored.blob, f"several ranks saved this tensor, and {cause}; {remedy}", box.stored.name)


def _joined(boxes: list[Box], start: Corner) -> Lazy:
    """The tensor that the boxes fill, from `start` to the farthest corner of any."""
    example = boxes[0].stored
    # F4's offsets count halves of bytes.
    if example.format.kind != "dense" or example.format.name == "F4":
        raise file_error(example.blob, f"slices of {example.format} cannot be joined", example.name)
    far_corners = [box.far_corner for box in boxes]
    stop = tuple(max(ends) for ends in zip(*far_corners, strict=True))
    _require_tiling(boxes, start, stop, dim=0)

    pieces = []
    for box in boxes:
        (piece,) = lazy.from_stored(box.stored).pieces
        pieces.append(piece.move_to(piece.axes, list(map(sub, box.corner, start))))
    shape = tuple(map(sub, stop, start))
    return replace(lazy.from_stored(example), shape=shape, pieces=tuple(pieces))


def _require_tiling(boxes: list[Box], start: Corner, stop: Corner, dim: int) -> None:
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
        if begin > reached:
            raise _misfit(slab[0], "part of it is missing")
        if begin < reached:
            raise _misfit(slab[0], "its slices overlap")
        _require_tiling(slab, start, stop, dim + 1)
        reached = end
    if reached < stop[dim]:
        raise _misfit(boxes[0], "part of it is missing")
