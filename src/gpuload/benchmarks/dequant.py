"""The benchmark of decoding: check a decoder against its reference, and then time it, beside other libraries'."""

import ctypes
import ctypes.util
import functools
import importlib.util
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import torch

from gpuload.benchmarks import timing
from gpuload.benchmarks.cases import DTYPES, TYPES, Case, Parts, Shape
from gpuload.benchmarks.results import Figures
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import DECODABLE, Format
from gpuload.quant import blocks
from gpuload.quant.backends import choose_backend
from gpuload.quant.decode import decode
from gpuload.runtime.devices import empty

Decoder = Callable[[Format, Parts, torch.Tensor], object]  # fills the tensor from the parts
# From flat blocks and a tensor that it may fill, to the values in that tensor's dtype.
PeerDecoder = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_PEER_TOLERANCE = 1e-2  # of the error's norm over the weight's, since some peers compute in float16
_CPU_SECONDS = 0.5  # for one measurement, as a CPU's times scatter
# For these vllm-gguf-plugin would call a null pointer, or return whatever its output happened to hold.
_NOT_IN_VLLM = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4")


def resolve_backend(backend: str, device: torch.device) -> str:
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


def compare(case: Case, dtypes: Iterable[str], backend: str, peer_names: Iterable[str] = ()) -> Iterator[Figures]:
    """For each dtype that the weight is decoded to, gpuload's row, and then one for each peer. Peers have only GGUF."""
    seconds = _CPU_SECONDS if case.reference.is_cpu else timing.SECONDS
    for dtype in dtypes:
        labels = {"type": case.name, "shape": case.shape, "dtype": dtype}
        ours = check_and_time(case, DTYPES[dtype], functools.partial(decode, backend=backend), seconds)
        yield {**labels, "decoder": "gpuload", **ours}
        for name in peer_names if case.format.kind == "blocks" else ():
            try:
                theirs = _check_and_time_peer(name, case, DTYPES[dtype], seconds)
            except PeerUnavailable as why:
                theirs = {"skipped": str(why)}
            except Exception as error:  # a peer of another version must not cost the others their results
                theirs = {"failed": f"{type(error).__name__}: {error}"}
            if "seconds" in ours and "seconds" in theirs:
                theirs["times_gpuload"] = theirs["seconds"] / ours["seconds"]
            yield {**labels, "decoder": name, **theirs}


def _check_and_time_peer(name: str, case: Case, dtype: torch.dtype, seconds: float) -> Figures:
    decoder = PEERS[name](case.format, case.reference.device)
    expected = case.reference.to(dtype)
    out = torch.empty_like(expected)
    values = decoder(case.parts["blocks"], out).view(expected.shape)
    error = float((values.float() - expected.float()).norm() / case.reference.norm())
    if not error < _PEER_TOLERANCE:  # NaN too
        return {"failed": f"wrong result: relative error {error:.2g}"}
    speed = _time(case, out, lambda _, parts, target: decoder(parts["blocks"], target), seconds)
    return {"exact": torch.equal(values, expected), **speed}


def check_and_time(case: Case, dtype: torch.dtype, decoder: Decoder, seconds: float = timing.SECONDS) -> Figures:
    """Whether the decoder is bit-exact, and if it is, its speed on buffers that are not in the cache."""
    device = case.reference.device
    out = empty(case.reference.shape, dtype, device).fill_(math.nan)
    decoder(case.format, case.parts, out)
    expected = case.reference.to(dtype)
    if not torch.equal(out.view(torch.int16), expected.view(torch.int16)):
        return {"exact": False}
    return {"exact": True, **_time(case, out, decoder, seconds)}


def _time(case: Case, out: torch.Tensor, decoder: Decoder, seconds: float) -> Figures:
    inputs = timing.rotation(case.parts)
    outputs = timing.rotation({"out": out})
    timed = timing.measure(lambda: decoder(case.format, next(inputs), next(outputs)["out"]), out.device, seconds)
    return timed.rates(case.bytes_moved(out.dtype))


