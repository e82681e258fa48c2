"""Decode a batch of scaled weights that are whole in memory. `gpuload.quant.scaled` is the torch twin.

`scaled_tiles.py` has the arithmetic, and says what the short names mean. The kernel here finds a tile and stores it.
"""

import math

import torch
import triton
import triton.language as tl

from gpuload_kernels.floats import round_to
from gpuload_kernels.launching import launch_guard
from gpuload_kernels.scaled_tiles import ScaledParts, corner, decode_tile, warps_for
from gpuload_kernels.schemes import SCALE_VIEWS, SchemeLike, constants_of

_LONGEST_SIDE = 2**30  # offsets are 64 bits wide, but positions along a side are not


def _dequantize_tile(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, groups: tl.tensor, global_scale: tl.tensor, column_scales: tl.tensor,
    codebook: tl.tensor, scale_codebook: tl.tensor, scale_scales: tl.tensor, scale_offset: tl.tensor,
    N: tl.tensor, K: tl.tensor, G: tl.tensor, pitch: tl.tensor, scale_rows: tl.tensor, zero_rows: tl.tensor,
    SCHEME: tl.constexpr,
) -> None:  # fmt: skip
    """Decode one tile into contiguous `out`. The two kernels below differ only in what Triton may assume."""
    parts = ScaledParts(
        codes, scales, zeros, groups, global_scale, column_scales, codebook, scale_codebook, scale_scales, scale_offset
    )
    dtype: tl.constexpr = out.dtype.element_ty
    batch, n0, k0 = corner(tl.program_id(0), N, K, SCHEME)
    values, n, k, inside = decode_tile(parts, batch, n0, k0, N, K, G, pitch, scale_rows, zero_rows, SCHEME, dtype)
    out += (batch * N + n0) * K + (0 if SCHEME.packing == "rows" else k0)
    tl.store(out + k + n.to(tl.int64) * K, round_to(values, dtype), inside)


# Triton compiles a variant for each size and address that is a multiple of 16, which pays only where loads get wider.
_ANY_SIZE = ["G", "scale_rows", "zero_rows"]
_ANY_ADDRESS = [role for role in ScaledParts._fields if role not in ("codes", "scales")]
_rows_kernel = triton.jit(
    _dequantize_tile, do_not_specialize=["N", *_ANY_SIZE], do_not_specialize_on_alignment=["scales", *_ANY_ADDRESS]
)
_columns_kernel = triton.jit(_dequantize_tile, do_not_specialize=_ANY_SIZE, do_not_specialize_on_alignment=_ANY_ADDRESS)


def dequantize_scaled(scheme: SchemeLike, out: torch.Tensor, **parts: torch.Tensor) -> None:
    """Decode a batch of matrices, on the current stream.

    Every part is contiguous and three-dimensional, with leading B, in its stored dtype and orientation. The caller
    has checked their shapes, and that `groups` is in range.

    Args:
        scheme: The arithmetic, as a `gpuload.formats.Scheme`.
        out: [B, N, K], contiguous, in float32, float16 or bfloat16.
        **parts: The weight's parts by role, as `gpuload.formats.Part` describes them.
    """
    if not out.numel():
        return
    B, N, K = out.shape
    if max(N, K) > _LONGEST_SIDE:
        raise ValueError(f"a side of {N} x {K} is longer than the kernels' limit of 2^30")
    if not all(tensor.is_contiguous() for tensor in (out, *parts.values())):
        raise ValueError("the output and every part must be contiguous")

    codes = parts["codes"]
    scales = parts["scales"]
    parts["scales"] = scales.view(SCALE_VIEWS[scales.dtype])
    if scheme.packing == "rows":
        kernel = _rows_kernel
        parts["codes"] = codes.view(-1).view(torch.uint8)
        code_rows = N // 2 if scheme.pairs_rows else N
        pitch = 0 if scheme.code == "table" else codes.nbytes // (B * code_rows)  # table codes work it out from K
        _, scale_rows, G = scales.shape
        zero_rows = parts["zeros"].shape[1] if "zeros" in parts else 0
    else:
        kernel = _columns_kernel
        _, G, _ = scales.shape
        pitch = scale_rows = zero_rows = 0

    constants = constants_of(scheme)
    tiles = B * math.ceil(N / constants.tile_n) * math.ceil(K / constants.tile_k)
    tensors = [parts.get(role) for role in ScaledParts._fields]
    # A fused multiply-add would round differently from the formats' own decoders.
    options = {"num_warps": warps_for(scheme, "groups" in parts), "enable_fp_fusion": False}
    with launch_guard((scheme, out.dtype), out):
        kernel[(tiles,)](out, *tensors, N, K, G, pitch, scale_rows, zero_rows, constants, **options)
