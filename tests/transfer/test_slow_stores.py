"""Loads from stores that wait, stall or fail: how deep they go, how they stop, and what they say afterwards."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

import gpuload
from files import assert_same, randn, write_safetensors
from gpuload.storage import local
from gpuload.transfer import call
from gpuload.transfer.plan import batches, pacing, schedule
from servers import serving

TENSORS = {f"t{n:02}": randn(128, 128, seed=n) for n in range(64)}
EACH = 128 * 128 * 4
PATIENCE = 60  # seconds, after which a test has failed


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", str(EACH))
    return write_safetensors(tmp_path / "m.safetensors", TENSORS)


@pytest.fixture
def server(path):
    with serving(path.parent) as server:
        yield server


@pytest.fixture
def remote(server):
    return server.open("http", "m.safetensors")


def zeros_like_the_file(device):
    return torch.nn.ParameterDict({name: torch.zeros_like(t, device=device) for name, t in TENSORS.items()})


class Mount:
    """A network file system, on which `before_read(offset)` may keep a read waiting."""

    def __init__(self, monkeypatch):
        self.before_read = lambda offset: None
        self.is_back = threading.Event()
        preadv = os.preadv
        monkeypatch.setattr(local.Folder, "is_local", False)
        monkeypatch.setattr(os, "preadv", lambda fd, views, offset: self.read(preadv, fd, views, offset))

    def read(self, preadv, descriptor, views, offset):
        self.before_read(offset)
        return preadv(descriptor, views, offset)


@pytest.fixture
def mount(monkeypatch):
    mount = Mount(monkeypatch)
    yield mount
    mount.is_back.set()
    join_the_stragglers()


def join_the_stragglers():
    for thread in threading.enumerate():
        if thread.name == "gpuload":
            thread.join(PATIENCE)


def test_a_mount_that_waits_gets_more_reads_than_there_are_cores(path, mount, device, monkeypatch):
    monkeypatch.setattr(pacing, "_ROOM_TO_GROW", 50)  # or a busy machine would look like a full link
    monkeypatch.setattr(pacing, "_CROWDED", 50)
    monkeypatch.setattr(schedule.budget, "default_lanes", lambda: 4)
    mount.before_read = lambda _: mount.is_back.wait(0.1)
    weights = gpuload.load(path, device)
    assert_same(weights, TENSORS)
    assert weights.report.lanes >= 16
    assert weights.report.waits["storage"] > 0.1 and weights.report.read_mode == "buffered"


def test_the_threads_variable_fixes_the_depth(remote, monkeypatch):
    monkeypatch.setenv("GPULOAD_THREADS", "3")
    monkeypatch.setattr(pacing, "_LEAST_LATE_SECONDS", PATIENCE)
    assert gpuload.load(remote, "cpu").report.lanes == 3


@pytest.mark.parametrize("function", [gpuload.load, gpuload.stream])
def test_a_request_that_never_ends_is_made_again(function, server, remote, device):
    server.fail_next("stall")
    assert_same(dict(function(remote, device)), TENSORS)
    assert server.hung_up.wait(PATIENCE)


def test_a_stragglers_late_answer_lands_nowhere(path, mount, device):
    first = threading.Lock()
    mount.before_read = lambda _: first.acquire(blocking=False) and mount.is_back.wait(PATIENCE)
    weights = gpuload.load(path, device)
    assert_same(weights, TENSORS)
    assert weights.report.retries >= 1
    for tensor in weights.values():
        tensor.zero_()
    mount.is_back.set()
    join_the_stragglers()
    assert not any(tensor.any() for tensor in weights.values())


def test_a_stream_fetches_further_ahead_than_it_allocates(server, remote, monkeypatch):
    monkeypatch.setattr(schedule, "READ_AHEAD", 2 * EACH)
    monkeypatch.setattr(batches, "STREAM_BATCH", EACH)
    all_asked = threading.Barrier(32, timeout=PATIENCE)
    turns = iter(range(32))
    server.fault = lambda _: None if next(turns, None) is None or all_asked.wait() >= 0 else 500
    assert_same(dict(gpuload.stream(remote, "cpu")), TENSORS)
    assert not all_asked.broken


def test_the_report_counts_requests_and_retries(server, remote, monkeypatch):
    monkeypatch.setattr(pacing, "_LEAST_LATE_SECONDS", PATIENCE)
    server.reset()
    server.fail_next(503, None, None, 503)
    report = gpuload.load_into(zeros_like_the_file("cpu"), remote).report
    assert (report.requests, report.retries, report.read_mode) == (len(server.requests), 2, "remote")


def test_a_slow_caller_is_named(path):
    tensors = gpuload.stream(path, "cpu")
    next(tensors)
    threading.Event().wait(1.5)
    with pytest.raises(StopIteration) as end:
        while True:
            next(tensors)
    report = end.value.value
    assert report.waits["caller"] >= 1.5 and sum(report.waits.values()) <= report.seconds
    assert report.bottleneck.startswith("The caller's own code was the bottleneck")


def deadline(calls):
    def progress(done, total):
        if next(remaining, None) is None:
            raise TimeoutError(f"{done / total:.0%} by the deadline")

    remaining = iter(range(calls))
    return progress


@pytest.mark.parametrize("silence", ["stall", "drip"])
def test_progress_enforces_a_deadline_on_a_silent_server(silence, server, remote, device):
    server.fault = lambda _: silence
    with pytest.raises(TimeoutError, match="0% by the deadline"):
        gpuload.load(remote, device, progress=deadline(5))
    assert server.hung_up.wait(PATIENCE)


def test_progress_enforces_a_deadline_while_opening(server, monkeypatch):
    monkeypatch.setattr(call, "_SLOW_OPENING_SECONDS", 0)
    server.fault = lambda _: "stall"
    with pytest.raises(TimeoutError, match="0% by the deadline"):
        gpuload.load(f"{server.url}/m.safetensors", "cpu", progress=deadline(2))


def test_nothing_is_written_after_ctrl_c_on_a_mount_that_hangs(path, mount, device):
    def hang(offset):
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        mount.is_back.wait(PATIENCE)

    first = threading.Lock()
    module = zeros_like_the_file(device)
    mount.before_read = hang
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it otherwise
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            gpuload.load_into(module, path)
    finally:
        signal.signal(signal.SIGINT, handler)
    mount.is_back.set()
    join_the_stragglers()
    assert not any(tensor.any() for tensor in module.values())
    assert not hasattr(caught.value, "__notes__")


CHANGES = {
    "freed": lambda weight: weight.untyped_storage().resize_(0),
    "grown": lambda weight: weight.untyped_storage().resize_(4 << 20),
    "cast": lambda weight: setattr(weight, "data", weight.data.half()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_destination_that_moves_is_an_error(change, path, mount, device):
    def meddle(done, total):
        if is_waiting.is_set() and not mount.is_back.is_set():
            CHANGES[change](module["t63"])
            torch.ones(1, device=device).item()  # which waits for a cast, or its read would race with the load's write
            mount.is_back.set()

    def hold_the_last(offset):
        if offset > 62 * EACH:
            is_waiting.set()
            mount.is_back.wait(PATIENCE)

    module = zeros_like_the_file(device)
    is_waiting = threading.Event()
    mount.before_read = hold_the_last
    with pytest.raises(RuntimeError, match="'t63' was moved or freed"):
        gpuload.load_into(module, path, progress=meddle)


def test_a_refresh_that_fails_says_so_and_spoils_old_graphs(server, remote, device, monkeypatch):
    monkeypatch.setenv("GPULOAD_THREADS", "1")
    module = zeros_like_the_file(device)
    loss = module["t00"].square().sum()
    server.fault = lambda request: 403 if request.range[0] > 8 * EACH else None
    with pytest.raises(PermissionError) as caught:
        gpuload.load_into(module, remote)
    assert "The module is partly written" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refresh_that_fails_while_it_quantizes_says_so_too(tmp_path):
    good = {f"{n}.weight": randn(8, 32, seed=n) for n in range(2)}
    module = torch.nn.Sequential(*(torch.nn.Linear(32, 8, bias=False) for _ in good))
    gpuload.load_into(module, write_safetensors(tmp_path / "good.safetensors", good), quantize="Q8_0")
    bad = write_safetensors(tmp_path / "bad.safetensors", good | {"1.weight": good["1.weight"] / 0})
    with pytest.raises(gpuload.CheckpointError) as caught:
        gpuload.load_into(module, bad, quantize="Q8_0")
    assert "The module is partly written" in caught.value.__notes__[0]


def test_progress_enforces_a_deadline_while_a_mount_hangs_in_stat(path, mount, monkeypatch):
    checkpoint, stat = gpuload.open(path), os.stat
    has_read = threading.Event()
    mount.before_read = lambda _: has_read.set()

    def hanging_stat(file, **options):
        if file == str(path) and has_read.is_set():
            is_hanging.set()
            mount.is_back.wait(PATIENCE)
        return stat(file, **options)

    def progress(done, total):
        if is_hanging.is_set():
            raise TimeoutError(total)

    is_hanging = threading.Event()
    monkeypatch.setattr(os, "stat", hanging_stat)
    with pytest.raises(TimeoutError, match=str(64 * EACH)):
        gpuload.load_into(zeros_like_the_file("cpu"), checkpoint, progress=progress)
    assert not mount.is_back.is_set()


def test_a_failed_load_leaves_the_callers_generator_open(path):
    def errors():
        for number in range(3):
            try:
                raise ConnectionError(number)
            except ConnectionError as error:
                yield error

    seen = 0
    for error in errors():
        seen += 1
        try:
            raise error
        except ConnectionError:
            with pytest.raises(TimeoutError):
                gpuload.load(path, "cpu", progress=deadline(0))
    assert seen == 3


EXITING = """
import sys, torch, gpuload
from gpuload.transfer.plan import batches
batches.STREAM_BATCH = 1
tensors = gpuload.stream(sys.argv[1], "cpu", torch.float16)
next(tensors)
sys.exit(7)
"""


def test_the_interpreter_exits_cleanly_under_a_stream_that_is_stalled(server):
    server.fault = lambda request: "stall" if request.range and request.range[0] > 32 * EACH else None
    command = [sys.executable, "-c", EXITING, f"{server.url}/m.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stderr) == (7, "")
