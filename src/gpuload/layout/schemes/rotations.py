"""Rotated weights are right only beside activations that are rotated too, and gpuload rotates none.

Producers keep inventing keys for that, so any key that names a rotation or a transform is refused if it is set.
"""

import functools
import re
from collections.abc import Collection
from typing import Any

from gpuload.layout.schemes.layer import Config, UnsupportedError

_NAMES_A_ROTATION = re.compile(r"rotat|hadamard|quarot|spinquant|convrot|transform(?!er)", re.IGNORECASE)
_OFF = ("none", "false", "identity")


@functools.lru_cache(maxsize=1024)
def _names_a_rotation(key: str) -> bool:
    """A key that is no identifier is the name of a layer, such as BERT's `cls.predictions.transform.dense`."""
    return key.isidentifier() and _NAMES_A_ROTATION.search(key) is not None


def refuse_rotations(config: Config, known: Collection[str] = ()) -> None:
    """At any depth, except under the `known` keys, which the method reads itself."""
    pending: list[Any] = [{key: value for key, value in config.items() if key not in known}]
    while pending:
        container = pending.pop()
        entries = container.items() if isinstance(container, dict) else (("", value) for value in container)
        for key, value in entries:
            if value and _names_a_rotation(key) and not (isinstance(value, str) and value.lower() in _OFF):
                raise UnsupportedError(f"rotations and other transforms ({key}) are not supported")
            if isinstance(value, dict | list):
                pending.append(value)
