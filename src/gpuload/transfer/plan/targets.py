"""What each tensor of a checkpoint is to become."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gpuload import lazy
from gpuload.checkpoint import Checkpoint, settings_of
from gpuload.formats import Format
from gpuload.layout.packing import PackedParts, packed_parts
from gpuload.lazy import Lazy
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.quant.decode import why_undecodable
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime.devices import DTYPES


class Target(NamedTuple):
    """A lazy tensor, and the tensor that it is to be loaded as.

    `load` makes `Target("w", tensor, cuda, bfloat16)` for a new dense tensor, and `load_into` adds `into=parameter`.
    """

    name: str
    tensor: Lazy
    device: torch.device
    dtype: torch.dtype
    packed: PackedParts | None = None  # its parts, if it is to stay packed
    into: torch.Tensor | None = None  # an existing tensor to fill
    encoding: Format | None = None  # what its dense values are to be packed in, which a `QuantizingLoad` does
    part_of: str | None = None  # the tensor that the user gets in its place, once all its parts have come
    into_is_new: bool = False  # gpuload made `into` for this load, so a failure leaves the caller's module as it was

    @property
    def fills_callers_tensor(self) -> bool:
        return self.into is not None and not self.into_is_new

    def wrap_parts(self, parts: Sequence[torch.Tensor]) -> QuantTensor:
        """The packed weight that holds these tensors, one for each of `packed.parts`."""
        packed = self.packed
        assert packed
        by_name = dict(zip(packed.parts, parts, strict=True))
        return wrap(packed.format, by_name, packed.shape, self.tensor.shape, self.dtype, packed.transposed)

    @property
    def allocations(self) -> list[int]:
        """The bytes of each new tensor that it takes."""
        if self.into is not None:
            return []
        if self.encoding:
            return [math.prod(self.tensor.shape) // self.encoding.block * self.encoding.block_bytes]
        if self.packed:
            return [part.nbytes for part in self.packed.parts.values()]
        return [math.prod(self.tensor.shape) * self.dtype.itemsize]


def check_dtype(dtype: torch.dtype | None) -> None:
    """Raise unless this is a valid `dtype=` argument."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and _is_castable(dtype)):
        raise ValueError(f"dtype must be None or a floating torch.dtype such as torch.bfloat16, not {dtype!r}")


def _is_castable(dtype: torch.dtype) -> bool:
    """Whether weights are cast from this dtype, and to it."""
    return dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2


def decoded_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """What quantized weights decode to, unless the caller says."""
    return configured_dtype(settings_of(checkpoint))


def configured_dtype(settings: Mapping[str, Any]) -> torch.dtype:
    """What quantized weights decode to, by the fields of config.json."""
    name = str(settings.get("dtype")).removeprefix("torch.")
    configured = vars(torch).get(name)
    return configured if configured in KERNEL_DTYPES else torch.bfloat16


@functools.lru_cache(maxsize=256)
def result_dtype(format: Format, asked: torch.dtype | None, decoded: torch.dtype) -> torch.dtype:
    """The dtype that a tensor of this format loads to. `decoded` is what quantized values take if none is `asked`."""
    dtypes = [DTYPES.get(member.name, decoded) for member in format.ingredients]
    own = functools.reduce(torch.promote_types, dtypes)
    castable = _is_castable(own) and all(member.castable for member in format.ingredients)
    if asked is not None and castable:
        return asked
    return own


def make_target(
    name: str,
    tensor: Lazy,
    device: torch.device,
    dtype: torch.dtype,
    dequantize: bool = True,
    into: torch.Tensor | None = None,
) -> Target:
    """Raises if the tensor cannot be loaded so. Without `dequantize`, it stays packed if it can."""
    kept = None if dequantize else packed_parts(tensor)
    if kept:
        return Target(name, tensor, device, dtype, kept)
    if tensor.stored_as.kind != "dense":
        _require_decodable(tensor, dequantize)
        if into is not None and not into.is_contiguous():
            lazy.require_whole_rows(tensor)
    return Target(name, tensor, device, dtype, None, into)


def _require_decodable(tensor: Lazy, dequantize: bool) -> None:
    for piece in tensor.pieces:
        cause = why_undecodable(piece.format)
        if not cause:
            continue
        if not dequantize:  # the usual remedy has been tried
            cause = cause.replace("dequantize=False", "names='stored'")
        raise piece.error(cause)
