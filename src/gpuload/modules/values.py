"""The two questions about a checkpoint's fit that only its values answer."""

import math
from collections.abc import Mapping

import torch

from gpuload import lazy
from gpuload.lazy import LazyTensor
from gpuload.modules.destinations import Reader
from gpuload.runtime.devices import DTYPES
from gpuload.transfer.targets import Target, target

_COMPARED_ROWS = 2048


def _on_host(name: str, tensor: LazyTensor, dtype: torch.dtype) -> Target:
    return target(name, tensor, torch.device("cpu"), dtype)


def _rounding(tensor: LazyTensor) -> float:
    """The share of a weight's norm that its format may cost. llama.cpp's types stay under this bound."""
    if dtype := DTYPES.get(tensor.format):
        return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    return min(0.6, 2.0 ** (1.5 - 8 * tensor.nbytes / max(math.prod(tensor.shape), 1)))


def _compared_dtype(tensor: LazyTensor) -> torch.dtype:
    own = DTYPES.get(tensor.format, torch.float32)
    return torch.float64 if own.is_floating_point and own != torch.float4_e2m1fn_x2 else own


def same_values(first: LazyTensor, second: LazyTensor, read: Reader) -> bool:
    """Whether two stored tensors are one weight. Copies in different formats may differ by their rounding."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    slack = 0.0 if first.format == second.format else _rounding(first) + _rounding(second)
    pair = [tensor if tensor.shape else lazy.stack([tensor]) for tensor in (first, second)]
    count = pair[0].shape[0]
    for start in range(0, count, _COMPARED_ROWS):
        rows = [lazy.narrow(tensor, 0, start, min(start + _COMPARED_ROWS, count)) for tensor in pair]
        loaded = read([_on_host(str(number), tensor, _compared_dtype(tensor)) for number, tensor in enumerate(rows)])
        if not _are_close(loaded["0"], loaded["1"], slack):
            return False
    return True


def _are_close(first: torch.Tensor, second: torch.Tensor, slack: float) -> bool:
    is_same = (first == second) | (first.isnan() & second.isnan())
    if is_same.all() or not slack:
        return bool(is_same.all())
    # Where only one is infinite or NaN, so is the error, and the comparison fails.
    error = (first - second).masked_fill(is_same, 0).norm()
    return bool(error <= slack * first.nan_to_num(0, 0, 0).norm())


def all_zero(tensors: Mapping[str, LazyTensor], read: Reader) -> set[str]:
    """The names of those that hold nothing but zeros."""
    if not tensors:
        return set()
    loaded = read([_on_host(name, tensor, torch.float64) for name, tensor in tensors.items()])
    return {name for name, values in loaded.items() if not values.any()}
