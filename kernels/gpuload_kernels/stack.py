"""Place, and cast, all the dense pieces of a staged window in one launch."""

import torch
import triton
import triton.language as tl

from gpuload_kernels.floats import widen
from gpuload_kernels.tables import FLOATS, SOURCE, Launcher, RunsKernel, find_job, find_tile, store_rounded

_TYPES = FLOATS | {torch.uint8: tl.uint8}
_TILE = 8192  # values for each program

# Values moved in one iteration. Each narrow access holds a register and a predicate, so those take fewer.
_ALIGNED_WIDTH = tl.constexpr(4096)
_UNALIGNED_WIDTH = tl.constexpr(1024)


@triton.jit
def _move(
    job: tl.tensor, source: tl.tensor, target: tl.tensor, count: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """target[i * step] = source[i], for each i below `count`."""
    start = 0
    while start < count:
        index = start + tl.arange(0, WIDTH)
        is_wanted = index < count
        values = tl.load(source + index, is_wanted)
        if source.dtype == target.dtype:
            tl.store(target + index * step, values, is_wanted)
        else:
            store_rounded(job, target + index * step, widen(values), is_wanted)
        start += WIDTH


@triton.jit(do_not_specialize=["table", "jobs"])
def _stack_kernel(
    table: tl.int64, jobs: tl.int32, stored: tl.constexpr, wanted: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Move a tile of whichever job in the table this program belongs to, from the dtype `stored` to `wanted`."""
    job, tile = find_job(table, jobs)
    values_before, count, target, step = find_tile(job, tile, TILE, wanted)
    source = tl.load(job + SOURCE) + values_before * (stored.primitive_bitwidth // 8)
    are_multiples_of_16 = ((source | target | count) & 15) == 0
    if are_multiples_of_16 & (step == 1):
        aligned_source = tl.multiple_of(source.to(tl.pointer_type(stored)), 16)
        aligned_target = tl.multiple_of(target.to(tl.pointer_type(wanted)), 16)
        # The same count, but now the compiler knows that the mask never splits a vector.
        aligned_count = (count // 16) * 16
        _move(job, aligned_source, aligned_target, aligned_count, 1, _ALIGNED_WIDTH)
    else:
        unaligned_source = source.to(tl.pointer_type(stored))
        unaligned_target = target.to(tl.pointer_type(wanted))
        _move(job, unaligned_source, unaligned_target, count, step, _UNALIGNED_WIDTH)


def table_kernel(stored: torch.dtype, wanted: torch.dtype, device: torch.device) -> RunsKernel:
    """Compile the kernel. Both dtypes are uint8, to copy bytes, or they are two of FLOATS, to cast and round once."""
    constants = (_TYPES[stored], _TYPES[wanted], _TILE)
    return RunsKernel(Launcher(_stack_kernel, constants, device, enable_fp_fusion=False), _TILE)
