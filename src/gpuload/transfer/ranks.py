"""Ranks that make one call together, so that when one of them fails they all raise.

Every other collective follows a `check`. So whenever a rank fails, the others' next collective is a check, and it can
join that one to tell them. All collectives come from the caller's thread, and so in one order on every rank.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from gpuload.errors import printable
from gpuload.runtime.devices import Device, resolve_device

_TOLD = "_gpuload_told"  # marks an error that the other ranks know of, or can no longer be told of
_NO_GPU = -1  # with this index, `torch.cuda.device` does nothing


class Ranks:
    """A process group, and the device whose memory its collectives take."""

    def __init__(self, group: Any, device: Device | None) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, such as dist.group.WORLD: {group!r}")
        self.group = group
        self.size = group.size()
        self.rank = group.rank()
        self.device = _collective_device(str(dist.get_backend(group)), device)

    @contextmanager
    def collectives(self) -> Iterator[None]:
        """Run collectives in this. After an error here, the ranks are out of step and cannot be told of it."""
        gpu = self.device.index if self.device.type == "cuda" else _NO_GPU
        # A thread of gloo's writes the results, outside the caller's inference mode.
        with torch.cuda.device(gpu), torch.inference_mode(False):
            try:
                yield
            except BaseException as error:
                setattr(error, _TOLD, True)
                raise

    def check(self) -> None:
        """Raise if another rank has failed."""
        with self.collectives():
            failures = self._failures(None)
            if failures:
                lines = "; ".join(failures).split("\n")
                raise RuntimeError("\n".join(map(printable, lines)))

    def tell(self, error: BaseException) -> None:
        """Join the other ranks' next `check`, so that it raises."""
        if getattr(error, _TOLD, False):
            return
        setattr(error, _TOLD, True)
        cause = "it left the stream early" if isinstance(error, GeneratorExit) else f"{type(error).__name__}: {error}"
        with suppress(RuntimeError, ValueError), self.collectives():  # the group may be broken, or destroyed
            self._failures(cause)

    def exchange(self, mine: Any) -> list[Any]:
        """Every rank's value."""
        self.check()
        with self.collectives():
            return self._gathered(mine)

    def _failures(self, own_cause: str | None) -> list[str]:
        """A line for each rank that has failed. While none has, this costs one small all-reduce."""
        failed = torch.tensor([own_cause is not None], dtype=torch.int32, device=self.device)
        dist.all_reduce(failed, group=self.group)
        if not failed.item():
            return []
        causes = self._gathered(own_cause)
        return [f"rank {rank} of the group failed: {cause}" for rank, cause in enumerate(causes) if cause]

    def _gathered(self, mine: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, mine, self.group)
        return values


def _collective_device(backend: str, device: Device | None) -> torch.device:
    """The same kind on every rank, whatever each was asked to load onto."""
    if "nccl" not in backend:
        return torch.device("cpu")
    with suppress(RuntimeError, ValueError, TypeError):  # the load itself refuses a bad device, and tells the others
        chosen = resolve_device(device)
        if chosen.type == "cuda":
            return chosen
    return resolve_device("cuda")


@contextmanager
def together(group: Any, device: Device | None = None) -> Iterator[Ranks | None]:
    """No rank leaves without an error unless all do. Gives None if there is no group, or only one rank.

    Within it, pass on what it gives as the group, so that all of a call's collectives use one device.
    """
    if group is None:
        yield None
        return
    ranks = group if isinstance(group, Ranks) else Ranks(group, device)
    if ranks.size == 1:
        yield None
        return
    try:
        yield ranks
    except BaseException as error:
        ranks.tell(error)
        raise
    ranks.check()


def has_local_peers() -> bool:
    """Whether other ranks on this machine may be reading the same files."""
    for variable in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE":
        if variable in os.environ:
            return os.environ[variable] != "1"
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
