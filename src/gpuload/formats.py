"""The one table of stored formats: dense dtypes, GGUF blocks, and the shape of a scaled format."""

from __future__ import annotations

from typing import NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType


class Scheme(NamedTuple):
    """A weight stored as several tensors: W[n, k] = (code - zero) * scale, in float32, rounded once."""

    code: str  # "uint" (bit fields; with no zeros, zero is 2^(bits-1)), "int8", "e4m3" or "e2m1"
    bits: int
    packing: str  # "rows": codes [N, K packed], scales [N, G]; "awq": [K, N packed], "gptq": [K packed, N], both [G, N]
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 means all of them
    roles: tuple[tuple[str, str], ...]  # (role, stored name); roles are codes, scales, zeros, groups, global_scale
    zeros_minus_one: bool = False  # GPTQ v1
    global_divides: bool = False


class Format(str):
    """How values are stored. It is its own name, so `weight.format == "Q4_K"`."""

    block: int  # values in a block
    block_bytes: int
    dtype: str | None  # torch's name, for a dense format
    scheme: Scheme | None

    def __new__(
        cls, name: str, block: int = 1, block_bytes: int = 0, dtype: str | None = None, scheme: Scheme | None = None
    ) -> Format:
        self = super().__new__(cls, name)
        self.block, self.block_bytes, self.dtype, self.scheme = block, block_bytes, dtype, scheme
        return self


_DTYPES_BY_SIZE = {
    1: {
        "BOOL": "bool",
        "U8": "uint8",
        "I8": "int8",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F4": "float4_e2m1fn_x2",  # torch counts the pair as one element
    },
    2: {"U16": "uint16", "I16": "int16", "F16": "float16", "BF16": "bfloat16"},
    4: {"U32": "uint32", "I32": "int32", "F32": "float32"},
    8: {"U64": "uint64", "I64": "int64", "F64": "float64", "C64": "complex64"},
}
DENSE = {name: Format(name, 1, size, dtype) for size, names in _DTYPES_BY_SIZE.items() for name, dtype in names.items()}

GGUF_TYPES = {kind.value: DENSE.get(kind.name) or Format(kind.name, *size) for kind, size in GGML_QUANT_SIZES.items()}
# Where gguf 0.19 lags ggml: it gives Q8_1 40 bytes, and lacks Q2_0.
GGUF_TYPES |= {GGMLQuantizationType.Q8_1.value: Format("Q8_1", 32, 36), 42: Format("Q2_0", 64, 18)}

BLOCKS = {str(format): format for format in GGUF_TYPES.values() if format.dtype is None}
# `gguf.quants` has no decoder for the others, so there is nothing to be exact against.
DECODABLE = {name: format for name, format in BLOCKS.items() if name not in ("Q8_1", "Q8_K", "Q1_0", "Q2_0")}
