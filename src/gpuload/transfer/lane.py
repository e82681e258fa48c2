"""A worker thread's buffers and stream, and the path of one window through them."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch

from gpuload.quant.backends import kernels
from gpuload.runtime import devices, native
from gpuload.storage.store import PAGE
from gpuload.transfer import checks, tables
from gpuload.transfer.fetch import Fetcher
from gpuload.transfer.forms import Decoding
from gpuload.transfer.place import place
from gpuload.transfer.staging import Staging
from gpuload.transfer.tables import ROW_BYTES, TABLE_BYTES
from gpuload.transfer.windows import STAGED, Job, Window


@dataclass(eq=False)
class Flight:
    """A batch that is with the lanes: its memory, and what they have to tell the caller."""

    device: torch.device
    tensors: dict[int, torch.Tensor]  # by destination
    addresses: dict[int, int]
    allocated: Any  # an event, after which they are free to write
    side_windows: int  # these are the first to be handed out
    windows: int = 0
    outcomes: SimpleQueue[int | BaseException] = field(default_factory=SimpleQueue)  # for each, its bytes or its error
    warnings: list[str] = field(default_factory=list)
    overflowed: set[int] = field(default_factory=set)  # destinations
    failed: bool = False
    sides_ready: threading.Event | None = None  # or `failed`
    _sides_done: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def __post_init__(self) -> None:
        if self.side_windows:
            self.sides_ready = threading.Event()

    def side_window_done(self) -> None:
        if next(self._sides_done) == self.side_windows and self.sides_ready:
            self.sides_ready.set()

    def abandon(self) -> None:
        """No window of it is to wait, or to decode with sides that may be missing."""
        self.failed = True
        if self.sides_ready:
            self.sides_ready.set()


class Lane:
    """One window at a time: the overlap of reading, copying and decoding comes from having several lanes."""

    def __init__(self, number: int, staging: Staging, fetcher: Fetcher, backend: str) -> None:
        self.number = number
        self.staging = staging
        self.fetcher = fetcher
        self.backend = backend
        self.flight: Flight | None = None
        self.device: torch.device | None = None

        self.pinned = [_host_buffer(nbytes, staging.uses_cuda) for nbytes in (staging.sizes.buffer, TABLE_BYTES)]
        buffer, table = self.pinned
        skipped = -buffer.data_ptr() % PAGE
        self.host_address = buffer.data_ptr() + skipped
        self.host = native.memory_at(self.host_address, len(buffer) - skipped)
        self.table_address = table.data_ptr()
        self.table = native.memory_at(self.table_address, TABLE_BYTES)

    def close(self) -> None:
        self.fetcher.close()
        self.pinned.clear()

    def run(self, window: Window, flight: Flight) -> None:
        if flight is not self.flight:
            self._join(flight)
        direct = self.fetcher.goes_direct(window)
        try:
            if self.on_cpu and not (direct or window.has_gaps or window.screenings):
                self.fetcher.into_destinations(window, self.host, self.addresses)
            else:
                self.fetcher.into_buffer(window, self.host, direct)
                self._screen(window, flight)
                self._send(window)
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
        self.device_table, self.staged_address = self.staging.lane_addresses(device, self.number)
        self.kernels: dict[Decoding, Any] = {}
        self.device = device

    def _screen(self, window: Window, flight: Flight) -> None:
        for task, stored, at, nbytes in window.screenings:
            assert task.check
            data = self.host[at : at + nbytes]
            if warning := checks.screen(task.check, stored, data, task.form.row_bytes, task.form.gap):
                flight.warnings.append(warning)

    def _send(self, window: Window) -> None:
        for read in window.reads:
            for copy in read.copies:
                target = self.addresses[copy.destination] + copy.target
                source = self.host_address + copy.at
                if copy.gap:
                    rows = copy.nbytes // copy.row_bytes
                    self.copier.send_rows(target, source, rows, copy.row_bytes, copy.row_bytes + copy.gap)
                else:
                    self.copier.send(target, source, copy.nbytes)

    def _decode(self, window: Window, flight: Flight) -> None:
        if window.needs_sides and flight.sides_ready:
            flight.sides_ready.wait()
            if flight.failed:
                return
        used = 0  # bytes of the table
        for decoding, jobs in window.jobs.items():
            if decoding not in self.kernels:
                self.kernels[decoding] = tables.kernel_for(decoding, flight.device, self.backend)
            kernel = self.kernels[decoding]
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


def _host_buffer(nbytes: int, pinned: bool) -> torch.Tensor:
    if pinned:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return devices.empty([nbytes], torch.uint8, "cpu")
