"""What spans are written with: wide loads, and arithmetic on two 16-bit floats at a time.

Every tensor here is [threads, 1] or [threads, n], and a thread holds a whole row of it. So a tuple of such tensors is
a list of registers, and joining or splitting them costs no instruction. A *pair* is an int32 that holds two floats.

Triton has no arithmetic on pairs, so that is inline PTX for sm_80 and later, beside a plain twin for the interpreter.
"""

import triton
import triton.language as tl

from gpuload_kernels.bit_fields import f16_from_bits, pick_bytes
from gpuload_kernels.floats import INTERPRETED, round_to

LOW_NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.jit
def join(pieces: tl.tuple) -> tl.tensor:
    """Tensors [threads, n] side by side. Their number is a power of two."""
    if len(pieces) == 1:
        result = pieces[0]
    else:
        fewer: tl.tuple = ()
        for i in tl.static_range(0, len(pieces), 2):
            both = tl.permute(tl.join(pieces[i], pieces[i + 1]), 0, 2, 1)
            fewer += (tl.reshape(both, both.shape[0], 2 * both.shape[2]),)
        result = join(fewer)
    return result


@triton.jit
def load_words(address: tl.tensor, COUNT: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """A tuple that starts with the COUNT words at `address`, which is a multiple of ALIGN: 2, 4, 8 or 16.

    Few wide loads are much faster than many narrow ones, but they must be aligned. So this loads whole 16-byte chunks,
    as many as the worst alignment would need, and then drops the bytes before the address.
    """
    CHUNKS: tl.constexpr = (4 * COUNT + 16 - ALIGN + 15) // 16
    place = address.to(tl.int64)
    start = tl.multiple_of((place & -16).to(tl.pointer_type(tl.int32)), [16, 16])
    words: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        chunk = tl.load(start + (4 * i + tl.arange(0, 4)[None, :]))
        even, odd = tl.split(tl.reshape(chunk, chunk.shape[0], 1, 2, 2))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        words += (first, second, third, fourth)

    unwanted_bytes = place.to(tl.int32)
    if ALIGN <= 8:
        words = _drop_words(words, (unwanted_bytes & 8) != 0, 2)
    if ALIGN <= 4:
        words = _drop_words(words, (unwanted_bytes & 4) != 0, 1)
    if ALIGN <= 2:
        selector = 0x3210 + (unwanted_bytes & 2) * 0x1111
        shifted: tl.tuple = ()
        for i in tl.static_range(COUNT):
            shifted += (pick_bytes(words[i], words[i + 1], selector),)
        words = shifted
    return words


@triton.jit
def _drop_words(words: tl.tuple, condition: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Without the first COUNT words where the condition holds, and else without the last."""
    kept: tl.tuple = ()
    for i in tl.static_range(len(words) - COUNT):
        kept += (tl.where(condition, words[i + COUNT], words[i]),)
    return kept


@triton.jit
def _low_half(pair: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return f16_from_bits(pair) if dtype == tl.float16 else (pair << 16).to(tl.float32, bitcast=True)


@triton.jit
def pair_of(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A float32, rounded, as both halves of a pair."""
    if INTERPRETED:
        result = round_to(value, dtype).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    else:
        ASM: tl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $1;" if dtype == tl.float16 else "cvt.rn.bf16x2.f32 $0, $1, $1;"
        result = tl.inline_asm_elementwise(ASM, "=r,r", [value], tl.int32, is_pure=True, pack=1)
    return result


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`a * b + c` on pairs."""
    if INTERPRETED:
        low = _low_half(a, dtype) * _low_half(b, dtype) + _low_half(c, dtype)
        high = _low_half(a >> 16, dtype) * _low_half(b >> 16, dtype) + _low_half(c >> 16, dtype)
        result = (pair_of(low, dtype) & 0xFFFF) | (pair_of(high, dtype) << 16)
    else:
        ASM: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)
    return result


@triton.jit
def unpair(pair: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pair's two floats, as [threads, 2]."""
    low = pair.to(tl.int16).to(dtype, bitcast=True)
    high = (pair >> 16).to(tl.int16).to(dtype, bitcast=True)
    return tl.reshape(tl.join(low, high), pair.shape[0], 2)


# Integer codes become floats with no conversion. In the float16 1024, and in the bfloat16 128, the lowest bit is worth
# one. So a code below 128, written into the low byte, gives that *base* plus the code.


@triton.jit
def affine_map(
    zero: tl.tensor, scale: tl.tensor, offset: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """The four pairs with which `_apply` takes codes of BITS bits to `(code - zero) * scale + offset`.

    The subtraction is exact, but the scale and the offset are rounded to `dtype`. A scale is smaller than its weights,
    and might be subnormal in float16 when they are not. So it takes a power of two from the code.
    """
    BASE: tl.constexpr = 1024.0 if dtype == tl.float16 else 128.0
    MOVED: tl.constexpr = 1 << (BITS - 1) if dtype == tl.float16 else 1
    nothing = tl.zeros(scale.shape, tl.float32)
    shrink = pair_of(nothing + 1.0 / MOVED, dtype)
    centre = pair_of((nothing - BASE - zero) * (1.0 / MOVED), dtype)
    return shrink, centre, pair_of(scale * MOVED, dtype), pair_of(nothing + offset, dtype)


@triton.jit
def _apply(based: tl.tensor, map: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    shrink, centre, scale, offset = map
    centred = fma_pairs(based, shrink, centre, dtype)
    return unpair(fma_pairs(centred, scale, offset, dtype), dtype)


@triton.jit
def decode_bytes(codes: tl.tensor, map: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """A word of four codes below 128, through an `affine_map`, as [threads, 4]."""
    TOP_OF_BASE: tl.constexpr = 0x64 if dtype == tl.float16 else 0x43
    first = _apply(pick_bytes(TOP_OF_BASE, codes, 0x0504), map, dtype)
    second = _apply(pick_bytes(TOP_OF_BASE, codes, 0x0706), map, dtype)
    return join((first, second))


@triton.jit
def decode_nibbles(codes: tl.tensor, map: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """The lowest nibble of each half of a word, through an `affine_map`, as [threads, 2]."""
    BASES: tl.constexpr = 0x64006400 if dtype == tl.float16 else 0x43004300
    if INTERPRETED:
        based = (codes & 0x000F000F) | BASES
    else:  # the same, which ptxas would leave as two instructions
        ASM: tl.constexpr = "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;"
        based = tl.inline_asm_elementwise(ASM, "=r,r,r", [codes, BASES], tl.int32, is_pure=True, pack=1)
    return _apply(based, map, dtype)
