"""The torch calls that need no values. Any call that is not listed here gets real ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Functions = frozenset[Callable[..., Any]]


def _methods(names: str) -> Functions:
    """Each method, and the function of that name if torch has one."""
    found = [getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch)]
    return frozenset(filter(callable, found))


def _getters(names: str) -> Functions:
    return frozenset(getattr(Tensor, name).__get__ for name in names.split())


METADATA = _methods(
    "dim ndimension size stride numel nelement element_size storage_offset get_device __len__ "
    "is_contiguous is_floating_point is_complex is_inference"
) | _getters("shape ndim dtype device layout nbytes itemsize requires_grad is_leaf grad_fn is_meta is_cuda is_cpu")

VIEWS = _methods(
    "__getitem__ narrow select chunk split split_with_sizes tensor_split unbind "
    "view unflatten squeeze unsqueeze t transpose swapaxes permute movedim detach"
) | _getters("T mT")
MAY_COPY = _methods("reshape flatten contiguous")  # of a contiguous tensor, these give views too
CLONES = _methods("clone")
LIKE_ANOTHER = {Tensor.view_as: Tensor.view, Tensor.reshape_as: Tensor.reshape}
CONVERSIONS = frozenset(getattr(Tensor, name) for name in ("to", "type_as", "float", "half", "bfloat16", "cpu", "cuda"))
NEW_LIKE = _methods("empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full")
FILLS = _methods("fill_ zero_")

# These reach all of a tensor's storage, or hand out its address.
EXPOSING = _methods(
    "data_ptr untyped_storage storage _typed_storage numpy __array__ __dlpack__ __reduce_ex__ __deepcopy__ "
    "resize_ resize_as_ share_memory_ as_strided_copy as_strided_scatter"
) | _getters("__cuda_array_interface__")


def has_no_override(tensor: Tensor) -> bool:
    """Whether torch's functions mean for it what they do for any tensor."""
    return type(tensor) is Tensor or type(tensor).__torch_function__ is torch.nn.Parameter.__torch_function__
