"""A piece's way from its file to its destination, as integers.

Like pieces share one form, which `run_forms` or `scaled_forms` works out once.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuload.formats import DENSE, Format
from gpuload.lazy import Fixup
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan.matrices import Matrix

SMALL_BYTES = 256 << 10  # a copy of less costs more in calls than in bandwidth
VECTOR = 16  # kernels are fast at addresses that are multiples of this
_INTEGERS_BY_SIZE = {1: DENSE["U8"], 2: DENSE["I16"], 4: DENSE["I32"], 8: DENSE["I64"]}


class WindowLimits(NamedTuple):
    """The limits of one window. All but its size come from the store's `Tuning`, which explains them."""

    window: int  # bytes of the file in one window
    gap: int
    row_gap: int
    most_reads: int


class Loop(NamedTuple):
    """Each iteration moves `pitch` bytes in the file, and `stride` bytes in the destination."""

    size: int
    pitch: int
    stride: int


NO_LOOP = Loop(size=1, pitch=0, stride=0)


class Box(NamedTuple):
    """One range of a file, perhaps with gaps. Its offsets are in bytes from those of its piece."""

    file_offset: int
    destination_offset: int


@dataclass(frozen=True, eq=False)
class Decoding:
    """How staged bytes become values. A window's jobs of one decoding share a launch.

    Decodings are compared by identity, which keeps a lookup cheap. So each is made once, by `_decoding`.
    """

    format: Format
    dtype: torch.dtype
    kernel: str = ""  # the module of gpuload_kernels that can do it from a table, or "" if only torch can
    aligned: bool = False  # the kernel's variant with wide stores will do
    fixup: Fixup | None = None


_decoding = functools.cache(Decoding)

# Many small copies, done by one launch of the stacking kernel.
STACKED_COPY = _decoding(DENSE["U8"], torch.uint8, "stack")


def decoding_for(format: Format, dtype: torch.dtype, aligned: bool) -> Decoding:
    """The way from a stored format to a dtype: by a table kernel where one exists, and otherwise by torch."""
    if DTYPES.get(format.name) == dtype:
        # The values are only reordered, which is not worth importing Triton for. As integers, their bits stay intact.
        integers = _INTEGERS_BY_SIZE[dtype.itemsize]
        return _decoding(integers, DTYPES[integers.name])
    if dtype not in KERNEL_DTYPES:
        return _decoding(format, dtype)
    if format.kind == "blocks":
        return _decoding(format, dtype, "blocks", aligned)
    if format.kind == "scaled":
        return _decoding(format, dtype, "scaled_table", aligned)
    if DTYPES[format.name] in KERNEL_DTYPES:
        return _decoding(format, dtype, "stack")
    return _decoding(format, dtype)


@dataclass(frozen=True, eq=False)
class Form:
    """A piece as some equal boxes in each of its stored tensors.

    A window takes a whole box, or some iterations of the box's outer loop. The left half of a [4096, 4096] bfloat16
    matrix is one box, whose outer loop is 4096 rows with a pitch of 8192 bytes: `row_bytes` 4096, and `gap` 4096.
    """

    decoding: Decoding | None  # None if the file's bytes, less the gaps, are the result
    boxes: tuple[Box, ...]
    outer: Loop
    granule: int  # the outer loop is cut at multiples of this
    nbytes: int  # what one of its iterations holds, less the gaps
    row_bytes: int  # the bytes between two gaps
    gap: int  # 0 if there are none
    alignment: int  # that its bytes need when staged
    inner: tuple[Loop, ...] = ()  # the other loops, outermost first; the last loop of all is over blocks or values
    step: int = 1  # from one value of a block or a run to the next in the destination, in elements
    in_block: tuple[Loop, ...] = ()  # over a block's values; there are several if a conversion reordered them
    matrix: Matrix | None = None  # for a scaled piece

    @functools.cached_property
    def least_span(self) -> int:
        """The bytes of the file under the smallest cut. A window must hold that many."""
        return min(self.granule, self.outer.size) * self.outer.pitch

    @functools.cached_property
    def box_span(self) -> int:
        """The bytes from the start of a box in the file to its end."""
        return self.outer.size * self.outer.pitch - self.gap

    @functools.cached_property
    def nbytes_in_a_tensor(self) -> int:
        """The bytes that the boxes take from one stored tensor."""
        return len(self.boxes) * self.outer.size * self.nbytes

    @functools.cached_property
    def is_small_copy(self) -> bool:
        return self.decoding is None and self.outer.size * self.nbytes < SMALL_BYTES


def boxes_of(loops: Sequence[Loop]) -> tuple[Box, ...]:
    """One box for each iteration of these nested loops, which are given outermost first."""
    boxes = [Box(0, 0)]
    for loop in loops:
        around = boxes
        boxes = []
        for box in around:
            for iteration in range(loop.size):
                file_offset = box.file_offset + iteration * loop.pitch
                destination_offset = box.destination_offset + iteration * loop.stride
                boxes.append(Box(file_offset, destination_offset))
    return tuple(boxes)
