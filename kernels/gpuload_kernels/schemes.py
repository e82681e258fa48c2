"""A scaled format's arithmetic, as launchers receive it and as kernels take it."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import torch

# The dtype as which a kernel sees each dtype of scales. sm_80 cannot take FP8 pointers, so those travel as bytes.
SCALE_VIEWS = {
    torch.float32: torch.float32,
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e8m0fnu: torch.uint8,
    torch.uint8: torch.uint8,
}


class SchemeLike(Protocol):
    """The fields of `gpuload.formats.Scheme` that decoding reads. This package cannot import that class."""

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


@dataclass(frozen=True)
class SchemeConstants:
    """A scheme as one `tl.constexpr`. It is a dataclass, since Triton 3.6 cannot pass on a constant named tuple."""

    code: str
    bits: int
    packing: str
    zeros_minus_one: bool
    global_divides: bool
    columns_divide: bool
    nested_block: int
    block_n: int  # the rows that share a scale; 0 means all of them
    block_k: int  # the columns that do
    span_block: int  # how many adjacent columns of a matmul's span share a scale
    tile_n: int  # the rows that one program decodes
    tile_k: int  # the columns that it does


@functools.cache
def constants_of(scheme: SchemeLike) -> SchemeConstants:
    block_n, block_k = scheme.block
    # Chosen by counting sm_90 instructions and registers, not by timing.
    tile_n, tile_k = (16, 256) if scheme.packing == "rows" else (64, 128)
    return SchemeConstants(
        scheme.code, scheme.bits, scheme.packing,
        scheme.zeros_minus_one, scheme.global_divides, scheme.columns_divide, scheme.nested_block,
        block_n, block_k, math.gcd(block_k, 64), tile_n, tile_k,
    )  # fmt: skip
