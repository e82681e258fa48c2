"""Size a load before it starts: its windows, its lanes, its plan, and the kernels that it will use."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gpuload.quant.backends import choose_backend
from gpuload.runtime.limits import cores, round_up
from gpuload.storage.local import Folder
from gpuload.storage.store import PAGE, Tuning
from gpuload.transfer import agreement, plan, settings, staging
from gpuload.transfer.forms import STACKED_COPY, VECTOR, Decoding, Limits
from gpuload.transfer.plan import Batch
from gpuload.transfer.ranks import Ranks, has_local_peers
from gpuload.transfer.staging import BUFFER_ALIGNMENT, SIDE_SLOTS, Sizes
from gpuload.transfer.targets import Target
from gpuload.transfer.windows import SLACK

READ_AHEAD = 256 << 20  # a stream's results that are allocated, but not yet the caller's
# Above so many small copies, a kernel places them. Importing Triton just for that takes as long as many thousands.
_FEW_COPIES = 4096
_FEW_COPIES_BESIDE_KERNELS = 256


class Schedule(NamedTuple):
    """All that the executor needs to know before the first read."""

    batches: list[Batch]
    limits: Limits
    sizes: Sizes
    stacking_devices: frozenset[torch.device]  # where small copies are placed by the stacking kernel
    decodings: list[tuple[Decoding, torch.device]]  # in the order of their first use
    nbytes: int  # stored
    io: str  # one of settings.IO_MODES
    shares_reads: bool = False  # with the other ranks


@dataclass
class _Survey:
    """What a plan's tasks add up to."""

    decodings: dict[tuple[Decoding, torch.device], None] = field(default_factory=dict)  # an ordered set
    boxes: int = 0
    small_copies: int = 0
    spanned_bytes: int = 0  # of the files, with the gaps
    least_window: int = 0  # that holds every cut which cannot be made smaller


def schedule(targets: Sequence[Target], backend: str, streaming: bool, ranks: Ranks | None) -> Schedule:
    """Raises if the results would not fit, unless they are streamed, or if the ranks' calls differ."""
    lanes, window = _lanes_and_window(targets, streaming, ranks)
    if ranks is None:
        return _alone(targets, _planned(targets, lanes, window, backend, streaming), streaming)

    agreement.require_same_call(ranks, targets, streaming)
    files = agreement.files_of(targets)
    same_slices = agreement.have_same_slices(ranks, targets)
    agreement.require_same_files(ranks, files, same_slices)
    all_lanes, all_windows = zip(*ranks.exchange((lanes, window)), strict=True)
    own = _planned(targets, min(all_lanes), min(all_windows), backend, streaming)
    plans = ranks.exchange((agreement.plan_digest(own.batches, files), own.limits))
    if same_slices and len(set(plans)) == 1:
        return _shared(targets, own, streaming, ranks)
    return _alone(targets, own, streaming)


def default_lanes(tuning: Tuning) -> int:
    """One for each core, within the store's bounds."""
    return min(max(cores(), tuning.fewest_lanes), tuning.most_lanes)


def _tuning(targets: Sequence[Target]) -> Tuning:
    """That of the first file's store."""
    for target in targets:
        for piece in target.tensor.pieces:
            return piece.stored[0].blob.store.tuning
    return Folder.tuning


def _stored_bytes(targets: Sequence[Target]) -> int:
    return sum([target.tensor.nbytes for target in targets])


