"""The plan of a group, on random boxes, against a count of who wants each byte."""

import itertools
import random

import numpy as np
import pytest

from gpuload.storage.store import PAGE
from gpuload.transfer.plan import sharing
from gpuload.transfer.plan.forms import WindowLimits
from gpuload.transfer.plan.sharing import FILE_BITS, Range, Wants

FILE_BYTES = 60_000


def wants_of(boxes):
    return Wants(*np.array(boxes, np.int64).reshape(-1, 3).T)


def masks_of(everyones, small_bytes):
    runs = [sharing.join(wants) for wants in everyones]
    return [sharing.shared_boxes(own, runs[:n] + runs[n + 1 :], small_bytes) for n, own in enumerate(everyones)]


def random_boxes(rng):
    boxes = []
    for _ in range(rng.randrange(12)):
        start = rng.randrange(FILE_BYTES - 9000)
        origin = rng.randrange(2) << FILE_BITS
        boxes.append((origin + start, origin + start + rng.choice([1, 50, 9000]), rng.randrange(3)))
    return sorted(boxes) if rng.randrange(3) else boxes


def bytes_of(boxes):
    return {byte for start, stop, *_ in boxes for byte in range(start, stop)}


@pytest.mark.parametrize("seed", range(12))
def test_each_rank_gets_its_shared_bytes_and_each_is_read_once(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(sharing, "ROUND_BYTES", 30_000)
    ranks = rng.randrange(2, 5)
    limits = WindowLimits(
        window=rng.choice([700, 10_000]), gap=rng.choice([1, 100]), row_gap=0, most_reads=1 + seed % 3
    )
    boxes = [random_boxes(rng) for _ in range(ranks)]
    everyones = [wants_of(own) for own in boxes]
    masks = masks_of(everyones, small_bytes=0)
    shared = []
    for rank, own in enumerate(boxes):
        others = bytes_of(box for other in range(ranks) if other != rank for box in boxes[other])
        assert masks[rank].tolist() == [not others.isdisjoint(range(start, stop)) for start, stop, _ in own]
        shared += [box for box, is_shared in zip(own, masks[rank], strict=True) if is_shared]

    holders = [list(range(ranks)), [0, 1]]
    runs = [sharing.join(wants.select(mask)) for wants, mask in zip(everyones, masks, strict=True)]
    segments = sharing.cut_segments(sharing.union(runs), holders, ranks, limits)
    wanted = [part for segment in segments for part in segment.wanted]
    assert sum(stop - start for start, stop, _ in wanted) == len(bytes_of(wanted)) == len(bytes_of(shared))

    # Here the value of a byte is its place on the line.
    buffers = [np.full(30_000, -1) for _ in sharing.group_rounds(segments)]
    for segment in segments:
        assert len(segment.reads) <= limits.most_reads and segment.nbytes <= limits.window + PAGE
        for start, stop, offset in segment.reads:
            assert offset % PAGE == start % PAGE and segment.reader in holders[start >> FILE_BITS]
            buffers[segment.round][segment.round_offset + offset :][: stop - start] = np.arange(start, stop)
    index = sharing.Index(segments)
    files = [Range(origin, origin + FILE_BYTES, 0) for origin in (0, 1 << FILE_BITS)]
    for own, mask, own_runs in zip(boxes, masks, runs, strict=True):
        windows = np.full((len(files), FILE_BYTES), -1)
        for window, deliveries in zip(windows, index.deliveries(own_runs, [[file] for file in files]), strict=True):
            for round, round_offset, offset, nbytes in deliveries:
                window[offset : offset + nbytes] = buffers[round][round_offset : round_offset + nbytes]
        for start, stop, _ in itertools.compress(own, mask):
            file, offset = divmod(start, 1 << FILE_BITS)
            assert np.array_equal(windows[file, offset:][: stop - start], np.arange(start, stop))


def test_a_window_takes_a_gap_only_with_its_neighbours():
    limits = WindowLimits(window=PAGE, gap=1, row_gap=0, most_reads=1)
    segments = sharing.cut_segments([(0, 30), (40, 50), (30, 40)], [[0]], 1, limits)
    sharing.group_rounds(segments)
    runs = wants_of([(0, 10, 0), (20, 30, 0), (40, 50, 0)])
    [deliveries] = sharing.Index(segments).deliveries(runs, [[Range(0, 50, 0)]])
    assert [(delivery.buffer_offset, delivery.nbytes) for delivery in deliveries] == [(0, 30), (40, 10)]


def test_neighbours_of_one_turn_are_one_run():
    boxes = wants_of([(0, 10, 0), (10, 30, 0), (15, 20, 0), (31, 40, 0), (40, 50, 1), (35, 45, 1)])
    assert np.transpose(sharing.join(boxes)).tolist() == [[0, 30, 0], [31, 40, 0], [40, 50, 1], [35, 45, 1]]


def test_more_ranks_do_not_make_requests_smaller():
    limits = WindowLimits(window=8 << 20, gap=PAGE, row_gap=0, most_reads=1)
    segments = sharing.cut_segments([(0, 10 << 30)], [range(64)], 64, limits)
    assert {segment.nbytes for segment in segments} == {8 << 20}
    assert [segment.reader for segment in segments] == list(range(64)) * 20


def test_small_neighbours_share_a_request_and_large_ones_do_not():
    halves = [wants_of([(0, 10, 0), (20, 1020, 0)]), wants_of([(10, 20, 0), (1020, 2020, 0)])]
    assert [mask.tolist() for mask in masks_of(halves, small_bytes=100)] == [[True, False]] * 2


def test_bytes_come_in_the_order_in_which_they_are_first_needed():
    everyones = [wants_of([(0, 10, 5), (50, 60, 1)]), wants_of([(0, 10, 3), (50, 60, 7)])]
    assert sharing.union(everyones) == [(50, 60), (0, 10)]


def test_a_rank_reads_for_itself_what_it_could_not_hold():
    in_order = [range(n, n + 1) for n in range(6)]
    assert sharing.can_wait(in_order, most_held=1) == [True] * 6
    assert sharing.can_wait(in_order[::-1], most_held=2) == [True, True, False, False, False, False]
