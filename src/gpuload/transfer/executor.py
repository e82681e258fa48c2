"""The one loading loop: allocate destinations in file order, hand their chunks to the lanes, yield what is complete."""

import functools
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from gpuload.errors import warn
from gpuload.formats import DECODABLE
from gpuload.layout.packing import stacked_parts
from gpuload.lazy import Axis, LazyTensor, split
from gpuload.quant import decode, memory
from gpuload.quant.tensor import wrap
from gpuload.transfer import lane, reads, scaled, settings
from gpuload.transfer.plan import DTYPES, Chunk, Destination, Task, chunks, spread
from gpuload.transfer.targets import Target
from gpuload.transfer.workers import Outcomes, Workers

READ_AHEAD = 256 << 20  # memory that is taken but not yet the caller's
BATCH = 64 << 20  # of that, in one batch
PLANNED = 1 << 30  # stored bytes planned at once, so that reading starts while the rest is planned

Named = tuple[str, torch.Tensor]


@dataclass
class _Batch:
    held: int = 0
    planned: int = 0
    tasks: list[Task] = field(default_factory=list)
    jobs: int = 0
    outcomes: Outcomes = field(default_factory=Outcomes)
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)
    complete: deque[tuple[Target, torch.Tensor]] = field(default_factory=deque)


def transfer(
    targets: Sequence[Target], backend: str, progress: bool | None, bounded: bool = False
) -> Generator[Named, None, None]:
    """Yield each target, complete, in file order. With `bounded`, results count against the read-ahead."""
    options = settings.current()
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    total = sum(target.tensor.nbytes for target in targets) if progress else 0
    bar = tqdm(total=total, desc="gpuload", unit="B", unit_scale=True) if progress else None
    pool = Workers(options.threads)
    try:
        run = _Run(pool, options, backend, bar)
        for target in sorted(targets, key=_file_order):
            yield from run.add(target, bounded)
        run.submit()
        while run.flying:
            yield from run.land()
    finally:
        pool.stop()
        if bar is not None:
            bar.close()


def _file_order(target: Target) -> tuple[str, int]:
    return min([(piece.file.path, piece.offset) for piece in target.tensor.pieces], default=("", 0))


