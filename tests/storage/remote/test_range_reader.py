"""A reader of a remote blob can be cancelled, counts its retries, and lets the interpreter exit."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from datetime import timedelta

import pytest

import gpuload
from files import randn, write_safetensors
from gpuload.readers.locate import locate
from gpuload.storage.access import Access

A = {"a": randn(256, 256)}


def open_reader(server, scheme, **options):
    write_safetensors(server.folder / "m.safetensors", A)
    url = f"{server.url if scheme == 'http' else 's3://bucket'}/m.safetensors"
    location = locate(url, None, Access(storage_options=options))
    reader = location.store.open(location.store.blob(location.name), direct=False)
    server.reset()
    return reader


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("faults", [["stall"], ["drip"], [503, "stall"], [503, "drip"], [503]], ids=str)
def test_a_cancel_ends_the_read_and_drops_its_connection(faults, scheme, server):
    is_between_retries = faults == [503]
    backoff = {"init_backoff": timedelta(seconds=60 if is_between_retries else 0)}
    reader = open_reader(server, scheme, retry_config={"backoff": backoff})
    server.fail_next(*faults)
    buffers = [memoryview(bytearray(100_000))]
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(reader.read, 70_000, buffers, "a")
        while len(server.requests) < len(faults):
            time.sleep(0.01)
        time.sleep(0.05)
        reader.cancel()
        assert isinstance(reading.exception(timeout=5), CancelledError)
    assert is_between_retries or server.hung_up.wait(5)
    with pytest.raises(CancelledError):
        reader.read(70_000, buffers, "a")
    assert len(server.requests) == len(faults)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_every_request_made_again_is_counted(scheme, server):
    reader = open_reader(server, scheme, retry_config={"backoff": {"init_backoff": timedelta(0)}})
    server.fail_next(503, "cut", 429, "cut", 500)
    first, second = bytearray(7), bytearray(100_000)
    reader.read(70_000, [memoryview(first), memoryview(second)], "a")
    assert first + second == (server.folder / "m.safetensors").read_bytes()[70_000:170_007]
    assert reader.retries == 5 == len(server.requests) - 1


def test_a_thread_that_runs_an_event_loop_keeps_it(server):
    write_safetensors(server.folder / "m.safetensors", A)

    async def open_within_a_loop():
        loop = asyncio.get_running_loop()
        assert list(gpuload.open("s3://bucket/m.safetensors")) == ["a"]
        assert asyncio.get_running_loop() is loop

    asyncio.run(open_within_a_loop())


READ_UNTIL_THE_EXIT = """
import sys, threading, time
from gpuload.readers.locate import locate

location = locate(sys.argv[1], None)
blob = location.store.blob(location.name)
readers = [blob.store.open(blob, False) for _ in range(32)]

def read(reader, offset):
    try:
        while True:
            reader.read(offset, [memoryview(bytearray(100_000))], "a")
    except Exception:
        pass

for number, reader in enumerate(readers):
    threading.Thread(target=read, args=[reader, 70_000 + number], daemon=True).start()
time.sleep(0.3)
"""


def test_the_interpreter_exits_amid_reads(server):
    write_safetensors(server.folder / "m.safetensors", A)
    faults = {70_000: "stall", 70_001: "drip", 70_002: 503}
    server.fault = lambda request: faults.get(request.range[0])
    command = [sys.executable, "-c", READ_UNTIL_THE_EXIT, f"{server.url}/m.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stderr) == (0, "")
