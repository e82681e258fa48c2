"""The one way to decode parts that are whole in memory, by either backend."""

import math
from collections.abc import Mapping

import torch

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, DECODABLE, SCALED_NVFP4, Format
from gpuload.quant.backends import KERNEL_DTYPES, kernels, plain_arithmetic, with_triton
from gpuload.quant.blocks import decode_blocks
from gpuload.quant.scaled import decode_scaled

_SCRATCH_VALUES = 1 << 23


def exact_dtype(wanted: torch.dtype) -> torch.dtype:
    """What to decode to, so that reaching `wanted` rounds once."""
    return wanted if wanted in KERNEL_DTYPES else torch.float32


def undecodable(format: Format) -> str | None:
    """The cause and the remedy, if the format has no decoder."""
    if format.kind == "unknown":
        remedy = "get another quantization, or leave it out with select()"
        return f"its {format} is unknown to gpuload or to torch; {remedy}"
    if format.kind == "blocks" and format.name not in DECODABLE:
        remedy = "dequantize=False keeps it packed"
        return f"{format} cannot be decoded, as it is a type for activations; {remedy}"
    return None


def decode(format: Format, parts: Mapping[str, torch.Tensor], out: torch.Tensor, backend: str) -> None:
    """Fill a contiguous `out` of a kernel dtype. A scaled format's is [..., N, K], with its parts batched alike."""
    if cause := undecodable(format):
        raise CheckpointError(cause)
    if not out.numel():
        return
    if format == SCALED_NVFP4:
        return _decode_then_scale(BLOCKS[format.name], parts["blocks"], parts["scale"], out, backend)
    if format.scheme:
        out = out.view(-1, *out.shape[-2:])
        inputs = by_role(format, parts, out.shape)
    else:
        inputs = {"blocks": parts["blocks"].reshape(-1)}

    def by_triton() -> bool:
        if format.scheme:
            kernels("scaled").dequantize_scaled(format.scheme, out, **inputs)
        else:
            kernels("blocks").dequantize(format.name, inputs["blocks"], out)
        return True

    if with_triton(backend, out.device, by_triton):
        return
    with plain_arithmetic(out.device):
        if format.scheme:
            decode_scaled(format.scheme, out, **inputs)
        else:
            decode_blocks(format, inputs["blocks"], out)


def _decode_then_scale(
    format: Format, blocks: torch.Tensor, scales: torch.Tensor, out: torch.Tensor, backend: str
) -> None:
    """Blocks with a scale for each matrix. Some rows at a time go by way of float32, so that each value rounds once."""
    *_, rows, columns = out.shape
    out = out.view(-1, columns)
    blocks = blocks.reshape(len(out), -1)
    row_scales = scales.reshape(-1, 1).repeat_interleave(rows, 0)
    step = max(_SCRATCH_VALUES // columns, 1)
    scratch = torch.empty_like(out[:step], dtype=torch.float32)
    for start in range(0, len(out), step):
        some = slice(start, start + step)
        values = scratch[: len(out[some])]
        decode(format, {"blocks": blocks[some]}, values, backend)
        with plain_arithmetic(out.device):
            torch.mul(values, row_scales[some], out=out[some])


def by_role(format: Format, parts: Mapping[str, torch.Tensor], shape: torch.Size) -> dict[str, torch.Tensor]:
    """The parts of [batch, N, K] scaled values, each as the three-dimensional tensor that the decoders take."""
    assert format.scheme
    batch, n, k = shape
    stored = {part.role: parts[part.name] for part in format.parts}
    if format.scheme.code == "table":  # its other parts are flat
        return {
            role: part.reshape(batch, n if role == "codes" else 1, -1).contiguous() for role, part in stored.items()
        }
    block_rows, _ = format.scheme.block
    code_rows = n // 2 if format.scheme.code == "int4" else n
    scale_rows = math.ceil(n / block_rows) if block_rows else 1
    groups = stored["scales"].numel() // (batch * scale_rows)
    shapes = {
        "rows": {"codes": (code_rows, -1), "scales": (scale_rows, groups), "zeros": (-1, groups)},
        "awq": {"codes": (k, -1), "scales": (groups, n), "zeros": (groups, -1)},
        "gptq": {"codes": (-1, n), "scales": (groups, n), "zeros": (groups, -1)},
    }[format.scheme.packing]
    return {role: part.reshape(batch, *shapes.get(role, (1, -1))).contiguous() for role, part in stored.items()}
