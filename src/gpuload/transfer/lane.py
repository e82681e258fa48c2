"""A worker thread's buffers and stream, and the path of one chunk through them."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from gpuload.quant import memory
from gpuload.transfer import reads
from gpuload.transfer.place import SMALL_BYTES, place
from gpuload.transfer.plan import Chunk, Item
from gpuload.transfer.settings import PAGE


def streams(device: torch.device) -> Any:
    """The stream API of a device that runs asynchronously, else None."""
    return torch.cuda if device.type == "cuda" else None


@functools.cache
def _side_stream(api: Any, device: torch.device, number: int) -> Any:
    """The same for every load, because torch caches memory for each stream that ever allocated any."""
    return api.Stream(device)


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return _memory(tensor.data_ptr(), tensor.nbytes)


def _goes_by_dma(item: Item) -> bool:
    return item.verbatim and item.nbytes >= SMALL_BYTES


class Lane(threading.local):
    """Each thread sees its own. One chunk at a time: the overlap comes from having several lanes."""

    def __init__(self, capacity: int, backend: str, numbers: Iterator[int]) -> None:
        self.capacity, self.backend, self.numbers = capacity, backend, numbers
        self.hosts: dict[bool, torch.Tensor] = {}  # by whether it is pinned
        self.number: int | None = None

    @torch.inference_mode()
    def run(self, chunk: Chunk, direct: bool, allocated: Any) -> None:
        """`allocated` is an event on the caller's stream, after which the destinations' memory is free to write."""
        device = chunk.items[0].target.device
        api = streams(device)
        if api is None:
            self._run_on_host(chunk, direct)
            return
        api.set_device(device)  # or this thread would open a context on GPU 0
        host = self._read(chunk, direct, self._host(pinned=device.type == "cuda"))
        if self.number is None:
            self.number = next(self.numbers)
        stream = _side_stream(api, device, self.number)
        try:
            with api.stream(stream):
                stream.wait_event(allocated)
                self._send(chunk.items, host, device)
        finally:
            stream.synchronize()  # on errors too, since the buffers are about to be reused or freed

    def _send(self, items: list[Item], host: torch.Tensor, device: torch.device) -> None:
        staged: list[Item] = []
        staging = None
        for by_dma, group in groupby(items, lambda item: _goes_by_dma(item) or (item.verbatim and len(items) == 1)):
            run = list(group)
            if by_dma:
                for at, nbytes, piece, target, _, _ in run:
                    out = target.view(piece).as_strided((nbytes // target.dtype.itemsize,), (1,))
                    out.view(torch.uint8).copy_(host[at : at + nbytes], non_blocking=True)
            else:
                if staging is None:  # from this stream's own cache, so the same memory each time
                    staging = torch.empty(self.capacity, dtype=torch.uint8, device=device)
                span = slice(run[0].at, run[-1].at + run[-1].nbytes)
                staging[span].copy_(host[span], non_blocking=True)
                staged += run
        if staging is not None:
            place(staged, staging, self.backend)

    def _run_on_host(self, chunk: Chunk, direct: bool) -> None:
        host, items = self._host(pinned=False), chunk.items
        # What needs no change is a plain copy, unless Triton was asked for by name.
        plain = [item for item in items if item.verbatim and self.backend != "triton"]
        addresses = [
            target.address + target.start(piece) * target.dtype.itemsize for _, _, piece, target, _, _ in plain
        ]
        if direct or len(chunk.offsets) > 1:
            host = self._read(chunk, direct, host)
            source = host.data_ptr()
            for item, address in zip(plain, addresses, strict=True):
                ctypes.memmove(address, source + item.at, item.nbytes)
        else:  # the read itself can deal them out
            buffers, at, spare = list[memoryview](), 0, _bytes_of(host)
            for item, address in zip(plain, addresses, strict=True):
                buffers += spare[at : item.at], _memory(address, item.nbytes)
                at = item.at + item.nbytes
            reads.read_scattered(items[0].piece, chunk.offsets[0], [*buffers, spare[at : chunk.run]])
        if rest := [item for item in items if not (plain and item.verbatim)]:
            place(rest, host.clone() if host.data_ptr() % 8 else host, self.backend)

    def _read(self, chunk: Chunk, direct: bool, host: torch.Tensor) -> torch.Tensor:
        piece, skew = chunk.items[0].piece, None
        if direct and len(chunk.offsets) == 1:
            skew = reads.read_direct(piece, chunk.offsets[0], chunk.run, _bytes_of(host))
        if skew is None:
            reads.read_runs(piece, chunk.offsets, chunk.run, _bytes_of(host))
        return host[skew:]

    def _host(self, pinned: bool) -> torch.Tensor:
        if pinned not in self.hosts:
            size = self.capacity + 3 * PAGE
            buffer = (
                torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                if pinned
                else memory.empty([size], torch.uint8, "cpu")
            )
            self.hosts[pinned] = buffer[-buffer.data_ptr() % PAGE :]
        return self.hosts[pinned]
