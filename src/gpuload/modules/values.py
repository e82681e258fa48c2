"""Two questions that only a checkpoint's values answer: whether two tensors are one weight, and which are all zero."""

import math
from collections.abc import Mapping

import torch

from gpuload import lazy
from gpuload.lazy import LazyTensor
from gpuload.modules.destinations import Reader
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.targets import Target, target

_ROWS_AT_A_TIME = 2048  # bounds the memory that comparing two embedding tables takes

# Quantizing to b bits a value changes a weight by at most 2^(_OVERHEAD_BITS - b) of its norm, and never by more than
# _LARGEST_ERROR. Both are empirical: llama.cpp's types stay under them.
_OVERHEAD_BITS = 1.5
_LARGEST_ERROR = 0.6


def same_values(first: LazyTensor, second: LazyTensor, read: Reader) -> bool:
    """Whether two stored tensors are one weight. Copies in different formats may differ by their rounding."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    tolerance = 0.0
    if first.format != second.format:
        tolerance = _rounding_error(first) + _rounding_error(second)
    if not first.shape:  # give scalars a row
        first = lazy.stack([first])
        second = lazy.stack([second])

    rows = first.shape[0]
    for start in range(0, rows, _ROWS_AT_A_TIME):
        stop = min(start + _ROWS_AT_A_TIME, rows)
        loaded = read([_rows_to_compare("first", first, start, stop), _rows_to_compare("second", second, start, stop)])
        if not _are_close(loaded["first"], loaded["second"], tolerance):
            return False
    return True


def _rounding_error(tensor: LazyTensor) -> float:
    """The share of a weight's norm that its format may cost."""
    if tensor.format in DTYPES:
        dtype = DTYPES[tensor.format]
        return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    bits_per_value = 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)
    return min(_LARGEST_ERROR, math.pow(2, _OVERHEAD_BITS - bits_per_value))


def _rows_to_compare(name: str, tensor: LazyTensor, start: int, stop: int) -> Target:
    """Some rows on the host, in a dtype that loses nothing."""
    dtype = DTYPES.get(tensor.format, torch.float32)
    if dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2:
        dtype = torch.float64
    return target(name, lazy.narrow(tensor, 0, start, stop), torch.device("cpu"), dtype)


def _are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the norm. Infinities and NaNs must be in the same places."""
    is_same = (first == second) | (first.isnan() & second.isnan())
    if is_same.all():
        return True
    if not tolerance:
        return False
    # Where only one is infinite or NaN, so is the error, and the comparison fails.
    error = (first - second).masked_fill(is_same, 0).norm()
    finite_norm = first.nan_to_num(nan=0, posinf=0, neginf=0).norm()
    return bool(error <= tolerance * finite_norm)


def all_zero(tensors: Mapping[str, LazyTensor], read: Reader) -> set[str]:
    """The names of those that hold nothing but zeros."""
    if not tensors:
        return set()
    loaded = read([target(name, tensor, torch.device("cpu"), torch.float64) for name, tensor in tensors.items()])
    return {name for name, values in loaded.items() if not values.any()}
