"""What a load takes besides its results: whether it fits, and that it is given back."""

import os

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors
from gpuload.runtime import limits
from gpuload.runtime.limits import MIB
from gpuload.transfer import schedule, staging
from gpuload.transfer.targets import target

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
    with pytest.raises((MemoryError, torch.OutOfMemoryError), match="more for staging and rounding"):
        gpuload.load(path, device, torch.bfloat16)


def test_tight_memory_costs_lanes_before_it_refuses(monkeypatch):
    cpu = torch.device("cpu")
    sizes = staging.Sizes(16, 16 * MIB, 0, 0, frozenset([cpu]), frozenset(), frozenset())
    monkeypatch.setattr(limits, "free_bytes", lambda _: 1100 * MIB)
    assert staging.fitted(sizes, [(cpu, [1000 * MIB])]).lanes == 4


def test_sixteen_lanes_stay_within_the_stated_bound(tmp_path, monkeypatch):
    """The most that any load plans: full windows, full slots of scales, and torch's scratch memory."""
    header = write_safetensors(tmp_path / "m.safetensors", {"w": randn(1024, 1024)})
    gpu = torch.device("cuda", 0)
    targets = [target(str(n), gpuload.open(header)["w"], gpu, torch.float64) for n in range(2000)]
    monkeypatch.setenv("GPULOAD_THREADS", "16")
    monkeypatch.setattr(staging, "fitted", lambda sizes, _: sizes)
    sizes = schedule.schedule(targets, "torch", streaming=False, ranks=None).sizes
    fullest = sizes._replace(side=schedule.plan.SIDE_BYTES, side_slots=staging.SIDE_SLOTS)
    assert sizes.lanes == 16
    assert 256 * MIB < sum(fullest.allocations(gpu)) + staging.SCRATCH_BYTES <= staging.MOST_BYTES


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_staging_stays_on_the_device(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", str(8 * MIB))
    blocks = Blocks.random("Q4_0", 64, 256)
    path = write_gguf(tmp_path / "m.gguf", {"w": blocks})
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    weight = gpuload.load(path, "cuda", backend=backend)["w"]
    assert torch.cuda.max_memory_allocated() - allocated > 8 * MIB
    assert torch.cuda.memory_allocated() - allocated == weight.nbytes
    assert torch.cuda.memory_reserved() - reserved <= 2 * MIB
    assert_same(weight, blocks.values.bfloat16())
