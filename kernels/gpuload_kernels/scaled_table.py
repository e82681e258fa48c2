"""Decode the scaled jobs of a staged window in one launch. A job is a matrix, or some of its rows or columns."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpuload_kernels.scaled import COLUMNS_TILE, ROWS_TILE, SCALE_VIEWS, Scheme, corner
from gpuload_kernels.scaled_tiles import columns_tile, flat_tile, rows_tile, scaled_by_column
from gpuload_kernels.tables import FLOATS, SOURCE, TARGET, Launcher, find_job, store_rounded

_N, _K = tl.constexpr(4), tl.constexpr(5)
_PITCH = tl.constexpr(6)  # the bytes in a row of codes
_G = tl.constexpr(7)  # the groups in a row of scales
_ROW_STRIDE, _COLUMN_STRIDE = tl.constexpr(8), tl.constexpr(9)  # of the target, in elements
_SIDES = tl.constexpr(10)  # the addresses of the other parts, from here to the end of the row
_ROW = struct.Struct("<16q")

# Which of those holds each role. Table codes have none of the roles whose places theirs take.
_SIDE_COLUMNS = {"scales": 0, "zeros": 1, "groups": 2, "global_scale": 3, "column_scales": 4}
_SIDE_COLUMNS |= {"codebook": 1, "scale_codebook": 2, "scale_scales": 3, "scale_offset": 4}

_TYPES = FLOATS | {torch.int8: tl.int8, torch.uint8: tl.uint8, torch.int32: tl.int32}


@triton.jit
def _pointer(cell: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(cell).to(tl.pointer_type(dtype))
    return tl.multiple_of(pointer, 16) if ALIGNED else pointer


@triton.jit
def _size(cell: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    size = tl.load(cell).to(tl.int32)
    return size // 16 * 16 if ALIGNED else size  # the same, but now the compiler knows that no mask splits a vector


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
    first, n0, k0 = corner(tile, N, K, TILE_N, TILE_K)  # a job is one matrix, so `first` is 0
    sides = row + _SIDES
    scales = _pointer(sides, SCALES, ALIGNED and BY_COLUMN)
    zeros = _pointer(sides + 1, ZEROS, False) if ZEROS is not None else None
    groups = _pointer(sides + 2, GROUPS, False) if GROUPS is not None else None
    global_scale = _pointer(sides + 3, GLOBAL_SCALE, False) if GLOBAL_SCALE is not None else None
    column_scales = _pointer(sides + 4, COLUMN_SCALES, False) if COLUMN_SCALES is not None else None

    if CODE == "table":
        values, n, k, inside = flat_tile(
            _pointer(row + SOURCE, tl.uint8, ALIGNED), scales, _pointer(sides + 1, tl.float32, False),
            _pointer(sides + 2, tl.float32, False), _pointer(sides + 3, tl.float32, False),
            _pointer(sides + 4, tl.float32, False), first, n0, k0, N, K,
            BLOCK_K, NESTED, TILE_N, TILE_K, 128 // wanted.primitive_bitwidth,
        )  # fmt: skip
    elif BY_COLUMN:
        values, n, k, inside = columns_tile(
            _pointer(row + SOURCE, tl.int32, ALIGNED), scales, zeros, groups, global_scale, first, n0, k0, N, K, G,
            PACKING == "awq", BITS, BLOCK_K, MINUS_ONE, DIVIDES, TILE_N, TILE_K,
        )  # fmt: skip
        k += k0
    else:
        values, n, k, inside = rows_tile(
            _pointer(row + SOURCE, tl.uint8, ALIGNED), scales, zeros, groups, global_scale, first, n0, k0,
            N, K, _size(row + _PITCH, ALIGNED), 0, G, 0,
            CODE, BITS, BLOCK_N, BLOCK_K, DIVIDES, TILE_N, TILE_K, 128 // wanted.primitive_bitwidth,
        )  # fmt: skip
    values = scaled_by_column(values, column_scales, first, k, K, COLUMNS_DIVIDE)

    out = _pointer(row + TARGET, wanted, ALIGNED)
    row_stride = tl.load(row + _ROW_STRIDE)
    if ALIGNED:
        pointers = out + k + (n0 + n).to(tl.int64) * (row_stride // 16 * 16)
    else:
        pointers = out + k * tl.load(row + _COLUMN_STRIDE) + (n0 + n) * row_stride
    store_rounded(row, pointers, values, inside)


class ScaledKernel(NamedTuple):
    launcher: Launcher
    tile_n: int
    tile_k: int
    side_columns: tuple[int, ...]  # for each part after the codes

    def row(
        self, first_tile: int, codes: int, target: int, n: int, k: int, layout: Sequence[int], parts: Sequence[int]
    ) -> tuple[bytes, int]:
        """A job's row, and its tiles.

        `layout` is the pitch, G and the target's two strides. `parts` are the addresses of the parts after the codes,
        each contiguous, in the order that `table_kernel` was given them.
        """
        sides = [0] * 6
        for column, address in zip(self.side_columns, parts, strict=True):
            sides[column] = address
        tiles = -(-n // self.tile_n) * -(-k // self.tile_k)
        return _ROW.pack(first_tile, 0, codes, target, n, k, *layout, *sides), tiles


def table_kernel(
    scheme: Scheme, parts: Mapping[str, torch.dtype], wanted: torch.dtype, aligned: bool, device: torch.device
) -> ScaledKernel:
    """`parts` has the dtype for each role.

    `aligned` promises a column stride of 1, and multiples of 16 for the codes' and the target's addresses, the row
    stride and K. So it does for the pitch, if the packing is "rows", and otherwise for N and the scales' address.
    """
    dtypes = {**parts, "scales": SCALE_VIEWS[parts["scales"]]}
    typed_roles = ("scales", "zeros", "groups", "global_scale", "column_scales")
    types = [_TYPES[dtypes[role]] if role in dtypes else None for role in typed_roles]
    tile = ROWS_TILE if scheme.packing == "rows" else COLUMNS_TILE
    constants = (
        FLOATS[wanted], aligned, *types,
        scheme.packing, scheme.code, scheme.bits, *scheme.block, scheme.zeros_minus_one, scheme.global_divides,
        scheme.columns_divide, scheme.nested_block, *tile,
    )  # fmt: skip
    # An address for every value would overflow four warps' registers.
    gathers = scheme.packing == "rows" and "groups" in parts
    warps = 8 if gathers or not aligned else 4
    launcher = Launcher(_table_kernel, constants, device, num_warps=warps, enable_fp_fusion=False)
    return ScaledKernel(launcher, *tile, tuple(_SIDE_COLUMNS[role] for role in parts if role != "codes"))
