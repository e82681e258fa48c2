"""Read the values of a quantization configuration, and refuse those that are not supported."""

import reprlib
from typing import Any

from gpuload.layout.schemes.layer import Config, UnsupportedError

# Values of `Scheme.block`.
BY_TENSOR = (0, 0)
BY_ROW = (1, 0)
BY_COLUMN = (0, 1)

_LARGEST_GROUP = 2**31 - 1  # the kernels count in int32


def setting(config: Config, key: str, *allowed: Any, default: Any = None) -> Any:
    """The value of `key`, or `default` if it is absent or null. It must be one of `allowed`, in any letter case."""
    value = config.get(key)
    if value is None:
        value = default
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is not supported, only {' or '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]  # so that 4.0 gives 4


def overridden(config: Config, overrides: Config) -> Config:
    """The configuration with one layer's own settings on top."""
    return {**config, **overrides} if overrides else config


def require_off(config: Config, key: str) -> None:
    """Refuse a flag that is set."""
    setting(config, key, False, default=False)


def group_size(value: Any, key: str = "group_size") -> int:
    """The size of a group or of a block's side. A configuration says -1 for a whole dimension, and a `Scheme` 0."""
    if type(value) is not int or not (value == -1 or 1 <= value <= _LARGEST_GROUP):
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is neither a positive whole number nor -1")
    return 0 if value == -1 else value


def block_size(config: Config, key: str) -> tuple[int, int]:
    """The rows and columns that share a scale, from a list of two sizes."""
    value = config.get(key)
    if type(value) is not list or len(value) != 2:
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is not a pair of sizes")
    rows, columns = value
    return group_size(rows, key), group_size(columns, key)


def by_row_or_tensor(scales_shape: tuple[int, ...]) -> tuple[int, int]:
    """The block, where the configuration does not say whether there is a scale for each row or only one."""
    if scales_shape and scales_shape[0] != 1:
        return BY_ROW
    return BY_TENSOR
