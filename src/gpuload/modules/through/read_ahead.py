"""Real values, for a loader that needs them. They are streamed ahead on a forecast, which only the speed depends on."""

import math
import re
from collections import OrderedDict
from collections.abc import Generator, Sequence

import torch

from gpuload.lazy import Lazy, Stored, from_stored
from gpuload.transfer.call import Call
from gpuload.transfer.plan.schedule import READ_AHEAD
from gpuload.transfer.plan.targets import Target, make_target, result_dtype
from gpuload.transfer.run.load import Load
from gpuload.weights import load_targets

SMALL_BYTES = 16 << 10  # reading a tensor of this size in vain costs less than a request of its own
_LEAST_FORECAST = 4 << 20
_GROWTH = 16  # of a forecast, over one that came true
_TRUSTED = 16  # while the loader needs values, one tensor in this many is still a stand-in, to learn when that ends
_NUMBERS = re.compile(r"\d+")

Given = Lazy | Stored  # a record each for 500,000 tensors keeps the collector busy, so a `Lazy` is made only if needed


def file_position(tensor: Lazy) -> tuple[str, int]:
    """Tensors are streamed in the order of this."""
    starts = [
        (stored.blob.location, stored.offset + piece.offset) for piece in tensor.pieces for stored in piece.stored
    ]
    return min(starts, default=("", 0))


class ValueReader:
    """Reads the loader's tensors by their positions in its order. It never waits for another rank.

    Names that differ only in their numbers are of one *kind*. The forecast is that the loader goes on in order, and
    needs the kinds that it has needed so far.
    """

    def __init__(
        self, names: Sequence[str], tensors: Sequence[Given], device: torch.device, decoded: torch.dtype
    ) -> None:
        self.names = names
        self.tensors = tensors
        self.device = device
        self.given = 0  # how many tensors the loader has seen
        self._decoded = decoded
        self._kinds: list[str] = []  # by position, from the first read on
        self._first_of_kind: dict[str, int] = {}
        self._needed_kinds: set[str] = set()
        self._taken: set[int] = set()
        self._trusted = range(0)  # positions

        self._ready: OrderedDict[int, torch.Tensor] = OrderedDict()  # oldest first
        self._ready_bytes = 0
        self._stream: Generator[tuple[str, torch.Tensor]] | None = None
        self._coming: dict[int, int] = {}  # for each position in the stream, the stream's bytes before it
        self._streamed_bytes = 0
        self._forecast_bytes = 0
        self._after_forecast: int | None = None  # the position that would have been next in it

    def lazy(self, position: int) -> Lazy:
        tensor = self.tensors[position]
        return from_stored(tensor) if isinstance(tensor, Stored) else tensor

    def dtype(self, position: int) -> torch.dtype:
        tensor = self.tensors[position]
        format = tensor.format if isinstance(tensor, Stored) else tensor.stored_as
        return result_dtype(format, None, self._decoded)

    def nbytes(self, position: int) -> int:
        return math.prod(self.tensors[position].shape) * self.dtype(position).itemsize

    def take_if_expected(self, position: int) -> torch.Tensor | None:
        """The values, if they are being read anyway and the loader is likely to need them."""
        trusted = self._trusted
        if position not in trusted or self._kinds[position] not in self._needed_kinds:
            return None
        if position not in self._ready and not self._is_near(position):
            return None
        values = self.take(position)
        self._trusted = trusted  # only the loader's own need is evidence
        return values

    def take(self, position: int) -> torch.Tensor:
        """The values, in memory that is the caller's own."""
        values = self.peek(position)
        self._taken.add(position)
        if position not in self._ready:
            return values
        if values.nbytes <= SMALL_BYTES:  # a pending copy may want it too
            return values.clone()
        self._ready_bytes -= values.nbytes
        return self._ready.pop(position)

    def peek(self, position: int) -> torch.Tensor:
        """The values, which the caller must not change."""
        self._learn(position)
        if position in self._ready:
            return self._ready[position]
        if position in self._taken or self.nbytes(position) > READ_AHEAD:
            [values] = load_targets([self._target(position)], Call()).values()
            return values

        if not self._is_near(position):
            self._begin_stream(position)
        try:
            while position not in self._ready:
                self._advance()
        except BaseException:
            self._end_stream()
            raise
        return self._ready[position]

    def close(self) -> None:
        """From now on, each tensor is read alone."""
        self._end_stream()
        self._ready.clear()
        self._taken = set(range(len(self.tensors)))

    def _target(self, position: int) -> Target:
        return make_target(str(position), self.lazy(position), self.device, self.dtype(position))

    def _is_near(self, position: int) -> bool:
        return position in self._coming and self._coming[position] - self._streamed_bytes <= READ_AHEAD

    def _learn(self, position: int) -> None:
        if not self._kinds:
            self._kinds = [_NUMBERS.sub("", name) for name in self.names]
            self._first_of_kind = {kind: first for first, kind in reversed(list(enumerate(self._kinds)))}
        self._needed_kinds.add(self._kinds[position])
        self._trusted = range(position + 1, position + _TRUSTED)

    def _forecast(self, position: int) -> list[int]:
        came_true = position == self._after_forecast
        budget = max(_LEAST_FORECAST, _GROWTH * self._forecast_bytes if came_true else 0)
        chosen = [position]
        self._forecast_bytes = self.nbytes(position)
        self._after_forecast = None
        for later in range(position + 1, len(self.tensors)):
            kind = self._kinds[later]
            is_needed = kind in self._needed_kinds
            was_passed_over = not is_needed and self._first_of_kind[kind] < max(position, self.given)
            if was_passed_over or later in self._ready or later in self._taken:
                continue
            nbytes = self.nbytes(later)
            is_likely = is_needed or came_true
            is_small = nbytes <= SMALL_BYTES
            if nbytes > READ_AHEAD or (is_small and not is_likely and self._first_of_kind[kind] != later):
                continue  # of a small kind that may not be needed, one will tell
            if not (is_likely or is_small) or self._forecast_bytes + nbytes > budget:
                self._after_forecast = later
                break
            chosen.append(later)
            self._forecast_bytes += nbytes
        return chosen

    def _begin_stream(self, position: int) -> None:
        self._end_stream()
        chosen = self._forecast(position)
        chosen.sort(key=lambda number: file_position(self.lazy(number)))
        before = 0
        for number in chosen:
            self._coming[number] = before
            before += self.nbytes(number)
        self._stream = _stream([self._target(number) for number in chosen])

    def _advance(self) -> None:
        assert self._stream
        with torch.inference_mode(False):  # the loader may take the next ones in either mode
            name, values = next(self._stream)
        del self._coming[int(name)]
        self._streamed_bytes += values.nbytes
        while self._ready and self._ready_bytes + values.nbytes > READ_AHEAD:
            _, oldest = self._ready.popitem(last=False)
            self._ready_bytes -= oldest.nbytes
        self._ready[int(name)] = values
        self._ready_bytes += values.nbytes
        if not self._coming:
            self._end_stream()

    def _end_stream(self) -> None:
        stream, self._stream = self._stream, None
        self._coming.clear()
        self._streamed_bytes = 0
        if stream:
            stream.close()


def _stream(targets: Sequence[Target]) -> Generator[tuple[str, torch.Tensor]]:
    with Load(targets, Call(), streaming=True) as load:
        yield from load
