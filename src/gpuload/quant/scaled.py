"""The torch twin of `gpuload_kernels.scaled`: W[n, k] = (code - zero) * scale, in float32, rounded once."""

from itertools import product

import torch
from torch import Tensor

from gpuload.formats import Scheme

_CHUNK = 2**19  # values decoded at once, so that temporaries stay in a CPU's cache
_WIDEST = 2**14  # leaves a chunk 32 rows; cuts fall on multiples of 32, where fields of any width start a word
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def decode_scaled(
    scheme: Scheme,
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> None:
    """Decode into `out`, [B, N, K].

    Every part is contiguous and three-dimensional, with leading B, in its stored dtype and orientation. The caller
    has checked their shapes, and that `groups` is in range.
    """
    if not out.numel():
        return
    if scheme.packing != "rows":  # from here on, every part has the outputs on axis 1
        codes, scales, zeros = codes.mT, scales.mT, None if zeros is None else zeros.mT
    _, N, K = out.shape
    width = min(K, _WIDEST)
    height = min(N, _CHUNK // max(width, 32, 0 if groups is None else scales.shape[2]) // 32 * 32 or 32)
    steps = (max(1, _CHUNK // (max(height, 32) * max(width, 32))), height, width)
    cuts = ([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in zip(out.shape, steps, strict=True))
    block_n, block_k = scheme.block
    for b, n, k in product(*cuts):
        rows, row_of = _blocks(n, block_n, out.device)
        columns, column_of = _blocks(k, block_k, out.device)
        if groups is not None:
            columns, column_of = slice(0, scales.shape[2]), groups[b, :, k].long()
        scale = _scales(scales[b, rows, columns])
        if global_scale is not None:
            scale = scale / global_scale[b] if scheme.global_divides else scale * global_scale[b]

        values = _codes(scheme, codes[b], n, k)
        # Where blocks are whole, broadcasting does the work of a gather many times faster.
        whole = groups is None and (scale.shape[2] == 1 or k.start % block_k == k.stop % block_k == 0)
        target, gathered = (
            (values.unflatten(2, (scale.shape[2], -1)), None) if whole else (values[..., None], column_of)
        )
        middle = 2 ** (scheme.bits - 1) if scheme.code == "uint" else 0
        if zeros is not None:
            target -= _spread(_zeros(scheme, zeros[b, :, columns], rows) + middle, row_of, gathered)
        elif middle:
            target -= middle
        target *= _spread(scale, row_of, gathered)
        out[b, n, k] = values


def _blocks(span: slice, block: int, device: torch.device) -> tuple[slice, Tensor]:
    """The blocks that a span touches, and which of those holds each of its positions."""
    block = block or span.stop
    first = span.start // block
    return slice(first, -(-span.stop // block)), torch.arange(span.start, span.stop, device=device) // block - first


def _spread(cells: Tensor, row_of: Tensor, column_of: Tensor | None) -> Tensor:
    cells = cells.index_select(1, row_of)
    if column_of is not None:
        cells = cells.gather(2, column_of.expand(len(cells), len(row_of), -1))
    return cells[..., None]


def _scales(stored: Tensor) -> Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def _codes(scheme: Scheme, codes: Tensor, n: slice, k: slice) -> Tensor:
    """A box of codes, as a new contiguous float32 tensor."""
    if scheme.packing == "awq":
        return _awq_fields(codes[:, :, k], n).float()
    if scheme.code == "e4m3":
        return _look_up(torch.arange(256, dtype=torch.uint8, device=codes.device).view(codes.dtype), codes[:, n, k])
    if scheme.code == "int8":
        return codes[:, n, k].float()
    fields = _fields(codes[:, n], k, scheme.bits)
    if scheme.code == "e2m1":
        return _look_up(torch.tensor(_E2M1, dtype=torch.float32, device=codes.device), fields)
    return fields.float()


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.float().index_select(0, codes.view(torch.uint8).int().flatten()).view(codes.shape)


def _zeros(scheme: Scheme, zeros: Tensor, rows: slice) -> Tensor:
    """Some rows of zero points, signed, in float32."""
    if zeros.dtype == torch.int8:
        return zeros[:, rows].float()
    bits, mask = scheme.bits, 2**scheme.bits - 1
    if scheme.packing == "awq":
        fields = _awq_fields(zeros, rows)
    elif not scheme.zeros_minus_one:
        fields = _fields(zeros.mT, rows, bits).mT
    elif bits == 3:
        fields = (_fields(zeros.mT, rows, bits).mT + 1) & mask
    else:  # GPTQ v1 took 1 from every field by one subtraction on the whole word, so borrows cross fields
        fields = _fields(zeros.mT, rows, bits, add=0xFFFFFFFF // mask).mT
    return fields.float().sub_(2 ** (bits - 1))


def _awq_fields(words: Tensor, span: slice) -> Tensor:
    """A span of the nibbles packed along axis 1; it starts a word."""
    shifts = torch.tensor(_AWQ_SHIFTS, dtype=torch.int32, device=words.device)
    nibbles = words[:, span.start // 8 : -(-span.stop // 8), None].contiguous() >> shifts[:, None]
    return nibbles.bitwise_and_(15).flatten(1, 2)[:, : span.stop - span.start]


def _fields(words: Tensor, span: slice, bits: int, add: int = 0) -> Tensor:
    """A span of the bit fields packed along axis 2, as uint8. Each word gains `add` first."""
    start, word_bits = span.start // 32 * 32, 8 * words.itemsize
    words = words[:, :, start * bits // word_bits : -(-span.stop * bits // word_bits)]
    data = _recast(words + add if add else words, torch.uint8)
    if bits == 3:
        bit = torch.arange(span.start - start, span.stop - start, device=words.device) * 3
        pairs = data.short() | data.roll(-1, 2).short() << 8
        return (pairs[:, :, bit // 8] >> (bit % 8).short() & 7).byte()
    for width in (4, 2):
        if width >= bits:  # split every byte's value in two, one half to a byte
            wide = data.short()
            data = _recast((wide << (8 - width)).bitwise_or_(wide).bitwise_and_((2**width - 1) * 0x0101), torch.uint8)
    return data[:, :, span.start - start : span.stop - start]


def _recast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `contiguous` would not do: it leaves any stride on an axis of length 1, and `view` then refuses.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor).view(dtype)
