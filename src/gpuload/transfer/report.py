"""What a finished load did, for `WeightMap.report` and for the log."""

import logging
from dataclasses import dataclass

from gpuload.display import size_text
from gpuload.errors import printable

_logger = logging.getLogger("gpuload")

_BOTTLENECKS = {
    "storage": "reading was the bottleneck",
    "ranks": "waiting for the other ranks was the bottleneck",
    "device": "allocating, copying and decoding were the bottleneck",
    "caller": "the caller's own code was the bottleneck",
    "open": "opening the files was the bottleneck",
}


@dataclass(frozen=True)
class Report:
    """The figures of one load. `dataclasses.asdict` gives them as plain values."""

    source: str  # the first of its files
    tensors: int
    bytes_stored: int  # what those take in their files
    bytes_read: int  # from storage, by this process
    requests: int  # that it made for those, retries included
    retries: int  # requests that were made again, after a failure or a stall
    read_mode: str  # "buffered", "direct" or "remote"; several are joined by " and "
    seconds: float
    phases: dict[str, float]  # the seconds of "open", "plan" and "transfer"
    waits: dict[str, float]  # the seconds that it waited for "storage", "ranks", "device" and "caller"
    backend: str  # "triton" or "torch"
    devices: tuple[str, ...]
    lanes: int  # the threads that read
    ranks: int  # that shared the reading

    @property
    def timing(self) -> str:
        """The time, its phases and the rate, as text."""
        phases = ", ".join(f"{name} {seconds:.3f}" for name, seconds in self.phases.items())
        rate = self.bytes_stored / self.seconds / 1e9
        return f"{self.seconds:.3f} s ({phases}): {rate:.2f} GB/s, {self.lanes} lanes, {self.backend} backend"

    @property
    def bottleneck(self) -> str:
        """A sentence on where most of the time went."""
        spent = self.waits | {"open": self.phases["open"]}
        cause = max(spent, key=spent.__getitem__)
        share = f"{spent[cause] / self.seconds:.0%} of the time"
        return f"{_BOTTLENECKS[cause].capitalize()} ({share}), with {self._reads}."

    @property
    def _reads(self) -> str:
        return f"{self.requests} {self.read_mode or 'other'} read(s), {self.retries} of them retries"

    def __str__(self) -> str:
        devices = " and ".join(self.devices) or "no device"
        what = f"{self.tensors} tensors from {printable(self.source)} onto {devices}"
        read = f"{size_text(self.bytes_read)} read"
        if self.ranks > 1:
            read += f" of {size_text(self.bytes_stored)} that {self.ranks} ranks shared"
        return f"{what}, {read}, in {self.timing}. {self.bottleneck}"


def log(report: Report) -> None:
    _logger.info("loaded %s", report, extra={"report": report})
