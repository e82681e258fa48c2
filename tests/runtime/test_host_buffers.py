"""Host buffers, and what else a load asks of the CUDA runtime."""

import gc
import os
import threading

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf
from gpuload.runtime import host_buffers
from gpuload.runtime.limits import MIB

GPU = torch.device("cuda", 0)


def mapping_of(address):
    """Its flags in /proc, or None if the address is not mapped."""
    is_inside = False
    with open("/proc/self/smaps") as lines:
        for line in lines:
            first, *rest = line.split()
            if "-" in first:
                start, stop = (int(bound, 16) for bound in first.split("-"))
                is_inside = start <= address < stop
            elif is_inside and first == "VmFlags:":
                return rest
    return None


def test_a_buffer_is_huge_pages_that_a_fork_leaves_alone():
    buffer = host_buffers.HostBuffer(4 * MIB, None)
    address = buffer.address
    assert address % (2 * MIB) == 0 and "dc" in mapping_of(address)
    assert "hg" in mapping_of(address) or not os.path.exists("/sys/kernel/mm/transparent_hugepage")
    del buffer
    assert "dc" not in (mapping_of(address) or [])


@pytest.mark.cuda
def test_pinned_buffers_are_kept_for_the_next_load_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(host_buffers, "MOST_KEPT_BYTES", 6 * MIB)
    buffers = [host_buffers.take(3 * MIB, GPU) for _ in range(3)]
    assert torch.frombuffer(buffers[0].view, dtype=torch.uint8).is_pinned()
    addresses = [buffer.address for buffer in buffers]
    host_buffers.give_back(buffers)
    assert host_buffers.kept_bytes() == 6 * MIB
    assert host_buffers.take(3 * MIB, GPU).address == addresses[1]


@pytest.fixture
def model(tmp_path):
    stored = {"w": Blocks.random("Q4_0", 64, 256), "dense": randn(64, 64)}
    expected = {"w": stored["w"].values.bfloat16(), "dense": stored["dense"].bfloat16()}
    return write_gguf(tmp_path / "m.gguf", stored), expected


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_thread_spins(backend, model):
    softcuda = pytest.importorskip("softcuda", reason="only the software driver counts waits")
    gpuload.load(model[0], GPU, torch.bfloat16, backend=backend)  # loading a kernel may wait
    before = softcuda.counters()
    gpuload.load(model[0], GPU, torch.bfloat16, backend=backend)
    after = softcuda.counters()
    assert after["blocking waits"] > before["blocking waits"]
    assert after.get("spinning waits") == before.get("spinning waits")


@pytest.mark.cuda
def test_a_pluggable_allocator_is_not_asked_for_statistics(model, monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support this")

    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (0, 1 << 30))  # its pool has taken everything
    for name in "memory_stats_as_nested_dict", "get_per_process_memory_fraction":
        monkeypatch.setattr(torch.cuda, name, refuse)
    assert_same(gpuload.load(model[0], GPU, torch.bfloat16), model[1])


@pytest.mark.cuda
def test_lanes_do_not_spoil_another_threads_capture(model):
    if "softcuda" in torch.cuda.get_device_name():
        pytest.skip("the software driver has no graphs")
    path, expected = model
    gpuload.load(path, GPU, torch.bfloat16)  # this compiles
    graph = torch.cuda.CUDAGraph()
    x = torch.ones(4, device=GPU)
    has_begun, may_end = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            x.add_(1)
            has_begun.set()
            may_end.wait()
            graph.capture_end()

    thread = threading.Thread(target=capture)

    def begin_after_the_fit_check(done, total):
        if not has_begun.is_set():
            thread.start()
            has_begun.wait()

    gc.collect()
    try:
        weights = gpuload.load(path, GPU, torch.bfloat16, progress=begin_after_the_fit_check)
    finally:
        may_end.set()
        thread.join()
    graph.replay()
    assert x.tolist() == [2] * 4
    assert_same(weights, expected)
