"""What a load takes besides its results: whether it fits, and that it is given back."""

import gc
import os

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors
from gpuload.checkpoint import tensors_of
from gpuload.runtime import host_buffers, limits
from gpuload.runtime.limits import MIB
from gpuload.transfer.plan import batches, budget, schedule, sharing
from gpuload.transfer.plan.targets import make_target

TENSORS = {f"t{n:02}": randn(256, 256, seed=n) for n in range(40)}


@pytest.fixture
def path(tmp_path):
    return write_safetensors(tmp_path / "m.safetensors", TENSORS)


def test_weights_that_will_not_fit_are_not_read(path, device, monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda _: 10_000_000)
    with monkeypatch.context() as patch:
        patch.delattr(os, "preadv")
        with pytest.raises((MemoryError, torch.OutOfMemoryError), match=r"10\.49 MB.*10\.00 MB free.*dequantize=False"):
            gpuload.load(path, device)
    assert len(gpuload.load(path, device, torch.bfloat16)) == 40


def test_the_fit_check_leaves_room_for_staging(path, device, monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda _: 40 * 256 * 256 * 2 + 4096)
    with pytest.raises((MemoryError, torch.OutOfMemoryError), match="more for staging, but"):
        gpuload.load(path, device, torch.bfloat16)


def test_tight_memory_costs_lanes_before_it_refuses(monkeypatch):
    cpu = torch.device("cpu")
    wanted = budget.Budget(lanes=16, buffer=16 * MIB, devices=frozenset([cpu]))
    monkeypatch.setattr(host_buffers, "kept_bytes", lambda: 0)
    monkeypatch.setattr(limits, "free_bytes", lambda _: 1200 * MIB)
    fitted = budget.fit(wanted, [(cpu, [1000 * MIB])])
    assert (fitted.lanes, fitted.host_buffers) == (4, 6)


@pytest.mark.parametrize(("free_gib", "local_ranks", "mib"), [(100, 1, 4096), (4, 1, 2048), (16, 8, 1024)])
def test_the_hosts_budget_is_a_share_of_its_free_memory(free_gib, local_ranks, mib, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    monkeypatch.setattr(host_buffers, "kept_bytes", lambda: 0)
    monkeypatch.setattr(limits, "free_bytes", lambda _: free_gib << 30)
    assert budget.fit(budget.Budget(lanes=4, buffer=8 * MIB), []).host_buffers * 8 == mib


@pytest.mark.parametrize(("local_ranks", "lanes"), [(1, 16), (4, 8), (8, 4), (32, 4)])
def test_local_ranks_divide_the_cores(local_ranks, lanes, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    monkeypatch.setattr(limits, "cores", lambda: 32)
    assert budget.default_lanes() == lanes


@pytest.mark.cuda
@pytest.mark.parametrize("function", [gpuload.load, gpuload.stream])
def test_pinned_buffers_count_against_the_hosts_limit(function, path, monkeypatch):
    made, take = [], host_buffers.take
    monkeypatch.setenv("GPULOAD_THREADS", "16")
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", str(MIB))
    monkeypatch.setattr(host_buffers, "kept_bytes", lambda: 0)
    monkeypatch.setattr(host_buffers, "take", lambda nbytes, gpu: made.append(nbytes) or take(nbytes, gpu))
    monkeypatch.setattr(limits, "host_free_bytes", lambda: 5 * MIB)
    assert_same(dict(function(path, "cuda")), TENSORS)
    assert 0 < sum(made) <= 2.5 * MIB
    monkeypatch.setattr(limits, "host_free_bytes", lambda: MIB)
    with pytest.raises(MemoryError, match="on cpu for staging"):
        dict(function(path, "cuda"))


@pytest.mark.parametrize("in_a_group", [False, True])
def test_sixteen_cores_stay_within_the_stated_bound(in_a_group, tmp_path, monkeypatch):
    """The most that any load plans: full windows, full slots of scales, a full round, and torch's scratch memory."""
    header = write_safetensors(tmp_path / "m.safetensors", {"w": randn(1024, 1024)})
    gpu = torch.device("cuda", 0)
    targets = [make_target(str(n), tensors_of(gpuload.open(header))["w"], gpu, torch.float64) for n in range(2000)]
    monkeypatch.setattr(budget, "default_lanes", lambda: 16)
    planned = schedule.plan(targets, "torch", streaming=False, exchanges_on_a_gpu=in_a_group).budget
    fullest = planned._replace(slot_bytes=batches.SCALE_BYTES, scale_slots=budget.SCALE_SLOTS)
    if in_a_group:
        fullest = fullest._replace(round=sharing.ROUND_BYTES, exchange_device=gpu)
    assert 200 * MIB < sum(fullest.allocations(gpu)) + budget.SCRATCH_BYTES <= budget.MOST_DEVICE_BYTES == 384 * MIB


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_staging_stays_on_the_device(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", str(8 * MIB))
    blocks = Blocks.random("Q4_0", 64, 256)
    path = write_gguf(tmp_path / "m.gguf", {"w": blocks})
    gc.collect()  # or what other tests left may be freed meanwhile
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    weight = gpuload.load(path, "cuda", backend=backend)["w"]
    assert torch.cuda.max_memory_allocated() - allocated > 8 * MIB
    assert torch.cuda.memory_allocated() - allocated == weight.nbytes
    assert torch.cuda.memory_reserved() - reserved <= 2 * MIB
    assert_same(weight, blocks.values.bfloat16())
