"""Size a load before it starts: its windows, its batches, its staging and the kernels that it will use."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gpuload.quant.backends import choose_backend
from gpuload.runtime.limits import local_ranks, round_up
from gpuload.storage.collector import pause_collector
from gpuload.storage.local import Folder
from gpuload.storage.store import Blob, Tuning
from gpuload.storage.urls import is_url
from gpuload.transfer.plan import batches as batching
from gpuload.transfer.plan import budget, windows
from gpuload.transfer.plan.batches import Batch, Transfer
from gpuload.transfer.plan.budget import Budget
from gpuload.transfer.plan.forms import STACKED_COPY, Decoding, WindowLimits
from gpuload.transfer.plan.targets import Target
from gpuload.transfer.plan.windows import SLACK, PlacedBox, Window

READ_AHEAD = 256 << 20  # a stream's results that are allocated, but not yet the caller's
# Above so many small copies, a kernel places them. Importing Triton just for that takes as long as many thousands.
_FEW_COPIES = 4096
_FEW_COPIES_BESIDE_KERNELS = 256


class Plan(NamedTuple):
    """All that one rank knows of its load before the first read.

    For a 4 GB Q4_K_M GGUF bound for one GPU, it has five batches, a window of 32 MiB, and two decodings: Q4_K and Q6_K.
    """

    batches: list[Batch]
    limits: WindowLimits
    budget: Budget  # what it would like; `fit` cuts that to the memory that is free
    files: dict[str, Blob]  # by location
    stacking_devices: frozenset[torch.device]  # where small copies are placed by the stacking kernel
    decodings: list[tuple[Decoding, torch.device]]  # in the order of their first use
    nbytes: int  # that the targets take in their files
    first_depth: int  # how many windows are fetched at once, until the store shows what it wants
    is_depth_fixed: bool
    io: str  # one of budget.IO_MODES


def plan(targets: Sequence[Target], backend: str, streaming: bool, exchanges_on_a_gpu: bool = False) -> Plan:
    chosen = budget.read_environment()
    tuning = _tuning(targets)
    nbytes = sum([target.tensor.nbytes for target in targets])
    lanes = chosen.threads or budget.default_lanes()
    depth = chosen.threads or max(lanes, tuning.least_depth // min(local_ranks(), 2))

    uses_cuda = any(target.device.type == "cuda" for target in targets)
    largest = tuning.window if uses_cuda else tuning.cpu_window
    if exchanges_on_a_gpu:  # a round takes its part of that GPU's staging
        largest = min(largest, 8 << 20)
    if chosen.threads:  # each of which is a lane
        largest = min(largest, max(budget.LANES_BYTES // lanes, tuning.least_window))
    wanted = min(max(nbytes // (depth * tuning.windows_for_a_thread), tuning.least_window), largest)
    power_of_two = 1 << (wanted.bit_length() - 1)  # so that the next load can use the same pinned buffers
    window = chosen.staging_bytes or power_of_two - SLACK

    limits = WindowLimits(window, tuning.gap, tuning.row_gap, tuning.most_reads)
    batches = batching.batches(targets, limits, streaming)
    transfers = [transfer for batch in batches for transfer in batch.scale_transfers + batch.transfers]
    forms = {transfer.form for transfer in transfers}
    window = max([window] + [form.least_span for form in forms])  # it must hold each cut that cannot be made smaller

    devices = frozenset(batch.device for batch in batches)
    by_triton = frozenset(device for device in devices if choose_backend(backend, device) == "triton")
    decodings = _decodings(batches)
    stacking_devices = by_triton if _has_many_small_copies(transfers, decodings) else frozenset()
    decodings = [(STACKED_COPY, device) for device in stacking_devices] + decodings

    files = {stored.blob.location: stored.blob for transfer in transfers for stored in transfer.stored}
    scale_sizes = [batch.scale_bytes for batch in batches if batch.scale_bytes]
    if uses_cuda and not chosen.threads:  # a few lanes fill the bus, while the other threads read
        lanes = min(lanes, max(budget.LANES_BYTES // (window + SLACK), 1))
    wanted_budget = Budget(
        lanes=min(lanes, _about_how_many_windows(transfers, window, tuning)),
        buffer=window + SLACK,
        fetch_copies=2 if any(map(is_url, files)) else 1,  # a response comes whole, in memory of its own
        slot_bytes=round_up(max(scale_sizes, default=0), budget.ALIGNMENT),
        scale_slots=min(len(scale_sizes), budget.SCALE_SLOTS),
        devices=devices,
        staged=frozenset(device for _, device in decodings),
        by_torch=frozenset(device for decoding, device in decodings if not (decoding.kernel and device in by_triton)),
    )
    return Plan(
        batches=batches,
        limits=limits._replace(window=window),
        budget=wanted_budget,
        files=files,
        stacking_devices=stacking_devices,
        decodings=decodings,
        nbytes=nbytes,
        first_depth=depth,
        is_depth_fixed=chosen.threads is not None,
        io=chosen.io,
    )


def _tuning(targets: Sequence[Target]) -> Tuning:
    """How the store of the first file is best read."""
    for target in targets:
        for piece in target.tensor.pieces:
            return piece.stored[0].blob.store.tuning
    return Folder.tuning


def _decodings(batches: Sequence[Batch]) -> list[tuple[Decoding, torch.device]]:
    in_order: dict[tuple[Decoding, torch.device], None] = {}
    for batch in batches:
        for decoding in dict.fromkeys([transfer.form.decoding for transfer in batch.scale_transfers + batch.transfers]):
            if decoding:
                in_order[decoding, batch.device] = None
    return list(in_order)


def _has_many_small_copies(transfers: Sequence[Transfer], decodings: Sequence[tuple[Decoding, torch.device]]) -> bool:
    small_copies = sum(
        [len(transfer.stored) * len(transfer.form.boxes) for transfer in transfers if transfer.form.is_small_copy]
    )
    uses_kernels = any(decoding.kernel for decoding, _ in decodings)
    return small_copies > (_FEW_COPIES_BESIDE_KERNELS if uses_kernels else _FEW_COPIES)


def _about_how_many_windows(transfers: Sequence[Transfer], window: int, tuning: Tuning) -> int:
    boxes = 0
    spanned_bytes = 0
    for transfer in transfers:
        count = len(transfer.stored) * len(transfer.form.boxes)
        boxes += count
        spanned_bytes += count * transfer.form.box_span
    return max(1 + spanned_bytes // window, boxes // tuning.most_reads)


def fit(plan: Plan, targets: Sequence[Target], streaming: bool) -> Budget:
    """The plan's budget, within the memory that is free. Raises if the results do not fit, unless they are streamed."""
    results = [] if streaming else [(target.device, target.allocations) for target in targets]
    return budget.fit(plan.budget, results)


