"""What each tensor is to become, and the checks that come before any memory is taken."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.checkpoint import Checkpoint
from gpuload.layout.packing import Packed, packed
from gpuload.lazy import LazyTensor
from gpuload.manifest import size_text
from gpuload.quant import memory
from gpuload.quant.decode import KERNEL_DTYPES, undecodable
from gpuload.transfer.plan import DTYPES


class Target(NamedTuple):
    name: str
    tensor: LazyTensor
    device: torch.device
    dtype: torch.dtype
    packed: Packed | None = None
    into: torch.Tensor | None = None  # an existing tensor to fill

    @property
    def nbytes(self) -> int:
        """The memory that it will take."""
        if self.packed:
            return sum(part.nbytes for part in self.packed.parts.values())
        return math.prod(self.tensor.shape) * self.dtype.itemsize if self.into is None else 0


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and _casts(dtype)):
        raise ValueError(f"dtype must be None or a floating torch.dtype such as torch.bfloat16, not {dtype!r}")


def _casts(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2


def decoded_dtype(checkpoint: Checkpoint) -> torch.dtype:
    config = checkpoint._origin.config
    text = config.get("text_config")
    names = [c.get(key) for c in (config, text) if isinstance(c, dict) for key in ("dtype", "torch_dtype")]
    dtypes = (getattr(torch, name.removeprefix("torch."), None) for name in names if isinstance(name, str))
    return next((dtype for dtype in dtypes if dtype in KERNEL_DTYPES), torch.bfloat16)


def result_dtype(tensor: LazyTensor, asked: torch.dtype | None, decoded: torch.dtype) -> torch.dtype:
    own = functools.reduce(torch.promote_types, [DTYPES.get(name, decoded) for name in tensor.format.split("+")])
    return asked if asked is not None and _casts(own) and tensor.format.castable else own


def target(
    name: str,
    tensor: LazyTensor,
    device: torch.device,
    dtype: torch.dtype,
    dequantize: bool = True,
    into: torch.Tensor | None = None,
) -> Target:
    kept = None
    if not tensor.format.dtype:
        kept = None if dequantize or not all(piece.format.known for piece in tensor.pieces) else packed(tensor)
        for piece in () if kept else tensor.pieces:
            if cause := undecodable(piece.format):
                raise piece.fault(cause if dequantize else cause.replace("dequantize=False", "names='stored'"))
        if into is not None and not into.is_contiguous():
            lazy.require_whole_rows(tensor)
    return Target(name, tensor, device, dtype, kept, None if kept else into)


def require_room(targets: Sequence[Target]) -> None:
    needs: Counter[torch.device] = Counter()
    for one in targets:
        needs[one.device] += one.nbytes
    for device, needed in needs.items():
        if needed > (free := memory.free_bytes(device)):
            raise (MemoryError if device.type == "cpu" else torch.OutOfMemoryError)(
                f"the weights need {size_text(needed)} on {device}, which has {size_text(free)} free; keep quantized "
                "ones packed (dequantize=False), use a narrower dtype, spread them (device_map=), load a part "
                "(select, shard), or take them one at a time (stream)"
            )
