"""Check a decoder against its reference, and then time it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from gpuload.benchmarks import timing
from gpuload.benchmarks.cases import DTYPES, TYPES, Case, Parts, Shape, make_case
from gpuload.benchmarks.report import Row
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import DECODABLE, Format
from gpuload.quant import blocks
from gpuload.quant.backends import choose_backend
from gpuload.quant.decode import decode
from gpuload.runtime.devices import empty

Decoder = Callable[[Format, Parts, torch.Tensor], object]  # fills the tensor from the parts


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


def results(name: str, shape: Shape, dtypes: Iterable[str], device: torch.device, backend: str) -> Iterator[Row]:
    """A row for each dtype that one weight of this type and shape is decoded to."""
    case = make_case(name, shape, device)
    decoder = functools.partial(decode, backend=backend)
    for dtype in dtypes:
        figures = check_and_time(case, DTYPES[dtype], decoder)
        yield {"type": name, "shape": shape, "dtype": dtype, **figures}


def check_and_time(case: Case, dtype: torch.dtype, decoder: Decoder, seconds: float = timing.SECONDS) -> Row:
    """Whether the decoder is bit-exact, and if it is, its speed on buffers that are not in the cache."""
    device = case.reference.device
    out = empty(case.reference.shape, dtype, device).fill_(math.nan)
    decoder(case.format, case.parts, out)
    expected = case.reference.to(dtype)
    if not torch.equal(out.view(torch.int16), expected.view(torch.int16)):
        return {"exact": False}

    inputs = timing.rotation(case.parts)
    outputs = timing.rotation({"out": out})
    timed = timing.measure(lambda: decoder(case.format, next(inputs), next(outputs)["out"]), device, seconds)
    return {"exact": True, **timed.rates(case.bytes_moved(dtype))}
