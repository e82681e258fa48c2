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

from gpuload_kernels.scaled_tiles import ScaledParts, corner, decode_tile, warps_for
from gpuload_kernels.schemes import SCALE_VIEWS, SchemeLike, constants_of
from gpuload_kernels.tables import FLOATS, SOURCE, TARGET, Launcher, find_job, store_rounded

# The columns of a job's row, after the four that all tables share.
_N = tl.constexpr(4)
_K = tl.constexpr(5)
_PITCH = tl.constexpr(6)  # the bytes in a row of codes
_G = tl.constexpr(7)  # the groups in a row of scales
_ROW_STRIDE = tl.constexpr(8)  # of the target, in elements
_COLUMN_STRIDE = tl.constexpr(9)
_ADDRESSES = tl.constexpr(10)  # the first of five columns, for the parts other than the codes
_ROW = struct.Struct("<15q8x")

# The parts whose addresses those five columns hold.
_ROLES = ("scales", "zeros", "groups", "global_scale", "column_scales")
_TABLE_CODE_ROLES = ("scales", "codebook", "scale_codebook", "scale_scales", "scale_offset")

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
    COLUMN_SCALES: tl.constexpr, SCHEME: tl.constexpr,
) -> None:  # fmt: skip
    """SCALES and the four after it are the dtypes of those parts, or None where there is no such part."""
    BY_COLUMN: tl.constexpr = SCHEME.packing != "rows"
    row, tile = find_job(table, jobs)
    N = _size(row + _N, ALIGNED and BY_COLUMN)
    K = _size(row + _K, ALIGNED)
    G = _size(row + _G, False)
    batch, n0, k0 = corner(tile, N, K, SCHEME)  # a job is one matrix, so `batch` is 0
    cells = row + _ADDRESSES
    scales = _pointer(cells, SCALES, ALIGNED and BY_COLUMN)
    zeros = _pointer(cells + 1, ZEROS, False) if ZEROS is not None else None
    groups = _pointer(cells + 2, GROUPS, False) if GROUPS is not None else None
    global_scale = _pointer(cells + 3, GLOBAL_SCALE, False) if GLOBAL_SCALE is not None else None
    column_scales = _pointer(cells + 4, COLUMN_SCALES, False) if COLUMN_SCALES is not None else None
    codes = _pointer(row + SOURCE, tl.int32 if BY_COLUMN else tl.uint8, ALIGNED)
    # Only table codes use these four, and a load that nothing uses is not compiled.
    codebook = _pointer(cells + 1, tl.float32, False)
    scale_codebook = _pointer(cells + 2, tl.float32, False)
    scale_scales = _pointer(cells + 3, tl.float32, False)
    scale_offset = _pointer(cells + 4, tl.float32, False)
    parts = ScaledParts(
        codes, scales, zeros, groups, global_scale, column_scales, codebook, scale_codebook, scale_scales, scale_offset
    )

    # The rows of scales and of zero points serve only to find a later matrix, so they are given as 0.
    pitch = _size(row + _PITCH, ALIGNED)
    values, n, k, inside = decode_tile(parts, batch, n0, k0, N, K, G, pitch, 0, 0, SCHEME, wanted)
    if BY_COLUMN:
        k += k0

    out = _pointer(row + TARGET, wanted, ALIGNED)
    row_stride = tl.load(row + _ROW_STRIDE)
    if ALIGNED:
        pointers = out + k + (n0 + n).to(tl.int64) * ((row_stride // _VECTOR) * _VECTOR)
    else:
        pointers = out + k * tl.load(row + _COLUMN_STRIDE) + (n0 + n) * row_stride
    store_rounded(row, pointers, values, inside)


class MatrixLayout(NamedTuple):
    """A job's sizes, in the order of their columns in the table.

    For example, 4-bit codes [64, 256] in groups of 128 have `row_bytes=128` and `groups=2`. To land in a contiguous
    target they have `row_stride=256` and `column_stride=1`, and to land transposed, 1 and 64.
    """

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
    scheme: SchemeLike, parts: Mapping[str, torch.dtype], wanted: torch.dtype, aligned: bool, device: torch.device
) -> ScaledKernel:
    """The variant that decodes a scheme to `wanted`. `parts` has the dtype for each role.

    `aligned` promises a column stride of 1, and multiples of 16 for the codes' and the target's addresses, the row
    stride and K. So it does for the pitch, if the packing is "rows", and otherwise for N and the scales' address.
    """
    dtypes = {**parts, "scales": SCALE_VIEWS[parts["scales"]]}
    types = [_TYPES[dtypes[role]] if role in dtypes else None for role in _ROLES]
    constants = constants_of(scheme)
    warps = warps_for(scheme, "groups" in parts) if aligned else _WARPS_IF_UNALIGNED
    arguments = (FLOATS[wanted], aligned, *types, constants)
    launcher = Launcher(_table_kernel, arguments, device, num_warps=warps, enable_fp_fusion=False)
    given_roles = [role for role in parts if role != "codes"]
    column_roles = _TABLE_CODE_ROLES if scheme.code == "table" else _ROLES
    sources = [given_roles.index(role) if role in given_roles else -1 for role in column_roles]
    return ScaledKernel(launcher, constants.tile_n, constants.tile_k, operator.itemgetter(*sources))
