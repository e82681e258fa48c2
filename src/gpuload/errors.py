"""The library's one exception, and the way text from a file enters a message."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable

# A decorator that is a context manager puts a frame of contextlib between two of ours.
_OWN_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


class CheckpointError(ValueError):
    """Something is wrong in a checkpoint's content. The message names the file, the cause and the remedy."""


def printable(text: object) -> str:
    """Escape whatever a terminal would act on rather than show."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(map(_escape, plain))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def file_error(file: object, cause: str, tensor: str | None = None) -> CheckpointError:
    """The error "FILE: tensor 'NAME': CAUSE", safe to print. By custom, `cause` ends with "; REMEDY"."""
    if tensor is None:
        return CheckpointError(printable(f"{file}: {cause}"))
    return CheckpointError(printable(f"{file}: tensor '{tensor}': {cause}"))


def listing(items: Iterable[object], most: int = 12) -> str:
    """Items for a message, as in "a, b and 7 more"."""
    names = [printable(item) for item in items]
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def clear_frames(error: BaseException | None) -> None:
    """Drop the locals of the frames that an error has left. A notebook keeps the traceback, and so would keep them.

    The frames above gpuload's are the user's. One may be a suspended generator, which clearing would close.
    """
    while error is not None:
        entry = error.__traceback__
        while entry and not entry.tb_frame.f_code.co_filename.startswith(_OWN_FILES):
            entry = entry.tb_next
        traceback.clear_frames(entry)
        error = error.__context__


def warn(message: str) -> None:
    """Warn at the line that called into the library."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), stacklevel=level)
