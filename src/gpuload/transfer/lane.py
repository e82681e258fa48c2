"""A worker thread's buffers and stream, and the path of one window through them."""

from typing import Any

import torch

from gpuload.quant.backends import kernels
from gpuload.runtime import devices, native
from gpuload.storage.store import PAGE
from gpuload.transfer import checks, tables
from gpuload.transfer.fetch import Fetcher
from gpuload.transfer.flight import Flight
from gpuload.transfer.forms import Decoding
from gpuload.transfer.place import place
from gpuload.transfer.sharing import Turn
from gpuload.transfer.staging import Staging
from gpuload.transfer.tables import ROW_BYTES, TABLE_BYTES
from gpuload.transfer.windows import STAGED, Job, Window


class Lane:
    """One window at a time: the overlap of reading, copying and decoding comes from having several lanes."""

    def __init__(self, number: int, staging: Staging, fetcher: Fetcher, backend: str) -> None:
        self.number = number
        self.staging = staging
        self.fetcher = fetcher
        self.backend = backend
        self.flight: Flight | None = None
        self.device: torch.device | None = None

        buffer = devices.host_buffer(staging.sizes.buffer, staging.uses_cuda)
        buffer = buffer[-buffer.data_ptr() % PAGE :]
        table = devices.host_buffer(TABLE_BYTES, staging.uses_cuda)
        self.pinned = [buffer, table]
        self.whole = range(len(buffer))
        self.host_address = buffer.data_ptr()
        self.host = native.memory_at(self.host_address, len(buffer))
        self.table_address = table.data_ptr()
        self.table = native.memory_at(self.table_address, TABLE_BYTES)

    def close(self) -> None:
        self.fetcher.close()
        self.pinned.clear()

    def run(self, window: Window, flight: Flight, turn: Turn | None) -> None:
        if flight is not self.flight:
            self._join(flight)
        direct = self.fetcher.goes_direct(window)
        try:
            if turn:
                fetched = self._fetch_together(window, turn, direct)
                if flight.failed:
                    return
                self._send(window, flight, fetched)
            elif self.on_cpu and not (direct or window.has_gaps or window.screenings):
                self.fetcher.into_destinations(window, self.host, self.addresses)
            else:
                self.fetcher.into_buffer(window, self.host, direct, self.whole)
                self._send(window, flight, self.host_address)
            if window.jobs:
                self._decode(window, flight)
        finally:
            self.copier.synchronize()  # on errors too, since the buffers are about to be reused or freed

    def _fetch_together(self, window: Window, turn: Turn, direct: bool) -> int:
        """Returns the address at which the whole window then lies: on the host, or on the GPU that gathered it."""
        self.fetcher.into_buffer(window, self.host, direct, turn.share)
        wire = self.staging.sizes.wire
        if wire is None:
            turn.take(self.pinned[0])
            return self.host_address

        buffer = self.staging.wire_buffer(self.number)
        with torch.cuda.device(wire):
            copier = native.copier(wire, self.number)
            copier.wait_for(self.staging.allocated[wire])
            copier.send(buffer.data_ptr() + turn.share.start, self.host_address + turn.share.start, len(turn.share))
            copier.synchronize()
            turn.take(buffer)
            if self.device == wire and not window.screenings:
                return buffer.data_ptr()
            copier.receive(self.host_address, buffer.data_ptr(), turn.nbytes)
            copier.synchronize()
        return self.host_address

    def _join(self, flight: Flight) -> None:
        if flight.device != self.device:
            self._move_to(flight.device)
        self.copier.wait_for(flight.allocated)
        self.addresses = flight.addresses | {STAGED: self.staged_address}
        self.flight = flight

    def _move_to(self, device: torch.device) -> None:
        self.on_cpu = device.type == "cpu"
        if not self.on_cpu:
            torch.cuda.set_device(device)  # or this thread would open a context on GPU 0
        self.copier = native.copier(device, self.number)
        self.copier.wait_for(self.staging.allocated[device])
        self.device_table, self.staged_address = self.staging.lane_addresses(device, self.number)
        self.kernels: dict[Decoding, Any] = {}
        self.device = device

    def _screen(self, window: Window, flight: Flight) -> None:
        for task, stored, at, nbytes in window.screenings:
            assert task.check
            data = self.host[at : at + nbytes]
            if warning := checks.screen(task.check, stored, data, task.form.row_bytes, task.form.gap):
                flight.warnings.append(warning)

    def _send(self, window: Window, flight: Flight, fetched: int) -> None:
        """`fetched` is the address of the window's bytes."""
        if window.screenings:
            self._screen(window, flight)
        for read in window.reads:
            for copy in read.copies:
                target = self.addresses[copy.destination] + copy.target
                source = fetched + copy.at
                if copy.gap:
                    rows = copy.nbytes // copy.row_bytes
                    self.copier.send_rows(target, source, rows, copy.row_bytes, copy.row_bytes + copy.gap)
                else:
                    self.copier.send(target, source, copy.nbytes)

    def _decode(self, window: Window, flight: Flight) -> None:
        used = 0  # bytes of the table
        for decoding, jobs in window.jobs.items():
            if decoding not in self.kernels:
                self.kernels[decoding] = tables.kernel_for(decoding, flight.device, self.backend)
            kernel = self.kernels[decoding]
            if decoding.format.scheme and not flight.wait_for_sides():
                return
            if kernel is None:
                self._place(decoding, jobs, flight)
            else:
                self._launch(kernel, decoding, jobs, used, flight)
                used += len(jobs) * ROW_BYTES

    def _launch(self, kernel: Any, decoding: Decoding, jobs: list[Job], at: int, flight: Flight) -> None:
        rows, tiles = tables.rows(kernel, decoding, jobs, self.addresses)
        self.table[at : at + len(rows)] = rows
        self.copier.send(self.device_table + at, self.table_address + at, len(rows))
        kernel.launcher.launch(self.device_table + at, len(jobs), tiles, self.copier.handle)
        if decoding.dtype is torch.float16:
            self.copier.receive(self.table_address + at, self.device_table + at, len(rows))
            self.copier.synchronize()
            for number in kernels("tables").overflowed(self.table[at : at + len(rows)]):
                flight.overflowed.add(jobs[number].task.destination)

    def _place(self, decoding: Decoding, jobs: list[Job], flight: Flight) -> None:
        self.copier.synchronize()
        tensors = flight.tensors | {STAGED: self.staging.lane_buffer(flight.device, self.number)}
        with self.staging.scratch(flight.device), torch.inference_mode():  # which may write to any tensor
            for job in jobs:
                if place(decoding, job, tensors, self.backend):
                    flight.overflowed.add(job.task.destination)
