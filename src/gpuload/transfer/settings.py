"""The three things that can be tuned, read from the environment at each load."""

import os
from typing import NamedTuple

PAGE = 4096
IO_MODES = ("auto", "buffered", "direct")


class Settings(NamedTuple):
    threads: int
    staging_bytes: int
    io: str


def _number(variable: str, default: int, least: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{variable} must be a whole number of at least {least}, not {text!r}")
    return int(text)


def current() -> Settings:
    io = os.environ.get("GPULOAD_IO") or "auto"
    if io not in IO_MODES:
        raise ValueError(f"GPULOAD_IO must be one of {', '.join(IO_MODES)}, not {io!r}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Direct reads need three pages of slack, and torch rounds pinned sizes up to a power of two.
    staging = _number("GPULOAD_STAGING_BYTES", (8 << 20) - 3 * PAGE, least=512)
    return Settings(_number("GPULOAD_THREADS", min(max(cores, 4), 16), least=1), staging, io)
