"""How values are stored: dense dtypes, GGUF blocks, scaled formats, and mixtures of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Scheme(NamedTuple):
    """The arithmetic of a scaled weight: W[n, k] = (code - zero) * scale, in float32, rounded once.

    The weight is [N, K], and has G scales in each row. A global scale multiplies the scale first, and a scale for each
    column multiplies the result last.

    `code` says what the stored codes are:

        uint         Bit fields of int32 words. Without zero points, zero is 2^(bits - 1).
        int8         One signed byte each.
        e4m3, e5m2   One FP8 value each.
        e2m1         FP4. Two columns share a byte, with the even one in the low nibble.
        e2m1_rows    FP4. Two rows share a byte, with the even one in the low nibble.
        int4         Two's complement. Two rows share a byte, with the even one in the low nibble.
        table        Indices into a codebook. Two columns share a byte, with the even one in the high nibble. The
                     matrix is cut into blocks as if it were flat, so a block runs on into the next row.

    `packing` says which way round the parts are stored:

        rows         codes [N, K packed], scales [N, G]
        awq          codes [K, N packed], scales [G, N]
        gptq         codes [K packed, N], scales [G, N]
    """

    code: str
    bits: int
    packing: str
    block: tuple[int, int]  # the rows and columns that share a scale; 0 means all of them
    zeros_minus_one: bool = False  # GPTQ v1 stores each zero point less one
    global_divides: bool = False  # the global scale divides, and does not multiply
    zeros_check: str = ""  # the damage that GPTQ's zero points are checked for: "mislabelled" or "wrapped"
    columns_divide: bool = False  # the scale of each column divides, and does not multiply
    nested_block: int = 0  # if set, the scales are table codes too, and so many of them share a scale of their own

    @property
    def pairs_rows(self) -> bool:
        """Whether two rows share each byte, so that the codes are [N / 2, K]."""
        return self.code in ("int4", "e2m1_rows")


class Span(NamedTuple):
    """How a part follows a weight's rows or columns: along its `dim`, `indices` entries serve `values` of them.

    For example, scales [N, K / 128] follow the columns as `Span(dim=1, values=128)`.
    """

    dim: int
    values: int = 1
    indices: int = 1

    def entries(self, values: int) -> int:
        """Return how many stored entries serve `values` rows or columns, rounded up."""
        return (values * self.indices + self.values - 1) // self.values


class Part(NamedTuple):
    """One stored tensor of a scaled weight. The parts of a QuantTensor are in memory, and need only role and name.

    The roles are:

        codes, scales, zeros   The three terms of a `Scheme`.
        groups                 For each column, the number of its scale and zero point, where those are out of order.
        global_scale           One factor for the whole matrix.
        column_scales          A factor for each column.
        codebook               The 16 values of table codes.
        scale_codebook, scale_scales, scale_offset
                               A nested scale is `scale_codebook[scales] * scale_scales + scale_offset`.
    """

    role: str
    name: str  # the last segment of its stored name
    format: str = ""  # a key of DENSE
    rows: Span | None = None  # None if all rows share it
    columns: Span | None = None  # None if all columns share it


class Format(NamedTuple):
    """A way to store values. Users see only its name. For example:

        Format("BF16", "dense", block_bytes=2, dtype="bfloat16")
        Format("Q8_0", "blocks", block=32, block_bytes=34)
        Format("FP8", "scaled", scheme=Scheme("e4m3", 8, "rows", block=(128, 128)), parts=(codes, scales))

    Where a field is for one kind of format, its comment names that kind.
    """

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
    """The format of a weight that is stored as several tensors. Its codes come first in `parts`."""
    return Format(name, "scaled", scheme=scheme, parts=tuple(parts))


def mixed_format(formats: Iterable[Format]) -> Format:
    """The format of a tensor that is joined from pieces in these formats."""
    members: set[Format] = set()
    for format in formats:
        members |= format.ingredients
    if len(members) == 1:
        return members.pop()
    name = "+".join(sorted({member.name for member in members}))
    return Format(name, "mixed", members=frozenset(members))


def unknown_format(name: str, elements: int, nbytes: int) -> Format:
    """The format of a tensor whose type gpuload does not know. Only its size is known, so it counts as one block."""
    return Format(name, "unknown", block=max(elements, 1), block_bytes=nbytes)


# safetensors' name, torch's name, and the bytes of one element.
_DTYPES = (
    ("BOOL", "bool", 1),
    ("U8", "uint8", 1),
    ("I8", "int8", 1),
    ("F8_E4M3", "float8_e4m3fn", 1),
    ("F8_E5M2", "float8_e5m2", 1),
    ("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
    ("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
    ("F8_E8M0", "float8_e8m0fnu", 1),
    ("F4", "float4_e2m1fn_x2", 1),  # torch counts the pair as one element
    ("U16", "uint16", 2),
    ("I16", "int16", 2),
    ("F16", "float16", 2),
    ("BF16", "bfloat16", 2),
    ("U32", "uint32", 4),
    ("I32", "int32", 4),
    ("F32", "float32", 4),
    ("U64", "uint64", 8),
    ("I64", "int64", 8),
    ("F64", "float64", 8),
    ("C64", "complex64", 8),
)
DENSE = {name: Format(name, "dense", block_bytes=size, dtype=dtype) for name, dtype, size in _DTYPES}
# The dtypes in which a weight needs no scale.
WIDE_FLOATS = ("F16", "BF16", "F32", "F64")

# By ggml's type id. The two numbers are a block's values and its bytes. Importing these from `gguf` would pull in NumPy
# and triple the time of `gpuload inspect`, so a test holds them to that package instead.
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
