"""The figures that bench/slow_store.py gives, on which benchmarks of remote loads rest."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest


@pytest.fixture(scope="module")
def slow_store():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/slow_store.py")))


def test_figures_of_requests_that_overlap(slow_store):
    megabytes = 4 * slow_store.MIB
    spans = [(0, 4), (1, 3), (2, 3), (6, 8)]
    requests = [slow_store.Served(start, end, megabytes, megabytes, stalled=start == 0) for start, end in spans]
    assert slow_store.summary(requests) == {
        "requests": 4,
        "stalls": 1,
        "bytes": 4 * megabytes,
        "median_request_kib": 4096,
        "seconds": 8,
        "mbps": 2.1,
        "mean_requests_in_flight": 1.1,
        "peak_requests_in_flight": 3,
        "mean_mib_in_flight": 4.5,
        "peak_mib_in_flight": 12,
        "share_of_time_with_2_or_fewer": 0.88,
    }


def test_a_range_is_served(slow_store, tmp_path):
    (tmp_path / "key").write_bytes(bytes(range(200)))
    with slow_store.SlowStore(tmp_path, slow_store.Slowness(least_ms=0, most_ms=0, stall_share=0)) as store:
        request = Request(f"{store.endpoint}/bucket/key", headers={"Range": "bytes=10-19"})
        with urlopen(request) as response:
            assert (response.status, response.read()) == (206, bytes(range(10, 20)))
