"""The policy for requests, on a clock that the tests move."""

import heapq
import itertools

import pytest

from gpuload.transfer.plan.pacing import Pacer

WINDOW = 8 << 20


def settle(seconds_at, first_depth=4, most_depth=512, most_in_flight=512):
    """The depth after many requests, each of which takes `seconds_at(requests in flight)`."""
    pacer = Pacer(first_depth, most_depth)
    keys, ends, now = itertools.count(), [], 0.0
    for _ in range(5000):
        while pacer.in_flight < min(pacer.depth, most_in_flight):
            key = next(keys)
            pacer.begin(key, WINDOW, now)
            heapq.heappush(ends, (now + seconds_at(pacer.depth), key))
        now, key = heapq.heappop(ends)
        pacer.finish(key, now)
    return pacer.depth


@pytest.mark.parametrize("fills_the_link", [4, 20, 100])
def test_the_depth_grows_until_the_link_is_full(fills_the_link):
    depth = settle(lambda in_flight: 0.1 * max(in_flight / fills_the_link, 1))
    assert fills_the_link <= depth <= 4 * fills_the_link


def test_the_depth_stays_within_the_buffers():
    assert settle(lambda _: 0.1, most_depth=37) == 37


def test_the_depth_does_not_grow_while_something_else_holds_the_load_back():
    assert settle(lambda _: 0.1, most_in_flight=5) <= 10


@pytest.fixture
def pacer():
    """It has seen small requests take a second."""
    pacer = Pacer(32, 32)
    for key in range(8):
        pacer.begin(key, 1000, 0.0)
        pacer.finish(key, 1.0)
    return pacer


def test_a_straggler_is_asked_for_twice_more(pacer):
    pacer.begin("slow", 1000, 10.0)
    asked_at = [now for now in range(10, 40) if pacer.stragglers(now) == ["slow"]]
    assert asked_at == [13, 16]


def test_a_larger_request_gets_more_time(pacer):
    pacer.begin("large", 8000, 0.0)
    assert (pacer.stragglers(15.0), pacer.stragglers(17.0)) == ([], ["large"])


def test_nothing_is_late_before_anything_is_known():
    pacer = Pacer(32, 32)
    pacer.begin("first", WINDOW, 0.0)
    assert pacer.stragglers(100.0) == []


def test_an_outage_does_not_double_the_requests(pacer):
    for key in range(32):
        pacer.begin(key, 1000, 0.0)
    assert {key for now in range(60) for key in pacer.stragglers(now)} == {0, 1, 2, 3}