class _Run:
    def __init__(self, pool: Workers, options: settings.Settings, backend: str, bar: Any) -> None:
        self.pool, self.options, self.backend, self.bar = pool, options, backend, bar
        self.lane, self.counting = lane.Lane(options.staging_bytes, backend, itertools.count()), threading.Lock()
        self.open, self.flying = _Batch(), deque[_Batch]()
        self.is_cold = functools.cache(reads.is_cold)
        self.warm_up = functools.cache(decode.warm_up)

    def add(self, target: Target, bounded: bool) -> Iterator[Named]:
        yield from self.reserve(target.nbytes if bounded else 0)
        tensor, device = target.tensor, target.device
        if target.packed:
            format, lazy_parts, shape, transposed = target.packed
            parts = self.allocate(lazy_parts, device)
            out: torch.Tensor = wrap(format, parts, shape, tensor.shape, target.dtype, transposed)
            if format.scheme:
                self.open.afterwards.append(functools.partial(scaled.screen, tensor.pieces[0], parts))
        else:
            out = memory.empty(tensor.shape, target.dtype, device) if target.into is None else target.into
            self.read(tensor, out)
            for slab in scaled.slabs([piece for piece in tensor.pieces if piece.parts], Destination(out)):
                lazy_parts = stacked_parts(slab.tiles, [len(slab.tiles)])
                yield from self.reserve(sum(part.nbytes for part in lazy_parts.values()))
                # No local name for the parts: they must go as soon as their batch has landed.
                self.open.afterwards.append(
                    functools.partial(scaled.finish, slab, self.allocate(lazy_parts, device), self.backend)
                )
        self.open.complete.append((target, out))

    def allocate(self, parts: Mapping[str, LazyTensor], device: torch.device) -> dict[str, torch.Tensor]:
        tensors = {name: memory.empty(part.shape, DTYPES[part.format], device) for name, part in parts.items()}
        for name, part in parts.items():
            self.read(part, tensors[name])
        return tensors

    def read(self, tensor: LazyTensor, out: torch.Tensor) -> None:
        destination = Destination(out)
        self.open.tasks += [(piece, destination) for piece in tensor.pieces if not piece.parts]
        self.open.planned += out.nbytes
        self.open.devices.add(out.device)

    def reserve(self, nbytes: int) -> Iterator[Named]:
        def over_budget() -> bool:
            return sum(batch.held for batch in self.flying) + self.open.held + nbytes > READ_AHEAD

        # Also before yielding, since the caller may come back on another stream than these were allocated on.
        if self.open.held + nbytes > BATCH or self.open.planned > PLANNED or over_budget():
            self.submit()
        while self.flying and over_budget():
            yield from self.land()
        self.open.held += nbytes

    def submit(self) -> None:
        batch, self.open = self.open, _Batch()
        tasks, batch.tasks = batch.tasks, []
        self.flying.append(batch)
        allocated = {d: api.current_stream(d).record_event() for d in batch.devices if (api := lane.streams(d))}
        io = self.options.io
        planned: Iterable[Chunk] = chunks(tasks, self.options.staging_bytes)
        if not allocated:  # all for the CPU
            planned = spread(list(planned), self.options.threads)
        for chunk in planned:
            file, device = chunk.items[0].piece.file, chunk.items[0].target.device
            direct = io == "direct" or (io == "auto" and self.is_cold(file.path, file.identity[0]))
            self.pool.submit(functools.partial(self.work, chunk, direct, allocated.get(device)), batch.outcomes)
            batch.jobs += 1
        # Compile while the first bytes are read.
        for format, dtype, device in dict.fromkeys(
            (p.format, t.dtype, t.device) for p, t in tasks if p.format in DECODABLE
        ):
            if device.type == "cuda" and decode.choose_backend(self.backend, device) == "triton":
                self.warm_up(format, decode.exact_dtype(dtype), device)

    def work(self, chunk: Chunk, direct: bool, allocated: Any) -> None:
        self.lane.run(chunk, direct, allocated)
        if self.bar is not None:
            with self.counting:
                self.bar.update(min(sum(item.nbytes for item in chunk.items), self.bar.total - self.bar.n))

    def land(self) -> Iterator[Named]:
        batch = self.flying.popleft()
        for _ in range(batch.jobs):
            if error := batch.outcomes.get():
                raise error
        if batch.afterwards:
            with torch.inference_mode():
                while batch.afterwards:
                    batch.afterwards.pop(0)()
            for device in batch.devices:
                if api := lane.streams(device):
                    api.current_stream(device).synchronize()
        while batch.complete:
            _warn_of_overflow(*batch.complete[0], self.backend)
            yield batch.complete[0][0].name, batch.complete.popleft()[1]


def _warn_of_overflow(target: Target, out: torch.Tensor, backend: str) -> None:
    if target.dtype != torch.float16 or target.packed or target.tensor.format == "F16" or not out.numel():
        return
    if torch.stack(torch.aminmax(out)).isfinite().all():
        return
    # The file may hold infinities of its own, so look at it again in a dtype that loses nothing.
    for piece in (part for whole in target.tensor.pieces for part in split(whole, 4 << 20)):
        axes = [Axis(axis.size, axis.pitch, dim) for dim, axis in enumerate(piece.axes)]
        alone = LazyTensor(tuple(axis.size for axis in axes), piece.format, (piece.moved(axes, [0] * len(axes)),))
        for _, exact in transfer([Target("", alone, target.device, torch.float64)], backend, progress=False):
            if (exact.isfinite() & exact.half().isinf()).any():
                warn(f"{piece.file.path}: '{target.name}' overflows float16 and now holds infinities; use bfloat16")
                return
