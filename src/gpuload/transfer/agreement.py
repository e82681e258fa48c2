"""Before ranks share their reads: do they load the same tensors, from the same files, by the same plan?"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from gpuload.errors import CheckpointError, printable
from gpuload.storage.store import Blob
from gpuload.transfer.plan import Batch
from gpuload.transfer.ranks import Ranks
from gpuload.transfer.targets import Target

_SAMPLES = 256  # over all the files
_LEAST_SAMPLES = 4  # of one
_SAMPLE_BYTES = 256


def _digest(values: Iterable[object]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        digest.update(repr(value).encode())
    return digest.digest()


def _all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)


def files_of(targets: Sequence[Target]) -> list[Blob]:
    """In the order in which a plan reads them."""
    blobs = {}
    for target in targets:
        for piece in target.tensor.pieces:
            for own in (piece, *(part_piece for part in piece.parts for part_piece in part.pieces)):
                blobs |= {stored.blob.location: stored.blob for stored in own.stored}
    return [blobs[location] for location in sorted(blobs)]


def require_same_call(ranks: Ranks, targets: Sequence[Target], bounded: bool) -> None:
    wanted = [f"'{target.name}' as {target.dtype}" for target in targets]
    wanted.append("a stream" if bounded else "no more")
    if _all_equal(ranks.exchange(_digest(wanted))):
        return
    first, *others = ranks.exchange(wanted)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                cause = f"where rank 0 loads {ours}, rank {rank} loads {theirs}"
                raise ValueError(printable(f"the ranks of a group must make the same call, but {cause}"))


def have_same_slices(ranks: Ranks, targets: Sequence[Target]) -> bool:
    """False for shards, of which each rank has its own."""
    slices = ((target.tensor.shape, [piece.offset for piece in target.tensor.pieces]) for target in targets)
    firsts = (piece.name for target in targets for piece in target.tensor.pieces)
    return _all_equal(ranks.exchange(_digest(slices) + _digest(firsts)))


def require_same_files(ranks: Ranks, files: Sequence[Blob], same_slices: bool) -> None:
    """Copies on several hosts have their own paths and times, so samples of their bytes are compared instead."""
    if same_slices:
        keyed = {str(number): blob for number, blob in enumerate(files)}
    else:  # shards may lie in different files, so only those that all ranks read are compared
        keyed = {blob.basename: blob for blob in files}
    everyones = ranks.exchange({key: (blob.location, blob.size, repr(blob.version)) for key, blob in keyed.items()})
    if same_slices and not _all_equal([len(theirs) for theirs in everyones]):
        raise CheckpointError("the ranks of a group must load the same checkpoint, but theirs differ in their files")

    common = [key for key in sorted(keyed) if all(key in theirs for theirs in everyones)]
    doubtful = [key for key in common if not _all_equal([theirs[key] for theirs in everyones])]
    if not doubtful:
        return
    count = max(_SAMPLES // len(doubtful), _LEAST_SAMPLES)
    first, *others = ranks.exchange({key: _sampled(keyed[key], count) for key in doubtful})
    for rank, other in enumerate(others, 1):
        for key in doubtful:
            if other[key] != first[key]:
                cause = f"rank 0's {everyones[0][key][0]} differs from rank {rank}'s {everyones[rank][key][0]}"
                raise CheckpointError(printable(f"the ranks of a group must load the same checkpoint, but {cause}"))


def _sampled(blob: Blob, count: int) -> bytes:
    offsets = [max(blob.size - _SAMPLE_BYTES, 0) * number // (count - 1) for number in range(count)]
    return _digest([blob.size, *(blob.read(offset, _SAMPLE_BYTES) for offset in offsets)])


def plan_digest(batches: Sequence[Batch], files: Sequence[Blob]) -> bytes:
    """Of all that decides which bytes each window holds, and when the caller waits for it."""
    numbers = {blob.location: number for number, blob in enumerate(files)}
    facts: list[object] = []
    for batch in batches:
        facts.append((len(batch.side_tasks), len(batch.tasks), len(batch.begun), len(batch.finished), batch.nbytes))
        for task in batch.side_tasks + batch.tasks:
            form = task.form
            facts.append((form.outer.size, form.outer.pitch, form.granule, form.gap, task.offset))
            facts.append([offset for offset, _ in form.boxes])
            facts.append([(numbers[stored.blob.location], stored.offset) for stored in task.stored])
    return _digest(facts)
