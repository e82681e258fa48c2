"""Jobs as the rows of a table, and the kernels that take them. Importing this imports Triton."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan.batches import SIDES
from gpuload.transfer.plan.forms import NO_LOOP, Decoding, Form
from gpuload.transfer.plan.matrices import tile_of
from gpuload.transfer.plan.windows import STAGED, Job
from gpuload_kernels import blocks, scaled_table, stack, tables
from gpuload_kernels.rounding import INTERPRETED
from gpuload_kernels.scaled_table import MatrixLayout, ScaledKernel
from gpuload_kernels.tables import RunLoops, RunsKernel

Addresses = Mapping[int, int]  # by destination


class TableKernel(NamedTuple):
    """A compiled kernel, as a lane uses it."""

    rows: Callable[[list[Job], Addresses], tuple[bytes, int]]  # the jobs' table, and their tiles in all
    launch: Callable[[int, int, int, int], None]  # of the table's address, the jobs, the tiles and a stream
    can_overflow: bool  # it flags the rows of jobs that overflow float16

    def overflowed(self, table: memoryview) -> list[int]:
        """The numbers of those jobs, in a table that was copied back."""
        return tables.overflowed(table)


@functools.cache
def kernel_for(decoding: Decoding, device: torch.device) -> TableKernel | None:
    """Compile it. None if the jobs are to be placed one by one instead."""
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
        form = job.task.form
        destination = addresses[job.task.destination] + job.destination_offset + job.start * form.outer.stride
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


class _Cut(NamedTuple):
    """What is alike in all the jobs that take the same stored rows of like matrices."""

    layout: MatrixLayout
    corner_bytes: int  # from the matrix's own in the destination
    sides: tuple[tuple[int, int], ...]  # for each side, its bytes for one matrix, and where this cut's begin


@functools.lru_cache(maxsize=4096)
def _cut(form: Form, start: int, iterations: int) -> _Cut:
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
    sides = tuple((side.matrix_bytes, used.start) for side, used in zip(matrix.sides, tile.sides, strict=True))
    return _Cut(layout, tile.corner * form.decoding.dtype.itemsize, sides)


def _scaled_rows(kernel: ScaledKernel, jobs: list[Job], addresses: Addresses) -> tuple[bytes, int]:
    staged = addresses[STAGED]
    slot = addresses[SIDES]
    table = []
    tiles = 0
    last_cut = None
    for job in jobs:
        task = job.task
        if (task.form, job.start, job.iterations) != last_cut:  # most jobs of experts are whole, like matrices
            last_cut = (task.form, job.start, job.iterations)
            layout, corner_bytes, sides = _cut(*last_cut)
            tiles_of_a_job = kernel.tiles(layout)
        side_addresses = []
        for number, (matrix_bytes, start) in enumerate(sides):
            side_addresses.append(slot + task.side_offsets[number] + job.box * matrix_bytes + start)
        destination = addresses[task.destination] + job.destination_offset + corner_bytes
        table.append(kernel.row(tiles, staged + job.staged_offset, destination, layout, side_addresses))
        tiles += tiles_of_a_job
    return b"".join(table), tiles
