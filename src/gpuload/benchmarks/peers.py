"""Other libraries' decoders and products, for the benchmarks' optional rows.

A peer is a function of a block type's format and a device. It gives a decoder, or raises `Absent`.
"""

import ctypes
import ctypes.util
import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import torch

from gpuload.formats import Format

# From flat blocks and a tensor that it may fill, to the values in that tensor's dtype.
Decoder = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# For these vllm-gguf-plugin would call a null pointer, or return whatever its output happened to hold.
_NOT_IN_VLLM = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4")


class Absent(Exception):
    """Why a peer cannot run."""


def _ggml_type(format: Format) -> gguf.GGMLQuantizationType:
    if format.name not in gguf.GGMLQuantizationType.__members__:
        raise Absent(f"has no {format} decoder")
    return gguf.GGMLQuantizationType[format.name]


def ggml(format: Format, device: torch.device) -> Decoder:
    """llama.cpp's C, on as many threads as torch has. It gives float32, which torch casts if need be."""
    if device.type != "cpu":
        raise Absent("needs the CPU")
    library = ctypes.util.find_library("ggml-base")
    if library is None:
        raise Absent("libggml-base is not on the library path")
    name = format.name.lower().replace("_k", "_K")
    function = getattr(ctypes.CDLL(library), f"dequantize_row_{name}", None)
    if function is None:
        raise Absent(f"has no {format} decoder")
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


def _load_vllm_plugin(format: Format, device: torch.device) -> None:
    """Register its kernels with torch. Only its library is loaded, since importing it would import vLLM."""
    spec = importlib.util.find_spec("vllm_gguf_plugin")
    library = next(Path(spec.origin).parent.glob("_C_gguf*.so"), None) if spec and spec.origin else None
    if library is None:
        raise Absent("not installed")
    if device.type != "cuda":
        raise Absent("needs CUDA")
    if format.name in _NOT_IN_VLLM:
        raise Absent(f"has no {format} kernel")
    torch.ops.load_library(str(library))


def vllm_plugin(format: Format, device: torch.device) -> Decoder:
    """vllm-gguf-plugin's CUDA kernel."""
    _load_vllm_plugin(format, device)
    type_id = int(_ggml_type(format))
    return lambda blocks, out: torch.ops._C_gguf.ggml_dequantize(blocks, type_id, *out.shape[-2:], out.dtype)


def vllm_plugin_linear(format: Format, x: torch.Tensor, rows: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """From blocks [rows, bytes of a row] to their product with `x`, by the kernel that the plug-in would pick."""
    _load_vllm_plugin(format, x.device)
    most_tokens_as_vectors = 2 if rows > 5120 else 6  # the limits of version 0.0.3
    has_matrix_kernel = not format.name.startswith("IQ")
    if has_matrix_kernel and len(x) > most_tokens_as_vectors:
        kernel = torch.ops._C_gguf.ggml_mul_mat_a8
    else:
        kernel = torch.ops._C_gguf.ggml_mul_mat_vec_a8
    type_id = int(_ggml_type(format))
    return lambda blocks: kernel(blocks, x, type_id, rows)


def gguf_quants(format: Format, device: torch.device) -> Decoder:
    """The gguf package's NumPy, on the host."""
    kind = _ggml_type(format)

    def decoder(blocks: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        values = gguf.quants.dequantize(blocks.view(out.shape[-2], -1).cpu().numpy(), kind)
        return out.copy_(torch.from_numpy(values))

    return decoder


def diffusers(format: Format, device: torch.device) -> Decoder:
    """diffusers' torch operations."""
    if importlib.util.find_spec("diffusers") is None:
        raise Absent("not installed")
    functions = importlib.import_module("diffusers.quantizers.gguf.utils").dequantize_functions
    function = functions.get(_ggml_type(format))
    if function is None:
        raise Absent(f"has no {format} decoder")
    return lambda blocks, out: function(blocks.view(-1, format.block_bytes), format.block, format.block_bytes).to(out)


def diffusers_compiled(format: Format, device: torch.device) -> Decoder:
    """The same, under torch.compile."""
    eager = diffusers(format, device)
    torch.compiler.reset()  # or later types would hit the limit on recompiling, and run eagerly
    return torch.compile(eager, fullgraph=True, dynamic=False)


DECODERS: dict[str, Callable[[Format, torch.device], Decoder]] = {
    "ggml": ggml,
    "vllm-gguf-plugin": vllm_plugin,
    "gguf": gguf_quants,
    "diffusers": diffusers,
    "diffusers-compiled": diffusers_compiled,
}
