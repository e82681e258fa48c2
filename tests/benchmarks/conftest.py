"""The benchmarks run, check before they time, and count bytes rightly. No test depends on a speed."""

import pytest

from gpuload.benchmarks import timing


@pytest.fixture
def fixed_clock(monkeypatch):
    """Ceilings of 4 and 2 GB/s, a small cache, and a millisecond for every call."""

    def measure(call, *_):
        call()
        return timing.Timing(median=1e-3, low=0.5e-3, high=2e-3)

    monkeypatch.setattr(timing, "ceilings", lambda device: {"fill": 4.0, "copy": 2.0})
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 1 << 16)
    monkeypatch.setattr(timing, "measure", measure)
