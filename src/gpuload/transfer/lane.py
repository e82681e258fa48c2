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
from gpuload.transfer.sharing import AllGather
from gpuload.transfer.staging import Staging
from gpuload.transfer.tables import ROW_BYTES, TABLE_BYTES
from gpuload.transfer.windows import STAGED, Job, Window


class Lane:
    """One window at a time: the overlap of reading, copying and decoding comes from having several lanes."""

    # These follow the device of the flight that the lane is working on.
    on_cpu: bool
    copier: native.HostCopier
    device_table_address: int
    staged_address: int
    kernels: dict[Decoding, Any]
    # And this follows the flight: the address of each destination, STAGED included.
    addresses: dict[int, int]

    def __init__(self, number: int, staging: Staging, fetcher: Fetcher, backend: str) -> None:
        self.number = number
        self.staging = staging
        self.fetcher = fetcher
        self.backend = backend
        self.flight: Flight | None = None
        self.device: torch.device | None = None

        unaligned = devices.host_buffer(staging.sizes.buffer, pinned=staging.uses_cuda)
        to_next_page = -unaligned.data_ptr() % PAGE
        buffer = unaligned[to_next_page:]
        table = devices.host_buffer(TABLE_BYTES, pinned=staging.uses_cuda)
        self.memory = {"buffer": buffer, "table": table}  # which keeps the addresses and views below alive
        self.host_address = buffer.data_ptr()
        self.host = native.memory_at(self.host_address, len(buffer))
        self.table_address = table.data_ptr()
        self.table = native.memory_at(self.table_address, TABLE_BYTES)
        self.whole_buffer = range(len(buffer))

    def close(self) -> None:
        self.fetcher.close()
        self.memory.clear()

    def run(self, window: Window, flight: Flight, all_gather: AllGather | None) -> None:
        """Fetch, copy and decode. When this returns, the window's values are in their destinations."""
        if flight is not self.flight:
            self._join(flight)
        direct = self.fetcher.goes_direct(window)
        try:
            if all_gather:
                gathered_address = self._fetch_together(window, all_gather, direct)
                if flight.failed:
                    return
                self._send(window, flight, gathered_address)
            elif self.on_cpu and not (direct or window.has_gaps or window.checked):
                self.fetcher.into_destinations(window, self.host, self.addresses)
            else:
                self.fetcher.into_buffer(window, self.host, direct, self.whole_buffer)
                self._send(window, flight, self.host_address)
            if window.jobs:
                self._decode(window, flight)
        finally:
            self.copier.synchronize()  # on errors too, since the buffers are about to be reused or freed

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
        self.device_table_address, self.staged_address = self.staging.lane_addresses(device, self.number)
        self.kernels = {}
        self.device = device

    def _fetch_together(self, window: Window, all_gather: AllGather, direct: bool) -> int:
        """Returns the address at which the whole window then lies: on the host, or on the GPU that gathered it."""
        share = all_gather.share
        self.fetcher.into_buffer(window, self.host, direct, share)
        gpu = self.staging.sizes.all_gather_gpu
        if gpu is None:
            all_gather.wait_for_others(self.memory["buffer"])
            return self.host_address

        buffer = self.staging.all_gather_buffer(self.number)
        with torch.cuda.device(gpu):
            copier = native.copier(gpu, self.number)
            copier.wait_for(self.staging.allocated[gpu])
            copier.send(buffer.data_ptr() + share.start, self.host_address + share.start, len(share))
            copier.synchronize()
            all_gather.wait_for_others(buffer)
            if self.device == gpu and not window.checked:
                return buffer.data_ptr()
            # Checks read the bytes on the host, and another device takes them from there.
            copier.receive(self.host_address, buffer.data_ptr(), all_gather.nbytes)
            copier.synchronize()
        return self.host_address

    def _check(self, window: Window, flight: Flight) -> None:
        for task, stored, buffer_offset, nbytes in window.checked:
            assert task.check
            data = self.host[buffer_offset : buffer_offset + nbytes]
            warning = checks.run(task.check, stored, data, task.form.row_bytes, task.form.gap)
            if warning:
                flight.warnings.append(warning)

    def _send(self, window: Window, flight: Flight, window_address: int) -> None:
        """Queue the window's copies, once its bytes have passed their checks."""
        if window.checked:
            self._check(window, flight)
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
            if decoding not in self.kernels:
                self.kernels[decoding] = tables.kernel_for(decoding, flight.device, self.backend)
            kernel = self.kernels[decoding]
            if decoding.format.scheme and not flight.wait_for_sides():
                return
            if kernel is None:
                self._place(decoding, jobs, flight)
            else:
                self._launch(kernel, decoding, jobs, table_offset, flight)
                table_offset += len(jobs) * ROW_BYTES

    def _launch(self, kernel: Any, decoding: Decoding, jobs: list[Job], table_offset: int, flight: Flight) -> None:
        """Decode all the jobs by one launch. Their rows go into both copies of the table, from `table_offset`."""
        rows, tiles = tables.rows(kernel, decoding, jobs, self.addresses)
        in_table = slice(table_offset, table_offset + len(rows))
        on_host = self.table_address + table_offset
        on_device = self.device_table_address + table_offset
        self.table[in_table] = rows
        self.copier.send(on_device, on_host, len(rows))
        kernel.launcher.launch(on_device, len(jobs), tiles, self.copier.handle)
        if decoding.dtype is torch.float16:  # the kernel flags the rows of jobs that overflowed
            self.copier.receive(on_host, on_device, len(rows))
            self.copier.synchronize()
            for number in kernels("tables").overflowed(self.table[in_table]):
                flight.overflowed.add(jobs[number].task.destination)

    def _place(self, decoding: Decoding, jobs: list[Job], flight: Flight) -> None:
        """Decode the jobs one by one, through torch."""
        self.copier.synchronize()
        tensors = flight.tensors | {STAGED: self.staging.lane_buffer(flight.device, self.number)}
        with self.staging.scratch(flight.device), torch.inference_mode():  # which may write to any tensor
            for job in jobs:
                overflowed = place(decoding, job, tensors, self.backend)
                if overflowed:
                    flight.overflowed.add(job.task.destination)
