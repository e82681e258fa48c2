"""How many requests to keep in flight, and which to make again. It is told the time, so a simulation can drive it."""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from gpuload.transfer.plan.sharing import SEGMENTS_OF_A_READER

Key = TypeVar("Key", bound=Hashable)

MOST_DEPTH = 512  # each request has a thread

_SAMPLES = 16  # the usual time of a request is the median of the last so many
_FEWEST_SAMPLES = 3

# Against the best usual time so far. While more requests do not slow each other, each brings more bytes a second.
_ROOM_TO_GROW = 1.6
_CROWDED = 2.2

_LATE = 2.0  # times the usual time
_LEAST_LATE_SECONDS = 0.5  # a busy host delays any request by less
_MOST_ATTEMPTS = 3
_AHEAD = 8  # times the depth: windows that may be fetched or wait, while an earlier one straggles


class Buffers(NamedTuple):
    """The host buffers of a rank's own windows, of the segments that it gives, and of the windows that rounds fill."""

    assured: int  # to each of the first two, so that neither can starve the other
    together: int  # beyond that, they may take so many between them
    received: int
    has_rounds: bool = True

    def choose(self, ahead: int, own_held: int, segments_held: int) -> list[Literal["own", "segment"]]:
        """The kinds of window that a rank may fetch next, given the buffers that each kind holds. The first is best."""
        has_room = own_held + segments_held < self.together
        kinds: list[Literal["own", "segment"]] = []
        wants_segment = self.has_rounds and segments_held < ahead + SEGMENTS_OF_A_READER
        if wants_segment and (has_room or segments_held < self.assured):
            kinds.append("segment")
        if own_held < ahead and (has_room or own_held < self.assured):
            kinds.append("own")
        return kinds if segments_held <= own_held else kinds[::-1]


def divide_buffers(count: int, has_rounds: bool) -> Buffers:
    if not has_rounds:
        return Buffers(assured=count, together=count, received=0, has_rounds=False)
    eighth = count // 8
    return Buffers(assured=max(eighth, SEGMENTS_OF_A_READER), together=6 * eighth, received=eighth)


@dataclass(slots=True)
class _InFlight:
    size_class: int
    depth: int  # when it began
    began: float
    last_asked: float
    attempts: int = 1


class _Times:
    """The latest times of requests of about one size."""

    def __init__(self) -> None:
        self.latest: deque[float] = deque(maxlen=_SAMPLES)
        self.usual = 0.0
        self.best = float("inf")

    def add(self, seconds: float, settled_at: int) -> None:
        self.latest.append(seconds)
        self.usual = sorted(self.latest)[len(self.latest) // 2]
        if len(self.latest) >= settled_at:
            self.best = min(self.best, self.usual)


class Pacer(Generic[Key]):
    """The depth grows by one with each answer that comes in good time, and so doubles in a round trip.

    It stops where the store or the link is full, since a request then waits for the others.
    """

    def __init__(self, depth: int, most_depth: int) -> None:
        self.depth = min(depth, most_depth)
        self._least_depth = self.depth
        self._most_depth = most_depth
        self._in_flight: dict[Key, _InFlight] = {}
        self._times: dict[int, _Times] = defaultdict(_Times)  # by size class, each twice as large as the last

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def ahead(self) -> int:
        """How many windows may be in flight, or be fetched and wait for their turn."""
        return _AHEAD * self.depth

    def begin(self, key: Key, nbytes: int, now: float) -> None:
        self._in_flight[key] = _InFlight(nbytes.bit_length(), self.depth, now, now)

    def finish(self, key: Key, now: float) -> None:
        """The first answer to a request has come."""
        is_deep_enough = 2 * len(self._in_flight) > self.depth  # or something else holds the load back
        request = self._in_flight.pop(key)
        times = self._times[request.size_class]
        times.add(now - request.began, settled_at=min(self._least_depth, _SAMPLES))
        if times.usual > _CROWDED * times.best:
            fills_the_link = request.depth * times.best / times.usual
            if self.depth > max(_ROOM_TO_GROW * fills_the_link, self._least_depth):
                self.depth -= 1
        elif times.usual < _ROOM_TO_GROW * times.best and is_deep_enough:
            self.depth = min(self.depth + 1, self._most_depth)

    def stragglers(self, now: float) -> list[Key]:
        """The requests that are to be made again now. Only a few are at a time, since in an outage all are late."""
        repeated = sum(request.attempts > 1 for request in self._in_flight.values())
        allowed = max(self.depth // 8, 4) - repeated
        late = []
        for key, request in self._in_flight.items():
            if request.attempts == _MOST_ATTEMPTS or not self._is_late(request, now):
                continue
            if request.attempts == 1:
                if allowed <= 0:
                    continue
                allowed -= 1
            request.attempts += 1
            request.last_asked = now
            late.append(key)
        return late

    def _is_late(self, request: _InFlight, now: float) -> bool:
        waited = now - request.last_asked
        if waited < _LEAST_LATE_SECONDS:
            return False
        for size_class, times in self._times.items():
            times_as_large = 2 ** max(request.size_class - size_class, 0)
            if len(times.latest) >= _FEWEST_SAMPLES and waited > _LATE * times.usual * times_as_large:
                return True
        return False
