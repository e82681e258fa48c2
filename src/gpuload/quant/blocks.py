"""GGUF blocks to floats in plain torch: the twin of `gpuload_kernels.dequantize`, which documents the layouts.

A decoder takes blocks [n, block_bytes] and returns integer codes [n, block], float32 scales [n, groups], and float32
offsets like the scales or None. A value is code * scale + offset.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import torch
from torch import Tensor

from gpuload.formats import Format
from gpuload.runtime.native import CAN_RUN_ALONE, run_alone

Fields = tuple[Tensor, Tensor, Tensor | None]

# Values decoded at a time. On a CPU the temporaries should stay in cache; elsewhere, launches should be few.
CPU_CHUNK, DEVICE_CHUNK = 1 << 19, 1 << 23
_MOST_THREADS = 8  # they share the GIL between operations
_EACH_BYTE = 0x0101010101010101


def decode_blocks(format: Format, blocks: Tensor, out: Tensor) -> None:
    """Decode flat uint8 `blocks` into contiguous `out`, as `gguf.quants` does, rounding once. Checks nothing."""
    blocks, out = blocks.view(-1, format.block_bytes), out.view(-1, format.block)
    threads = min(torch.get_num_threads(), out.numel() // CPU_CHUNK, _MOST_THREADS)
    if not out.is_cpu or threads < 2 or not CAN_RUN_ALONE:
        return _decode_chunks(format, blocks, out)

    def decode_share(source: Tensor, target: Tensor) -> None:
        run_alone()
        with torch.inference_mode():  # may write to any tensor
            _decode_chunks(format, source, target)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode_share, blocks.chunk(threads), out.chunk(threads)))


def _decode_chunks(format: Format, blocks: Tensor, out: Tensor) -> None:
    chunk = (CPU_CHUNK if out.is_cpu else DEVICE_CHUNK) // format.block
    scratch = out.new_empty(out[:chunk].shape, dtype=torch.float32)
    for start in range(0, len(blocks), chunk):
        source, target = blocks[start : start + chunk], out[start : start + chunk]
        if format.name not in DECODERS:
            target.copy_(_reference(format, source))
            continue
        if source.data_ptr() % 2 or source.storage_offset() % 2:
            source = source.clone()
        codes, scales, offsets = DECODERS[format.name](source)
        values = scratch[: len(target)].copy_(codes)
        groups = values.view(*scales.shape, -1).mul_(scales.unsqueeze(2))
        if offsets is not None:
            groups.add_(offsets.unsqueeze(2))
        target.copy_(values)


def _reference(format: Format, blocks: Tensor) -> Tensor:
    # As one row, because gguf.quants loops over rows in Python.
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks.cpu().numpy().reshape(1, -1), gguf.GGMLQuantizationType[format.name])
    return torch.from_numpy(values).view(-1, format.block)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _gathered(field: Tensor) -> Tensor:
    """A field of every block, contiguous and aligned for any view."""
    return field.view(torch.int16).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _planes(packed: Tensor, bits: int, size: int) -> Tensor:
    """Unpack codes stored in planes of `size` to a byte each, and return those as int64 words of eight."""
    words = _gathered(packed).view(-1).view(torch.int64)
    planes = [(words >> shift if shift else words).view(-1, size // 8) for shift in range(0, 8, bits)]
    if size == 16:
        planes = [plane.view(torch.complex128) for plane in planes]  # rows of one element stack three times faster
    codes = torch.stack(planes, dim=1).view(len(packed), -1).view(torch.int64)
    return codes.bitwise_and_(_EACH_BYTE * ((1 << bits) - 1))


def _bits(packed: Tensor) -> Tensor:
    """Unpack single bits, stored in order, as `_planes` does."""
    # Copy a byte to all eight, keep bit k in byte k, and carry that to the top of its byte.
    words = _gathered(packed).long().mul_(_EACH_BYTE).bitwise_and_(0x8040201008040201 - (1 << 64))
    return words.add_(_EACH_BYTE * 0x7F).bitwise_right_shift_(7).bitwise_and_(_EACH_BYTE)


def _codes(words: Tensor, zero: int = 0) -> Tensor:
    return words.view(torch.int8).sub_(zero) if zero else words.view(torch.int8)


def _scales_and_offsets(blocks: Tensor) -> tuple[Tensor, Tensor]:
    # A row for each word of the header, because operations along short rows are slow.
    words = _gathered(blocks[:, :16]).view(torch.int32).T.clone(memory_format=torch.contiguous_format)
    halves, sixes, nibbles = words[0], words[1:3], words[3]
    last_four = torch.stack([nibbles, nibbles >> 4]).bitwise_and_(0x0F0F0F0F).bitwise_or_(sixes >> 2 & 0x30303030)
    both = torch.stack([sixes & 0x3F3F3F3F, last_four], dim=2).view(torch.uint8).float()
    scales, mins = both.mul_(halves.view(torch.float16).view(-1, 2).float().T.unsqueeze(2))
    return scales, mins.neg_()


def _q1_0(blocks: Tensor) -> Fields:
    return _codes(_bits(blocks[:, 2:]).mul_(2), 1), _half(blocks, 0), None


def _q2_0(blocks: Tensor) -> Fields:
    # Spread each byte over four: first its nibbles, and then their halves.
    words = _gathered(blocks[:, 2:]).int()
    words = (words | (words << 12)) & 0x000F000F
    words = (words | (words << 6)) & 0x03030303
    return _codes(words, 1), _half(blocks, 0), None


def _q4_0(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 2:], 4, 16), 8), _half(blocks, 0), None


def _q4_1(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 4:], 4, 16)), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, 6:], 4, 16).add_(_bits(blocks[:, 2:6]), alpha=16)
    return _codes(codes, 16), _half(blocks, 0), None


def _q5_1(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, 8:], 4, 16).add_(_bits(blocks[:, 4:8]), alpha=16)
    return _codes(codes), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: Tensor) -> Fields:
    return blocks[:, 2:].view(torch.int8), _half(blocks, 0), None


def _q2_k(blocks: Tensor) -> Fields:
    both = blocks[:, :16]
    return _codes(_planes(blocks[:, 16:80], 2, 32)), _half(blocks, 80) * (both & 15), -_half(blocks, 82) * (both >> 4)


def _q3_k(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, 32:96], 2, 32).add_(_planes(blocks[:, :32], 1, 32), alpha=4)
    top = torch.cat([blocks[:, 104:108] >> shift & 3 for shift in range(0, 8, 2)], dim=1)
    scales = _codes(_planes(blocks[:, 96:104], 4, 8) | top.view(torch.int64) << 4, 32)
    return _codes(codes, 4), _half(blocks, 108) * scales, None


def _q4_k(blocks: Tensor) -> Fields:
    return _codes(_planes(blocks[:, 16:], 4, 32)), *_scales_and_offsets(blocks)


def _q5_k(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, 48:], 4, 32).add_(_planes(blocks[:, 16:48], 1, 32), alpha=16)
    return _codes(codes), *_scales_and_offsets(blocks)


def _q6_k(blocks: Tensor) -> Fields:
    codes = _planes(blocks[:, :128], 4, 64).add_(_planes(blocks[:, 128:192], 2, 32), alpha=16)
    return _codes(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


# The other types go through gguf.quants, on the host.
DECODERS: dict[str, Callable[[Tensor], Fields]] = {
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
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
