"""`quantize=`: which weights are packed as they load, and a load that packs them a slab at a time."""

from __future__ import annotations

import dataclasses
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuload import lazy
from gpuload.formats import BLOCKS, WIDE_FLOATS, Format
from gpuload.layout.roles import parse_name
from gpuload.lazy import Lazy
from gpuload.lazy.slabs import slabs
from gpuload.quant import encode
from gpuload.quant.tensor import QuantTensor
from gpuload.runtime.limits import MIB
from gpuload.transfer.call import Call
from gpuload.transfer.plan import budget, schedule
from gpuload.transfer.plan.targets import Target, result_dtype
from gpuload.transfer.report import Report, log
from gpuload.transfer.run.load import PARTLY_WRITTEN, Load, Named

Quantize = str | Callable[[str, Lazy], str | None] | None

SLAB_VALUES = encode.CHUNK_VALUES["cuda"]

_STAYS_DENSE = ("embedding", "output", "norm", "ffn.router")  # roles
# Tables, routers, biases and adapters that have no such role.
_OTHER_DENSE = re.compile(r"embed|embd|bias|router|lora_|(^|\.)gate\.weight$")
_NUMBERED = re.compile(r"(^|\.)\d+\.")


def check_quantize(quantize: Quantize) -> None:
    if quantize is not None and not callable(quantize):
        encode.encodable(quantize)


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
        chosen = quantize(name, tensor)
    else:
        chosen = quantize if _is_matrix_of_a_layer(name, tensor.shape) else None
    if chosen is None:
        return None
    for format in encode.encodable(chosen), BLOCKS["Q8_0"]:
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


class QuantizingLoad:
    """A `Load` that also takes targets with an `encoding`. It streams their slabs, so no whole weight is ever dense."""

    report: Report

    def __init__(self, targets: Sequence[Target], call: Call, backend: str = "auto", streaming: bool = False) -> None:
        self._call = call
        self._count = len(targets)
        self._slabs: dict[str, _Slab] = {}
        self._unfinished: dict[str, tuple[QuantTensor, list[torch.Tensor]]] = {}  # and each slab's largest magnitude
        self._seconds = 0.0
        self._has_written = False  # to a weight of the caller's own
        if not streaming:
            _require_room(targets)
        pieces = [piece for target in targets for piece in self._cut(target)]
        self._began = time.perf_counter()
        self._load = Load(pieces, dataclasses.replace(call, started=None), backend, streaming=True)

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

    def __enter__(self) -> QuantizingLoad:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._unfinished.clear()
        self._load.__exit__(kind, error, traceback)
        if error is not None and self._has_written and PARTLY_WRITTEN not in getattr(error, "__notes__", ()):
            error.add_note(PARTLY_WRITTEN)

    def __iter__(self) -> Iterator[Named]:
        remaining = Counter(slab.target.name for slab in self._slabs.values())
        for name, values in self._load:
            slab = self._slabs.get(name)
            if slab is None:
                yield name, values
                continue
            began = time.perf_counter()
            with _disable_current_modes():
                self._pack(slab, values)
                del values
                remaining[slab.target.name] -= 1
                ready = [] if remaining[slab.target.name] else [self._finish(slab.target)]
            self._seconds += time.perf_counter() - began
            while ready:
                yield ready.pop()  # no local, so that a tensor is freed as soon as the caller drops it
        self.report = self._make_report()
        if self._call.started is not None:
            log(self.report)

    def _pack(self, slab: _Slab, values: torch.Tensor) -> None:
        target = slab.target
        assert target.encoding
        if target.name not in self._unfinished:
            packed = target.into
            self._has_written |= packed is not None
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
        if cause := encode.out_of_range(target.encoding, torch.stack(magnitudes).amax()):
            remedy = "mend the checkpoint, or leave it dense by passing a function as quantize="
            raise lazy.tensor_error(target.tensor, f"{target.name} cannot be quantized: {cause}; {remedy}")
        return target.name, packed

    def _make_report(self) -> Report:
        """The stream's, with weights counted in place of slabs, and packing as the device's time."""
        report = self._load.report
        opened = self._began - (self._call.started or self._began)
        waits = dict(report.waits)
        waits["device"] += self._seconds
        waits["caller"] = max(waits["caller"] - self._seconds, 0)
        phases = report.phases | {"open": opened}
        return dataclasses.replace(
            report, tensors=self._count, seconds=sum(phases.values()), phases=phases, waits=waits
        )


def _require_room(targets: Sequence[Target]) -> None:
    """A stream checks only its staging."""
    results = [(target.device, target.allocations) for target in targets]
    for device in {target.device for target in targets}:
        results.append((device, [working_bytes([target for target in targets if target.device == device])]))
    budget.fit(budget.Budget(lanes=1, buffer=MIB), results)
