"""The choice between Triton and torch, and the one way into every decoder."""

import functools
import importlib
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuload.errors import CheckpointError, warn
from gpuload.formats import DECODABLE, Format, Scheme
from gpuload.quant.blocks import decode_blocks
from gpuload.quant.scaled import decode_scaled

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_probing = threading.Lock()


def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    if backend == "triton" and device.type != "cuda" and not _kernels("rounding").INTERPRETED:
        raise RuntimeError("backend='triton' needs CUDA, or TRITON_INTERPRET=1 set before Triton is imported")


def choose_backend(backend: str, device: torch.device) -> str:
    check_backend(backend, device)
    if backend != "auto":
        return backend
    if device.type != "cuda":
        return "torch"
    with _probing:
        return _probe(device)


@functools.cache
def _probe(device: torch.device) -> str:
    try:
        warm_up(DECODABLE["Q4_K"], torch.bfloat16, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler, no Python.h, an old card: each raises its own kind
        warn(f"Triton cannot run on {device} ({type(error).__name__}: {error}); decoding with torch, which is slower")
        return "torch"
    return "triton"


@functools.cache
def _kernels(module: str = "") -> Any:
    return importlib.import_module(f"gpuload_kernels.{module}".rstrip("."))


def warm_up(format: Format, dtype: torch.dtype, device: torch.device) -> None:
    """Compile a block format's kernel by decoding one block."""
    blocks = torch.zeros(format.block_bytes, dtype=torch.uint8, device=device)
    decode(format, {"blocks": blocks}, torch.empty(format.block, dtype=dtype, device=device), "triton")


def exact_dtype(wanted: torch.dtype) -> torch.dtype:
    """What to decode to, so that reaching `wanted` rounds once."""
    return wanted if wanted in KERNEL_DTYPES else torch.float32


def undecodable(format: Format) -> str | None:
    if format.dtype or format.scheme or format in DECODABLE:
        return None
    if not format.known:
        return (
            f"its {format} is unknown to gpuload or to torch; get another quantization, or leave it out with select()"
        )
    return f"{format} cannot be decoded, as the gguf package has no reference for it; dequantize=False keeps it packed"


def decode(format: Format, parts: Mapping[str, torch.Tensor], out: torch.Tensor, backend: str) -> None:
    """Fill a contiguous `out` of a kernel dtype. A scaled format's is [..., N, K], with its parts batched alike."""
    if cause := undecodable(format):
        raise CheckpointError(cause)
    triton = choose_backend(backend, out.device) == "triton"
    if not out.numel():
        return
    if format.scheme:
        out = out.view(-1, *out.shape[-2:])
        roles = _batched(format.scheme, parts, *out.shape)
        if triton:
            _kernels("scaled").dequantize_scaled(format.scheme, out, **roles)
        else:
            decode_scaled(format.scheme, out, **roles)
    elif triton:
        _kernels().dequantize(str(format), parts["blocks"].reshape(-1), out)
    else:
        decode_blocks(format, parts["blocks"].reshape(-1), out)


def _batched(scheme: Scheme, parts: Mapping[str, torch.Tensor], batch: int, n: int, k: int) -> dict[str, torch.Tensor]:
    """Each part by role, as the three-dimensional tensor that the decoders take."""
    stored = {role: parts[name] for role, name in scheme.roles}
    scale_rows = math.ceil(n / scheme.block[0]) if scheme.block[0] else 1
    groups = stored["scales"].numel() // (batch * scale_rows)
    shapes = {
        "rows": {"codes": (n, -1), "scales": (scale_rows, groups), "zeros": (-1, groups)},
        "awq": {"codes": (k, -1), "scales": (groups, n), "zeros": (groups, -1)},
        "gptq": {"codes": (-1, n), "scales": (groups, n), "zeros": (groups, -1)},
    }[scheme.packing]
    return {role: part.reshape(batch, *shapes.get(role, (1, -1))).contiguous() for role, part in stored.items()}


def stack(staged: torch.Tensor, pieces: Sequence[tuple[int, torch.dtype, torch.Tensor]]) -> None:
    """Place and cast dense pieces, each (offset in `staged`, stored dtype, contiguous destination), in one launch."""
    _kernels("stack").stack(staged, pieces)
