"""Limits, read from made-up /proc and /sys trees, and the model of torch's allocator against the real one."""

import os
import random
from types import SimpleNamespace

import pytest
import torch

from gpuload.runtime import limits
from gpuload.runtime.limits import MIB

GIB = 1 << 30
MEMINFO = {"proc/meminfo": f"MemAvailable: {64 * MIB} kB\nSwapFree: {8 * MIB} kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{10 * GIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{9 * GIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
    "sys/fs/cgroup/pod/memory.swap.max": "0\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{10 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{9 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {3 * GIB}\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    return write


def test_with_no_cgroup_the_machine_is_the_limit(system):
    system(MEMINFO)
    assert limits.host_free_bytes() == 72 * GIB
    assert limits.host_free_bytes(with_swap=False) == 64 * GIB


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_cgroup_limits_memory_and_cores_but_its_page_cache_gives_way(files, system):
    system(MEMINFO | files)
    assert limits.host_free_bytes(with_swap=False) == 4 * GIB
    assert limits.cores.__wrapped__() == 1


def test_a_cgroup_may_forbid_swap(system):
    system(MEMINFO | VERSION_2)
    assert limits.host_free_bytes() == 4 * GIB


@pytest.mark.parametrize(("unified", "expected"), [(False, GIB), (True, 64 * GIB)])
def test_unified_memory_counts_the_page_cache_as_free(unified, expected, system, monkeypatch):
    system(MEMINFO)
    monkeypatch.setattr(limits, "is_unified", lambda _: unified)
    monkeypatch.setattr(limits, "allocator_bytes", lambda _: limits.AllocatorBytes(0, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GIB, 128 * GIB))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    assert limits.free_bytes(torch.device("cuda", 0)) == expected


@pytest.mark.parametrize(
    ("hip", "release", "unified"), [(None, "6.8-tegra", True), ("7", "6.8", False), (None, "6.6-microsoft-WSL2", False)]
)
def test_only_some_integrated_gpus_have_the_hosts_memory(hip, release, unified, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(limits.platform, "release", lambda: release)
    assert limits.is_unified(torch.device("cuda", 0)) is unified


@pytest.mark.parametrize("node_has_ours", [True, False])
def test_a_thread_stays_near_its_gpu_within_its_own_affinity(node_has_ours, system, monkeypatch):
    allowed = os.sched_getaffinity(0)
    listed = f"{min(allowed)},5000-5003\n" if node_has_ours else "5000-5003\n"
    system({"sys/bus/pci/devices/0001:c1:00.0/local_cpulist": listed})
    card = SimpleNamespace(pci_domain_id=1, pci_bus_id=0xC1, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(limits, "cpus_near", limits.cpus_near.__wrapped__)
    with limits.stay_near(torch.device("cuda", 0)):
        assert os.sched_getaffinity(0) == ({min(allowed)} if node_has_ours else allowed)
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(3))
def test_rounding_is_estimated_to_within_a_few_segments(seed):
    rng, gpu = random.Random(seed), torch.device("cuda", 0)
    sizes = [int(2 ** rng.uniform(4, 25)) for _ in range(120)]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(gpu)
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):  # no other test has left blocks for this one
        tensors = [torch.empty(size, dtype=torch.uint8, device=gpu) for size in sizes]
    taken = torch.cuda.memory_reserved(gpu) - before
    estimate = limits.reserved_for(sizes, gpu)
    assert estimate > sum(tensor.nbytes for tensor in tensors)
    assert abs(taken - estimate) < 44 * MIB
