from types import SimpleNamespace

import torch

from gpuload.benchmarks import timing


def test_measure_gives_the_median_and_quartiles(monkeypatch):
    seconds = iter([99, 5, 1, 3, 100, 2])  # the first only sizes the run
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)

    def call():
        clock.now += next(seconds)

    assert timing.measure(call, torch.device("cpu"), seconds=0) == (3, 2, 5)


def test_ceilings_are_measured(device):
    assert [0 < rate < 1e5 for rate in timing.ceilings(device).values()] == [True, True]


def test_rotation_outsizes_the_cache(monkeypatch):
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 1000)
    parts = {"codes": torch.arange(50), "scales": torch.ones(25)}
    rotation = timing.rotation(parts)
    seen = [next(rotation) for _ in range(20)]
    assert len({copy["codes"].data_ptr() for copy in seen}) * 500 == 2000
    assert all(torch.equal(copy["codes"], parts["codes"]) for copy in seen)
