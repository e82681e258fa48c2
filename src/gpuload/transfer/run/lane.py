"""A stream with its buffer on the device, and the way of one fetched window through them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from gpuload.errors import file_error
from gpuload.runtime import host_buffers, native
from gpuload.runtime.host_buffers import HostBuffer
from gpuload.transfer.plan import checks
from gpuload.transfer.plan.budget import ROW_BYTES, TABLE_BYTES
from gpuload.transfer.plan.forms import Decoding
from gpuload.transfer.plan.windows import STAGED, Job, Window
from gpuload.transfer.run.flight import Flight
from gpuload.transfer.run.place import place
from gpuload.transfer.run.staging import Staging

if TYPE_CHECKING:  # it imports Triton
    from gpuload.transfer.run.tables import TableKernel

Kernels = Mapping[tuple[Decoding, torch.device], "TableKernel"]  # torch does the decodings that have none


class Lane:
    """A stream and its device buffer, used by one thread at a time. Several lanes overlap copying with decoding."""

    # These follow the device of the flight that the lane is working on.
    copier: native.HostCopier
    device_table_address: int
    staged_address: int
    # And this follows the flight: the address of each destination, STAGED included.
    addresses: dict[int, int]

    def __init__(self, number: int, staging: Staging, kernels: Kernels, backend: str) -> None:
        self.number = number
        self.staging = staging
        self.kernels = kernels
        self.backend = backend
        self.flight: Flight | None = None
        self.table: HostBuffer | None = None  # the host's copy

    def place(self, window: Window, buffer: HostBuffer, flight: Flight) -> None:
        """Copy and decode. When this returns, the window's values are in their destinations."""
        if flight is not self.flight:
            self._join(flight)
        if window.checked:
            _check(window, buffer.view)
        try:
            self._send(window, buffer.address)
            if window.jobs:
                self._decode(window, flight)
        finally:
            self.copier.synchronize()  # on errors too, since the buffers are about to be reused or freed

    def close(self) -> None:
        if self.table:
            host_buffers.give_back([self.table])
            self.table = None

    def _join(self, flight: Flight) -> None:
        if self.flight is None or flight.device != self.flight.device:
            self.copier = self.staging.copier(flight.device, self.number)
            self.device_table_address, self.staged_address = self.staging.lane_addresses(flight.device, self.number)
        self.copier.wait_for(flight.allocated)
        self.addresses = flight.addresses | {STAGED: self.staged_address}
        self.flight = flight

    def _send(self, window: Window, window_address: int) -> None:
        for read in window.reads:
            for copy in read.copies:
                destination = self.addresses[copy.destination] + copy.destination_offset
                source = window_address + copy.buffer_offset
                if copy.gap:
                    rows = copy.nbytes // copy.row_bytes
                    self.copier.send_rows(destination, source, rows, copy.row_bytes, copy.row_bytes + copy.gap)
                else:
                    self.copier.send(destination, source, copy.nbytes)

    def _decode(self, window: Window, flight: Flight) -> None:
        table_offset = 0
        for decoding, jobs in window.jobs.items():
            kernel = self.kernels.get((decoding, flight.device))
            if kernel is None:
                self._decode_by_torch(decoding, jobs, flight)
            else:
                self._launch(kernel, jobs, table_offset)
                table_offset += len(jobs) * ROW_BYTES

    def _launch(self, kernel: TableKernel, jobs: list[Job], table_offset: int) -> None:
        """Decode all the jobs by one launch. Their rows go into both copies of the table, from `table_offset`."""
        if self.table is None:
            self.table = host_buffers.take(TABLE_BYTES, self.staging.gpu)
        rows, tiles = kernel.rows(jobs, self.addresses)
        in_table = self.table.view[table_offset : table_offset + len(rows)]
        on_host = self.table.address + table_offset
        on_device = self.device_table_address + table_offset
        in_table[:] = rows
        self.copier.send(on_device, on_host, len(rows))
        kernel.launch(on_device, len(jobs), tiles, self.copier.handle)
        if kernel.can_overflow:
            self.copier.receive(on_host, on_device, len(rows))
            self.copier.synchronize()
            for number in kernel.find_overflows(in_table):
                raise _overflow(jobs[number])

    def _decode_by_torch(self, decoding: Decoding, jobs: list[Job], flight: Flight) -> None:
        self.copier.synchronize()
        tensors = flight.tensors | {STAGED: self.staging.lane_buffer(flight.device, self.number)}
        with self.staging.scratch(flight.device), torch.inference_mode():  # which may write to any tensor
            for job in jobs:
                overflowed = place(decoding, job, tensors, self.backend)
                if overflowed:
                    raise _overflow(job)


def _check(window: Window, buffer: memoryview) -> None:
    for transfer, stored, buffer_offset, nbytes in window.checked:
        assert transfer.check
        data = buffer[buffer_offset : buffer_offset + nbytes]
        checks.run(transfer.check, stored, data, transfer.form.row_bytes, transfer.form.gap)


def _overflow(job: Job) -> Exception:
    stored = job.transfer.stored[job.box // len(job.transfer.form.boxes)]
    return file_error(stored.blob, "it overflows float16; use bfloat16", stored.name)
