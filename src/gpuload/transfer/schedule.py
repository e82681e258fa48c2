"""Size a load before it starts: its windows, its lanes, its plan, and the kernels that it will use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuload.quant.backends import choose_backend
from gpuload.runtime.limits import cores, round_up
from gpuload.storage.local import Folder
from gpuload.storage.store import PAGE, Tuning
from gpuload.transfer import agreement, plan, settings, staging
from gpuload.transfer.forms import GATHER, VECTOR, Decoding, Limits
from gpuload.transfer.plan import Batch
from gpuload.transfer.ranks import Ranks, has_local_peers
from gpuload.transfer.staging import SIDE_SLOTS, Sizes
from gpuload.transfer.targets import Target
from gpuload.transfer.windows import SLACK

READ_AHEAD = 256 << 20  # a stream's results that are allocated, but not yet the caller's
_WINDOWS_FOR_A_LANE = 4  # at the least, since pinning a buffer takes as long as several reads into it
# Above so many small copies, a kernel places them. Importing Triton just for that takes as long as many thousands.
_FEW_COPIES = 4096
_FEW_COPIES_BESIDE_KERNELS = 256


class Schedule(NamedTuple):
    batches: list[Batch]
    limits: Limits
    most_reads: int  # in a window
    sizes: Sizes
    gathering: frozenset[torch.device]  # where small copies are placed by the stacking kernel
    decodings: list[tuple[Decoding, torch.device]]  # in the order of their first use
    nbytes: int  # stored
    io: str
    shared: bool = False  # ranks share the reading


def _tuning(targets: Sequence[Target]) -> Tuning:
    for target in targets:
        for piece in target.tensor.pieces:
            return piece.stored[0].blob.store.tuning
    return Folder.tuning


def default_lanes(tuning: Tuning) -> int:
    return min(max(cores(), tuning.fewest_lanes), tuning.most_lanes)


def _default_window(least: int, largest: int, nbytes: int, lanes: int, bounded: bool) -> int:
    """With its slack it is a power of two, as torch rounds pinned memory up to one."""
    wanted = nbytes // (lanes * _WINDOWS_FOR_A_LANE)
    if bounded:  # so that what a stream reads ahead keeps its lanes busy
        wanted = min(wanted, READ_AHEAD // (2 * lanes))
    buffer = min(max(wanted, least), largest)
    return (1 << (buffer.bit_length() - 1)) - SLACK


def _proposal(targets: Sequence[Target], bounded: bool, ranks: Ranks | None) -> tuple[int, int]:
    """The lanes and the window that this process would choose by itself."""
    chosen = settings.current()
    tuning = _tuning(targets)
    lanes = chosen.threads or default_lanes(tuning)
    largest = tuning.window if any(target.device.type == "cuda" for target in targets) else tuning.cpu_window
    if ranks and ranks.wire.type == "cuda":  # each lane has a second buffer there
        largest //= 2
    window = _default_window(tuning.least_window, largest, _stored_bytes(targets), lanes, bounded)
    return lanes, chosen.staging_bytes or window


def _stored_bytes(targets: Sequence[Target]) -> int:
    return sum([target.tensor.nbytes for target in targets])


def schedule(targets: Sequence[Target], backend: str, bounded: bool, ranks: Ranks | None) -> Schedule:
    """Raises if the results of a load that is not `bounded` would not fit."""
    lanes, window = _proposal(targets, bounded, ranks)
    if ranks is None:
        return _alone(_fitted(targets, _sized(targets, lanes, window, backend, bounded), bounded))

    agreement.require_same_call(ranks, targets, bounded)
    files = agreement.files_of(targets)
    same_slices = agreement.have_same_slices(ranks, targets)
    agreement.require_same_files(ranks, files, same_slices)
    lanes, window = map(min, zip(*ranks.exchange((lanes, window)), strict=True))
    own = _sized(targets, lanes, window, backend, bounded)
    plans = ranks.exchange((agreement.plan_digest(own.batches, files), own.limits, own.most_reads))
    if not same_slices or len(set(plans)) > 1:
        return _alone(_fitted(targets, own, bounded))

    # Shares are rounded up, so together they may reach a little past their window.
    sizes = own.sizes._replace(buffer=own.sizes.buffer + max(VECTOR * ranks.size - PAGE, 0))
    if ranks.wire.type == "cuda":
        sizes = sizes._replace(wire=ranks.wire, used=sizes.used | {ranks.wire})
    sizes = _fitted(targets, own._replace(sizes=sizes), bounded).sizes
    return own._replace(sizes=sizes._replace(lanes=min(ranks.exchange(sizes.lanes))), shared=True)


def _alone(own: Schedule) -> Schedule:
    """Where other ranks may read the same bytes for themselves, the page cache at least spares the disk."""
    return own._replace(io="buffered") if own.io == "auto" and has_local_peers() else own


def _fitted(targets: Sequence[Target], own: Schedule, bounded: bool) -> Schedule:
    if bounded:
        return own
    in_order = [targets[result.target] for batch in own.batches for result in batch.begun]
    return own._replace(sizes=staging.fitted(own.sizes, [(target.device, target.allocations) for target in in_order]))


def _sized(targets: Sequence[Target], lanes: int, window: int, backend: str, bounded: bool) -> Schedule:
    tuning = _tuning(targets)
    limits = Limits(window, tuning.gap, tuning.row_gap)
    batches = plan.batches(targets, limits, bounded)

    decodings: dict[tuple[Decoding, torch.device], None] = {}
    small_copies = 0
    all_boxes = 0
    spanned = 0  # bytes of the files, with the gaps
    for batch in batches:
        for task in (*batch.side_tasks, *batch.tasks):
            form = task.form
            boxes = len(task.stored) * len(form.boxes)
            all_boxes += boxes
            spanned += boxes * form.outer.size * form.outer.pitch
            window = max(window, form.least_span)
            if form.decoding:
                decodings[form.decoding, batch.device] = None
            elif form.is_small_copy:
                small_copies += boxes

    used = frozenset(batch.device for batch in batches)
    by_triton = {device for device in used if choose_backend(backend, device) == "triton"}
    few = _FEW_COPIES_BESIDE_KERNELS if any(decoding.kernel for decoding, _ in decodings) else _FEW_COPIES
    gathering = frozenset(by_triton if small_copies > few else ())
    in_order = [*((GATHER, device) for device in gathering), *decodings]
    sides = [batch.side_bytes for batch in batches if batch.side_bytes]
    sizes = Sizes(
        lanes=min(lanes, max(1 + spanned // window, all_boxes // tuning.most_reads)),
        buffer=window + SLACK,
        side=round_up(max(sides, default=0), 256),
        side_slots=min(len(sides), SIDE_SLOTS),
        used=used,
        staged=frozenset(device for _, device in in_order),
        by_torch=frozenset(device for decoding, device in in_order if not (decoding.kernel and device in by_triton)),
    )
    limits = limits._replace(window=window)
    io = settings.current().io
    return Schedule(batches, limits, tuning.most_reads, sizes, gathering, in_order, _stored_bytes(targets), io)
