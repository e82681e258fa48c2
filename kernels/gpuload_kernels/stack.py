"""Place, and cast, all the dense pieces of a staged chunk in one launch."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import torch
import triton
import triton.language as tl

from gpuload_kernels.launching import launching
from gpuload_kernels.rounding import rounded
from gpuload_kernels.widening import widened

_FLOATS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
CASTS = frozenset(_FLOATS)

# A tile's kind is its position in _MOVES.
_KINDS = {pair: kind for kind, pair in enumerate(permutations(_FLOATS, 2), start=1)}
_MOVES = tl.constexpr(((tl.uint8, tl.uint8), *((_FLOATS[stored], _FLOATS[wanted]) for stored, wanted in _KINDS)))
_MOVE_COUNT = tl.constexpr(1 + len(_KINDS))
_TILE = 8192  # elements, or bytes in a copy: a 32-byte row of the table then moves at least 8 KiB


@triton.jit
def _move(
    source: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    stored: tl.constexpr,
    wanted: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    source = source.to(tl.pointer_type(stored))
    target = target.to(tl.pointer_type(wanted))
    if ALIGNED:
        source = tl.multiple_of(source, 16)
        target = tl.multiple_of(target, 16)
        count = count // 16 * 16  # no change, but now the compiler knows that the mask never splits a vector
    # Each narrow access holds a register and a predicate, so those take shorter steps.
    STEP: tl.constexpr = 4096 if ALIGNED else 1024
    start = 0
    while start < count:
        index = start + tl.arange(0, STEP)
        values = tl.load(source + index, index < count)
        if stored != wanted:
            values = rounded(widened(values), wanted)
        tl.store(target + index, values, index < count)
        start += STEP


@triton.jit(do_not_specialize_on_alignment=["staged"])
def _stack_kernel(staged: tl.tensor, table: tl.tensor) -> None:
    row = table + 4 * tl.program_id(0).to(tl.int64)
    source = staged.to(tl.int64) + tl.load(row)
    target = tl.load(row + 1)
    count = tl.load(row + 2).to(tl.int32)
    chosen = tl.load(row + 3).to(tl.int32)
    for kind in tl.static_range(_MOVE_COUNT):
        if chosen & (1 << kind):  # comparing numbers would compile to a jump table, which the PTX tests cannot run
            if (source | target | count) & 15 == 0:
                _move(source, target, count, _MOVES[kind][0], _MOVES[kind][1], True)
            else:
                _move(source, target, count, _MOVES[kind][0], _MOVES[kind][1], False)


def stack(staged: torch.Tensor, pieces: Sequence[tuple[int, torch.dtype, torch.Tensor]]) -> None:
    """Fill each `out` of (byte offset in `staged`, stored dtype, contiguous out), on the current stream.

    Equal dtypes are copied bit for bit. Unequal ones must both be in CASTS, and are rounded once.
    """
    runs = [
        (offset, out.data_ptr(), out.nbytes, 0, 1, 1)
        if stored == out.dtype
        else (offset, out.data_ptr(), out.numel(), _KINDS[stored, out.dtype], stored.itemsize, out.itemsize)
        for offset, stored, out in pieces
    ]
    offset, target, count, kind, stored_size, out_size = np.array(runs, np.int64).reshape(-1, 6).T
    if ((count > 0) & ((offset < 0) | (offset + count * stored_size > staged.numel()))).any():
        raise ValueError(f"a piece lies outside the {staged.numel()} staged bytes")
    tiles = -(-count // _TILE)
    piece = np.repeat(np.arange(len(runs)), tiles)
    if not len(piece):
        return
    start = (np.arange(len(piece)) - (tiles.cumsum() - tiles)[piece]) * _TILE
    columns = (
        offset[piece] + start * stored_size[piece],
        target[piece] + start * out_size[piece],
        np.minimum(count[piece] - start, _TILE),
        1 << kind[piece],
    )
    # Both copies of the table are dropped before the kernel runs. torch holds pinned memory back until the copy
    # from it ends, and gives device memory only to later work on the stream that allocated it, which is this one.
    table = torch.empty((len(piece), 4), dtype=torch.int64, device="cpu", pin_memory=staged.is_cuda)
    np.stack(columns, axis=1, out=table.numpy())
    with launching("stack", staged):
        _stack_kernel[(len(piece),)](staged, table.to(staged.device, non_blocking=True), enable_fp_fusion=False)
