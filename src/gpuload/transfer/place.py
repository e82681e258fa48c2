"""From staged bytes to destinations on the same device: decode, cast, reorder."""

import torch

from gpuload.quant import decode
from gpuload.quant.decode import KERNEL_DTYPES
from gpuload.transfer.plan import DTYPES, Item

SMALL_BYTES = 1 << 20  # below this a piece costs more in launches than in bandwidth
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assign(out: torch.Tensor, values: torch.Tensor) -> None:
    """`out.copy_(values)`, rounding once, for every dtype."""
    if out.dtype == values.dtype:  # torch has no strided copy for some of its narrow dtypes
        out, values = out.view(_INTEGERS[out.itemsize]), values.view(_INTEGERS[out.itemsize])
    elif values.dtype == torch.float64 and out.itemsize < 4:
        # torch would round to float32 first. Rounding that step to odd makes it harmless.
        near = values.float()
        toward_zero = near.view(torch.int32) - (near.abs() > values.abs()).int()
        values = (toward_zero | (near != values)).view(torch.float32)
    out.copy_(values)


def _stackable(item: Item) -> bool:
    casts = item.in_place and DTYPES.get(item.piece.format) in KERNEL_DTYPES
    return item.nbytes < SMALL_BYTES and (item.verbatim or casts)


def place(items: list[Item], staged: torch.Tensor, backend: str) -> None:
    small = [item for item in items if _stackable(item)]
    if len(small) > 1 and decode.choose_backend(backend, staged.device) == "triton":
        decode.stack(staged, [(at, DTYPES[piece.format], target.view(piece)) for at, _, piece, target, *_ in small])
        items = [item for item in items if not _stackable(item)]
    for at, nbytes, piece, target, in_place, _ in items:
        raw, out = staged[at : at + nbytes], target.view(piece)
        if piece.format.dtype:
            values = raw.view(DTYPES[piece.format]).view(out.shape)
        else:
            dtype = torch.float32 if piece.minus_one else decode.exact_dtype(out.dtype)
            values = out if in_place else torch.empty(out.shape, dtype=dtype, device=out.device)
            decode.decode(piece.format, {"blocks": raw}, values, backend)
        if values is not out:
            assign(out, values.float() - 1 if piece.minus_one else values)
