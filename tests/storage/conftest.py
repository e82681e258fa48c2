from types import SimpleNamespace

import pytest

from gpuload.storage.remote import retrying
from gpuload.storage.waiting import Waiter
from servers import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves an empty folder."""
    monkeypatch.setenv("HOME", str(tmp_path))  # which has none of the user's credentials
    with serving(tmp_path / "served") as server:
        server.folder.mkdir()
        yield server


@pytest.fixture
def clock(monkeypatch):
    """The waits between retries take no time, and move this clock instead. It suits one request at a time."""
    clock = SimpleNamespace(now=0.0, sleeps=[])

    def sleep(waiter, seconds):
        if seconds:
            clock.sleeps.append(seconds)
            clock.now += seconds

    monkeypatch.setattr(Waiter, "sleep", sleep)
    monkeypatch.setattr(retrying, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock
