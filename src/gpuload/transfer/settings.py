"""The three things that can be tuned, read from the environment at each load."""

import os
from typing import NamedTuple

IO_MODES = ("auto", "buffered", "direct")


class Settings(NamedTuple):
    """None leaves the choice to the store and the size of the load."""

    threads: int | None
    staging_bytes: int | None
    io: str


def _number(variable: str, least: int) -> int | None:
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{variable} must be a whole number of at least {least}, not {text!r}")
    return int(text)


def current() -> Settings:
    io = os.environ.get("GPULOAD_IO") or "auto"
    if io not in IO_MODES:
        raise ValueError(f"GPULOAD_IO must be one of {', '.join(IO_MODES)}, not {io!r}")
    return Settings(_number("GPULOAD_THREADS", least=1), _number("GPULOAD_STAGING_BYTES", least=512), io)
