"""A huge checkpoint on many ranks, with gpuload's own policy against a simulated S3. This is no measurement.

The depth, the repeats of stragglers, the buffers, the segments and the rounds are the loader's own. Simulated are the
store, a link for each host that its requests share, and the time that a round takes. Placing takes no time.
"""

import argparse
import heapq
import itertools
import json
import random
from collections import deque
from dataclasses import dataclass

from gpuload.storage.remote import Prefix
from gpuload.storage.waiting import TICK_SECONDS
from gpuload.transfer.plan import budget, pacing, sharing
from gpuload.transfer.plan.forms import WindowLimits

LINK = 12.5e9  # bytes a second: 100 Gbit/s
CONNECTION = 80e6
FIRST_BYTE_SECONDS = (0.03, 0.1)
STALL_SECONDS = 2.0
RANKS_ON_A_HOST = 8
SHARED = {"experts or stages": 0.0, "tensor parallel": 1 / 3, "replicas": 1.0}  # of the bytes, by layout
TUNING = Prefix.tuning


@dataclass(eq=False)
class Fetch:
    rank: "SimulatedRank"
    nbytes: int
    segment: sharing.Segment | None  # None for a rank's own window
    is_done: bool = False


class Link:
    """A host's link. Its transfers all run at one rate, so each ends when a common count of bytes is at its mark."""

    def __init__(self):
        self.marks = []  # a heap
        self.count = 0.0
        self.time = 0.0
        self.sent_bytes = 0

    @property
    def rate(self):
        return min(CONNECTION, LINK / max(len(self.marks), 1))

    def advance(self, now):
        self.count += (now - self.time) * self.rate
        self.time = now

    def next_end(self):
        return self.time + (self.marks[0][0] - self.count) / self.rate if self.marks else float("inf")


class SimulatedRank:
    def __init__(self, link, own_windows, segments, has_rounds):
        count = budget.MOST_HOST_BYTES // TUNING.window
        self.link = link
        self.buffers = pacing.divide_buffers(count, has_rounds)
        self.pacer = pacing.Pacer(TUNING.least_depth // 2, min(pacing.MOST_DEPTH, count))
        self.own_left = own_windows
        self.own_held = 0
        self.segments = deque(segments)
        self.segments_held = 0

    def next_request(self):
        if self.pacer.in_flight >= self.pacer.depth:
            return None
        for kind in self.buffers.choose(self.pacer.ahead, self.own_held, self.segments_held):
            if kind == "segment" and self.segments:
                self.segments_held += 1
                segment = self.segments.popleft()
                return Fetch(self, segment.nbytes, segment)
            if kind == "own" and self.own_left:
                self.own_left -= 1
                self.own_held += 1
                return Fetch(self, TUNING.window - 1, None)
        return None


class Simulation:
    def __init__(self, nbytes, world, shared_share, stall_share, round_seconds):
        self.random = random.Random(0)
        self.stall_share = stall_share
        self.round_seconds = round_seconds
        self.now = 0.0
        self.events = []  # a heap of (time, serial number, function, argument)
        self.serial = itertools.count()

        limits = WindowLimits(TUNING.window - 3 * 4096, TUNING.gap, TUNING.row_gap, TUNING.most_reads)
        segments = sharing.cut_segments([(0, int(nbytes * shared_share))], [range(world)], world, limits)
        self.rounds = deque(sharing.group_rounds(segments))
        self.fetched = set()  # the ids of segments
        self.is_in_a_round = False
        own_windows = round(nbytes * (1 - shared_share) / world / TUNING.window)
        self.own_left = own_windows * world
        self.links = [Link() for _ in range(-(-world // RANKS_ON_A_HOST))]
        self.ranks = []
        for rank in range(world):
            own_segments = [segment for segment in segments if segment.reader == rank]
            self.ranks.append(
                SimulatedRank(self.links[rank // RANKS_ON_A_HOST], own_windows, own_segments, bool(segments))
            )

    def after(self, seconds, function, argument=None):
        heapq.heappush(self.events, (self.now + seconds, next(self.serial), function, argument))

    def run(self):
        """Returns the seconds that the load takes."""
        for rank in self.ranks:
            self.fill(rank)
        self.after(TICK_SECONDS, self.tick)
        while self.rounds or self.own_left:
            link = min(self.links, key=Link.next_end)
            if link.next_end() < self.events[0][0]:
                self.now = link.next_end()
                link.advance(self.now)
                self.answer(heapq.heappop(link.marks)[-1])
            else:
                self.now, _, function, argument = heapq.heappop(self.events)
                function(argument)
        return self.now

    def fill(self, rank):
        while request := rank.next_request():
            rank.pacer.begin(request, request.nbytes, self.now)
            self.ask(request)

    def ask(self, request):
        stall = STALL_SECONDS if self.random.random() < self.stall_share else 0
        self.after(self.random.uniform(*FIRST_BYTE_SECONDS) + stall, self.send_body, request)

    def send_body(self, request):
        if not request.is_done:  # or it was cancelled
            link = request.rank.link
            link.advance(self.now)
            link.sent_bytes += request.nbytes
            heapq.heappush(link.marks, (link.count + request.nbytes, next(self.serial), request))

    def answer(self, request):
        if request.is_done:
            return
        request.is_done = True
        request.rank.pacer.finish(request, self.now)
        if request.segment:
            self.fetched.add(id(request.segment))
            self.begin_round()
        else:
            request.rank.own_held -= 1
            self.own_left -= 1
        self.fill(request.rank)

    def begin_round(self):
        if not self.is_in_a_round and self.rounds and all(id(segment) in self.fetched for segment in self.rounds[0]):
            self.is_in_a_round = True
            self.after(self.round_seconds, self.end_round)

    def end_round(self, _):
        self.is_in_a_round = False
        for segment in self.rounds.popleft():
            self.ranks[segment.reader].segments_held -= 1
            self.fill(self.ranks[segment.reader])
        self.begin_round()

    def tick(self, _):
        for rank in self.ranks:
            for request in rank.pacer.stragglers(self.now):
                self.ask(request)
        self.after(TICK_SECONDS, self.tick)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=700)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--stall-share", type=float, default=0.01)
    parser.add_argument("--round-ms", type=float, default=0, help="what exchanging 64 MiB takes (default: nothing)")
    args = parser.parse_args(argv)
    nbytes = args.gb * 1e9
    for world, (layout, shared) in itertools.product(args.ranks, SHARED.items()):
        simulation = Simulation(nbytes, world, shared, args.stall_share, args.round_ms / 1e3)
        seconds = simulation.run()
        row = {"ranks": world, "layout": layout, "seconds": round(seconds, 1)}
        row["share_of_link"] = round(nbytes / seconds / LINK / len(simulation.links), 3)
        row["times_fetched"] = round(sum(link.sent_bytes for link in simulation.links) / nbytes, 3)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
