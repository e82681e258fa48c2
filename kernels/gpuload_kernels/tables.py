"""What the table kernels share. They take their work from a table, so that one launch serves many jobs.

A table has a row of ROW_WORDS int64 for each job. A job is cut into tiles, and each program does one tile.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from gpuload_kernels.floats import INTERPRETED, round_to
from gpuload_kernels.launching import DirectLaunch, launch_guard

ROW_WORDS = tl.constexpr(16)

# The columns that every table has.
FIRST_TILE = tl.constexpr(0)  # how many tiles the jobs before it have
OVERFLOWED = tl.constexpr(1)  # 0, until the kernel rounds a finite value to a float16 infinity
SOURCE = tl.constexpr(2)  # a device address
TARGET = tl.constexpr(3)  # a device address

# The columns of a job of dense values or of blocks. It is equal runs of values, which lie back to back in the source.
# In the target, three nested loops place the runs. Their strides are in bytes.
_RUN_LENGTH = tl.constexpr(4)
_STEP = tl.constexpr(5)  # from one value of a run to the next in the target, in elements
_INNER_SIZE = tl.constexpr(6)
_INNER_STRIDE = tl.constexpr(7)
_MIDDLE_SIZE = tl.constexpr(8)
_MIDDLE_STRIDE = tl.constexpr(9)
_OUTER_STRIDE = tl.constexpr(10)
CODEBOOK = tl.constexpr(11)  # a device address
_RUNS_ROW = struct.Struct("<12q32x")  # those twelve columns, padded to ROW_WORDS

FLOATS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# The least size that rounds to a float16 infinity: halfway from the largest float16 to the next power of two.
_FLOAT16_OVERFLOW = tl.constexpr(65520.0)


@triton.jit
def find_job(table: tl.tensor, jobs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Bisect the table. Returns a pointer to the row of this program's job, and the program's tile within that job."""
    rows = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    tile = tl.program_id(0)
    low = tl.full([], 0, tl.int32)
    high = jobs
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tile < tl.load(rows + middle * ROW_WORDS + FIRST_TILE)
        high = tl.where(is_before, middle, high)
        low = tl.where(is_before, low, middle)
    job = rows + low * ROW_WORDS
    return job, tile - tl.load(job + FIRST_TILE).to(tl.int32)


@triton.jit
def find_tile(
    job: tl.tensor, tile: tl.tensor, TILE: tl.constexpr, wanted: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Locate a tile of at most TILE values in a job of runs. A tile never spans two runs.

    Returns how many of the job's values come before the tile, how many it has itself, the address of its first value
    in a target of dtype `wanted`, and the step to the next value, in elements.
    """
    run_length = tl.load(job + _RUN_LENGTH)
    tiles_in_run = ((run_length + TILE - 1) // TILE).to(tl.int32)
    run = tile // tiles_in_run
    start = (tile % tiles_in_run).to(tl.int64) * TILE  # within the run
    count = tl.minimum(run_length - start, TILE).to(tl.int32)

    inner_size = tl.load(job + _INNER_SIZE).to(tl.int32)
    middle_size = tl.load(job + _MIDDLE_SIZE).to(tl.int32)
    inner = run % inner_size
    middle = (run // inner_size) % middle_size
    outer = (run // inner_size) // middle_size

    step = tl.load(job + _STEP)
    target = tl.load(job + TARGET) + start * step * (wanted.primitive_bitwidth // 8)
    target += inner * tl.load(job + _INNER_STRIDE)
    target += middle * tl.load(job + _MIDDLE_STRIDE)
    target += outer * tl.load(job + _OUTER_STRIDE)
    return run * run_length + start, count, target, step


@triton.jit
def store_rounded(job: tl.tensor, pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values, and flag the job's row if a finite one overflows float16."""
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), mask)
    if pointers.dtype.element_ty == tl.float16:
        sizes = tl.abs(values)
        is_finite = sizes < float("inf")
        largest = tl.max(tl.where(mask & is_finite, sizes, 0.0))
        tl.store(job + OVERFLOWED, 1, mask=largest >= _FLOAT16_OVERFLOW)


class Launcher:
    """One variant of a table kernel, compiled for one device.

    The kernel's arguments are the table's address, the number of jobs, and then `constants`. `options` are Triton's.
    """

    def __init__(self, kernel: Any, constants: Sequence[object], device: torch.device, **options: Any) -> None:
        self.kernel = kernel
        self.constants = constants
        self.options = options
        self.direct: DirectLaunch | None = None
        if device.type == "cuda" and not INTERPRETED:
            with torch.cuda.device(device):
                self.direct = DirectLaunch(kernel.warmup(0, 0, *constants, grid=(1,), **options))

    def launch(self, table: int, jobs: int, tiles: int, stream: int) -> None:
        """Run the jobs of the table at that address. The launcher's device must be the thread's current one."""
        if self.direct is not None:
            self.direct.launch(tiles, stream, table, jobs, *self.constants)
            return
        with launch_guard(self, torch.empty(0, device="cpu")):
            self.kernel[(tiles,)](table, jobs, *self.constants, **self.options)


class RunLoops(NamedTuple):
    """The three nested loops that place a job's runs, with strides in bytes. The outermost needs no size.

    For example, rows that land in the left half of a float16 matrix of 512 columns have `outer_stride=1024`.
    """

    step: int = 1  # from one value of a run to the next in the target, in elements
    inner_size: int = 1
    inner_stride: int = 0
    middle_size: int = 1
    middle_stride: int = 0
    outer_stride: int = 0


class RunsKernel(NamedTuple):
    """A table kernel whose jobs are runs of dense values or of blocks."""

    launcher: Launcher
    tile: int  # the most values that one program does
    codebook: int = 0  # its address

    def row(
        self, first_tile: int, source: int, target: int, values: int, run: int, loops: RunLoops
    ) -> tuple[bytes, int]:
        """A job's row of the table, and how many tiles the job has.

        Args:
            first_tile: How many tiles the jobs before it have.
            source: The address of its stored bytes.
            target: The address at which its first value lands.
            values: How many it has in all.
            run: How many are in each run.
            loops: Where the runs land.
        """
        tiles_in_run = (run + self.tile - 1) // self.tile
        row = _RUNS_ROW.pack(first_tile, 0, source, target, run, *loops, self.codebook)  # 0: it has not overflowed
        return row, (values // run) * tiles_in_run


def find_overflows(table: memoryview) -> list[int]:
    """The numbers of the jobs that overflowed float16, in a table that was copied back after its launch."""
    flags = table.cast("q")[OVERFLOWED.value :: ROW_WORDS.value]
    return [number for number, flag in enumerate(flags) if flag]
