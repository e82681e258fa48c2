"""Two questions that only a checkpoint's values answer: whether two tensors are one weight, and which are all zero."""

from collections.abc import Mapping

import torch

from gpuload import lazy
from gpuload.lazy import Lazy
from gpuload.modules.destinations import Reader
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.plan.targets import Target, make_target

_ROWS_AT_A_TIME = 2048  # bounds the memory that comparing two embedding tables takes


def same_values(first: Lazy, second: Lazy, read: Reader) -> bool:
    """Whether two stored tensors have exactly the same values, whatever their formats. NaNs count as equal."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    if not first.shape:  # give scalars a row
        first = lazy.stack([first])
        second = lazy.stack([second])

    rows = first.shape[0]
    for start in range(0, rows, _ROWS_AT_A_TIME):
        stop = min(start + _ROWS_AT_A_TIME, rows)
        loaded = read([_rows_to_compare("first", first, start, stop), _rows_to_compare("second", second, start, stop)])
        both_nan = loaded["first"].isnan() & loaded["second"].isnan()
        if not ((loaded["first"] == loaded["second"]) | both_nan).all():
            return False
    return True


def _rows_to_compare(name: str, tensor: Lazy, start: int, stop: int) -> Target:
    """Some rows on the host, in a dtype that loses nothing."""
    dtype = DTYPES.get(tensor.format, torch.float32)
    if dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2:
        dtype = torch.float64
    return make_target(name, lazy.narrow(tensor, 0, start, stop), torch.device("cpu"), dtype)


def all_zero(tensors: Mapping[str, Lazy], read: Reader) -> set[str]:
    """The names of those that hold nothing but zeros."""
    if not tensors:
        return set()
    loaded = read([make_target(name, tensor, torch.device("cpu"), torch.float64) for name, tensor in tensors.items()])
    return {name for name, values in loaded.items() if not values.any()}
