"""What this process may use: cores, host memory and device memory, and what torch's allocator makes of a request."""

import bisect
import functools
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

_ROOT = Path("/")
MIB = 1 << 20


def _text(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text()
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
    """By the affinity mask and the cgroups' quotas."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        limit = _text(group / "cpu.max") or _text(group / "cpu.cfs_quota_us") + _text(group / "cpu.cfs_period_us")
        if match := re.fullmatch(r"(\d+)\s(\d+)\s*", limit):
            quota, period = map(int, match.groups())
            counts.append(math.ceil(quota / period))
    return min(counts)


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    cache: str  # a pattern for the lines of memory.stat that count pages which can be dropped


_CGROUP_VERSIONS = (
    _MemoryFiles("memory.max", "memory.current", r"(?m)^(?:in)?active_file (\d+)"),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", r"(?m)^total_(?:in)?active_file (\d+)"),
)


def _unused(group: Path, limit_file: str, usage_file: str) -> int:
    limit = _text(group / limit_file).strip()
    if not limit.isdecimal():  # absent, or "max"
        return sys.maxsize
    return int(limit) - int(_text(group / usage_file) or 0)


def host_free_bytes(with_swap: bool = True) -> int:
    """Where the system does not say, everything fits."""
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
    return max(memory, 0) + (max(swap, 0) if with_swap else 0)


def is_unified(device: torch.device) -> bool:
    """Whether a GPU's memory is the host's, as on GB10 and Jetson."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


class AllocatorBytes(NamedTuple):
    reserved: int  # what torch's allocator has taken from a GPU
    allocated: int  # how much of that tensors hold


def allocator_bytes(device: torch.device) -> AllocatorBytes:
    # `memory_reserved` would flatten and sort every statistic, which takes as long as loading 50 MB.
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    if not stats:  # CUDA has not started
        return AllocatorBytes(0, 0)
    return AllocatorBytes(stats["reserved_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["current"])


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return host_free_bytes()
    free, total = torch.cuda.mem_get_info(device)
    if is_unified(device):  # the driver counts the page cache as used, though it gives way
        free = host_free_bytes(with_swap=False)
    reserved, allocated = allocator_bytes(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + reserved, allowed) - allocated


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def _rounds_to_segments() -> bool:
    options = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    return not re.search(r"expandable_segments: *True|backend: *cudaMallocAsync", options)


def reserved_for(sizes: Iterable[int], device: torch.device) -> int:
    """The memory that tensors of these sizes take from a device, if they are allocated in this order.

    On a GPU, torch cuts them from segments: 2 MiB ones for tensors up to 1 MiB, and 20 MiB ones for tensors under
    10 MiB. Each gets the smallest leftover that holds it.
    """
    if device.type == "cpu" or not _rounds_to_segments():
        return sum(sizes)
    small_leftovers: list[int] = []
    large_leftovers: list[int] = []
    reserved = 0
    for size in filter(None, sizes):
        size = round_up(size, 512)
        if size <= MIB:
            leftovers, segment, least_kept = small_leftovers, 2 * MIB, 512
        elif size < 10 * MIB:
            leftovers, segment, least_kept = large_leftovers, 20 * MIB, MIB + 1
        else:
            leftovers, segment, least_kept = large_leftovers, round_up(size, 2 * MIB), MIB + 1
        fitting = bisect.bisect_left(leftovers, size)
        if fitting < len(leftovers):
            block = leftovers.pop(fitting)
        else:
            block = segment
            reserved += segment
        if block - size >= least_kept:
            bisect.insort(leftovers, block - size)
    return reserved
