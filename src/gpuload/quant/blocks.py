"""GGUF blocks to floats in plain torch: the twin of `gpuload_kernels.dequantize`.

A decoder takes n blocks, as uint8 [n, block_bytes], and returns their `Fields`. It names a block's fields as ggml does,
and as the Triton decoders list them. Codes are unpacked to a byte each, and handled as int64 words of eight.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuload.formats import Format
from gpuload.runtime.native import CAN_RUN_ALONE, run_alone

# Values decoded at a time: enough to repay some forty calls of torch, and on a CPU few enough to stay in cache.
CPU_CHUNK = 1 << 20
DEVICE_CHUNK = 1 << 23
_MOST_THREADS = 8  # they share the GIL between operations

_EACH_BYTE = 0x0101010101010101  # multiplying a byte by this repeats it in every byte of a word
_BIT_K_OF_BYTE_K = 0x8040201008040201 - (1 << 64)  # as int64
_EVERY_BYTE = np.arange(256, dtype=np.uint8)


class Fields(NamedTuple):
    """A value is `code * scale + offset`, with the scale and offset of its group."""

    codes: Tensor  # integers, [n, block]
    scales: Tensor  # float32, [n, groups]
    offsets: Tensor | None = None  # float32, [n, groups]


def decode_blocks(format: Format, blocks: Tensor, out: Tensor) -> None:
    """Decode flat uint8 `blocks` into contiguous `out`, as `gguf.quants` does, rounding once."""
    blocks = blocks.view(-1, format.block_bytes)
    out = out.view(len(blocks), format.block)
    if not len(blocks):
        return
    threads = min(torch.get_num_threads(), out.numel() // CPU_CHUNK, _MOST_THREADS)
    if not out.is_cpu or threads < 2 or not CAN_RUN_ALONE:
        _decode_in_chunks(format, blocks, out)
        return

    def decode_share(some_blocks: Tensor, some_out: Tensor) -> None:
        run_alone()
        with torch.inference_mode():  # which may write to any tensor, whatever mode made it
            _decode_in_chunks(format, some_blocks, some_out)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode_share, blocks.chunk(threads), out.chunk(threads)))


def _decode_in_chunks(format: Format, blocks: Tensor, out: Tensor) -> None:
    """`blocks` is [n, block_bytes], and `out` is [n, block]."""
    chunk_values = CPU_CHUNK if out.is_cpu else DEVICE_CHUNK
    chunk_blocks = chunk_values // format.block
    # float32 leaves this untouched. Freeing it still teaches malloc to keep the smaller temporaries' pages.
    scratch = torch.empty_like(out[:chunk_blocks], dtype=torch.float32)
    for some_blocks, some_out in zip(blocks.split(chunk_blocks), out.split(chunk_blocks), strict=True):
        if format.name not in DECODERS:
            some_out.copy_(_decode_by_gguf(format, some_blocks))
        elif out.dtype == torch.float32:
            _decode_fields(format, some_blocks, some_out)
        else:
            some_out.copy_(_decode_fields(format, some_blocks, scratch[: len(some_out)]))


def _decode_fields(format: Format, blocks: Tensor, values: Tensor) -> Tensor:
    """Fill float32 `values` from the blocks, and return it."""
    if blocks.data_ptr() % 2 or blocks.storage_offset() % 2:
        blocks = blocks.clone()  # decoders view pairs of bytes as 16-bit numbers
    fields = DECODERS[format.name](blocks)
    values.copy_(fields.codes)
    groups = values.view(*fields.scales.shape, -1)
    groups *= fields.scales.unsqueeze(2)
    if fields.offsets is not None:
        groups += fields.offsets.unsqueeze(2)
    return values


def _decode_by_gguf(format: Format, blocks: Tensor) -> Tensor:
    """The blocks' float32 values, on the host."""
    one_row = blocks.cpu().numpy().reshape(1, -1)  # gguf.quants loops over rows in Python
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(one_row, gguf.GGMLQuantizationType[format.name])
    return torch.from_numpy(values).view(-1, format.block)


def _half(blocks: Tensor, offset: int) -> Tensor:
    """The float16 at that offset of each block, as float32 [n, 1]."""
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _copy_field(field: Tensor) -> Tensor:
    """A copy of a field of every block, contiguous and aligned for any view."""
    if not field.is_cpu:
        return field.clone(memory_format=torch.contiguous_format)
    # Torch copies short rows slowly. To NumPy each can be a single element, which is several times faster.
    rows = field.numpy().view(f"V{field.shape[1]}")
    return torch.from_numpy(rows.copy().view(np.uint8))


