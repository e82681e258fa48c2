"""Reading a block a word at a time.

A tile is [rows, lanes], and one thread holds a whole row. So `lane` is a constant in each register, the selects and
shifts on it fold away, and arithmetic on a word is done once for the four lanes that share it.

ALIGN is what the address is a multiple of: 4 at most, and no more than the size of the block allows.
"""

import triton
import triton.language as tl


@triton.jit
def u8(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@triton.jit
def u16(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def f16(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def word(address: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    if ALIGN == 4:
        result = tl.load(address.to(tl.pointer_type(tl.int32)))
    elif ALIGN == 2:
        result = u16(address) | u16(address + 2) << 16
    else:
        result = u8(address) | u8(address + 1) << 8 | u8(address + 2) << 16 | u8(address + 3) << 24
    return result


@triton.jit
def words(address: tl.tensor, lane: tl.tensor, ALIGN: tl.constexpr, step: tl.tensor = 4) -> tl.tensor:
    """For each lane, the word that holds the byte at `address + lane`. The second word is `step` bytes on."""
    result = word(address, ALIGN)
    if lane.shape[1] == 8:
        result = tl.where(lane < 4, result, word(address + step, ALIGN))
    return result


@triton.jit
def own_byte(codes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return codes >> lane % 4 * 8 & 255


@triton.jit
def centred(codes: tl.tensor, lane: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Each lane's byte of `codes`, less ZERO, in float32."""
    # Written into the mantissa of 2^23, so that one addition both converts and subtracts.
    return (own_byte(codes, lane) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
