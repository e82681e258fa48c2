"""Jobs as the rows of a table, and the kernels that take them."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from gpuload.quant.backends import kernels, with_triton
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.forms import Decoding, Form, Loop
from gpuload.transfer.plan import SIDES
from gpuload.transfer.windows import MOST_JOBS, STAGED, Job, tile_of

ROW_BYTES = 128
TABLE_BYTES = MOST_JOBS * ROW_BYTES
_SIDE_COLUMNS = {"scales": 0, "zeros": 1, "groups": 2, "global_scale": 3}

_compiled: dict[tuple[Decoding, torch.device], Any] = {}
_compiling = threading.Lock()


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
    make_row = _scaled_row if decoding.format.scheme else _runs_row
    table = []
    tiles = 0
    for job in jobs:
        row, own_tiles = make_row(kernel, decoding, job, tiles, addresses)
        table.append(row)
        tiles += own_tiles
    return b"".join(table), tiles


def _runs_row(kernel: Any, decoding: Decoding, job: Job, first_tile: int, addresses: Mapping[int, int]) -> Any:
    form = job.task.form
    source = addresses[STAGED] + job.staged
    target = addresses[job.task.destination] + job.target + job.start * form.outer.stride
    values = job.iterations * form.nbytes // decoding.format.block_bytes * decoding.format.block
    if form.decoding is None or not form.inner:
        return kernel.row(first_tile, source, target, values, values, (form.step, 1, 0, 1, 0, 0))
    run = form.inner[-1].size * decoding.format.block
    return kernel.row(first_tile, source, target, values, run, _around_runs(form))


def _around_runs(form: Form) -> tuple[int, ...]:
    """The step, and the three loops that place runs. The outermost of them needs no size."""
    unused = Loop(1, 0, 0)
    inner, middle, outer, *_ = *reversed(form.inner[:-1]), form.outer, unused, unused
    return form.step, inner.size, inner.stride, middle.size, middle.stride, outer.stride


def _scaled_row(kernel: Any, decoding: Decoding, job: Job, first_tile: int, addresses: Mapping[int, int]) -> Any:
    form = job.task.form
    assert form.matrix
    tile = tile_of(job, decoding.dtype.itemsize)
    parts = [0] * len(_SIDE_COLUMNS)
    for part, side in zip(decoding.format.parts[1:], tile.sides, strict=True):
        parts[_SIDE_COLUMNS[part.role]] = addresses[SIDES] + side.start
    codes = addresses[STAGED] + job.staged
    target = addresses[job.task.destination] + tile.target
    layout = (form.row_bytes, form.matrix.groups, form.matrix.row_stride, form.matrix.column_stride)
    return kernel.row(first_tile, codes, target, tile.rows, tile.columns, layout, parts)