def _unpack_planes(field: Tensor, bits: int, plane: int) -> Tensor:
    """Unpack codes that are stored in planes, to words.

    `plane` bytes hold `plane` codes in their lowest bits, the next `plane` codes in the bits above, and so on.
    """
    words = _copy_field(field).view(-1).view(torch.int64).view(-1, plane // 8)
    planes = [words]
    for shift in range(bits, 8, bits):
        planes.append(words >> shift)
    if plane % 16 == 0:  # short rows stack faster as elements of 16 bytes
        planes = [rows.view(torch.complex128) for rows in planes]
    codes = torch.stack(planes, dim=1).view(len(field), -1).view(torch.int64)
    codes &= _EACH_BYTE * ((1 << bits) - 1)
    return codes


def _unpack_bits(field: Tensor) -> Tensor:
    """Unpack single bits that are stored in order, to words."""
    words = _copy_field(field).long()
    words *= _EACH_BYTE
    words &= _BIT_K_OF_BYTE_K
    words += _EACH_BYTE * 0x7F  # a byte that is not zero carries into its top bit
    words >>= 7
    words &= _EACH_BYTE
    return words


def _centre(words: Tensor, zero: int) -> Tensor:
    """The bytes of `words` as int8 codes, minus `zero`. This changes `words`."""
    codes = words.view(torch.int8)
    if zero:
        codes -= zero
    return codes


def _look_up(table: NDArray[Any], indices: Tensor) -> Tensor:
    """`table[indices]`, by the fastest of torch's ways."""
    entries = torch.from_numpy(table).to(indices.device)
    return entries.index_select(0, indices.int().reshape(-1)).view(indices.shape)


def _levels(words: Tensor, kvalues: tuple[int, ...]) -> Tensor:
    """The int8 entries of a codebook of 16 for the bytes of `words`. Each lookup serves two."""
    return _look_up(_pairs_of(kvalues), words.view(torch.int16)).view(torch.int8)


@functools.cache
def _pairs_of(kvalues: tuple[int, ...]) -> NDArray[np.int16]:
    every_pair = np.arange(0x0F0F + 1, dtype=np.int16).view(np.uint8)
    entries: NDArray[np.int8] = np.array(kvalues, np.int8)[every_pair & 0xF]
    return entries.view(np.int16)


def _scales_and_offsets(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and offsets of Q4_K or Q5_K, each [n, 8], as in ggml's get_scale_min_k4."""
    # [4 words, n], because operations along short rows are slow. Each word serves four groups at once.
    header = _copy_field(blocks[:, :16]).view(torch.int32).T.clone(memory_format=torch.contiguous_format)
    d_and_dmin = header[0].view(torch.float16).view(-1, 2).float().T  # [2, n]
    scale_and_min_bytes = header[1:3]  # [2, n]
    nibbles = header[3]

    first_four = scale_and_min_bytes & 0x3F3F3F3F
    last_four = torch.stack([nibbles, nibbles >> 4])
    last_four &= 0x0F0F0F0F
    last_four |= (scale_and_min_bytes >> 2) & 0x30303030  # each byte's top two bits, moved to just above a nibble
    all_eight = torch.stack([first_four, last_four], dim=2).view(torch.uint8).float()  # [2, n, 8]
    all_eight *= d_and_dmin.unsqueeze(2)
    scales, mins = all_eight
    return scales, mins.neg_()


def _q1_0(blocks: Tensor) -> Fields:
    qs = _unpack_bits(blocks[:, 2:])
    return Fields(_centre(qs.mul_(2), zero=1), scales=_half(blocks, 0))


def _q2_0(blocks: Tensor) -> Fields:
    # Spread each byte over four: first its nibbles, and then their halves.
    qs = _copy_field(blocks[:, 2:]).int()
    qs = (qs | (qs << 12)) & 0x000F000F
    qs = (qs | (qs << 6)) & 0x03030303
    return Fields(_centre(qs, zero=1), scales=_half(blocks, 0))


def _q4_0(blocks: Tensor) -> Fields:
    qs = _unpack_planes(blocks[:, 2:], bits=4, plane=16)
    return Fields(_centre(qs, zero=8), scales=_half(blocks, 0))


def _q4_1(blocks: Tensor) -> Fields:
    qs = _unpack_planes(blocks[:, 4:], bits=4, plane=16)
    return Fields(_centre(qs, zero=0), scales=_half(blocks, 0), offsets=_half(blocks, 2))


def _q5_0(blocks: Tensor) -> Fields:
    qh = _unpack_bits(blocks[:, 2:6])
    qs = _unpack_planes(blocks[:, 6:], bits=4, plane=16)
    codes = qs.add_(qh, alpha=1 << 4)
    return Fields(_centre(codes, zero=16), scales=_half(blocks, 0))


def _q5_1(blocks: Tensor) -> Fields:
    qh = _unpack_bits(blocks[:, 4:8])
    qs = _unpack_planes(blocks[:, 8:], bits=4, plane=16)
    codes = qs.add_(qh, alpha=1 << 4)
    return Fields(_centre(codes, zero=0), scales=_half(blocks, 0), offsets=_half(blocks, 2))


def _q8_0(blocks: Tensor) -> Fields:
    return Fields(blocks[:, 2:].view(torch.int8), scales=_half(blocks, 0))


def _q2_k(blocks: Tensor) -> Fields:
    scales_and_mins = blocks[:, :16]
    qs = _unpack_planes(blocks[:, 16:80], bits=2, plane=32)
    d = _half(blocks, 80)
    dmin = _half(blocks, 82)
    return Fields(_centre(qs, zero=0), scales=d * (scales_and_mins & 0xF), offsets=-dmin * (scales_and_mins >> 4))


def _q3_k(blocks: Tensor) -> Fields:
    hmask = _unpack_planes(blocks[:, :32], bits=1, plane=32)
    qs = _unpack_planes(blocks[:, 32:96], bits=2, plane=32)
    codes = qs.add_(hmask, alpha=1 << 2)

    scales_low = _unpack_planes(blocks[:, 96:104], bits=4, plane=8)
    high_planes = [(blocks[:, 104:108] >> shift) & 3 for shift in (0, 2, 4, 6)]  # too short for `_unpack_planes`
    scales_high = torch.cat(high_planes, dim=1).view(torch.int64)
    scales = _centre(scales_low | (scales_high << 4), zero=32)
    d = _half(blocks, 108)
    return Fields(_centre(codes, zero=4), scales=d * scales)


def _q4_k(blocks: Tensor) -> Fields:
    scales, offsets = _scales_and_offsets(blocks)
    qs = _unpack_planes(blocks[:, 16:], bits=4, plane=32)
    return Fields(_centre(qs, zero=0), scales, offsets)


def _q5_k(blocks: Tensor) -> Fields:
    scales, offsets = _scales_and_offsets(blocks)
    qh = _unpack_planes(blocks[:, 16:48], bits=1, plane=32)
    qs = _unpack_planes(blocks[:, 48:], bits=4, plane=32)
    codes = qs.add_(qh, alpha=1 << 4)
    return Fields(_centre(codes, zero=0), scales, offsets)


def _q6_k(blocks: Tensor) -> Fields:
    ql = _unpack_planes(blocks[:, :128], bits=4, plane=64)
    qh = _unpack_planes(blocks[:, 128:192], bits=2, plane=32)
    codes = ql.add_(qh, alpha=1 << 4)
    scales = blocks[:, 192:208].view(torch.int8)
    d = _half(blocks, 208)
    return Fields(_centre(codes, zero=32), scales=d * scales)


def _iq4_nl(blocks: Tensor) -> Fields:
    qs = _unpack_planes(blocks[:, 2:], bits=4, plane=16)
    return Fields(_levels(qs, gguf.quants.IQ4_NL.kvalues), scales=_half(blocks, 0))


def _iq4_xs(blocks: Tensor) -> Fields:
    # [8 groups, n], because operations along short rows are slow.
    d_and_scales_h, scales_l = _copy_field(blocks[:, :8]).view(torch.int32).T.contiguous()
    group = torch.arange(8, dtype=torch.int32, device=blocks.device).unsqueeze(1)
    low = (scales_l >> (4 * group)) & 0xF
    high = (d_and_scales_h >> (16 + 2 * group)) & 3
    scales = ((low | (high << 4)) - 32).T.contiguous()
    qs = _unpack_planes(blocks[:, 8:], bits=4, plane=16)
    return Fields(_levels(qs, gguf.quants.IQ4_NL.kvalues), scales=_half(blocks, 0) * scales)


def _mxfp4(blocks: Tensor) -> Fields:
    """The codebook is E2M1 doubled, so the scale is halved."""
    scales = _look_up(gguf.quants.MXFP4.e8m0_to_fp32_half(_EVERY_BYTE), blocks[:, :1])
    qs = _unpack_planes(blocks[:, 1:], bits=4, plane=16)
    return Fields(_levels(qs, gguf.quants.MXFP4.kvalues), scales)


def _nvfp4(blocks: Tensor) -> Fields:
    scales = _look_up(gguf.quants.NVFP4.ue4m3_to_fp32(_EVERY_BYTE), blocks[:, :4])
    qs = _unpack_planes(blocks[:, 4:], bits=4, plane=8)
    return Fields(_levels(qs, gguf.quants.NVFP4.kvalues), scales)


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
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
