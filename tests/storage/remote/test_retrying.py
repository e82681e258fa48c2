"""How long requests are made again, on a clock that only the waits between them move."""

import email.utils
import pickle
import time
from datetime import timedelta

import pytest

import gpuload
from files import assert_same, randn, write_safetensors

A = {"a": randn(256, 256)}


@pytest.fixture(params=["s3", "http"])
def url(request, server):
    write_safetensors(server.folder / "m.safetensors", A)
    return f"{server.url if request.param == 'http' else 's3://bucket'}/m.safetensors"


@pytest.mark.parametrize("fault", [503, 429, "cut"])
def test_an_outage_of_a_minute_is_outlasted(fault, url, server, clock):
    server.fault = lambda request: fault if clock.now < 60 else None
    checkpoint = gpuload.open(url)
    assert 60 <= clock.now <= 65
    clock.now = 0
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    assert 60 <= clock.now <= 65


def test_a_closed_port_fails_soon_unless_it_has_answered_before(url, server, clock):
    checkpoint = pickle.dumps(gpuload.open(url))  # without its open connections
    server.shutdown()
    server.server_close()
    with pytest.raises(ConnectionError, match="ConnectionRefused"):
        gpuload.open(url)
    assert clock.now < 1
    with pytest.raises(ConnectionError, match="ConnectionRefused"):
        gpuload.load(pickle.loads(checkpoint), "cpu")
    assert 90 <= clock.now <= 96


@pytest.mark.parametrize("as_a_date", [False, True])
def test_retry_after_is_honoured(as_a_date, server, clock):
    write_safetensors(server.folder / "m.safetensors", A)
    server.fail_next(
        (503, {"Retry-After": email.utils.formatdate(time.time() + 200, usegmt=True) if as_a_date else 200})
    )
    gpuload.open(f"{server.url}/m.safetensors")
    assert clock.sleeps == [pytest.approx(200, abs=10)]


@pytest.mark.parametrize(("seconds", "retry_config"), [(86400, {}), (30, {"retry_timeout": timedelta(seconds=10)})])
def test_a_wait_that_would_be_too_long_is_not_begun(seconds, retry_config, server, clock):
    server.fault = lambda request: (429, {"Retry-After": seconds})
    with pytest.raises(OSError, match="limiting the rate"):
        gpuload.open(f"{server.url}/m.safetensors", storage_options={"retry_config": retry_config})
    assert not clock.sleeps


def test_retry_config_sets_the_waits(url, server, clock):
    backoff = {"init_backoff": timedelta(seconds=1), "max_backoff": timedelta(seconds=20), "base": 3}
    server.fault = lambda request: 503
    with pytest.raises(OSError, match="keeps failing"):
        gpuload.open(url, storage_options={"retry_config": {"max_retries": 4, "backoff": backoff}})
    assert len(server.requests) == 5
    assert all(most / 2 <= slept <= most for slept, most in zip(clock.sleeps, [1, 3, 9, 20], strict=True))
    with pytest.raises(ValueError, match="retry_config's 'max_retry' is unknown"):
        gpuload.open(url, storage_options={"retry_config": {"max_retry": 4}})
