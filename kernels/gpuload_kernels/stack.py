"""Place, and cast, all the dense pieces of a staged window in one launch."""

import torch
import triton
import triton.language as tl

from gpuload_kernels.tables import FLOATS, SOURCE, Launcher, RunsKernel, find_job, find_tile, store_rounded
from gpuload_kernels.widening import widened

_TYPES = FLOATS | {torch.uint8: tl.uint8}
_TILE = 8192


@triton.jit
def _move(
    row: tl.tensor, source: tl.tensor, target: tl.tensor, count: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr
) -> None:
    start = 0
    while start < count:
        index = start + tl.arange(0, WIDTH)
        values = tl.load(source + index, index < count)
        if source.dtype == target.dtype:
            tl.store(target + index * step, values, index < count)
        else:
            store_rounded(row, target + index * step, widened(values), index < count)
        start += WIDTH


@triton.jit(do_not_specialize=["table", "jobs"])
def _stack_kernel(
    table: tl.int64, jobs: tl.int32, stored: tl.constexpr, wanted: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, tile = find_job(table, jobs)
    before, count, target, step = find_tile(row, tile, TILE, wanted)
    source = tl.load(row + SOURCE) + before * (stored.primitive_bitwidth // 8)
    if (((source | target | count) & 15) == 0) & (step == 1):
        aligned_source = tl.multiple_of(source.to(tl.pointer_type(stored)), 16)
        aligned_target = tl.multiple_of(target.to(tl.pointer_type(wanted)), 16)
        # The same count, but now the compiler knows that the mask never splits a vector.
        _move(row, aligned_source, aligned_target, count // 16 * 16, 1, 4096)
    else:
        # Each narrow access holds a register and a predicate, so these take shorter steps.
        _move(row, source.to(tl.pointer_type(stored)), target.to(tl.pointer_type(wanted)), count, step, 1024)


def table_kernel(stored: torch.dtype, wanted: torch.dtype, device: torch.device) -> RunsKernel:
    """Either both dtypes are uint8, to copy bytes, or they are two of FLOATS, to cast and round once."""
    constants = (_TYPES[stored], _TYPES[wanted], _TILE)
    return RunsKernel(Launcher(_stack_kernel, constants, device, enable_fp_fusion=False), _TILE)