def _lanes_and_window(targets: Sequence[Target], streaming: bool, ranks: Ranks | None) -> tuple[int, int]:
    """What this process would choose by itself."""
    chosen = settings.current()
    tuning = _tuning(targets)
    lanes = chosen.threads or default_lanes(tuning)
    if chosen.staging_bytes:
        return lanes, chosen.staging_bytes

    uses_cuda = any(target.device.type == "cuda" for target in targets)
    largest = tuning.window if uses_cuda else tuning.cpu_window
    if ranks and ranks.device.type == "cuda":  # each lane has a second buffer there
        largest //= 2
    wanted = _stored_bytes(targets) // (lanes * tuning.windows_for_a_lane)
    if streaming:  # so that what it reads ahead keeps its lanes busy
        wanted = min(wanted, READ_AHEAD // (2 * lanes))
    buffer = min(max(wanted, tuning.least_window), largest)
    power_of_two = 1 << (buffer.bit_length() - 1)  # torch would round pinned memory up to one
    return lanes, power_of_two - SLACK


def _planned(targets: Sequence[Target], lanes: int, window: int, backend: str, streaming: bool) -> Schedule:
    """The plan, and the staging that it needs if memory is no object."""
    tuning = _tuning(targets)
    limits = Limits(window, tuning.gap, tuning.row_gap, tuning.most_reads)
    batches = plan.batches(targets, limits, streaming)
    survey = _survey(batches)
    window = max(window, survey.least_window)

    devices = frozenset(batch.device for batch in batches)
    by_triton = frozenset(device for device in devices if choose_backend(backend, device) == "triton")
    uses_kernels = any(decoding.kernel for decoding, _ in survey.decodings)
    few_copies = _FEW_COPIES_BESIDE_KERNELS if uses_kernels else _FEW_COPIES
    stacking_devices = by_triton if survey.small_copies > few_copies else frozenset()
    decodings = [(STACKED_COPY, device) for device in stacking_devices]
    decodings += survey.decodings

    windows_by_bytes = 1 + survey.spanned_bytes // window
    windows_by_reads = survey.boxes // tuning.most_reads
    side_sizes = [batch.side_bytes for batch in batches if batch.side_bytes]
    sizes = Sizes(
        lanes=min(lanes, max(windows_by_bytes, windows_by_reads)),
        buffer=window + SLACK,
        side=round_up(max(side_sizes, default=0), BUFFER_ALIGNMENT),
        side_slots=min(len(side_sizes), SIDE_SLOTS),
        devices=devices,
        staged=frozenset(device for _, device in decodings),
        by_torch=frozenset(device for decoding, device in decodings if not (decoding.kernel and device in by_triton)),
    )
    return Schedule(
        batches=batches,
        limits=limits._replace(window=window),
        sizes=sizes,
        stacking_devices=stacking_devices,
        decodings=decodings,
        nbytes=_stored_bytes(targets),
        io=settings.current().io,
    )


def _survey(batches: Sequence[Batch]) -> _Survey:
    survey = _Survey()
    for batch in batches:
        for task in batch.side_tasks + batch.tasks:
            form = task.form
            boxes = len(task.stored) * len(form.boxes)
            survey.boxes += boxes
            survey.spanned_bytes += boxes * form.outer.size * form.outer.pitch
            survey.least_window = max(survey.least_window, form.least_span)
            if form.decoding:
                survey.decodings[form.decoding, batch.device] = None
            elif form.is_small_copy:
                survey.small_copies += boxes
    return survey


def _alone(targets: Sequence[Target], own: Schedule, streaming: bool) -> Schedule:
    """For a process that reads all of its bytes itself."""
    if own.io == "auto" and has_local_peers():  # they may read the same bytes, and the page cache spares the disk
        own = own._replace(io="buffered")
    if streaming:
        return own
    return own._replace(sizes=_fitted(own.sizes, targets, own.batches))


def _shared(targets: Sequence[Target], own: Schedule, streaming: bool, ranks: Ranks) -> Schedule:
    """For ranks that have one plan, and each read a share of every window."""
    # Each share is rounded up to a VECTOR, so those of very many ranks reach beyond the page that a buffer has spare.
    overreach = max(VECTOR * ranks.size - PAGE, 0)
    sizes = own.sizes._replace(buffer=own.sizes.buffer + overreach)
    if ranks.device.type == "cuda":
        sizes = sizes._replace(all_gather_gpu=ranks.device)
    if not streaming:
        sizes = _fitted(sizes, targets, own.batches)
    fewest_lanes = min(ranks.exchange(sizes.lanes))
    return own._replace(sizes=sizes._replace(lanes=fewest_lanes), shares_reads=True)


def _fitted(sizes: Sizes, targets: Sequence[Target], batches: Sequence[Batch]) -> Sizes:
    allocations = []  # in the order in which they will be made, which decides torch's rounding
    for batch in batches:
        for result in batch.begun:
            allocations.append((batch.device, targets[result.target].allocations))
    return staging.fitted(sizes, allocations)