class Phase(NamedTuple):
    """A batch's scales, or its other transfers. A rank's phases are fetched and placed in order."""

    batch: int
    has_scales: bool
    boxes: list[PlacedBox]


def phases(plan: Plan) -> Iterator[Phase]:
    for number, batch in enumerate(plan.batches):
        if batch.scale_transfers:
            yield Phase(number, True, windows.boxes_in_file_order(batch.scale_transfers))
        yield Phase(number, False, windows.boxes_in_file_order(batch.transfers))


def windows_of(plan: Plan, phase: Phase, limits: WindowLimits) -> Iterator[Window]:
    stack_copies = plan.batches[phase.batch].device in plan.stacking_devices
    return windows.windows(phase.boxes, phase.batch, phase.has_scales, limits, stack_copies)


def windows_to_fetch(plan: Plan, phase: Phase) -> Iterator[Window]:
    """A phase's windows, each cut only when it is asked for, so that the first is read at once."""
    ordered = windows_of(plan, phase, plan.limits)
    if plan.batches[phase.batch].device.type == "cpu" and phase.boxes:
        with pause_collector():
            return iter(windows.spread(list(ordered), plan.budget.lanes))
    return ordered


def io_alone(plan: Plan) -> str:
    """The mode for a rank with no group. Its neighbours may read the same bytes, and the page cache spares the disk."""
    return "buffered" if plan.io == "auto" and local_ranks() > 1 else plan.io
