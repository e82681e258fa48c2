"""The form of a piece of dense values or of blocks. A *run* is its innermost loop, which has no gaps in the file."""

import functools
import math
from collections.abc import Sequence

import torch

from gpuload.formats import Format
from gpuload.lazy import LISTED, Axis, Fixup
from gpuload.runtime.devices import DTYPES
from gpuload.storage.store import PAGE
from gpuload.transfer.plan.forms import SMALL_BYTES, VECTOR, Decoding, Form, Loop, WindowLimits, boxes_of, decoding_for

_MOST_LOOPS = 4  # in a box: a table kernel takes a run, and three loops around it
_WORD = 4  # decoders load blocks by words


@functools.lru_cache(maxsize=4096)
def runs_form(
    axes: tuple[Axis, ...],
    format: Format,
    fixup: Fixup | None,
    dtype: torch.dtype,
    strides: tuple[int, ...],
    aligned: bool,
    limits: WindowLimits,
    uncut: bool,
) -> Form:
    """Divide a piece's loops into those within a box, and those that count boxes.

    Args:
        axes, format, fixup: The piece's.
        dtype, strides: The destination's.
        aligned: Whether the piece lands at multiples of VECTOR.
        limits: What the plan is cut to.
        uncut: Keep each box in one window.
    """
    step, in_block, loops = _loops(axes, format, strides, dtype.itemsize)

    depth = min(_loops_in_one_range(loops, limits.row_gap), _MOST_LOOPS)  # how many loops a box holds
    is_unchanged = DTYPES.get(format.name) == dtype and not fixup
    copied_depth = _loops_in_one_copy(loops) if is_unchanged else 0
    if copied_depth:
        depth = min(depth, copied_depth)
        decoding = None
    elif fixup or len(in_block) > 1:  # no table kernel changes values, or moves them within a block
        decoding = Decoding(format, dtype, fixup=fixup)
    else:
        stays_aligned = step == 1 and all(loop.stride % VECTOR == 0 for loop in loops)
        decoding = decoding_for(format, dtype, aligned and stays_aligned)
    # A large iteration would leave much of a window empty.
    while depth > 1 and loops[-depth].pitch > limits.window // 4 and not uncut:
        depth -= 1

    box_loops = loops[-depth:]
    outer, *inner = box_loops
    if uncut:
        granule = outer.size
    elif format.kind == "dense" and not inner:
        granule = VECTOR  # so that the rest of a run that is cut stays aligned
    else:
        granule = 1
    iteration_bytes = format.block_bytes * math.prod(loop.size for loop in inner)
    row_bytes, gap = _row_bytes_and_gap(box_loops)
    return Form(
        decoding=decoding,
        boxes=boxes_of(loops[:-depth]),
        outer=outer,
        granule=granule,
        nbytes=iteration_bytes,
        row_bytes=row_bytes,
        gap=gap,
        alignment=_alignment(format, outer.size * iteration_bytes),
        inner=tuple(inner),
        step=step,
        in_block=in_block,
    )


def _loops(
    axes: Sequence[Axis], format: Format, strides: Sequence[int], itemsize: int
) -> tuple[int, tuple[Loop, ...], list[Loop]]:
    """A form's `step` and `in_block`, and the fewest loops that visit every block or dense value."""
    step = 1
    in_block = []
    over_blocks = []
    for axis in axes:
        if axis.size <= 1 or axis.pitch == LISTED:
            continue
        elements = axis.step * strides[axis.dim]
        loop = Loop(axis.size, axis.pitch, elements * itemsize)
        if axis.pitch:
            over_blocks.append(loop)
        else:
            in_block.append(loop)
        # The innermost axis has the last word, if it lies inside a block or along a dense row.
        step = elements if axis.pitch in (0, format.block_bytes) else 1

    one_block = Loop(1, format.block_bytes, format.block * step * itemsize)
    return step, tuple(in_block), _merge_loops([*over_blocks, one_block])


def _merge_loops(nested: Sequence[Loop]) -> list[Loop]:
    """The fewest loops that visit the same places. Both lists have the outermost first."""
    loops = [nested[-1]]
    for loop in reversed(nested[:-1]):
        inside = loops[0]
        continues_it = loop.pitch == inside.size * inside.pitch and loop.stride == inside.size * inside.stride
        if continues_it:
            loops[0] = inside._replace(size=loop.size * inside.size)
        else:
            loops.insert(0, loop)
    return loops


def _loops_in_one_range(loops: Sequence[Loop], row_gap: int) -> int:
    """How many of the innermost loops make rows at one pitch, with gaps that are worth reading through."""
    *around, run = loops
    spanned = run.size * run.pitch
    has_gaps = False
    for depth, loop in enumerate(reversed(around), start=1):
        gap = loop.pitch - spanned
        if gap:
            if has_gaps or gap >= row_gap:
                return depth
            has_gaps = True
        spanned = loop.size * loop.pitch
    return len(loops)


def _loops_in_one_copy(loops: Sequence[Loop]) -> int:
    """How many of the innermost loops fill the destination back to back. 0 if that would make many small copies."""
    filled = loops[-1].pitch
    for depth, loop in enumerate(reversed(loops)):
        if loop.stride != filled:
            return depth if filled >= SMALL_BYTES else 0
        filled *= loop.size
    return len(loops)


def _row_bytes_and_gap(loops: Sequence[Loop]) -> tuple[int, int]:
    """The bytes between two gaps of a box, and the size of a gap."""
    row_bytes = loops[-1].pitch
    for loop in reversed(loops):
        if loop.pitch != row_bytes:
            return row_bytes, loop.pitch - row_bytes
        row_bytes *= loop.size
    return row_bytes, 0


def _alignment(format: Format, box_bytes: int) -> int:
    """What a box needs when it is staged. Aligning it can cost a copy of its own, which a tiny one is not worth."""
    if format.kind == "blocks":
        return _WORD
    return VECTOR if box_bytes >= PAGE else format.block_bytes
