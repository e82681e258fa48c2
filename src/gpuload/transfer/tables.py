"""Jobs as the rows of a table, and the kernels that take them."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import torch

from gpuload.quant.backends import kernels, with_triton
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.forms import Decoding, Form, Loop, tile_of
from gpuload.transfer.plan import SIDES
from gpuload.transfer.windows import MOST_JOBS, STAGED, Job

ROW_BYTES = 128
TABLE_BYTES = MOST_JOBS * ROW_BYTES
_NO_LOOP = Loop(1, 0, 0)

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
    """The table for jobs of one decoding, and the tiles in all."""
    make_rows = _scaled_rows if decoding.format.scheme else _runs_rows
    return make_rows(kernel, decoding, jobs, addresses)


def _runs_rows(kernel: Any, decoding: Decoding, jobs: list[Job], addresses: Mapping[int, int]) -> tuple[bytes, int]:
    block, block_bytes = decoding.format.block, decoding.format.block_bytes
    buffer = addresses[STAGED]
    table = []
    tiles = 0
    for job in jobs:
        form = job.task.form
        target = addresses[job.task.destination] + job.target + job.start * form.outer.stride
        values = job.iterations * form.nbytes // block_bytes * block
        if form.inner and form.decoding:
            run, loops = form.inner[-1].size * block, _around_runs(form)
        else:
            run, loops = values, (form.step, 1, 0, 1, 0, 0)
        row, own_tiles = kernel.row(tiles, buffer + job.staged, target, values, run, loops)
        table.append(row)
        tiles += own_tiles
    return b"".join(table), tiles


def _around_runs(form: Form) -> tuple[int, ...]:
    """The step, and the three loops that place runs. The outermost of them needs no size."""
    inner, middle, outer, *_ = *reversed(form.inner[:-1]), form.outer, _NO_LOOP, _NO_LOOP
    return form.step, inner.size, inner.stride, middle.size, middle.stride, outer.stride


def _scaled_rows(kernel: Any, decoding: Decoding, jobs: list[Job], addresses: Mapping[int, int]) -> tuple[bytes, int]:
    itemsize = decoding.dtype.itemsize
    buffer, slot = addresses[STAGED], addresses[SIDES]
    table = []
    tiles = 0
    for job in jobs:
        task = job.task
        matrix = task.form.matrix
        assert matrix
        tile = tile_of(matrix, job.start, job.iterations)
        side_addresses = []
        for first_matrix, side, own in zip(task.sides, matrix.sides, tile.sides, strict=True):
            side_addresses.append(slot + first_matrix + job.box * side.matrix_bytes + own.start)
        target = addresses[task.destination] + job.target + tile.target * itemsize
        layout = (task.form.row_bytes, matrix.groups, matrix.row_stride, matrix.column_stride)
        row, own_tiles = kernel.row(tiles, buffer + job.staged, target, tile.rows, tile.columns, layout, side_addresses)
        table.append(row)
        tiles += own_tiles
    return b"".join(table), tiles
