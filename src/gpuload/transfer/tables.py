"""Jobs as the rows of a table, and the kernels that take them."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import torch

from gpuload.quant.backends import kernels, with_triton
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.forms import NO_LOOP, Decoding, Form
from gpuload.transfer.matrices import tile_of
from gpuload.transfer.plan import SIDES
from gpuload.transfer.windows import MOST_JOBS, STAGED, Job

ROW_BYTES = 128
TABLE_BYTES = MOST_JOBS * ROW_BYTES
_NO_LOOPS_AROUND = (NO_LOOP.size, NO_LOOP.stride, NO_LOOP.size, NO_LOOP.stride, NO_LOOP.stride)

_compiled: dict[tuple[Decoding, torch.device], Any] = {}
_compiling = threading.Lock()


def _renew_lock() -> None:
    """The thread that may hold it does not exist in a forked child."""
    global _compiling
    _compiling = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def kernel_for(decoding: Decoding, device: torch.device, backend: str) -> Any:
    """The table kernel, compiled on first use. None if the jobs are to be placed one by one instead."""
    if not decoding.kernel:
        return None

    def compile_once() -> Any:
        with _compiling:
            if (decoding, device) not in _compiled:
                _compiled[decoding, device] = _compile(decoding, device)
        return _compiled[decoding, device]

    # Each lane asks again, and need not wait for a kernel that another thread is compiling.
    if backend != "torch" and device.type == "cuda" and (decoding, device) in _compiled:
        return _compiled[decoding, device]
    return with_triton(backend, device, compile_once)


def _compile(decoding: Decoding, device: torch.device) -> Any:
    if device.type == "cuda" and kernels("rounding").INTERPRETED:  # the interpreter cannot follow a device address
        return None
    table_kernel = kernels(decoding.kernel).table_kernel
    format = decoding.format
    if format.kind == "dense":
        return table_kernel(DTYPES[format.name], decoding.dtype, device)
    if format.kind == "blocks":
        return table_kernel(format.name, decoding.dtype, decoding.aligned, device)
    dtypes = {part.role: DTYPES[part.format] for part in format.parts}
    return table_kernel(format.scheme, dtypes, decoding.dtype, decoding.aligned, device)


def rows(kernel: Any, decoding: Decoding, jobs: list[Job], addresses: Mapping[int, int]) -> tuple[bytes, int]:
    """The table for jobs of one decoding, and their tiles in all. A launch has one program for each tile."""
    make_rows = _scaled_rows if decoding.format.scheme else _runs_rows
    return make_rows(kernel, decoding, jobs, addresses)


def _runs_rows(kernel: Any, decoding: Decoding, jobs: list[Job], addresses: Mapping[int, int]) -> tuple[bytes, int]:
    block = decoding.format.block
    block_bytes = decoding.format.block_bytes
    staged = addresses[STAGED]
    table = []
    tiles = 0
    for job in jobs:
        form = job.task.form
        destination = addresses[job.task.destination] + job.destination_offset + job.start * form.outer.stride
        values = job.iterations * form.nbytes // block_bytes * block
        if form.inner and form.decoding:
            run = form.inner[-1].size * block
            loops = _loops_around_runs(form)
        else:  # the job is one run; so is a stacked copy, whose gaps were left behind on the host
            run = values
            loops = (form.step, *_NO_LOOPS_AROUND)
        row, own_tiles = kernel.row(tiles, staged + job.staged_offset, destination, values, run, loops)
        table.append(row)
        tiles += own_tiles
    return b"".join(table), tiles


def _loops_around_runs(form: Form) -> tuple[int, ...]:
    """The step, and the three loops that place runs. The outermost of them needs no size."""
    innermost_first = [*reversed(form.inner[:-1]), form.outer, NO_LOOP, NO_LOOP]
    inner, middle, outer = innermost_first[:3]
    return form.step, inner.size, inner.stride, middle.size, middle.stride, outer.stride


def _scaled_rows(kernel: Any, decoding: Decoding, jobs: list[Job], addresses: Mapping[int, int]) -> tuple[bytes, int]:
    itemsize = decoding.dtype.itemsize
    staged = addresses[STAGED]
    slot = addresses[SIDES]
    table = []
    tiles = 0
    for job in jobs:
        task = job.task
        matrix = task.form.matrix
        assert matrix
        tile = tile_of(matrix, job.start, job.iterations)
        side_addresses = []
        for side_offset, side, tile_bytes in zip(task.side_offsets, matrix.sides, tile.sides, strict=True):
            side_addresses.append(slot + side_offset + job.box * side.matrix_bytes + tile_bytes.start)
        codes = staged + job.staged_offset
        destination = addresses[task.destination] + job.destination_offset + tile.corner * itemsize
        layout = (task.form.row_bytes, matrix.groups, matrix.row_stride, matrix.column_stride)
        row, own_tiles = kernel.row(tiles, codes, destination, tile.rows, tile.columns, layout, side_addresses)
        table.append(row)
        tiles += own_tiles
    return b"".join(table), tiles
