"""Decode a batch of scaled weights that are whole in memory. `gpuload.quant.scaled` is the torch twin."""

from typing import Protocol

import torch
import triton
import triton.language as tl

from gpuload_kernels.launching import launching
from gpuload_kernels.rounding import rounded
from gpuload_kernels.scaled_tiles import columns_tile, flat_tile, rows_tile, scaled_by_column

# (outputs, inputs) to a program. Chosen by counting sm_90 instructions and registers, not by timing.
ROWS_TILE = (16, 256)
COLUMNS_TILE = (64, 128)
# sm_80 cannot take FP8 pointers, so the two one-byte kinds of scale travel as the two kinds of byte.
SCALE_VIEWS = {torch.float8_e4m3fn: torch.int8, torch.float8_e8m0fnu: torch.uint8}
SCALE_VIEWS |= {dtype: dtype for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.uint8)}
# These are read a word at a time, so a variant for each alignment would gain nothing.
_NARROW = ["zeros", "groups", "global_scale", "column_scales"]


class Scheme(Protocol):
    """The fields of `gpuload.formats.Scheme` that decoding reads."""

    @property
    def code(self) -> str: ...
    @property
    def bits(self) -> int: ...
    @property
    def packing(self) -> str: ...
    @property
    def block(self) -> tuple[int, int]: ...
    @property
    def zeros_minus_one(self) -> bool: ...
    @property
    def global_divides(self) -> bool: ...
    @property
    def columns_divide(self) -> bool: ...
    @property
    def nested_block(self) -> int: ...


@triton.jit
def corner(tile: tl.tensor, N: tl.tensor, K: tl.tensor, TILE_N: tl.constexpr, TILE_K: tl.constexpr) -> tl.tuple:
    """A tile's matrix, first output and first input. The grid is flat, since its other axes end at 65,535."""
    across = (K - 1) // TILE_K + 1
    down = (N - 1) // TILE_N + 1
    band = tile // across
    return (band // down).to(tl.int64), (band % down) * TILE_N, (tile % across) * TILE_K


@triton.jit(
    do_not_specialize=["N", "scale_rows", "G", "zero_rows"], do_not_specialize_on_alignment=["scales", *_NARROW]
)
def _rows_kernel(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor, global_scale: tl.tensor,
    column_scales: tl.tensor,
    N: tl.tensor, K: tl.tensor, pitch: tl.tensor, scale_rows: tl.tensor, G: tl.tensor, zero_rows: tl.tensor,
    CODE: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DIVIDES: tl.constexpr,
    COLUMNS_DIVIDE: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    RUN: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    batch, n0, k0 = corner(tl.program_id(0), N, K, TILE_N, TILE_K)
    values, n, k, inside = rows_tile(
        codes, scales, zeros, groups, global_scale, batch, n0, k0, N, K, pitch, scale_rows, G, zero_rows,
        CODE, BITS, BLOCK_N, BLOCK_K, DIVIDES, TILE_N, TILE_K, RUN,
    )  # fmt: skip
    values = scaled_by_column(values, column_scales, batch, k, K, COLUMNS_DIVIDE)
    out += (batch * N + n0) * K
    tl.store(out + k + n.to(tl.int64) * K, rounded(values, out.dtype.element_ty), inside)


@triton.jit(
    do_not_specialize=["N"],
    do_not_specialize_on_alignment=["scales", "codebook", "scale_codebook", "scale_scales", "scale_offset"],
)
def _flat_kernel(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, codebook: tl.tensor,
    scale_codebook: tl.tensor, scale_scales: tl.tensor, scale_offset: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK: tl.constexpr, NESTED: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    RUN: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    batch, n0, k0 = corner(tl.program_id(0), N, K, TILE_N, TILE_K)
    values, n, k, inside = flat_tile(
        codes, scales, codebook, scale_codebook, scale_scales, scale_offset, batch, n0, k0, N, K,
        BLOCK, NESTED, TILE_N, TILE_K, RUN,
    )  # fmt: skip
    out += (batch * N + n0) * K
    tl.store(out + k + n.to(tl.int64) * K, rounded(values, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["G"], do_not_specialize_on_alignment=_NARROW)
def _columns_kernel(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor, global_scale: tl.tensor,
    column_scales: tl.tensor, N: tl.tensor, K: tl.tensor, G: tl.tensor,
    AWQ: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr, MINUS_ONE: tl.constexpr, DIVIDES: tl.constexpr,
    COLUMNS_DIVIDE: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    batch, n0, k0 = corner(tl.program_id(0), N, K, TILE_N, TILE_K)
    values, n, k, inside = columns_tile(
        codes, scales, zeros, groups, global_scale, batch, n0, k0, N, K, G,
        AWQ, BITS, BLOCK_K, MINUS_ONE, DIVIDES, TILE_N, TILE_K,
    )  # fmt: skip
    values = scaled_by_column(values, column_scales, batch, k0 + k, K, COLUMNS_DIVIDE)
    out += (batch * N + n0) * K + k0
    tl.store(out + k + n.to(tl.int64) * K, rounded(values, out.dtype.element_ty), inside)


def dequantize_scaled(
    scheme: Scheme,
    out: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    groups: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    column_scales: torch.Tensor | None = None,
    codebook: torch.Tensor | None = None,
    scale_codebook: torch.Tensor | None = None,
    scale_scales: torch.Tensor | None = None,
    scale_offset: torch.Tensor | None = None,
) -> None:
    """Decode into `out`, [B, N, K], on the current stream.

    Every part is contiguous and three-dimensional, with leading B, in its stored dtype and orientation. The caller
    has checked their shapes, and that `groups` is in range.
    """
    if not out.numel():
        return
    B, N, K = out.shape
    if max(N, K) > 2**30:  # offsets are 64 bits wide, but positions along a side are not
        raise ValueError(f"a side of {N} x {K} is longer than the kernels' limit of 2^30")
    optional = (zeros, groups, global_scale, column_scales)
    tables = (codebook, scale_codebook, scale_scales, scale_offset)
    if not all(t is None or t.is_contiguous() for t in (out, codes, scales, *optional, *tables)):
        raise ValueError("the output and every part must be contiguous")
    scales = scales.view(SCALE_VIEWS[scales.dtype])
    block_n, block_k = scheme.block
    tile_n, tile_k = ROWS_TILE if scheme.packing == "rows" else COLUMNS_TILE
    grid = (B * -(-N // tile_n) * -(-K // tile_k),)
    with launching((scheme, out.dtype), out):
        if scheme.code == "table":
            _flat_kernel[grid](
                out, codes, scales, *tables, N, K, block_k, scheme.nested_block, tile_n, tile_k, enable_fp_fusion=False
            )
        elif scheme.packing == "rows":
            pitch = codes.shape[2] * codes.itemsize
            _rows_kernel[grid](
                out, codes.view(-1).view(torch.uint8), scales, *optional,
                N, K, pitch, *scales.shape[1:], 0 if zeros is None else zeros.shape[1],
                scheme.code, scheme.bits, block_n, block_k, scheme.global_divides, scheme.columns_divide,
                tile_n, tile_k, enable_fp_fusion=False,
                num_warps=4 if groups is None else 8,  # an address for every value would overflow four warps' registers
            )  # fmt: skip
        else:
            _columns_kernel[grid](
                out, codes, scales, *optional, N, K, scales.shape[1],
                scheme.packing == "awq", scheme.bits, block_k, scheme.zeros_minus_one, scheme.global_divides,
                scheme.columns_divide, tile_n, tile_k, enable_fp_fusion=False,
            )  # fmt: skip
