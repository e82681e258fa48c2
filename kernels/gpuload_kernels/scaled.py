"""Decode a batch of scaled weights that are whole in memory. `gpuload.quant.scaled` is the torch twin.

`scaled_tiles.py` has the arithmetic, and says what the short names mean. The kernels here find a tile and store it.
"""

import math
from typing import Protocol

import torch
import triton
import triton.language as tl

from gpuload_kernels.launching import launching
from gpuload_kernels.rounding import rounded
from gpuload_kernels.scaled_tiles import columns_tile, flat_tile, rows_tile, scaled_by_column

# The rows and columns of one program. Chosen by counting sm_90 instructions and registers, not by timing.
_ROWS_TILE = (16, 256)
_COLUMNS_TILE = (64, 128)
_LONGEST_SIDE = 2**30  # offsets are 64 bits wide, but positions along a side are not
# The dtype as which a kernel sees each dtype of scales. sm_80 cannot take FP8 pointers, so those travel as bytes.
SCALE_VIEWS = {
    torch.float32: torch.float32,
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e8m0fnu: torch.uint8,
    torch.uint8: torch.uint8,
}
# These are read a word at a time, so a variant for each alignment would gain nothing.
_READ_BY_WORD = ["zeros", "groups", "global_scale", "column_scales"]


class Scheme(Protocol):
    """The fields of `gpuload.formats.Scheme` that decoding reads."""

    def __hash__(self) -> int: ...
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
    @property
    def pairs_rows(self) -> bool: ...


def tile_shape(scheme: Scheme) -> tuple[int, int]:
    """The rows and columns that one program decodes."""
    return _ROWS_TILE if scheme.packing == "rows" else _COLUMNS_TILE


def warps_for(scheme: Scheme, has_groups: bool) -> int:
    """With a group index, `rows_tile` has an address for every value, which would overflow four warps' registers."""
    return 8 if scheme.packing == "rows" and has_groups else 4


@triton.jit
def corner(tile: tl.tensor, N: tl.tensor, K: tl.tensor, TILE_N: tl.constexpr, TILE_K: tl.constexpr) -> tl.tuple:
    """A tile's matrix, first row and first column. The grid is flat, since its other axes end at 65,535."""
    tiles_across = (K - 1) // TILE_K + 1
    tiles_down = (N - 1) // TILE_N + 1
    band = tile // tiles_across  # a row of tiles, counted through all the matrices
    batch = (band // tiles_down).to(tl.int64)
    n0 = (band % tiles_down) * TILE_N
    k0 = (tile % tiles_across) * TILE_K
    return batch, n0, k0


@triton.jit(
    do_not_specialize=["N", "scale_rows", "G", "zero_rows"], do_not_specialize_on_alignment=["scales", *_READ_BY_WORD]
)
def _rows_kernel(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor, global_scale: tl.tensor,
    column_scales: tl.tensor,
    N: tl.tensor, K: tl.tensor, pitch: tl.tensor, scale_rows: tl.tensor, G: tl.tensor, zero_rows: tl.tensor,
    CODE: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DIVIDES: tl.constexpr,
    COLUMNS_DIVIDE: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    batch, n0, k0 = corner(tl.program_id(0), N, K, TILE_N, TILE_K)
    values, n, k, inside = rows_tile(
        codes, scales, zeros, groups, global_scale, batch, n0, k0, N, K, pitch, scale_rows, G, zero_rows,
        CODE, BITS, BLOCK_N, BLOCK_K, DIVIDES, TILE_N, TILE_K, out.dtype.element_ty,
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
    batch, n0, k0 = corner(tl.program_id(0), N, K, TILE_N, TILE_K)
    values, n, k, inside = flat_tile(
        codes, scales, codebook, scale_codebook, scale_scales, scale_offset, batch, n0, k0, N, K,
        BLOCK, NESTED, TILE_N, TILE_K, out.dtype.element_ty,
    )  # fmt: skip
    out += (batch * N + n0) * K
    tl.store(out + k + n.to(tl.int64) * K, rounded(values, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["G"], do_not_specialize_on_alignment=_READ_BY_WORD)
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
    """Decode a batch of matrices, on the current stream.

    Every part is contiguous and three-dimensional, with leading B, in its stored dtype and orientation. The caller
    has checked their shapes, and that `groups` is in range.

    Args:
        scheme: The arithmetic, as a `gpuload.formats.Scheme`.
        out: [B, N, K], contiguous, in float32, float16 or bfloat16.
        codes, scales: The parts that every scheme has.
        zeros, groups, global_scale, column_scales: Those that some have. `gpuload.formats.Part` describes the roles.
        codebook, scale_codebook, scale_scales, scale_offset: Those of table codes.
    """
    if not out.numel():
        return
    B, N, K = out.shape
    if max(N, K) > _LONGEST_SIDE:
        raise ValueError(f"a side of {N} x {K} is longer than the kernels' limit of 2^30")
    optional = (zeros, groups, global_scale, column_scales)
    tables = (codebook, scale_codebook, scale_scales, scale_offset)
    if not all(tensor is None or tensor.is_contiguous() for tensor in (out, codes, scales, *optional, *tables)):
        raise ValueError("the output and every part must be contiguous")

    scales = scales.view(SCALE_VIEWS[scales.dtype])
    block_n, block_k = scheme.block
    tile_n, tile_k = tile_shape(scheme)
    grid = (B * math.ceil(N / tile_n) * math.ceil(K / tile_k),)
    # A fused multiply-add would round differently from the formats' own decoders.
    options = {"num_warps": warps_for(scheme, groups is not None), "enable_fp_fusion": False}
    with launching((scheme, out.dtype), out):
        if scheme.code == "table":
            _flat_kernel[grid](
                out, codes, scales, *tables, N, K, block_k, scheme.nested_block, tile_n, tile_k, **options
            )
        elif scheme.packing == "rows":
            code_rows = N // 2 if scheme.pairs_rows else N
            pitch = codes.nbytes // (B * code_rows)
            _, scale_rows, G = scales.shape
            zero_rows = 0 if zeros is None else zeros.shape[1]
            _rows_kernel[grid](
                out, codes.view(-1).view(torch.uint8), scales, *optional, N, K, pitch, scale_rows, G, zero_rows,
                scheme.code, scheme.bits, block_n, block_k, scheme.global_divides, scheme.columns_divide,
                tile_n, tile_k, **options,
            )  # fmt: skip
        else:
            _, G, _ = scales.shape
            _columns_kernel[grid](
                out, codes, scales, *optional, N, K, G,
                scheme.packing == "awq", scheme.bits, block_k, scheme.zeros_minus_one, scheme.global_divides,
                scheme.columns_divide, tile_n, tile_k, **options,
            )  # fmt: skip
