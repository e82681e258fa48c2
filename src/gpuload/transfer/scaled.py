"""Scaled weights are read packed, a bounded slab at a time, and decoded once all of a slab's parts are in."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.errors import warn
from gpuload.layout.packing import kinship
from gpuload.layout.schemes import AS_STORED
from gpuload.lazy import Piece
from gpuload.quant.decode import KERNEL_DTYPES, decode, exact_dtype
from gpuload.transfer.place import assign
from gpuload.transfer.plan import Destination

SLAB_ELEMENTS = 96 << 20  # about a byte each at the most, so two slabs fit the executor's read-ahead


class Slab(NamedTuple):
    tiles: list[Piece]  # alike, and one after another in the destination
    first: torch.Tensor  # the first tile's destination


def _in_place(out: torch.Tensor) -> bool:
    return out.dtype in KERNEL_DTYPES and out.is_contiguous()


def slabs(pieces: list[Piece], target: Destination) -> Iterator[Slab]:
    slab = None
    for piece in sorted(pieces, key=lambda piece: piece.corner):
        in_place = _in_place(target.view(piece))
        for tile in lazy.split(piece, SLAB_ELEMENTS if in_place else SLAB_ELEMENTS // 8):
            out = target.view(tile)
            if slab and _continues(slab, tile, out):
                slab.tiles.append(tile)
                continue
            if slab:
                yield slab
            slab = Slab([tile], out)
    if slab:
        yield slab


def _continues(slab: Slab, tile: Piece, out: torch.Tensor) -> bool:
    held = len(slab.tiles) * slab.first.numel()
    return (
        held + out.numel() <= SLAB_ELEMENTS
        and _in_place(out)
        and slab.first.is_contiguous()
        and out.storage_offset() == slab.first.storage_offset() + held
        and kinship(tile) == kinship(slab.tiles[0])
    )


def finish(slab: Slab, parts: Mapping[str, torch.Tensor], backend: str) -> None:
    piece, first = slab.tiles[0], slab.first
    screen(piece, parts)
    if _in_place(first):
        out = first.as_strided((len(slab.tiles), *first.shape), (first.numel(), first.shape[1], 1))
        decode(piece.format, parts, out, backend)
    else:
        scratch = torch.empty(first.shape, dtype=exact_dtype(first.dtype), device=first.device)
        decode(piece.format, parts, scratch, backend)
        assign(first, scratch)


def screen(piece: Piece, parts: Mapping[str, torch.Tensor]) -> None:
    """The checks that need values and not just headers. They come before any kernel reads the parts."""
    scheme = piece.format.scheme
    if scheme is None:
        return
    names = dict(scheme.roles)
    if "groups" in names:
        count = parts[names["scales"]].shape[-1 if scheme.packing == "rows" else -2]
        low, high = torch.stack(torch.aminmax(parts[names["groups"]])).tolist()
        if low < 0 or high >= count:
            raise piece.fault(
                f"its {names['groups']} holds {low} to {high}, out of range for {count} groups; {AS_STORED}"
            )
    if not scheme.zeros_check:
        return
    zeros, bits = parts[names["zeros"]], scheme.bits
    if scheme.zeros_check == "mislabelled":
        # A symmetric zero point is 2^(bits-1), which v1 stores less one.
        other_version = (1 << bits - 1) - (not scheme.zeros_minus_one)
        first_words = zeros[..., 0]
        repeated = sum(other_version << shift for shift in range(0, 32, bits)) & 0x7FFFFFFF
        if ((first_words & 0x7FFFFFFF) == repeated).all():
            actual = "gptq_v2" if scheme.zeros_minus_one else "gptq"
            raise piece.fault(
                f"its zero points are those of checkpoint_format '{actual}'; correct the config; {AS_STORED}"
            )
    elif bits != 3 and (zeros >> 32 - bits == -1).any():
        warn(f"{piece.file.path}: auto-gptq lost some zero points of '{piece.name}', so weights are off; quantize anew")
