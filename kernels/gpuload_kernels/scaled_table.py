"""Decode the scaled jobs of a staged window in one launch. A job is a matrix, or some of its rows or columns.

`tables.py` describes a table, and `scaled_tiles.py` has the arithmetic.
"""

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpuload_kernels.scaled import SCALE_VIEWS, Scheme, corner, tile_shape, warps_for
from gpuload_kernels.scaled_tiles import columns_tile, flat_tile, rows_tile, scaled_by_column
from gpuload_kernels.tables import FLOATS, SOURCE, TARGET, Launcher, find_job, store_rounded

# The columns of a job's row, after the four that all tables share.
_N = tl.constexpr(4)
_K = tl.constexpr(5)
_PITCH = tl.constexpr(6)  # the bytes in a row of codes
_G = tl.constexpr(7)  # the groups in a row of scales
_ROW_STRIDE = tl.constexpr(8)  # of the target, in elements
_COLUMN_STRIDE = tl.constexpr(9)
# The addresses of the parts other than the codes.
_SCALES = tl.constexpr(10)
_ZEROS = tl.constexpr(11)
_GROUPS = tl.constexpr(12)
_GLOBAL_SCALE = tl.constexpr(13)
_COLUMN_SCALES = tl.constexpr(14)
# Table codes have none of those last four, so their own parts take the same columns.
_CODEBOOK = _ZEROS
_SCALE_CODEBOOK = _GROUPS
_SCALE_SCALES = _GLOBAL_SCALE
_SCALE_OFFSET = _COLUMN_SCALES

_COLUMN_OF_ROLE = {
    "scales": _SCALES,
    "zeros": _ZEROS,
    "groups": _GROUPS,
    "global_scale": _GLOBAL_SCALE,
    "column_scales": _COLUMN_SCALES,
    "codebook": _CODEBOOK,
    "scale_codebook": _SCALE_CODEBOOK,
    "scale_scales": _SCALE_SCALES,
    "scale_offset": _SCALE_OFFSET,
}
_ADDRESSES = 5  # in a row, from _SCALES on
_ROW = struct.Struct("<15q8x")

_TYPED_ROLES = ("scales", "zeros", "groups", "global_scale", "column_scales")  # the kernel takes their dtypes
_TYPES = FLOATS | {torch.int8: tl.int8, torch.uint8: tl.uint8, torch.int32: tl.int32}
_VECTOR = tl.constexpr(16)  # the bytes of a wide load or store, and what ALIGNED promises multiples of
_WARPS_IF_UNALIGNED = 8  # each value then has an address of its own


