"""`quantize=`: which weights are packed as they load, and a load that packs them a slab at a time."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.formats import BLOCKS, WIDE_FLOATS, Format
from gpuload.layout.roles import parse_name
from gpuload.lazy import Lazy, slabs
from gpuload.lazy_tensor import LazyTensor, make_handle
from gpuload.quant import encode
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime.limits import MIB
from gpuload.transfer.call import Call
from gpuload.transfer.plan import budget, schedule
from gpuload.transfer.plan.batches import Result
from gpuload.transfer.plan.targets import Target, result_dtype
from gpuload.transfer.run.load import Load, Named

Quantize = str | Callable[[str, LazyTensor], str | None] | None

SLAB_VALUES = encode.CHUNK_VALUES["cuda"]

_STAYS_DENSE = ("embedding", "output", "norm", "ffn.router")  # roles
# Tables, routers, biases and adapters that have no such role.
_OTHER_DENSE = re.compile(r"embed|embd|bias|router|lora_|(^|\.)gate\.weight$")
_NUMBERED = re.compile(r"(^|\.)\d+\.")


def check_quantize(quantize: Quantize) -> None:
    if quantize is not None and not callable(quantize):
        encode.find_encoding(quantize)


def is_expert_stack(name: str, shape: Sequence[int]) -> bool:
    """Whether it holds a matrix for each expert. A convolution has three dimensions too."""
    return len(shape) == 3 and ("expert" in name or "_exps" in name or "moe" in name)


def _is_matrix_of_a_layer(name: str, shape: Sequence[int]) -> bool:
    role = parse_name(name).role
    if role in _STAYS_DENSE or _OTHER_DENSE.search(name):
        return False
    is_in_a_layer = role != "other" or bool(_NUMBERED.search(name))  # a head is in none
    return is_expert_stack(name, shape) or (len(shape) == 2 and is_in_a_layer and name.endswith("weight"))


def encoding_for(name: str, tensor: Lazy, quantize: Quantize) -> Format | None:
    """The format to pack a tensor in. None if it is to load as it would without `quantize`."""
    is_dense = all(format.name in WIDE_FLOATS and format.castable for format in tensor.stored_as.ingredients)
    if quantize is None or not is_dense or len(tensor.shape) < 2 or 0 in tensor.shape:
        return None
    if callable(quantize):
        chosen = quantize(name, make_handle(tensor))
    else:
        chosen = quantize if _is_matrix_of_a_layer(name, tensor.shape) else None
    if chosen is None:
        return None
    for format in encode.find_encoding(chosen), BLOCKS["Q8_0"]:
        if tensor.shape[-1] % format.block == 0:
            return format
    return None


def working_bytes(targets: Sequence[Target]) -> int:
    """What a device needs while it packs these, besides the results and the staging."""
    sizes = [math.prod(target.tensor.shape) for target in targets if target.encoding]
    chunk_values = min(max(sizes, default=0), SLAB_VALUES)
    return min(4 * sum(sizes), schedule.READ_AHEAD) + chunk_values * encode.SCRATCH_BYTES_PER_VALUE


class _Slab(NamedTuple):
    target: Target  # the whole weight's
    start: int  # the bytes of its blocks that this slab fills
    stop: int


class QuantizingLoad(Load):
    """A `Load` that also takes targets with an `encoding`. It streams their slabs, so no whole weight is ever dense."""

    def __init__(self, targets: Sequence[Target], call: Call, backend: str = "auto", streaming: bool = False) -> None:
        self._slabs: dict[str, _Slab] = {}  # by the name of the slab's own target
        self._unfinished: dict[str, tuple[QuantTensor, list[torch.Tensor]]] = {}  # and each slab's largest magnitude
        if not streaming:
            _require_room(targets)
        slab_targets = [part for target in targets for part in self._cut(target)]
        super().__init__(slab_targets, call, backend, streaming=True)

    def _cut(self, target: Target) -> Iterator[Target]:
        format = target.encoding
        if format is None:
            yield target
            return
        dtype = result_dtype(target.tensor.stored_as, None, torch.float32)  # as stored, so that nothing rounds twice
        start = 0
        for (slab,) in slabs([target.tensor], SLAB_VALUES):
            stop = start + math.prod(encode.blocks_shape(format, slab.shape))
            name = f"{target.name}\0{start}"
            self._slabs[name] = _Slab(target, start, stop)
            yield Target(name, slab, target.device, dtype, part_of=target.name)
            start = stop

    def _take(self, result: Result) -> list[Named]:
        """Pack a slab. The weight is handed over with its last slab."""
        taken = super()._take(result)
        name, values = taken[0]
        if name not in self._slabs:
            return taken
        slab = self._slabs[name]
        began = time.perf_counter()
        self._pack(slab, values)
        ready = [self._finish(slab.target)] if result.reaches_the_user else []
        self._seconds["device"] += time.perf_counter() - began
        return ready

    def _close(self) -> None:
        self._unfinished.clear()
        super()._close()

    def _pack(self, slab: _Slab, values: torch.Tensor) -> None:
        target = slab.target
        assert target.encoding
        if target.name not in self._unfinished:
            packed = target.into
            self._pipeline.has_written |= target.fills_callers_tensor
            if not isinstance(packed, QuantTensor):
                packed = encode.empty_packed(target.encoding, target.tensor.shape, target.dtype, target.device)
            self._unfinished[target.name] = packed, []
        packed, magnitudes = self._unfinished[target.name]
        with torch.inference_mode(packed.is_inference()):
            out = packed.parts["blocks"].view(-1)[slab.start : slab.stop]
            magnitudes.append(encode.encode_into(target.encoding, values, out))

    def _finish(self, target: Target) -> Named:
        assert target.encoding
        packed, magnitudes = self._unfinished.pop(target.name)
        if cause := encode.why_out_of_range(target.encoding, torch.stack(magnitudes).amax()):
            remedy = "mend the checkpoint, or leave it dense by passing a function as quantize="
            raise lazy.tensor_error(target.tensor, f"{target.name} cannot be quantized: {cause}; {remedy}")
        return target.name, packed


def _require_room(targets: Sequence[Target]) -> None:
    """Check that the packed results fit. The inner stream checks only its own staging."""
    results = [(target.device, target.allocations) for target in targets]
    for device in {target.device for target in targets}:
        results.append((device, [working_bytes([target for target in targets if target.device == device])]))
    budget.fit(budget.Budget(lanes=1, buffer=MIB), results)
