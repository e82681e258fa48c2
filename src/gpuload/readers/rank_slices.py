"""What `torch.distributed.checkpoint` saves from several ranks: each file holds slices of tensors, and says where."""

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


class RankSlice(NamedTuple):
    """One rank's slice of a tensor.

    Of an [8, 4] matrix that two ranks split by rows, the second has the corner (4, 0) and the far corner (8, 4).
    """

    corner: Corner  # where its first element lies in the whole tensor
    stored: Stored

    @property
    def far_corner(self) -> Corner:
        return tuple(map(add, self.corner, self.stored.shape))

    @property
    def is_at_origin(self) -> bool:
        return not any(self.corner)


SlicesByName = dict[str, list[RankSlice]]  # by the tensor's name


def is_of_a_rank(header: Header) -> bool:
    return METADATA_KEY in header.metadata


def slices_of(headers: Sequence[Header]) -> SlicesByName:
    """Each tensor's slices. A tensor of which its file's metadata says nothing is taken to be whole."""
    slices = defaultdict(list)
    for header in headers:
        text = header.metadata.get(METADATA_KEY, "{}")
        entries = parse_json(header.blob, text.encode(errors="replace"), f"its {METADATA_KEY}")
        for name, stored in header.tensors.items():
            entry = entries.get(name, {"saved_offsets": []})
            slices[name].append(RankSlice(_parse_corner(stored, entry), stored))
    return slices


def _parse_corner(stored: Stored, entry: object) -> Corner:
    offsets = entry.get("saved_offsets") if isinstance(entry, dict) else None
    if is_shape(offsets):
        if not any(offsets):  # of any length, since a script that reshapes a whole tensor may copy the metadata
            return (0,) * len(stored.shape)
        if len(offsets) == len(stored.shape):
            return tuple(offsets)
    raise file_error(stored.blob, f"{METADATA_KEY} does not say where it belongs; {REDOWNLOAD}", stored.name)


def needs_joining(slices: SlicesByName) -> bool:
    """Whether there is anything to join. A single rank writes the same metadata for its whole tensors."""
    return not all(part.is_at_origin for part in chain.from_iterable(slices.values()))


def warn_of_omitted_ranks(headers: Sequence[Header], slices: SlicesByName) -> None:
    """Warn if the files that the user named are those of only some of the ranks."""
    has_every_beginning = all(any(part.is_at_origin for part in parts) for parts in slices.values())
    if not has_every_beginning or _omits_siblings(headers):
        cause = "several ranks saved this checkpoint, and without all their files its tensors are only slices"
        warn(f"{headers[0].blob}: {cause}; name the folder that holds them all")


def _omits_siblings(headers: Sequence[Header]) -> bool:
    """Whether the folder holds another rank's counterpart of one of these files."""
    named = {header.blob.basename for header in headers}
    unprefixed = {without_rank(name) for name in named} - named
    try:
        others = set(headers[0].blob.folder.names()) - named - unprefixed
    except CannotListError:  # then it is enough that no file comes from two ranks
        return len(unprefixed) == len(named)
    return any(without_rank(name) in unprefixed for name in others)


def assemble(slices: SlicesByName, complete: bool) -> tuple[dict[str, Stored], dict[str, Lazy]]:
    """Return the tensors that one file holds whole, and those that are joined from several.

    If the files are not meant to be `complete`, a tensor begins where its first slice does.
    """
    whole, joined = {}, {}
    for name, parts in slices.items():
        filled = [part for part in parts if math.prod(part.stored.shape)]  # a rank's share may be empty
        if not filled:
            whole[name] = parts[0].stored
            continue
        first = min(filled, key=lambda part: part.corner)
        if complete and not first.is_at_origin:
            raise _misfit_error(first, "part of it is missing")
        for part in filled:
            if part.stored.format != first.stored.format or len(part.corner) != len(first.corner):
                raise _misfit_error(part, f"its dtype or shape does not go with that in {first.stored.blob}")
        if len(filled) == 1:
            whole[name] = first.stored
        else:
            joined[name] = _join(filled, first.corner)
    return whole, joined


def _misfit_error(part: RankSlice, cause: str) -> CheckpointError:
    remedy = "put the files of every rank, from one save, in one folder"
    return file_error(part.stored.blob, f"several ranks saved this tensor, and {cause}; {remedy}", part.stored.name)


def _join(slices: list[RankSlice], start: Corner) -> Lazy:
    """The tensor that the slices fill, from `start` to the farthest corner of any."""
    example = slices[0].stored
    # F4's offsets count halves of bytes.
    if example.format.kind != "dense" or example.format.name == "F4":
        raise file_error(example.blob, f"slices of {example.format} cannot be joined", example.name)
    far_corners = [part.far_corner for part in slices]
    stop = tuple(max(ends) for ends in zip(*far_corners, strict=True))
    _require_tiling(slices, start, stop, dim=0)

    pieces = []
    for part in slices:
        (piece,) = lazy.from_stored(part.stored).pieces
        pieces.append(piece.move_to(piece.axes, list(map(sub, part.corner, start))))
    shape = tuple(map(sub, stop, start))
    return replace(lazy.from_stored(example), shape=shape, pieces=tuple(pieces))


def _require_tiling(slices: list[RankSlice], start: Corner, stop: Corner, dim: int) -> None:
    """The slices must form slabs that follow one another along `dim`, and each slab likewise along the next."""
    if dim == len(start):
        if len(slices) > 1:
            raise _misfit_error(slices[1], f"its slice overlaps that in {slices[0].stored.blob}")
        return

    def span(part: RankSlice) -> tuple[int, int]:
        return part.corner[dim], part.corner[dim] + part.stored.shape[dim]

    reached = start[dim]
    for (begin, end), members in groupby(sorted(slices, key=span), span):
        slab = list(members)
        if begin > reached:
            raise _misfit_error(slab[0], "part of it is missing")
        if begin < reached:
            raise _misfit_error(slab[0], "its slices overlap")
        _require_tiling(slab, start, stop, dim + 1)
        reached = end
    if reached < stop[dim]:
        raise _misfit_error(slices[0], "part of it is missing")
