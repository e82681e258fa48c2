"""Which files the ranks have in common. They share only those that are certain to be the same."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gpuload.errors import CheckpointError, printable
from gpuload.storage.store import Blob
from gpuload.storage.waiting import map_concurrently
from gpuload.transfer.group.ranks import Ranks
from gpuload.transfer.plan.forms import WindowLimits
from gpuload.transfer.plan.schedule import Plan

_SAVING_RANK = re.compile(r"shard-\d+")  # torch.distributed.checkpoint puts parts of one tensor in such files
_SAMPLES = 256  # over all the files
_LEAST_SAMPLES = 4  # of one
_SAMPLE_BYTES = 256
_SAMPLES_AT_ONCE = 32


class _RankFile(NamedTuple):
    """A file as one rank sees it."""

    rank: int
    location: str
    identity: str
    contents: Hashable  # files with the same stand for each other: the first tensor that the rank takes, and whose part


class _Intent(NamedTuple):
    files: list[_RankFile]
    limits: WindowLimits
    streaming: bool


class Agreement(NamedTuple):
    """The shared files, numbered alike on every rank."""

    numbers: dict[str, int]  # by this rank's location, for those that it reads
    holders: list[list[int]]  # for each, the ranks that read it
    limits: WindowLimits  # that every rank can follow


def agree(plan: Plan, streaming: bool, ranks: Ranks, meanwhile: Callable[[], None]) -> Agreement:
    """Find the files to share. Raises on every rank if their calls or their checkpoints differ."""
    intents = ranks.gather(_Intent(_own_files(plan, ranks.rank), plan.limits, streaming), meanwhile)
    if len({intent.streaming for intent in intents}) > 1:
        raise ValueError("the ranks of a group must make the same call, but only some of them asked for a stream")
    files = [file for intent in intents for file in intent.files]

    # A copy on each host is read fastest by that host, whose ranks share its page cache.
    copies = _sets_of_copies(files)
    if copies:
        _require_alike(copies, plan, ranks, meanwhile)
    copied = {file.identity for alike in copies for file in alike}
    holders: dict[str, list[int]] = defaultdict(list)
    for file in files:
        if file.identity not in copied and file.rank not in holders[file.identity]:
            holders[file.identity].append(file.rank)

    shared = [identity for identity, holding in holders.items() if len(holding) > 1]
    number_of = {identity: number for number, identity in enumerate(shared)}
    own = intents[ranks.rank].files
    all_limits = [intent.limits for intent in intents if intent.files] or [plan.limits]
    return Agreement(
        numbers={file.location: number_of[file.identity] for file in own if file.identity in number_of},
        holders=[holders[identity] for identity in shared],
        limits=WindowLimits(*map(min, zip(*all_limits, strict=True))),
    )


def _own_files(plan: Plan, rank: int) -> list[_RankFile]:
    first_tensors: dict[str, str] = {}
    for batch in plan.batches:
        for transfer in batch.transfers:
            for stored in transfer.stored:
                first_tensors.setdefault(stored.blob.location, stored.name)
    files = []
    for location, blob in sorted(plan.files.items()):
        saving_rank = _SAVING_RANK.match(blob.basename)
        contents = (first_tensors.get(location, location), saving_rank and saving_rank[0])
        files.append(_RankFile(rank, location, blob.store.identity(blob), contents))
    return files


def _sets_of_copies(files: Sequence[_RankFile]) -> list[list[_RankFile]]:
    """Files that ought to be equal, but are not known to be: they hold one tensor, or have one path or URL."""
    by_contents: dict[Hashable, list[_RankFile]] = defaultdict(list)
    by_location: dict[str, list[_RankFile]] = defaultdict(list)
    for file in files:
        by_contents[file.contents].append(file)
        by_location[file.location].append(file)

    sets = []
    for alike in (*by_contents.values(), *by_location.values()):
        one_for_each_rank = len({file.rank for file in alike}) == len(alike)
        if one_for_each_rank and len({file.identity for file in alike}) > 1:
            sets.append(alike)
    return sets


def _require_alike(copies: list[list[_RankFile]], plan: Plan, ranks: Ranks, meanwhile: Callable[[], None]) -> None:
    """Raise if samples of the copies differ. Each rank reads its own copy, so a missed difference mixes nothing."""
    own = {file.location for alike in copies for file in alike if file.rank == ranks.rank}
    count = max(_SAMPLES // len(copies), _LEAST_SAMPLES)
    digests = ranks.gather({location: _sample(plan.files[location], count) for location in own}, meanwhile)
    for first, *others in copies:
        for other in others:
            if digests[other.rank][other.location] != digests[first.rank][first.location]:
                cause = f"rank {first.rank}'s {first.location} differs from rank {other.rank}'s {other.location}"
                raise CheckpointError(printable(f"the ranks of a group must load the same checkpoint, but {cause}"))


def _sample(blob: Blob, count: int) -> bytes:
    """A digest of the file's size, and of evenly spaced samples from its first bytes to its last."""
    last_offset = max(blob.size - _SAMPLE_BYTES, 0)
    offsets = [last_offset * number // (count - 1) for number in range(count)]
    at_once = 1 if blob.store.is_local else _SAMPLES_AT_ONCE
    samples = map_concurrently(lambda offset: blob.read(offset, _SAMPLE_BYTES), offsets, at_once)
    return hashlib.sha256(b"".join([str(blob.size).encode(), *samples])).digest()
