"""Check a decoder against its reference, and then time it, beside any peers."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from gpuload.benchmarks import peers, timing
from gpuload.benchmarks.cases import DTYPES, TYPES, Case, Parts, Shape
from gpuload.benchmarks.report import Row
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import DECODABLE, Format
from gpuload.quant import blocks
from gpuload.quant.backends import choose_backend
from gpuload.quant.decode import decode
from gpuload.runtime.devices import empty

Decoder = Callable[[Format, Parts, torch.Tensor], object]  # fills the tensor from the parts

_PEER_TOLERANCE = 1e-2  # of the error's norm over the weight's, since some peers compute in float16
_CPU_SECONDS = 0.5  # for one measurement, as a CPU's times scatter


def working_backend(backend: str, device: torch.device) -> str:
    """The backend that will really run. "auto" stands for Triton only if Triton works, so this decodes one block."""
    format = DECODABLE["Q4_K"]
    block = torch.zeros(format.block_bytes, dtype=torch.uint8, device=device)
    out = torch.empty(format.block, dtype=torch.bfloat16, device=device)
    decode(format, {"blocks": block}, out, backend)
    return choose_backend(backend, device)


def is_interpreted(backend: str, device: torch.device) -> bool:
    """Triton runs on the CPU only under its interpreter, whose speed means nothing."""
    return backend == "triton" and device.type == "cpu"


def default_types(backend: str) -> list[str]:
    """The types that the backend has a decoder for. The torch backend hands the others to the gguf package."""
    if backend == "triton":
        return TYPES
    return [*blocks.DECODERS, *SCALED_CASES]


def default_shapes(backend: str, device: torch.device) -> list[Shape]:
    if device.type == "cuda":
        return [(4096, 4096), (8192, 8192)]
    if is_interpreted(backend, device):
        return [(256, 256)]
    return [(4096, 4096)]


def results(case: Case, dtypes: Iterable[str], backend: str, peer_names: Iterable[str] = ()) -> Iterator[Row]:
    """For each dtype that the weight is decoded to, gpuload's row, and then one for each peer. Peers have only GGUF."""
    seconds = _CPU_SECONDS if case.reference.is_cpu else timing.SECONDS
    for dtype in dtypes:
        labels = {"type": case.name, "shape": case.shape, "dtype": dtype}
        ours = check_and_time(case, DTYPES[dtype], functools.partial(decode, backend=backend), seconds)
        yield {**labels, "decoder": "gpuload", **ours}
        for name in peer_names if case.format.kind == "blocks" else ():
            try:
                theirs = _check_and_time_peer(name, case, DTYPES[dtype], seconds)
            except peers.Absent as why:
                theirs = {"skipped": str(why)}
            except Exception as error:  # a peer of another version must not cost the others their results
                theirs = {"failed": f"{type(error).__name__}: {error}"}
            if "seconds" in ours and "seconds" in theirs:
                theirs["times_gpuload"] = theirs["seconds"] / ours["seconds"]
            yield {**labels, "decoder": name, **theirs}


def _check_and_time_peer(name: str, case: Case, dtype: torch.dtype, seconds: float) -> Row:
    decoder = peers.DECODERS[name](case.format, case.reference.device)
    expected = case.reference.to(dtype)
    out = torch.empty_like(expected)
    values = decoder(case.parts["blocks"], out).view(expected.shape)
    error = float((values.float() - expected.float()).norm() / case.reference.norm())
    if not error < _PEER_TOLERANCE:  # NaN too
        return {"failed": f"wrong result: relative error {error:.2g}"}
    speed = _time(case, out, lambda _, parts, target: decoder(parts["blocks"], target), seconds)
    return {"exact": torch.equal(values, expected), **speed}


def check_and_time(case: Case, dtype: torch.dtype, decoder: Decoder, seconds: float = timing.SECONDS) -> Row:
    """Whether the decoder is bit-exact, and if it is, its speed on buffers that are not in the cache."""
    device = case.reference.device
    out = empty(case.reference.shape, dtype, device).fill_(math.nan)
    decoder(case.format, case.parts, out)
    expected = case.reference.to(dtype)
    if not torch.equal(out.view(torch.int16), expected.view(torch.int16)):
        return {"exact": False}
    return {"exact": True, **_time(case, out, decoder, seconds)}


def _time(case: Case, out: torch.Tensor, decoder: Decoder, seconds: float) -> Row:
    inputs = timing.rotation(case.parts)
    outputs = timing.rotation({"out": out})
    timed = timing.measure(lambda: decoder(case.format, next(inputs), next(outputs)["out"]), out.device, seconds)
    return timed.rates(case.bytes_moved(out.dtype))
