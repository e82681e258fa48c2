"""What a finished load did, for `WeightMap.report` and for the log."""

import logging
from dataclasses import dataclass

from gpuload.errors import printable
from gpuload.manifest import size_text

_logger = logging.getLogger("gpuload")


@dataclass(frozen=True)
class Report:
    """The figures of one load. `dataclasses.asdict` gives them as plain values."""

    source: str  # the first of its files
    tensors: int
    bytes_stored: int  # what those take in their files
    bytes_read: int  # from storage, by this process
    seconds: float
    phases: dict[str, float]  # the seconds of "open", "plan" and "transfer"
    backend: str  # "triton" or "torch"
    devices: tuple[str, ...]
    lanes: int
    ranks: int  # that shared the reading

    @property
    def timing(self) -> str:
        """The time, its phases and the rate, as text."""
        phases = ", ".join(f"{name} {seconds:.3f}" for name, seconds in self.phases.items())
        rate = self.bytes_stored / self.seconds / 1e9
        return f"{self.seconds:.3f} s ({phases}): {rate:.2f} GB/s, {self.lanes} lanes, {self.backend} backend"

    def __str__(self) -> str:
        devices = " and ".join(self.devices) or "no device"
        what = f"{self.tensors} tensors from {printable(self.source)} onto {devices}"
        read = f"{size_text(self.bytes_read)} read"
        if self.ranks > 1:
            read += f" of {size_text(self.bytes_stored)} that {self.ranks} ranks shared"
        return f"{what}, {read}, in {self.timing}"


def log(report: Report) -> None:
    _logger.info("loaded %s", report, extra={"report": report})
