"""The one way to decode parts that are whole in memory, by either backend."""

import math
from collections.abc import Mapping

import torch

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, DECODABLE, SCALED_NVFP4, Format, Scheme
from gpuload.quant.backends import KERNEL_DTYPES, plain_arithmetic, with_triton
from gpuload.quant.blocks import decode_blocks
from gpuload.quant.geometry import reach
from gpuload.quant.scaled import decode_scaled

SCRATCH_VALUES = 1 << 23  # how many float32 values `_decode_then_scale` holds at a time


def exact_dtype(wanted: torch.dtype) -> torch.dtype:
    """The dtype to decode to, so that reaching `wanted` rounds once."""
    return wanted if wanted in KERNEL_DTYPES else torch.float32


def why_undecodable(format: Format) -> str | None:
    """Why the format cannot be decoded, with the remedy, or None if it can be."""
    if format.kind == "unknown":
        remedy = "get another quantization, or leave it out with select()"
        return f"its {format} is unknown to gpuload or to torch; {remedy}"
    if format.kind == "blocks" and format.name not in DECODABLE:
        remedy = "dequantize=False keeps it packed"
        return f"{format} cannot be decoded, as it is a type for activations; {remedy}"
    return None


def check_allocated(format: Format, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raise if a tensor has lost its memory. FSDP and offloaders resize a storage, which leaves the shape as it was."""
    for name, tensor in tensors.items():
        last = tensor.storage_offset() + reach(tensor.shape, tensor.stride())
        if tensor.numel() and (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise ValueError(f"cannot decode {format}: the storage of {name} has been freed, or is too small")


def decode(format: Format, parts: Mapping[str, torch.Tensor], out: torch.Tensor, backend: str) -> None:
    """Fill `out`, which is contiguous and has one of KERNEL_DTYPES, from a format's parts by name.

    For a scaled format, `out` is [..., N, K], and each part has the same leading dimensions.
    """
    if cause := why_undecodable(format):
        raise CheckpointError(cause)
    if not out.numel():
        return
    check_allocated(format, parts)
    if format == SCALED_NVFP4:
        _decode_then_scale(BLOCKS[format.name], parts["blocks"], parts["scale"], out, backend)
        return
    if format.scheme:
        out = out.view(-1, *out.shape[-2:])
        parts = parts_by_role(format, parts, out.shape)

    def by_triton() -> torch.Tensor:
        from gpuload_kernels import blocks, scaled

        if format.scheme:
            scaled.dequantize_scaled(format.scheme, out, **parts)
        else:
            blocks.dequantize(format.name, parts["blocks"].reshape(-1), out)
        return out

    if with_triton(backend, out.device, by_triton) is not None:
        return
    with plain_arithmetic(out.device):
        if format.scheme:
            decode_scaled(format.scheme, out, **parts)
        else:
            decode_blocks(format, parts["blocks"].reshape(-1), out)


def _decode_then_scale(
    format: Format, blocks: torch.Tensor, scales: torch.Tensor, out: torch.Tensor, backend: str
) -> None:
    """Decode blocks that have a scale for each matrix. Rows go by way of float32, so that each value rounds once."""
    *_, rows, columns = out.shape
    out = out.view(-1, columns)
    blocks = blocks.reshape(len(out), -1)
    row_scales = scales.reshape(-1, 1).repeat_interleave(rows, dim=0)

    chunk_rows = max(SCRATCH_VALUES // columns, 1)
    scratch = torch.empty_like(out[:chunk_rows], dtype=torch.float32)
    for start in range(0, len(out), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        unscaled = scratch[: len(out[chunk])]
        decode(format, {"blocks": blocks[chunk]}, unscaled, backend)
        with plain_arithmetic(out.device):
            torch.mul(unscaled, row_scales[chunk], out=out[chunk])


def parts_by_role(format: Format, parts: Mapping[str, torch.Tensor], shape: torch.Size) -> dict[str, torch.Tensor]:
    """The parts of [batch, N, K] scaled values as the decoders take them: contiguous, [batch, rows, columns]."""
    assert format.scheme
    batch, outputs, inputs = shape
    stored = {part.role: parts[part.name] for part in format.parts}
    scale_count = stored["scales"].numel() // batch
    matrix_shapes = _matrix_shapes(format.scheme, outputs, inputs, scale_count)

    result = {}
    for role, part in stored.items():
        matrix_shape = matrix_shapes.get(role, (1, -1))  # any other part is a single row
        result[role] = part.reshape(batch, *matrix_shape).contiguous()
    return result


def _matrix_shapes(scheme: Scheme, outputs: int, inputs: int, scale_count: int) -> dict[str, tuple[int, int]]:
    """The shapes of one matrix's two-dimensional parts, by role. A packed dimension is -1."""
    if scheme.code == "table":  # its blocks run on from one row into the next, so its scales are flat
        return {"codes": (outputs, -1)}

    block_rows, _ = scheme.block
    scale_rows = math.ceil(outputs / block_rows) if block_rows else 1
    groups = scale_count // scale_rows
    if scheme.packing == "awq":
        return {"codes": (inputs, -1), "scales": (groups, outputs), "zeros": (groups, -1)}
    if scheme.packing == "gptq":
        return {"codes": (-1, outputs), "scales": (groups, outputs), "zeros": (groups, -1)}
    code_rows = outputs // 2 if scheme.pairs_rows else outputs
    return {"codes": (code_rows, -1), "scales": (scale_rows, groups), "zeros": (-1, groups)}
