"""Kernels that take their work from a table, so that one launch serves every job of a staged window.

A table is rows of ROW_WORDS int64, one for each job. Sources and targets in it are device addresses. Each kernel
has its own columns after the four that all share.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from gpuload_kernels.launching import launching
from gpuload_kernels.rounding import INTERPRETED, rounded

ROW_WORDS = tl.constexpr(16)
FIRST_TILE = tl.constexpr(0)  # the tiles of the jobs before it
OVERFLOWED = tl.constexpr(1)  # 0, until the kernel rounds a finite value to a float16 infinity
SOURCE = tl.constexpr(2)
TARGET = tl.constexpr(3)

# A job of dense values or of blocks is equal runs, back to back in the source. In the target, three loops place them.
_RUN = tl.constexpr(4)  # values in a run
_STEP = tl.constexpr(5)  # from one value to the next, in elements
_INNER_SIZE, _INNER_STRIDE = tl.constexpr(6), tl.constexpr(7)  # strides are in bytes
_MIDDLE_SIZE, _MIDDLE_STRIDE = tl.constexpr(8), tl.constexpr(9)
_OUTER_STRIDE = tl.constexpr(10)
CODEBOOK = tl.constexpr(11)
_RUNS_ROW = struct.Struct("<12q32x")

FLOATS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def find_job(table: tl.tensor, jobs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row of this program's job, by bisection, and which of that job's tiles is this program's."""
    rows = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    tile = tl.program_id(0)
    low = tile * 0
    high = jobs
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tile < tl.load(rows + middle * ROW_WORDS + FIRST_TILE)
        high = tl.where(is_before, middle, high)
        low = tl.where(is_before, low, middle)
    row = rows + low * ROW_WORDS
    return row, tile - tl.load(row + FIRST_TILE).to(tl.int32)


@triton.jit
def find_tile(
    row: tl.tensor, tile: tl.tensor, TILE: tl.constexpr, wanted: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """In a job of runs: the job's values before this tile, the tile's own count, its target's address, and its step.

    A tile never spans two runs.
    """
    run_length = tl.load(row + _RUN)
    tiles_in_run = ((run_length + TILE - 1) // TILE).to(tl.int32)
    run = tile // tiles_in_run
    start = (tile % tiles_in_run).to(tl.int64) * TILE
    count = tl.minimum(run_length - start, TILE).to(tl.int32)

    inner_size = tl.load(row + _INNER_SIZE).to(tl.int32)
    middle_size = tl.load(row + _MIDDLE_SIZE).to(tl.int32)
    step = tl.load(row + _STEP)
    target = tl.load(row + TARGET) + start * step * (wanted.primitive_bitwidth // 8)
    target += (run % inner_size) * tl.load(row + _INNER_STRIDE)
    target += ((run // inner_size) % middle_size) * tl.load(row + _MIDDLE_STRIDE)
    target += (run // inner_size // middle_size) * tl.load(row + _OUTER_STRIDE)
    return run * run_length + start, count, target, step


@triton.jit
def store_rounded(row: tl.tensor, pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values, and flag the job if one of them overflows float16."""
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask)
    if pointers.dtype.element_ty == tl.float16:
        sizes = tl.abs(values)
        largest = tl.max(tl.where(mask & (sizes < float("inf")), sizes, 0.0))
        # 65520 is halfway from the largest float16 to the next power of two.
        tl.store(row + OVERFLOWED, 1, largest >= 65520.0)


class Launcher:
    """One compiled variant of a table kernel, on one device."""

    def __init__(self, kernel: Any, constants: Sequence[object], device: torch.device, **options: Any) -> None:
        self.kernel = kernel
        self.constants = constants
        self.options = options
        self.compiled = None
        if device.type == "cuda" and not INTERPRETED:
            with torch.cuda.device(device):
                self.compiled = kernel.warmup(0, 0, *constants, grid=(1,), **options)
                self.run = self.compiled.run  # this loads it onto the device

    def launch(self, table: int, jobs: int, tiles: int, stream: int) -> None:
        """`table` is an address. The launcher's device must be the thread's current one."""
        compiled = self.compiled
        if compiled is None:
            with launching(self, torch.empty(0, device="cpu")):
                self.kernel[(tiles,)](table, jobs, *self.constants, **self.options)
            return
        # `kernel[grid](...)` would look the variant up again, which takes longer than all else in a window. These
        # arguments are Triton's own: the grid, the stream, the function, its metadata, and three that profilers use.
        head = (tiles, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None)
        self.run(*head, table, jobs, *self.constants)


class RunsKernel(NamedTuple):
    """A kernel whose jobs are runs."""

    launcher: Launcher
    tile: int  # values to a program
    codebook: int = 0  # its address

    def row(
        self, first_tile: int, source: int, target: int, values: int, run: int, loops: Sequence[int]
    ) -> tuple[bytes, int]:
        """A job's row, and its tiles. `loops` are the step and the five sizes and strides that follow it."""
        tiles = values // run * -(-run // self.tile)
        return _RUNS_ROW.pack(first_tile, 0, source, target, run, *loops, self.codebook), tiles


def overflowed(table: memoryview) -> list[int]:
    """The numbers of the jobs that overflowed float16, in a table that was copied back after its launch."""
    flags = table.cast("q")[OVERFLOWED.value :: ROW_WORDS.value]
    return [number for number, flag in enumerate(flags) if flag]
