"""Before ranks share their reads: do they load the same tensors, from the same files, by the same plan?"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpuload.errors import CheckpointError, printable
from gpuload.lazy import LazyTensor
from gpuload.storage.store import Blob
from gpuload.transfer.plan import Batch
from gpuload.transfer.ranks import Ranks
from gpuload.transfer.targets import Target

_SAMPLES = 256  # over all the files
_LEAST_SAMPLES = 4  # of one
_SAMPLE_BYTES = 256
_SAME_CHECKPOINT = "the ranks of a group must load the same checkpoint"


class _Identity(NamedTuple):
    """Two ranks that have the same one have the same file."""

    location: str
    size: int
    version: str


def _digest(values: Iterable[object]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        digest.update(repr(value).encode())
    return digest.digest()


def _all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)


def files_of(targets: Sequence[Target]) -> list[Blob]:
    """In the order in which a plan reads them."""
    by_location: dict[str, Blob] = {}

    def add_files(tensor: LazyTensor) -> None:
        for piece in tensor.pieces:
            for stored in piece.stored:
                by_location[stored.blob.location] = stored.blob
            for part in piece.parts:
                add_files(part)

    for target in targets:
        add_files(target.tensor)
    return [by_location[location] for location in sorted(by_location)]


def require_same_call(ranks: Ranks, targets: Sequence[Target], streaming: bool) -> None:
    """Every rank must ask for the same names and dtypes, and all or none for a stream."""
    wanted = [f"'{target.name}' as {target.dtype}" for target in targets]
    wanted.append("a stream" if streaming else "no more")  # so that a list which is only shorter differs too
    if _all_equal(ranks.exchange(_digest(wanted))):
        return
    first, *others = ranks.exchange(wanted)
    for rank, other in enumerate(others, start=1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                cause = f"where rank 0 loads {ours}, rank {rank} loads {theirs}"
                raise ValueError(printable(f"the ranks of a group must make the same call, but {cause}"))


def have_same_slices(ranks: Ranks, targets: Sequence[Target]) -> bool:
    """False for shards, of which each rank has its own."""
    slices = []
    for target in targets:
        starts = [(piece.name, piece.offset) for piece in target.tensor.pieces]
        slices.append((target.tensor.shape, starts))
    return _all_equal(ranks.exchange(_digest(slices)))


def require_same_files(ranks: Ranks, files: Sequence[Blob], same_slices: bool) -> None:
    """Copies on several hosts have their own paths and times, so samples of their bytes are compared instead."""
    if same_slices:
        by_key = {str(number): blob for number, blob in enumerate(files)}
    else:  # shards may lie in different files, so only those that all ranks read are compared
        by_key = {blob.basename: blob for blob in files}
    own = {key: _Identity(blob.location, blob.size, repr(blob.version)) for key, blob in by_key.items()}
    identities = ranks.exchange(own)
    if same_slices and not _all_equal([len(theirs) for theirs in identities]):
        raise CheckpointError(f"{_SAME_CHECKPOINT}, but theirs differ in their files")

    common = [key for key in sorted(by_key) if all(key in theirs for theirs in identities)]
    doubtful = [key for key in common if not _all_equal([theirs[key] for theirs in identities])]
    if not doubtful:
        return
    count = max(_SAMPLES // len(doubtful), _LEAST_SAMPLES)
    samples = ranks.exchange({key: _sampled(by_key[key], count) for key in doubtful})
    for rank in range(1, ranks.size):
        for key in doubtful:
            if samples[rank][key] != samples[0][key]:
                ours = identities[0][key].location
                theirs = identities[rank][key].location
                cause = f"rank 0's {ours} differs from rank {rank}'s {theirs}"
                raise CheckpointError(printable(f"{_SAME_CHECKPOINT}, but {cause}"))


def _sampled(blob: Blob, count: int) -> bytes:
    """A digest of the file's size, and of evenly spaced samples from its first bytes to its last."""
    last_offset = max(blob.size - _SAMPLE_BYTES, 0)
    samples = [blob.read(last_offset * number // (count - 1), _SAMPLE_BYTES) for number in range(count)]
    return _digest([blob.size, *samples])


def plan_digest(batches: Sequence[Batch], files: Sequence[Blob]) -> bytes:
    """Of all that decides which bytes each window holds, and when the caller waits for it."""
    file_numbers = {blob.location: number for number, blob in enumerate(files)}
    facts: list[object] = []
    for batch in batches:
        facts.append((len(batch.side_tasks), len(batch.tasks), len(batch.begun), len(batch.finished), batch.nbytes))
        for task in batch.side_tasks + batch.tasks:
            form = task.form
            facts.append((form.outer.size, form.outer.pitch, form.granule, form.gap, task.file_offset))
            facts.append([box.file_offset for box in form.boxes])
            facts.append([(file_numbers[stored.blob.location], stored.offset) for stored in task.stored])
    return _digest(facts)
