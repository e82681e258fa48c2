"""`load` and `stream`."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.checkpoint import Checkpoint, Source, open_source, tensors_of
from gpuload.layout.quantized import is_scaled
from gpuload.lazy import Lazy
from gpuload.quant.backends import check_backend
from gpuload.readers.sidecars import Sidecars
from gpuload.runtime.devices import Device, resolve_device
from gpuload.transfer.call import Call, Progress, public_call
from gpuload.transfer.plan.targets import (
    Target,
    check_dtype,
    configured_dtype,
    decoded_dtype,
    make_target,
    result_dtype,
)
from gpuload.transfer.quantizing import Quantize, QuantizingLoad, check_quantize, encoding_for
from gpuload.transfer.report import Report
from gpuload.transfer.run.load import Load, Named
from gpuload.weight_map import WeightMap


def _make_targets(
    source: Source,
    device: Device | None,
    dtype: torch.dtype | None,
    dequantize: bool,
    quantize: Quantize,
    backend: str,
    **options: Any,
) -> tuple[Checkpoint, list[Target]]:
    """Check the arguments of `load`, open its source, and say what each tensor is to become."""
    where = resolve_device(device)
    check_dtype(dtype)
    check_backend(backend, where)
    check_quantize(quantize)
    checkpoint = open_source(source, **options)
    decoded = decoded_dtype(checkpoint)
    targets = []
    for name, tensor in tensors_of(checkpoint).items():
        own_dtype = result_dtype(tensor.stored_as, dtype, decoded)
        wanted = make_target(name, tensor, where, own_dtype, dequantize and quantize is None)
        targets.append(wanted._replace(encoding=encoding_for(name, tensor, quantize)) if quantize else wanted)
    return checkpoint, targets


def load_targets(targets: Sequence[Target], call: Call, backend: str = "auto", quantizing: bool = False) -> WeightMap:
    """Load them all, or none. Any may have an encoding if `quantizing`, on which the ranks of a group must agree."""
    weights = WeightMap()
    try:
        load = QuantizingLoad(targets, call, backend) if quantizing else Load(targets, call, backend)
        with load:
            weights.update(load)
    except BaseException:
        weights.clear()  # a notebook keeps the traceback, and with it this frame
        raise
    weights.report = load.report
    return weights


def load_part(
    part: Lazy,
    whole: Lazy,
    index: tuple[slice, ...],
    shape: tuple[int, ...],
    device: Device | None,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    """`part[index].reshape(shape)`, dense and in memory of its own, in the dtype that `load` would give `whole`."""
    check_dtype(dtype)
    decoded = torch.bfloat16
    if is_scaled(whole):
        file = whole.pieces[0].stored[0].blob
        decoded = configured_dtype(Sidecars(file.folder).settings())
    name = whole.pieces[0].name if whole.pieces else ""
    wanted = make_target(name, part, resolve_device(device), result_dtype(whole.stored_as, dtype, decoded))
    loaded = load_targets([wanted], Call())[name]
    with _disable_current_modes():
        if loaded.numel() > math.prod(shape):
            loaded = loaded[index].flatten().clone()
        return loaded.reshape(shape)


def load(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dequantize: bool = True,
    quantize: Quantize = None,
    backend: str = "auto",
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> WeightMap:
    """Load every tensor of a checkpoint onto a device.

        weights = gpuload.load("model.gguf", "cuda", torch.bfloat16)

    Args:
        source: A file, a folder, a list of files, a URL, a Hub id or a `Checkpoint`.
        device: None is CUDA if there is one, and otherwise the CPU.
        dtype: What floating weights are cast to, rounding once. With None, dense ones stay as they are stored.
        dequantize: False keeps quantized weights packed, as `QuantTensor`s.
        quantize: "Q8_0", "Q4_0" or "Q4_K" packs the dense matrices of layers and experts as they arrive. A function of
            the name and the lazy tensor gives each matrix a format, or None. What is stored quantized stays packed.
        backend: "triton", "torch", or "auto" for Triton on CUDA.
        progress: Whether to show a bar, or a function of (done, total) bytes, which stops the load if it raises.
        group: A process group whose ranks all make this call, and so read each byte once between them.
        open_options: Those of `gpuload.open`.
    """
    with public_call(progress, group, device) as call:
        with call.opening():
            checkpoint, targets = _make_targets(source, device, dtype, dequantize, quantize, backend, **open_options)
        weights = load_targets(targets, call, backend, quantizing=quantize is not None)
    weights.metadata = checkpoint.metadata
    return weights


def stream(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dequantize: bool = True,
    quantize: Quantize = None,
    backend: str = "auto",
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> Generator[Named, None, Report]:
    """Yield `(name, tensor)` in file order, reading ahead in bounded memory. Each tensor is the caller's to keep.

        for name, tensor in gpuload.stream("my-model", names="stored"):
            ...

    The arguments are those of `gpuload.load`.
    """

    def generate() -> Generator[Any, None, Report]:
        with public_call(progress, group, device) as call:
            with call.opening():
                _, targets = _make_targets(source, device, dtype, dequantize, quantize, backend, **open_options)
            yield None
            load = (Load if quantize is None else QuantizingLoad)(targets, call, backend, streaming=True)
            with load:
                yield from load
        return load.report

    # Opened now, its errors come from this call, and the other ranks hear if it is dropped before its first tensor.
    tensors = generate()
    next(tensors)
    return tensors
