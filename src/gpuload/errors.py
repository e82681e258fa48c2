"""The library's one exception, and the way text from a file enters a message."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable


class CheckpointError(ValueError):
    """Something is wrong in a checkpoint's content."""


def printable(text: object) -> str:
    """Escape whatever a terminal would act on rather than show."""
    plain = str(text)
    return plain if plain.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)


def fault(file: object, cause: str, tensor: str | None = None) -> CheckpointError:
    where = f"{file}" if tensor is None else f"{file}: tensor '{tensor}'"
    return CheckpointError(printable(f"{where}: {cause}"))


def listing(items: Iterable[object], most: int = 12) -> str:
    names = [printable(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def clear_frames(error: BaseException | None) -> None:
    """Drop the locals of the frames that an error has left. A notebook keeps the traceback, and so would keep them."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def warn(message: str) -> None:
    """Warn at the line that called into the library."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((os.path.dirname(__file__), contextlib.__file__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)
