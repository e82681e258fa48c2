"""Jobs as the rows of a table, and the kernels that take them. Importing this imports Triton."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan.batches import SCALES
from gpuload.transfer.plan.forms import NO_LOOP, Decoding, Form
from gpuload.transfer.plan.matrices import tile_of
from gpuload.transfer.plan.windows import STAGED, Job
from gpuload_kernels import blocks, scaled_table, stack, tables
from gpuload_kernels.floats import INTERPRETED
from gpuload_kernels.scaled_table import MatrixLayout, ScaledKernel
from gpuload_kernels.tables import RunLoops, RunsKernel

Addresses = Mapping[int, int]  # by destination


class TableKernel(NamedTuple):
    """A compiled kernel, as a lane uses it."""

    rows: Callable[[list[Job], Addresses], tuple[bytes, int]]  # the jobs' table, and their tiles in all
    launch: Callable[[int, int, int, int], None]  # of the table's address, the jobs, the tiles and a stream
    can_overflow: bool  # it flags the rows of jobs that overflow float16
    find_overflows: Callable[[memoryview], list[int]] = tables.find_overflows  # their numbers, in a table copied back


@functools.cache
def kernel_for(decoding: Decoding, device: torch.device) -> TableKernel | None:
    """Compile the kernel of a decoding. None if torch is to place the jobs one by one instead."""
    if device.type == "cuda" and INTERPRETED:  # the interpreter cannot follow a device address
        return None
    format = decoding.format
    can_overflow = decoding.dtype is torch.float16
    if format.scheme:
        dtypes = {part.role: DTYPES[part.format] for part in format.parts}
        scaled = scaled_table.table_kernel(format.scheme, dtypes, decoding.dtype, decoding.aligned, device)
        return TableKernel(functools.partial(_scaled_rows, scaled), scaled.launcher.launch, can_overflow)
    if format.kind == "dense":
        runs = stack.table_kernel(DTYPES[format.name], decoding.dtype, device)
    else:
        runs = blocks.table_kernel(format.name, decoding.dtype, decoding.aligned, device)
    return TableKernel(functools.partial(_runs_rows, runs, decoding), runs.launcher.launch, can_overflow)


def _runs_rows(kernel: RunsKernel, decoding: Decoding, jobs: list[Job], addresses: Addresses) -> tuple[bytes, int]:
    block = decoding.format.block
    block_bytes = decoding.format.block_bytes
    staged = addresses[STAGED]
    table = []
    tiles = 0
    for job in jobs:
        form = job.transfer.form
        destination = addresses[job.transfer.destination] + job.destination_offset + job.start * form.outer.stride
        values = job.iterations * form.nbytes // block_bytes * block
        # Otherwise the job is one run. So is a stacked copy, whose gaps were left behind on the host.
        run = form.inner[-1].size * block if form.inner and form.decoding else values
        row, own_tiles = kernel.row(tiles, staged + job.staged_offset, destination, values, run, _run_loops(form))
        table.append(row)
        tiles += own_tiles
    return b"".join(table), tiles


@functools.lru_cache(maxsize=4096)
def _run_loops(form: Form) -> RunLoops:
    around_runs = [*reversed(form.inner[:-1]), form.outer] if form.inner and form.decoding else []
    inner, middle, outer = [*around_runs, NO_LOOP, NO_LOOP, NO_LOOP][:3]
    return RunLoops(
        step=form.step,
        inner_size=inner.size,
        inner_stride=inner.stride,
        middle_size=middle.size,
        middle_stride=middle.stride,
        outer_stride=outer.stride,
    )


class _TileLayout(NamedTuple):
    """What is alike in all the jobs that take the same stored rows of like matrices."""

    layout: MatrixLayout
    corner_bytes: int  # from the matrix's own in the destination
    scales: tuple[tuple[int, int], ...]  # for each part, its bytes for one matrix, and where this cut's begin


@functools.lru_cache(maxsize=4096)
def _tile_layout(form: Form, start: int, iterations: int) -> _TileLayout:
    matrix = form.matrix
    assert matrix and form.decoding
    tile = tile_of(matrix, start, iterations)
    layout = MatrixLayout(
        rows=tile.rows,
        columns=tile.columns,
        row_bytes=form.row_bytes,
        groups=matrix.groups,
        row_stride=matrix.row_stride,
        column_stride=matrix.column_stride,
    )
    scales = tuple((part.matrix_bytes, used.start) for part, used in zip(matrix.scales, tile.scales, strict=True))
    return _TileLayout(layout, tile.corner * form.decoding.dtype.itemsize, scales)


def _scaled_rows(kernel: ScaledKernel, jobs: list[Job], addresses: Addresses) -> tuple[bytes, int]:
    staged = addresses[STAGED]
    slot = addresses[SCALES]
    table = []
    tiles = 0
    last_cut = None
    for job in jobs:
        transfer = job.transfer
        if (transfer.form, job.start, job.iterations) != last_cut:  # most jobs of experts are whole, like matrices
            last_cut = (transfer.form, job.start, job.iterations)
            layout, corner_bytes, scales = _tile_layout(*last_cut)
            tiles_of_a_job = kernel.tiles(layout)
        scale_addresses = []
        for number, (matrix_bytes, start) in enumerate(scales):
            scale_addresses.append(slot + transfer.scale_offsets[number] + job.box * matrix_bytes + start)
        destination = addresses[transfer.destination] + job.destination_offset + corner_bytes
        table.append(kernel.row(tiles, staged + job.staged_offset, destination, layout, scale_addresses))
        tiles += tiles_of_a_job
    return b"".join(table), tiles
