"""What a server can see of a load, and how it stops one."""

import dataclasses
import json
import logging
import threading

import pytest

import gpuload
from files import Blocks, randn, write_gguf, write_safetensors

TENSORS = {f"t{n:02}": randn(32, 64, seed=n) for n in range(40)}
TOTAL = 40 * 32 * 64 * 4


@pytest.fixture
def path(tmp_path):
    return write_safetensors(tmp_path / "m.safetensors", TENSORS)


def test_the_report_counts_what_was_read(path, device):
    columns = gpuload.open(path).select("t00").shard({"*": 1}, rank=0, world_size=2)
    report = gpuload.load(columns, device, backend="torch").report
    assert (report.tensors, report.bytes_stored, report.bytes_read) == (1, 32 * 128, 32 * 256 - 128)
    assert (report.source, report.backend, report.devices, report.ranks) == (str(path), "torch", (str(device),), 1)
    assert list(report.phases) == ["open", "plan", "transfer"] and min(report.phases.values()) > 0
    assert json.loads(json.dumps(dataclasses.asdict(report)))["seconds"] == sum(report.phases.values())


def test_the_report_names_the_backend_that_ran(tmp_path, device, backend):
    path = write_gguf(tmp_path / "m.gguf", {"w": Blocks.random("Q8_0", 2, 32)})
    assert gpuload.load(path, device, backend=backend).report.backend == backend


def test_each_load_and_each_stream_logs_one_record(path, caplog):
    with caplog.at_level(logging.INFO, "gpuload"):
        report = gpuload.load(path, "cpu").report
        dict(gpuload.stream(path, "cpu"))
    assert [(record.name, record.report.bytes_read) for record in caplog.records] == [("gpuload", TOTAL)] * 2
    assert caplog.records[0].report is report
    assert f"loaded 40 tensors from {path} onto cpu, 327.68 kB read, in " in caplog.messages[0]


@pytest.mark.parametrize("function", [gpuload.load, gpuload.stream])
def test_a_progress_function_is_told_of_every_byte_on_the_callers_thread(function, path, device):
    calls = []
    dict(function(path, device, progress=lambda done, total: calls.append((done, total, threading.get_ident()))))
    assert calls == sorted(calls)
    assert {calls[0], calls[-1]} == {(done, TOTAL, threading.get_ident()) for done in (0, TOTAL)}


@pytest.mark.parametrize("stop_at", [0, 1])
def test_a_progress_function_cancels_by_raising(stop_at, path, device):
    def cancel(done, total):
        if done >= stop_at:
            raise TimeoutError("no longer wanted")

    with pytest.raises(TimeoutError, match="no longer wanted"):
        gpuload.load(path, device, progress=cancel)
    assert not [thread for thread in threading.enumerate() if thread.name == "gpuload"]
