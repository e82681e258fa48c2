"""What the decoders of GGUF types are written with: loads of a block's fields, a 32-bit word at a time.

A decoder is a Triton function of four arguments, which returns float32 values [rows, lanes]:

    block      [rows, 1]    the address of the block that each row is in
    at         [rows, 1]    the place of each row's first value in its block, a multiple of `lanes`
    lane       [1, lanes]   0 to 3, or 0 to 7; a lane's value is number `at + lane` of the block
    codebook                the address of the type's int8 codebook, or None

A decoder's docstring opens with the fields of ggml's struct, in order, and its code uses the same names. Every product
that feeds a sum must be exact in float32, because the compiler may fuse the two.

One thread holds a whole row of the values. So `lane` is a constant in each register, the selects and shifts on it fold
away, and arithmetic on a word is done once for the four lanes that share it. That is why codes stay four to a word,
a byte each, until `own_byte` or `centre_bytes` takes them apart.

ALIGN is what an address is known to be a multiple of: 4 at most, and no more than the size of the block allows.
"""

import triton
import triton.language as tl

from gpuload_kernels.floats import INTERPRETED

# Multiplying a byte by this repeats it in every byte of a word.
_EACH_BYTE = tl.constexpr(0x01010101)
TOP_BIT_OF_EACH_BYTE = tl.constexpr(0x80808080 - (1 << 32))  # as int32
# A float32 whose lowest mantissa bit is worth 1, and its bits.
_TWO_TO_THE_23 = tl.constexpr(8388608.0)
_TWO_TO_THE_23_BITS = tl.constexpr(0x4B000000)


@triton.jit
def u8(address: tl.tensor) -> tl.tensor:
    """Load an unsigned byte, as int32."""
    return tl.load(address).to(tl.int32)


@triton.jit
def u16(address: tl.tensor) -> tl.tensor:
    """Load an unsigned 16-bit integer, as int32."""
    return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def f16(address: tl.tensor) -> tl.tensor:
    """Load a float16, as float32."""
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def word(address: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Load four bytes as an int32, with the widest loads that ALIGN allows. Shifting it right repeats its top bit."""
    if ALIGN == 4:
        result = tl.load(address.to(tl.pointer_type(tl.int32)))
    elif ALIGN == 2:
        result = u16(address) | (u16(address + 2) << 16)
    else:
        result = u8(address) | (u8(address + 1) << 8) | (u8(address + 2) << 16) | (u8(address + 3) << 24)
    return result


@triton.jit
def words(address: tl.tensor, lane: tl.tensor, ALIGN: tl.constexpr, step: tl.tensor = 4) -> tl.tensor:
    """The word at `address` for lanes 0 to 3, and the one `step` bytes on for lanes 4 to 7."""
    result = word(address, ALIGN)
    if lane.shape[1] == 8:
        result = tl.where(lane < 4, result, word(address + step, ALIGN))
    return result


@triton.jit
def field(array: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Entry `index` of an array of BITS-bit numbers, which fill each byte from its lowest bits up."""
    PER_BYTE: tl.constexpr = 8 // BITS
    byte = u8(array + index // PER_BYTE)
    return (byte >> ((index % PER_BYTE) * BITS)) & ((1 << BITS) - 1)


@triton.jit
def planar(
    array: tl.tensor, at: tl.tensor, lane: tl.tensor, BITS: tl.constexpr, PLANE: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """Codes of BITS bits that are stored in planes, as words with a byte for each lane.

    PLANE bytes hold PLANE codes in their lowest bits, the next PLANE codes in the bits above, and so on. When those
    bytes are full, the next PLANE bytes begin.
    """
    PER_BYTE: tl.constexpr = 8 // BITS
    offset = (at // (PLANE * PER_BYTE)) * PLANE + at % PLANE
    packed = words(array + offset, lane, ALIGN)
    shift = ((at // PLANE) % PER_BYTE) * BITS
    return (packed >> shift) & (_EACH_BYTE * ((1 << BITS) - 1))


@triton.jit
def own_byte(codes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Each lane's byte of its word."""
    return (codes >> ((lane % 4) * 8)) & 0xFF


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """A word of four bytes, picked from the eight of `low` and `high` by the selector's four nibbles, each 0 to 7.

    On NVIDIA's GPUs this is one instruction, `prmt`, which the compiler seldom finds by itself.
    """
    if not INTERPRETED and tl.target_info.is_cuda():
        ASM: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [low, high, selector], tl.int32, is_pure=True, pack=1)
    else:
        both = (tl.cast(high, tl.int64) << 32) | (tl.cast(low, tl.int64) & 0xFFFFFFFF)
        result = 0
        for i in tl.static_range(4):
            start = ((selector >> (4 * i)) & 7) * 8
            result |= ((both >> start).to(tl.int32) & 0xFF) << (8 * i)
    return result


@triton.jit
def centre_bytes(codes: tl.tensor, lane: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Each lane's byte of its word, minus ZERO, in float32."""
    # Written into the mantissa of 2^23, so that one addition both converts and subtracts.
    if not INTERPRETED and tl.target_info.is_cuda():
        bits = pick_bytes(_TWO_TO_THE_23_BITS, codes, 0x3214 + lane % 4)
    else:
        bits = own_byte(codes, lane) | _TWO_TO_THE_23_BITS
    biased = bits.to(tl.float32, bitcast=True)
    return biased - (_TWO_TO_THE_23 + ZERO)


@triton.jit
def f16_from_bits(bits: tl.tensor) -> tl.tensor:
    """The float16 that has these bits, as float32."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
