"""What this process may use: cores, host memory and device memory."""

import functools
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_ROOT = Path("/")
MIB = 1 << 20
_USUAL_LOCAL_RANKS = 8  # a job often shows each rank only its own GPU

# How torch's allocator takes memory from a GPU: in segments, from which it cuts tensors.
SMALL_TENSOR = MIB  # tensors up to this size share segments of SEGMENT_UNIT
OWN_SEGMENT = 10 * MIB  # tensors from this size get a segment of their own, rounded up to SEGMENT_UNIT
SEGMENT_UNIT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB  # tensors in between share segments of this size


def _text(path: Path) -> str:
    """The text of a system file, or nothing where there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:  # a load reads a dozen, and a text file costs three times as much
            return file.read().decode()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, each of which may set a limit."""
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container sees its own group at the top, whatever the name says.
        top = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(name.lstrip("/"))
        yield from (top / level for level in (group, *group.parents))


@functools.cache
def cores() -> int:
    """How many cores this process may use, by its affinity mask and its cgroups' quotas."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        version_1 = _text(group / "cpu.cfs_quota_us") + _text(group / "cpu.cfs_period_us")
        limit = _text(group / "cpu.max") or version_1
        match = re.fullmatch(r"(\d+)\s(\d+)\s*", limit)  # no quota is "max" or -1
        if match:
            quota, period = map(int, match.groups())
            counts.append(ceil_div(quota, period))
    return min(counts)


def local_ranks() -> int:
    """How many processes of this job are loading on this machine, by the launcher's word or else by a guess."""
    for variable in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE":
        if os.environ.get(variable, "").isdecimal():
            return max(int(os.environ[variable]), 1)
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    return min(dist.get_world_size(), max(torch.cuda.device_count(), _USUAL_LOCAL_RANKS))


def _cpu_set(text: str) -> set[int]:
    """Parse the kernel's notation, such as "0-3,8"."""
    cpus: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


@functools.cache
def cpus_near(gpu: torch.device) -> frozenset[int]:
    """The CPUs of the GPU's NUMA node. Empty if the system does not say."""
    card: Any = torch.cuda.get_device_properties(gpu)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    return frozenset(_cpu_set(_text(_ROOT / "sys/bus/pci/devices" / address / "local_cpulist")))


@contextmanager
def stay_near(gpu: torch.device | None) -> Iterator[None]:
    """Keep this thread on those of the GPU's CPUs that it may use, if any. Memory that it touches first is theirs."""
    before = os.sched_getaffinity(0) if gpu else set()
    near = before & cpus_near(gpu) if gpu else before
    if not near or near == before:
        yield
        return
    os.sched_setaffinity(0, near)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    cache: str  # a pattern for the lines of memory.stat that count pages which can be dropped


_CGROUP_VERSIONS = (
    _MemoryFiles("memory.max", "memory.current", r"(?m)^(?:in)?active_file (\d+)"),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", r"(?m)^total_(?:in)?active_file (\d+)"),
)


def _unused(group: Path, limit_file: str, usage_file: str) -> int:
    """The bytes that are left under one of a cgroup's limits."""
    limit = _text(group / limit_file).strip()
    if not limit.isdecimal():  # absent, or "max"
        return sys.maxsize
    return int(limit) - int(_text(group / usage_file) or 0)


def host_free_bytes(with_swap: bool = True) -> int:
    """What the system and every cgroup still allow. Where they do not say, everything fits."""
    info = dict(re.findall(r"(MemAvailable|SwapFree): +(\d+)", _text(_ROOT / "proc/meminfo")))
    memory = 1024 * int(info["MemAvailable"]) if "MemAvailable" in info else sys.maxsize
    swap = 1024 * int(info.get("SwapFree", 0))
    for group in _cgroups("memory"):
        swap = min(swap, _unused(group, "memory.swap.max", "memory.swap.current"))
        for files in _CGROUP_VERSIONS:
            unused = _unused(group, files.limit, files.usage)
            if unused < memory:
                cache = sum(map(int, re.findall(files.cache, _text(group / "memory.stat"))))
                memory = min(memory, unused + cache)
    if with_swap:
        return max(memory, 0) + max(swap, 0)
    return max(memory, 0)


def is_unified(device: torch.device) -> bool:
    """Whether a GPU's memory is the host's, as on GB10 and Jetson."""
    if device.type != "cuda" or torch.version.hip or "microsoft" in platform.release():
        return False  # an AMD APU, and any GPU under WSL, has a share of its own
    return bool(torch.cuda.get_device_properties(device).is_integrated)


def has_pluggable_allocator() -> bool:
    """Whether another library, such as RMM, allocates for torch. It keeps no statistics, and may hold a pool."""
    return torch.cuda.get_allocator_backend() == "pluggable"


class AllocatorBytes(NamedTuple):
    reserved: int  # what torch's allocator has taken from a GPU
    allocated: int  # how much of that tensors hold


def allocator_bytes(device: torch.device) -> AllocatorBytes:
    # `memory_reserved` would flatten and sort every statistic, which takes as long as loading 50 MB.
    stats = {} if has_pluggable_allocator() else torch.cuda.memory_stats_as_nested_dict(device)
    if not stats:  # also before CUDA has started
        return AllocatorBytes(0, 0)
    return AllocatorBytes(stats["reserved_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["current"])


def free_bytes(device: torch.device) -> int:
    """What new tensors can take, counting what torch's allocator holds in its cache."""
    if device.type == "cpu":
        return host_free_bytes()
    free, total = torch.cuda.mem_get_info(device)
    if is_unified(device):  # the driver counts the page cache as used, though it gives way
        free = host_free_bytes(with_swap=False)
    if has_pluggable_allocator():
        return free
    reserved, allocated = allocator_bytes(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + reserved, allowed) - allocated


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def reserved_for(sizes: Iterable[int], device: torch.device) -> int:
    """About the most that tensors of these sizes take from a device. It counts no use of a segment's leftover."""
    options = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    has_no_segments = re.search(r"expandable_segments: *True|backend: *cudaMallocAsync", options)
    if device.type == "cpu" or has_no_segments:
        return sum(sizes)
    return sum(map(_share_of_a_segment, filter(None, sizes)))


def _share_of_a_segment(size: int) -> int:
    if size >= OWN_SEGMENT:
        return round_up(size, SEGMENT_UNIT)
    segment = SEGMENT_UNIT if size <= SMALL_TENSOR else _SHARED_SEGMENT
    return segment // (segment // size)
