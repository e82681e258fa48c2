"""GGUF blocks to floats in plain torch: the twin of `gpuload_kernels.dequantize`, which documents the layouts.

A decoder takes blocks [n, block_bytes] and returns integer codes [n, block], float32 scales [n, groups], and float32
offsets like the scales or None. A value is code * scale + offset.
"""

from __future__ import annotations

from collections.abc import Callable

import gguf
import numpy as np
import torch
from torch import Tensor

from ..formats import Format

Fields = tuple[Tensor, Tensor, Tensor | None]

# Values decoded at a time. On a CPU the temporaries should stay in cache; elsewhere, launches should be few.
CPU_CHUNK, DEVICE_CHUNK = 1 << 19, 1 << 23
_EACH_BYTE = 0x0101010101010101


def decode_blocks(format: Format, blocks: Tensor, out: Tensor) -> None:
    """Decode flat uint8 `blocks` into contiguous `out`, as `gguf.quants` does, rounding once. Checks nothing."""
    blocks, out = blocks.view(-1, format.block_bytes), out.view(-1, format.block)
    step = (CPU_CHUNK if out.is_cpu else DEVICE_CHUNK) // format.block
    decoder = DECODERS.get(format)
    # float32 output is its own scratch space.
    scratch = out.new_empty(out[:step].shape, dtype=torch.float32) if out.dtype != torch.float32 else None
    for start in range(0, len(blocks), step):
        source, target = blocks[start : start + step], out[start : start + step]
        if decoder is None:
            target.copy_(_reference(format, source))
            continue
        if source.data_ptr() % 2 or source.storage_offset() % 2:
            source = source.clone()
        codes, scales, offsets = decoder(source)
        values = (target if scratch is None else scratch[: len(target)]).copy_(codes)
        groups = values.view(*scales.shape, -1).mul_(scales.unsqueeze(2))
        if offsets is not None:
            groups.add_(offsets.unsqueeze(2))
        if scratch is not None:
            target.copy_(values)


def _reference(format: Format, blocks: Tensor) -> Tensor:
    # As one row, because gguf.quants loops over rows in Python.
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks.cpu().numpy().reshape(1, -1), gguf.GGMLQuantizationType[format])
    return torch.from_numpy(values).view(-1, format.block)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _planes(packed: Tensor, bits: int, size: int) -> Tensor:
    """Unpack codes stored in planes of `size` to a byte each, and return those as int64 words of eight."""
    words = packed.view(torch.int16).clone(memory_format=torch.contiguous_format).view(-1).view(torch.int64)
    planes = torch.stack([(words >> shift).view(-1, size // 8) for shift in range(0, 8, bits)], dim=1)
    return planes.bitwise_and_(_EACH_BYTE * ((1 << bits) - 1)).view(len(packed), -1)


def _fifth_bits(packed: Tensor) -> Tensor:
    """Move one bit for each value, in order, to bit 4 of that value's byte."""
    bits = packed.long()
    # The product puts a copy of bit k at bit 8k. With an eighth bit, copies would collide.
    return ((bits & 127).mul_(0x0002040810204081).bitwise_and_(_EACH_BYTE) | (bits & 128) << 49) << 4


def _codes(words: Tensor, zero: int = 0) -> Tensor:
    return words.view(torch.int8).sub_(zero) if zero else words.view(torch.int8)


def _scales_and_offsets(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales, mins, nibbles = blocks[:, 4:16].clone(memory_format=torch.contiguous_format).view(torch.int32).unbind(1)
    low, top = 0x0F0F0F0F, 0x30303030
    scales = torch.stack([scales & (low | top), nibbles & low | scales >> 2 & top], dim=1).view(torch.uint8)
    mins = torch.stack([mins & (low | top), nibbles >> 4 & low | mins >> 2 & top], dim=1).view(torch.uint8)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * mins


def _q4_0(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 2:], 4, 16), 8), _half(blocks, 0), None


def _q4_1(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 4:], 4, 16)), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 6:], 4, 16) | _fifth_bits(blocks[:, 2:6]), 16), _half(blocks, 0), None


def _q5_1(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 8:], 4, 16) | _fifth_bits(blocks[:, 4:8])), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: Tensor) -> Fields:
    return blocks[:, 2:].view(torch.int8), _half(blocks, 0), None


def _q2_k(blocks: Tensor) -> Fields:
    both = blocks[:, :16]
    return _codes(_planes(blocks[:, 16:80], 2, 32)), _half(blocks, 80) * (both & 15), -_half(blocks, 82) * (both >> 4)


def _q3_k(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    top = torch.cat([blocks[:, 104:108] >> shift & 3 for shift in range(0, 8, 2)], dim=1)
    scales = _codes(_planes(blocks[:, 96:104], 4, 8) | top.view(torch.int64) << 4, 32)
    return _codes(codes, 4), _half(blocks, 108) * scales, None


def _q4_k(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 16:], 4, 32)), *_scales_and_offsets(blocks)


def _q5_k(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4), *_scales_and_offsets(blocks)


def _q6_k(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return _codes(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


# The other types go through gguf.quants, on the host.
DECODERS: dict[str, Callable[[Tensor], Fields]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
