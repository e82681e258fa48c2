"""vllm-gguf-plugin's CUDA kernels, as a peer. Only its library is loaded, since importing it would import vLLM."""

import importlib.util
from pathlib import Path

import gguf
import torch

_PACKAGE = "vllm_gguf_plugin"
# For these it would call a null pointer, or return whatever its output happened to hold.
_NO_KERNEL = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4")


def _library() -> Path | None:
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None or spec.origin is None:
        return None
    return next(Path(spec.origin).parent.glob("_C_gguf*.so"), None)


def obstacle(name: str, device: torch.device) -> str | None:
    """Why it cannot run that block type on that device, or None if it can."""
    if _library() is None:
        return "not installed"
    if device.type != "cuda":
        return "needs CUDA"
    if name in _NO_KERNEL:
        return f"has no {name} kernel"
    return None


def load() -> None:
    """Register the kernels with torch, for the two functions below. This fails if they were built for another torch."""
    torch.ops.load_library(str(_library()))


def dequantize(blocks: torch.Tensor, name: str, rows: int, cols: int, dtype: torch.dtype) -> torch.Tensor:
    type_id = int(gguf.GGMLQuantizationType[name])
    values: torch.Tensor = torch.ops._C_gguf.ggml_dequantize(blocks, type_id, rows, cols, dtype)
    return values


def linear(x: torch.Tensor, blocks: torch.Tensor, name: str) -> torch.Tensor:
    """`x` [tokens, cols] times the blocks [rows, bytes of a row], by the kernel that the plug-in itself would pick."""
    rows = len(blocks)
    most_tokens_as_vectors = 2 if rows > 5120 else 6  # the limits of version 0.0.3
    has_matrix_kernel = not name.startswith("IQ")
    if has_matrix_kernel and len(x) > most_tokens_as_vectors:
        kernel = torch.ops._C_gguf.ggml_mul_mat_a8
    else:
        kernel = torch.ops._C_gguf.ggml_mul_mat_vec_a8
    product: torch.Tensor = kernel(blocks, x, int(gguf.GGMLQuantizationType[name]), rows)
    return product
