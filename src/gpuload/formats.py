"""The one table of stored formats: dense dtypes, GGUF blocks, and the shape of a scaled format."""

from __future__ import annotations

from typing import NamedTuple


class Scheme(NamedTuple):
    """A weight stored as several tensors: W[n, k] = (code - zero) * scale, in float32, rounded once."""

    code: str  # "uint" (bit fields; with no zeros, zero is 2^(bits-1)), "int8", "e4m3" or "e2m1"
    bits: int
    packing: str  # "rows": codes [N, K packed], scales [N, G]; "awq": [K, N packed], "gptq": [K packed, N], both [G, N]
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 means all of them
    roles: tuple[tuple[str, str], ...]  # (role, stored name); roles are codes, scales, zeros, groups, global_scale
    zeros_minus_one: bool = False  # GPTQ v1
    global_divides: bool = False
    zeros_check: str = ""  # what GPTQ zero points are screened for: "mislabelled" or "wrapped"


class Format(str):
    """How values are stored. It is its own name, so `weight.format == "Q4_K"`."""

    block: int  # values in a block
    block_bytes: int
    dtype: str | None  # torch's name, for a dense format
    scheme: Scheme | None
    castable = True  # False for the raw parts of a scaled weight, which mean nothing in another dtype
    known = True  # False for a type that can be listed but not read

    def __new__(
        cls, name: str, block: int = 1, block_bytes: int = 0, dtype: str | None = None, scheme: Scheme | None = None
    ) -> Format:
        self = super().__new__(cls, name)
        self.block, self.block_bytes, self.dtype, self.scheme = block, block_bytes, dtype, scheme
        return self


def unknown_format(name: str, elements: int, nbytes: int) -> Format:
    format = Format(name, max(elements, 1), nbytes)
    format.known = False
    return format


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
WIDE_FLOATS = ("F16", "BF16", "F32", "F64")

# By ggml's type id. Importing these from `gguf` would pull in NumPy and triple the time of `gpuload inspect`,
# so a test holds them to that package instead.
GGUF_TYPES = {
    0: DENSE["F32"],
    1: DENSE["F16"],
    2: Format("Q4_0", 32, 18),
    3: Format("Q4_1", 32, 20),
    6: Format("Q5_0", 32, 22),
    7: Format("Q5_1", 32, 24),
    8: Format("Q8_0", 32, 34),
    9: Format("Q8_1", 32, 36),  # as in ggml; gguf 0.19 says 40
    10: Format("Q2_K", 256, 84),
    11: Format("Q3_K", 256, 110),
    12: Format("Q4_K", 256, 144),
    13: Format("Q5_K", 256, 176),
    14: Format("Q6_K", 256, 210),
    15: Format("Q8_K", 256, 292),
    16: Format("IQ2_XXS", 256, 66),
    17: Format("IQ2_XS", 256, 74),
    18: Format("IQ3_XXS", 256, 98),
    19: Format("IQ1_S", 256, 50),
    20: Format("IQ4_NL", 32, 18),
    21: Format("IQ3_S", 256, 110),
    22: Format("IQ2_S", 256, 82),
    23: Format("IQ4_XS", 256, 136),
    24: DENSE["I8"],
    25: DENSE["I16"],
    26: DENSE["I32"],
    27: DENSE["I64"],
    28: DENSE["F64"],
    29: Format("IQ1_M", 256, 56),
    30: DENSE["BF16"],
    34: Format("TQ1_0", 256, 54),
    35: Format("TQ2_0", 256, 66),
    39: Format("MXFP4", 32, 17),
    40: Format("NVFP4", 64, 36),
    41: Format("Q1_0", 128, 18),
    42: Format("Q2_0", 64, 18),
}
BLOCKS = {str(format): format for format in GGUF_TYPES.values() if format.dtype is None}
# `gguf.quants` has no decoder for the others, so there is nothing to be exact against.
DECODABLE = {name: format for name, format in BLOCKS.items() if name not in ("Q8_1", "Q8_K", "Q1_0", "Q2_0")}
