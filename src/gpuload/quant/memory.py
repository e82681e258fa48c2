"""Where tensors go: the choice of device, allocation, and the check that they will fit."""

import ctypes
import mmap
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

Device = torch.device | str | int
_HUGE_PAGE = 2 << 20


def resolve_device(device: Device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"gpuload loads onto 'cuda' or 'cpu', not '{chosen}'")
    if not torch.cuda.is_available():
        raise RuntimeError(f"'{chosen}' was asked for, but torch {torch.__version__} sees no CUDA device; use 'cpu'")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f"'{chosen}' was asked for, but torch sees {torch.cuda.device_count()} CUDA device(s)")
    return torch.device("cuda", index)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """`torch.empty`, in huge pages on the CPU, where page faults would take most of a load's time."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        info = Path("/proc/meminfo")  # where there is none, assume that they fit
        found = re.findall(r"(?:MemAvailable|SwapFree): +(\d+)", info.read_text()) if info.exists() else []
        return 1024 * sum(map(int, found)) or sys.maxsize
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
