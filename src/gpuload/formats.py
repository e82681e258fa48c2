"""How values are stored: dense dtypes, GGUF blocks, scaled formats, and mixtures of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Scheme(NamedTuple):
    """The arithmetic of a scaled weight: W[n, k] = (code - zero) * scale, in float32, rounded once.

    A global scale multiplies the scale first, and a scale for each column multiplies the result last. The codes:

        uint         bit fields of int32 words. With no zero points, zero is 2^(bits-1).
        int8, e4m3, e5m2
        e2m1         two columns to a byte, the even one low
        int4         two rows to a byte, the even one low, in two's complement
        table        two columns to a byte, the even one high, that index a codebook. A block runs on into the next row.
    """

    code: str
    bits: int
    packing: str  # "rows": codes [N, K packed], scales [N, G]; "awq": [K, N packed], "gptq": [K packed, N], both [G, N]
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 means all of them
    zeros_minus_one: bool = False  # GPTQ v1
    global_divides: bool = False
    zeros_check: str = ""  # what GPTQ zero points are screened for: "mislabelled" or "wrapped"
    columns_divide: bool = False
    nested_block: int = 0  # if set, the scales are table codes too, and so many of them share a scale of their own


class Span(NamedTuple):
    """Along `dim` of a part, `indices` stored entries serve `values` rows or columns of the weight."""

    dim: int
    values: int = 1
    indices: int = 1

    def entries(self, values: int) -> int:
        """How many stored entries serve that many rows or columns."""
        return -(-values * self.indices // self.values)


class Part(NamedTuple):
    """One stored tensor of a scaled weight. The parts of a QuantTensor are in memory, and need only role and name.

    The roles are "codes", "scales", "zeros", "groups", "global_scale", "column_scales" and "codebook". A nested scale
    is `scale_codebook[scales] * scale_scales + scale_offset`.
    """

    role: str
    name: str  # the last segment of its stored name
    format: str = ""  # a key of DENSE
    rows: Span | None = None  # None if all rows share it
    columns: Span | None = None


class Format(NamedTuple):
    """A way to store values. Users see only its name."""

    name: str
    kind: Literal["dense", "blocks", "scaled", "mixed", "unknown"]  # an unknown one can be listed but not read
    block: int = 1  # values in a block
    block_bytes: int = 0
    dtype: str = ""  # dense: torch's name for it
    castable: bool = True  # dense: False for a raw part of a scaled weight, which means nothing in another dtype
    scheme: Scheme | None = None  # scaled
    parts: tuple[Part, ...] = ()  # scaled: the codes come first
    members: frozenset[Format] = frozenset()  # mixed

    def __str__(self) -> str:
        return self.name

    @property
    def ingredients(self) -> frozenset[Format]:
        """The members of a mixed format, or else the format itself."""
        return self.members or frozenset([self])


def scaled_format(name: str, scheme: Scheme, parts: Iterable[Part]) -> Format:
    return Format(name, "scaled", scheme=scheme, parts=tuple(parts))


def mixed_format(formats: Iterable[Format]) -> Format:
    """The format of a tensor that is joined from pieces of these."""
    members = frozenset(member for format in formats for member in format.ingredients)
    if len(members) == 1:
        return next(iter(members))
    name = "+".join(sorted({member.name for member in members}))
    return Format(name, "mixed", members=members)


def unknown_format(name: str, elements: int, nbytes: int) -> Format:
    """Nothing is known but the size of one tensor, so all of it counts as one block."""
    return Format(name, "unknown", max(elements, 1), nbytes)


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
DENSE = {
    name: Format(name, "dense", block_bytes=size, dtype=dtype)
    for size, names in _DTYPES_BY_SIZE.items()
    for name, dtype in names.items()
}
WIDE_FLOATS = ("F16", "BF16", "F32", "F64")

# By ggml's type id. Importing these from `gguf` would pull in NumPy and triple the time of `gpuload inspect`,
# so a test holds them to that package instead.
GGUF_TYPES = {
    0: DENSE["F32"],
    1: DENSE["F16"],
    2: Format("Q4_0", "blocks", 32, 18),
    3: Format("Q4_1", "blocks", 32, 20),
    6: Format("Q5_0", "blocks", 32, 22),
    7: Format("Q5_1", "blocks", 32, 24),
    8: Format("Q8_0", "blocks", 32, 34),
    9: Format("Q8_1", "blocks", 32, 36),  # as in ggml; gguf 0.19 says 40
    10: Format("Q2_K", "blocks", 256, 84),
    11: Format("Q3_K", "blocks", 256, 110),
    12: Format("Q4_K", "blocks", 256, 144),
    13: Format("Q5_K", "blocks", 256, 176),
    14: Format("Q6_K", "blocks", 256, 210),
    15: Format("Q8_K", "blocks", 256, 292),
    16: Format("IQ2_XXS", "blocks", 256, 66),
    17: Format("IQ2_XS", "blocks", 256, 74),
    18: Format("IQ3_XXS", "blocks", 256, 98),
    19: Format("IQ1_S", "blocks", 256, 50),
    20: Format("IQ4_NL", "blocks", 32, 18),
    21: Format("IQ3_S", "blocks", 256, 110),
    22: Format("IQ2_S", "blocks", 256, 82),
    23: Format("IQ4_XS", "blocks", 256, 136),
    24: DENSE["I8"],
    25: DENSE["I16"],
    26: DENSE["I32"],
    27: DENSE["I64"],
    28: DENSE["F64"],
    29: Format("IQ1_M", "blocks", 256, 56),
    30: DENSE["BF16"],
    34: Format("TQ1_0", "blocks", 256, 54),
    35: Format("TQ2_0", "blocks", 256, 66),
    39: Format("MXFP4", "blocks", 32, 17),
    40: Format("NVFP4", "blocks", 64, 36),
    41: Format("Q1_0", "blocks", 128, 18),
    42: Format("Q2_0", "blocks", 64, 18),
    43: DENSE["F8_E4M3"],
}
BLOCKS = {format.name: format for format in GGUF_TYPES.values() if format.kind == "blocks"}
# How a GGUF's NVFP4 weight stays packed: blocks [..., rows, bytes], times a scale [..., 1] for each matrix.
SCALED_NVFP4 = Format("NVFP4", "scaled", parts=(Part("codes", "blocks", "U8"), Part("global_scale", "scale", "F32")))
# Q8_1 and Q8_K hold activations, and llama.cpp writes no weights in them.
DECODABLE = {name: format for name, format in BLOCKS.items() if name not in ("Q8_1", "Q8_K")}