# The peers. Each takes a block format and a device, and returns a decoder or raises `PeerUnavailable`.


class PeerUnavailable(Exception):
    """A peer cannot run here, for the reason that the message gives."""


def ggml_type(format: Format) -> gguf.GGMLQuantizationType:
    if format.name not in gguf.GGMLQuantizationType.__members__:
        raise PeerUnavailable(f"has no {format} decoder")
    return gguf.GGMLQuantizationType[format.name]


def _ggml(format: Format, device: torch.device) -> PeerDecoder:
    """llama.cpp's C, on as many threads as torch has. It gives float32, which torch casts if need be."""
    if device.type != "cpu":
        raise PeerUnavailable("needs the CPU")
    library = ctypes.util.find_library("ggml-base")
    if library is None:
        raise PeerUnavailable("libggml-base is not on the library path")
    name = format.name.lower().replace("_k", "_K")
    function = getattr(ctypes.CDLL(library), f"dequantize_row_{name}", None)
    if function is None:
        raise PeerUnavailable(f"has no {format} decoder")
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    function.restype = None
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)

    def decode_share(blocks: torch.Tensor, values: torch.Tensor) -> None:
        function(blocks.data_ptr(), values.data_ptr(), values.numel())

    def decoder(blocks: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        block_shares = blocks.view(-1, format.block_bytes).chunk(threads)
        list(pool.map(decode_share, block_shares, values.view(-1, format.block).chunk(threads)))
        return out.copy_(values)

    return decoder


def load_vllm_plugin(format: Format, device: torch.device) -> None:
    """Register vllm-gguf-plugin's kernels with torch. Only its library is loaded, as importing it imports vLLM."""
    spec = importlib.util.find_spec("vllm_gguf_plugin")
    library = next(Path(spec.origin).parent.glob("_C_gguf*.so"), None) if spec and spec.origin else None
    if library is None:
        raise PeerUnavailable("not installed")
    if device.type != "cuda":
        raise PeerUnavailable("needs CUDA")
    if format.name in _NOT_IN_VLLM:
        raise PeerUnavailable(f"has no {format} kernel")
    torch.ops.load_library(str(library))


def _vllm_plugin(format: Format, device: torch.device) -> PeerDecoder:
    """vllm-gguf-plugin's CUDA kernel."""
    load_vllm_plugin(format, device)
    type_id = int(ggml_type(format))
    return lambda blocks, out: torch.ops._C_gguf.ggml_dequantize(blocks, type_id, *out.shape[-2:], out.dtype)


def _gguf(format: Format, device: torch.device) -> PeerDecoder:
    """The gguf package's NumPy, on the host."""
    kind = ggml_type(format)

    def decoder(blocks: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        values = gguf.quants.dequantize(blocks.view(out.shape[-2], -1).cpu().numpy(), kind)
        return out.copy_(torch.from_numpy(values))

    return decoder


def _diffusers(format: Format, device: torch.device) -> PeerDecoder:
    """diffusers' torch operations."""
    if importlib.util.find_spec("diffusers") is None:
        raise PeerUnavailable("not installed")
    functions = importlib.import_module("diffusers.quantizers.gguf.utils").dequantize_functions
    function = functions.get(ggml_type(format))
    if function is None:
        raise PeerUnavailable(f"has no {format} decoder")
    return lambda blocks, out: function(blocks.view(-1, format.block_bytes), format.block, format.block_bytes).to(out)


def _compile_diffusers(format: Format, device: torch.device) -> PeerDecoder:
    """diffusers' torch operations, under torch.compile."""
    eager = _diffusers(format, device)
    torch.compiler.reset()  # or later types would hit the limit on recompiling, and run eagerly
    return torch.compile(eager, fullgraph=True, dynamic=False)


PEERS: dict[str, Callable[[Format, torch.device], PeerDecoder]] = {
    "ggml": _ggml,
    "vllm-gguf-plugin": _vllm_plugin,
    "gguf": _gguf,
    "diffusers": _diffusers,
    "diffusers-compiled": _compile_diffusers,
}