@triton.jit
def _pointer(cell: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """The address in a cell of the table."""
    pointer = tl.load(cell).to(tl.pointer_type(dtype))
    return tl.multiple_of(pointer, _VECTOR) if ALIGNED else pointer


@triton.jit
def _size(cell: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The size in a cell of the table."""
    size = tl.load(cell).to(tl.int32)
    if ALIGNED:
        size = (size // _VECTOR) * _VECTOR  # the same, but now the compiler knows that no mask splits a vector
    return size


@triton.jit(do_not_specialize=["table", "jobs"])
def _table_kernel(
    table: tl.int64, jobs: tl.int32, wanted: tl.constexpr, ALIGNED: tl.constexpr,
    SCALES: tl.constexpr, ZEROS: tl.constexpr, GROUPS: tl.constexpr, GLOBAL_SCALE: tl.constexpr,
    COLUMN_SCALES: tl.constexpr,
    PACKING: tl.constexpr, CODE: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    MINUS_ONE: tl.constexpr, DIVIDES: tl.constexpr, COLUMNS_DIVIDE: tl.constexpr, NESTED: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """SCALES and the four after it are the dtypes of those parts, or None where there is no such part."""
    BY_COLUMN: tl.constexpr = PACKING != "rows"
    row, tile = find_job(table, jobs)
    N = _size(row + _N, ALIGNED and BY_COLUMN)
    K = _size(row + _K, ALIGNED)
    G = _size(row + _G, False)
    batch, n0, k0 = corner(tile, N, K, TILE_N, TILE_K)  # a job is one matrix, so `batch` is 0
    scales = _pointer(row + _SCALES, SCALES, ALIGNED and BY_COLUMN)
    zeros = _pointer(row + _ZEROS, ZEROS, False) if ZEROS is not None else None
    groups = _pointer(row + _GROUPS, GROUPS, False) if GROUPS is not None else None
    global_scale = _pointer(row + _GLOBAL_SCALE, GLOBAL_SCALE, False) if GLOBAL_SCALE is not None else None
    column_scales = _pointer(row + _COLUMN_SCALES, COLUMN_SCALES, False) if COLUMN_SCALES is not None else None
    codes = _pointer(row + SOURCE, tl.int32 if BY_COLUMN else tl.uint8, ALIGNED)

    if CODE == "table":
        codebook = _pointer(row + _CODEBOOK, tl.float32, False)
        scale_codebook = _pointer(row + _SCALE_CODEBOOK, tl.float32, False)
        scale_scales = _pointer(row + _SCALE_SCALES, tl.float32, False)
        scale_offset = _pointer(row + _SCALE_OFFSET, tl.float32, False)
        values, n, k, inside = flat_tile(
            codes, scales, codebook, scale_codebook, scale_scales, scale_offset, batch, n0, k0, N, K,
            BLOCK_K, NESTED, TILE_N, TILE_K, wanted,
        )  # fmt: skip
    elif BY_COLUMN:
        values, n, k, inside = columns_tile(
            codes, scales, zeros, groups, global_scale, batch, n0, k0, N, K, G,
            PACKING == "awq", BITS, BLOCK_K, MINUS_ONE, DIVIDES, TILE_N, TILE_K,
        )  # fmt: skip
        k += k0
    else:
        pitch = _size(row + _PITCH, ALIGNED)
        # The rows of scales and of zero points serve only to find a later matrix, so they are given as 0.
        values, n, k, inside = rows_tile(
            codes, scales, zeros, groups, global_scale, batch, n0, k0, N, K, pitch, 0, G, 0,
            CODE, BITS, BLOCK_N, BLOCK_K, DIVIDES, TILE_N, TILE_K, wanted,
        )  # fmt: skip
    values = scaled_by_column(values, column_scales, batch, k, K, COLUMNS_DIVIDE)

    out = _pointer(row + TARGET, wanted, ALIGNED)
    row_stride = tl.load(row + _ROW_STRIDE)
    if ALIGNED:
        pointers = out + k + (n0 + n).to(tl.int64) * ((row_stride // _VECTOR) * _VECTOR)
    else:
        pointers = out + k * tl.load(row + _COLUMN_STRIDE) + (n0 + n) * row_stride
    store_rounded(row, pointers, values, inside)


class MatrixLayout(NamedTuple):
    """A job's sizes, in the order of their columns in the table."""

    rows: int
    columns: int
    row_bytes: int  # of the codes
    groups: int  # in a row of scales
    row_stride: int  # of the target, in elements
    column_stride: int


class ScaledKernel(NamedTuple):
    """One compiled variant, and the way to write its table."""

    launcher: Launcher
    tile_n: int
    tile_k: int
    arrange: Callable[[list[int]], tuple[int, ...]]  # a row's addresses, from the parts' and a 0 for those it lacks

    def tiles(self, layout: MatrixLayout) -> int:
        tiles_down = (layout.rows + self.tile_n - 1) // self.tile_n
        tiles_across = (layout.columns + self.tile_k - 1) // self.tile_k
        return tiles_down * tiles_across

    def row(self, first_tile: int, codes: int, target: int, layout: MatrixLayout, parts: Sequence[int]) -> bytes:
        """A job's row of the table.

        `parts` are the addresses of the parts after the codes, each contiguous, in the order that `table_kernel` had.
        """
        overflowed = 0
        return _ROW.pack(first_tile, overflowed, codes, target, *layout, *self.arrange([*parts, 0]))


def table_kernel(
    scheme: Scheme, parts: Mapping[str, torch.dtype], wanted: torch.dtype, aligned: bool, device: torch.device
) -> ScaledKernel:
    """The variant that decodes a scheme to `wanted`. `parts` has the dtype for each role.

    `aligned` promises a column stride of 1, and multiples of 16 for the codes' and the target's addresses, the row
    stride and K. So it does for the pitch, if the packing is "rows", and otherwise for N and the scales' address.
    """
    dtypes = {**parts, "scales": SCALE_VIEWS[parts["scales"]]}
    types = [_TYPES[dtypes[role]] if role in dtypes else None for role in _TYPED_ROLES]
    block_n, block_k = scheme.block
    tile_n, tile_k = tile_shape(scheme)
    constants = (
        FLOATS[wanted], aligned, *types,
        scheme.packing, scheme.code, scheme.bits, block_n, block_k,
        scheme.zeros_minus_one, scheme.global_divides, scheme.columns_divide, scheme.nested_block,
        tile_n, tile_k,
    )  # fmt: skip
    warps = warps_for(scheme, "groups" in parts) if aligned else _WARPS_IF_UNALIGNED
    launcher = Launcher(_table_kernel, constants, device, num_warps=warps, enable_fp_fusion=False)
    columns = [_COLUMN_OF_ROLE[role].value for role in parts if role != "codes"]
    address_columns = range(_SCALES.value, _SCALES.value + _ADDRESSES)
    sources = [columns.index(column) if column in columns else -1 for column in address_columns]
    return ScaledKernel(launcher, tile_n, tile_k, operator.itemgetter(*sources))
