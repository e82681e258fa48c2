"""Waits while opening end at once, and leave the process as it was."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import gpuload
from files import randn, write_shards
from gpuload.storage import mounts
from gpuload.storage.waiting import map_concurrently, watch


@pytest.fixture(autouse=True)
def shards(server):
    write_shards(server.folder, [{f"w{n}": randn(2)} for n in range(3)])


def deadline_after(event, ticks=3):
    """A watcher that lets so many ticks pass once the event is set."""
    remaining = iter(range(ticks))

    def watcher():
        if event.is_set() and next(remaining, None) is None:
            raise TimeoutError("the deadline")

    return watcher


@pytest.mark.parametrize(
    ("scheme", "stalled"), [("s3", ""), ("s3", "index"), ("s3", "00002-of"), ("http", "index"), ("http", "00002-of")]
)
def test_a_watcher_ends_the_wait_and_the_request(scheme, stalled, server):
    is_stalled = threading.Event()

    def stall(request):
        if stalled in request.name:
            is_stalled.set()
            return "stall"

    server.fault = stall
    with watch(deadline_after(is_stalled)), pytest.raises(TimeoutError, match="the deadline"):
        server.open(scheme, "")
    assert server.hung_up.wait(5)


@pytest.mark.parametrize("hung", ["link", "index.json", "00002-of-00003.safetensors", "config.json"])
def test_a_watcher_ends_the_wait_for_a_mount_that_hangs(hung, server, tmp_path, monkeypatch):
    (server.folder / "config.json").write_text("{}")
    is_hung, is_over = threading.Event(), threading.Event()
    stat = os.stat

    def hanging_stat(path, **options):
        if str(path).endswith(hung):
            is_hung.set()
            is_over.wait(20)
        return stat(path, **options)

    (tmp_path / "mounts").write_text(f"disk / ext4 rw 0 0\nserver:/ {server.folder} nfs4 rw 0 0\n")
    (tmp_path / "link").symlink_to("served")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    monkeypatch.setattr(os, "stat", hanging_stat)
    with watch(deadline_after(is_hung)), pytest.raises(TimeoutError, match="the deadline"):
        gpuload.open(tmp_path / "link")
    assert any(thread.name == "gpuload-open" for thread in threading.enumerate())
    is_over.set()


@pytest.mark.parametrize("call", ["open the folder", "open the file", "load"])
def test_a_local_folder_may_hold_links_into_a_mount_that_hangs(call, server, tmp_path, monkeypatch):
    folder = tmp_path / "links"
    folder.mkdir()
    for file in server.folder.iterdir():
        (folder / file.name).symlink_to(file)
    (tmp_path / "mounts").write_text(f"disk / ext4 rw 0 0\nserver:/ {server.folder} nfs4 rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    checkpoint = gpuload.open(folder)
    threads = []

    def noting_the_thread(function):
        def noted(path, *arguments, **options):
            if not isinstance(path, int) and os.path.dirname(path) == str(folder) and os.access(path, os.F_OK):
                threads.append(threading.current_thread())
            return function(path, *arguments, **options)

        return noted

    for name in "stat", "open":  # each follows the link, and so could hang
        monkeypatch.setattr(os, name, noting_the_thread(getattr(os, name)))
    if call == "load":
        gpuload.load(checkpoint, "cpu")
    else:
        gpuload.open(folder if call == "open the folder" else folder / "model-00001-of-00003.safetensors")
    assert threads and all(thread.daemon for thread in threads)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_ctrl_c_ends_the_process(scheme, server):
    server.fault = lambda request: "stall" if "-of-" in request.name else None
    url = f"{server.url}/" if scheme == "http" else "s3://bucket"
    script = "import signal, sys, gpuload; signal.signal(2, signal.default_int_handler); gpuload.open(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", script, url], stderr=subprocess.PIPE, text=True) as child:
        while child.poll() is None and sum("-of-" in request.name for request in server.requests) < 3:
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=10)
    assert child.returncode == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n")


def test_the_first_error_in_order_is_raised_without_waiting_for_later_items():
    has_failed, is_over = threading.Event(), threading.Event()
    finished = []

    def work(number):
        if number == 1:
            is_over.wait(20)
            finished.append(number)
        if number == 0:
            has_failed.wait(20)
        has_failed.set()
        raise KeyError(number)

    with pytest.raises(KeyError, match="0"):
        map_concurrently(work, range(3), 3)
    assert not finished
    is_over.set()


def test_the_collector_is_the_programs_own_while_a_request_waits(server):
    thresholds = gc.get_threshold()
    seen = []

    def as_an_engine_does(request):
        if not seen:
            time.sleep(0.05)  # the request is sent a moment before the wait begins
            seen.append((gc.isenabled(), gc.get_threshold()))
            gc.disable()
            gc.set_threshold(1234)

    server.fault = as_an_engine_does
    try:
        server.open("s3", "")
        assert seen == [(True, thresholds)]
        assert not gc.isenabled() and gc.get_threshold() == (1234, *thresholds[1:])
    finally:
        gc.enable()
        gc.set_threshold(*thresholds)
