"""The torch twin of `gpuload_kernels.scaled`: W[n, k] = (code - zero) * scale, in float32, rounded once."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from gpuload.formats import Scheme

# Values decoded at once: few enough for a CPU's cache, or enough to repay a GPU's launches.
_CPU_CHUNK, _DEVICE_CHUNK = 2**19, 2**21
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def decode_scaled(
    scheme: Scheme,
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    global_scale: Tensor | None = None,
    column_scales: Tensor | None = None,
    **tables: Tensor,
) -> None:
    """Decode into `out`, [B, N, K].

    Every part is contiguous and three-dimensional, with leading B, in its stored dtype and orientation. The caller
    has checked their shapes, and that `groups` is in range.
    """
    if not out.numel():
        return
    if scheme.code == "table":
        return _decode_flat(scheme, out, codes, scales, **tables)
    if scheme.packing != "rows":  # from here on, every part has the outputs on axis 1
        codes, scales, zeros = codes.mT, scales.mT, None if zeros is None else zeros.mT
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    block_n, block_k = scheme.block
    middle = 2 ** (scheme.bits - 1) if scheme.code == "uint" else 0
    boxes = list(_boxes(out, 0 if groups is None else scales.shape[2]))
    # Reused, because on a CPU the page faults of fresh memory cost more than the arithmetic.
    scratch = out.new_empty((2, out[boxes[0]].numel()), dtype=torch.float32)
    for b, n, k in boxes:
        box = out[b, n, k]
        values, spare = (buffer[: box.numel()].view(box.shape) for buffer in scratch)
        _decode_codes(scheme, codes[b], n, k, values, spare.view(torch.int32))

        rows, row_of = _blocks(n, block_n, out.device)
        columns, column_of = _blocks(k, block_k, out.device)
        if groups is not None:
            columns, column_of = slice(None), groups[b.start, 0, k]
        scale = scales[b, rows, columns].float()
        if global_scale is not None:
            scale = scale / global_scale[b] if scheme.global_divides else scale * global_scale[b]
        steps = [(Tensor.mul_, scale)]
        if zeros is not None:
            steps.insert(0, (Tensor.sub_, _signed_zeros(scheme, zeros[b, :, columns], rows) + middle))
        elif middle:
            values -= middle
        # Where blocks are whole, broadcasting does the work of a gather, and faster.
        whole = groups is None and (scale.shape[2] == 1 or k.start % block_k == k.stop % block_k == 0)
        for apply, cells in steps:
            cells = cells.index_select(1, row_of).flatten(0, 1)
            if whole:
                apply(values.view(*cells.shape, -1), cells[..., None])
            else:
                apply(values.flatten(0, 1), torch.index_select(cells, 1, column_of, out=spare.flatten(0, 1)))
        if column_scales is not None:
            factors = column_scales[b, :, k].float()
            values = values.div_(factors) if scheme.columns_divide else values.mul_(factors)
        box.copy_(values)


def _decode_flat(
    scheme: Scheme,
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    codebook: Tensor,
    scale_codebook: Tensor | None = None,
    scale_scales: Tensor | None = None,
    scale_offset: Tensor | None = None,
) -> None:
    """Table codes, whose blocks run on from one row into the next."""
    _, N, K = out.shape
    _, block = scheme.block
    whole_blocks = block // math.gcd(block, K)  # so many rows end where a block does
    chunk = _CPU_CHUNK if out.is_cpu else _DEVICE_CHUNK
    height = min(N, whole_blocks * max(1, chunk // (whole_blocks * K)))
    scratch = out.new_empty((-(-height * K // block), block), dtype=torch.float32)
    for b, first_row in product(range(len(out)), range(0, N, height)):
        box = out[b, first_row : first_row + height]
        blocks = slice(first_row * K // block, -(-(first_row + len(box)) * K // block))
        scale = scales[b, 0, blocks]
        if scale_codebook is not None and scale_scales is not None and scale_offset is not None:
            outer_blocks, outer_of = _blocks(blocks, scheme.nested_block, out.device)
            scale = scale_codebook[b, 0][scale.int()] * scale_scales[b, 0, outer_blocks][outer_of] + scale_offset[b, 0]

        # One lookup gives both values of a byte, as the halves of an int64.
        pairs = torch.cartesian_prod(codebook[b, 0], codebook[b, 0]).view(torch.int64).view(-1)
        values = scratch.view(-1)[: box.numel()]
        stored = codes[b, first_row : first_row + height].view(-1)
        torch.index_select(pairs, 0, stored.int(), out=values.view(torch.int64))
        scratch[: len(scale)].mul_(scale[:, None])
        box.copy_(values.view(box.shape))


def _boxes(out: Tensor, indexed_groups: int) -> Iterator[tuple[slice, ...]]:
    """Cuts fall on multiples of 32, where fields of any width start a word. The first box is the largest.

    With a group index, a box needs all the groups of its rows, and holds one matrix since each has its own index.
    """
    _, N, K = out.shape
    chunk = _CPU_CHUNK if out.is_cpu else _DEVICE_CHUNK
    width = min(K, chunk // 32)
    height = min(N, 32 * max(1, chunk // 32 // max(width, indexed_groups, 32)))
    depth = 1 if indexed_groups else chunk // (max(height, 32) * max(width, 32))
    axes = zip(out.shape, (depth, height, width), strict=True)
    return product(*([slice(i, min(i + step, size)) for i in range(0, size, step)] for size, step in axes))


def _blocks(span: slice, block: int, device: torch.device) -> tuple[slice, Tensor]:
    """The blocks that a span touches, and which of those holds each of its positions."""
    block = block or span.stop
    first = span.start // block
    return slice(first, -(-span.stop // block)), torch.arange(span.start, span.stop, device=device) // block - first


def _decode_codes(scheme: Scheme, codes: Tensor, n: slice, k: slice, values: Tensor, spare: Tensor) -> None:
    if scheme.code == "int4":
        pairs = codes[:, n.start // 2 : n.stop // 2, k].view(torch.int8)
        values[:, 0::2] = (pairs << 4) >> 4
        values[:, 1::2] = pairs >> 4
        return
    if scheme.packing == "awq":
        fields = _awq_fields(codes[:, :, k], n, spare)
    else:
        fields = _fields(codes[:, n], k, scheme.bits) if scheme.code in ("uint", "e2m1") else codes[:, n, k]
    if scheme.code in _FLOAT8:  # a table is faster than torch's own cast
        table = torch.arange(256, dtype=torch.uint8, device=codes.device).view(_FLOAT8[scheme.code]).float()
    elif scheme.code == "e2m1":
        table = values.new_tensor(_E2M1)
    else:
        values.copy_(fields)
        return
    torch.index_select(table, 0, spare.copy_(fields.view(torch.uint8)).view(-1), out=values.view(-1))


def _signed_zeros(scheme: Scheme, zeros: Tensor, rows: slice) -> Tensor:
    if zeros.dtype == torch.int8:
        return zeros[:, rows].float()
    bits, mask = scheme.bits, 2**scheme.bits - 1
    if scheme.packing == "awq":
        fields = _awq_fields(zeros, rows, zeros.new_empty(len(zeros), rows.stop - rows.start, zeros.shape[2]))
    elif not scheme.zeros_minus_one:
        fields = _fields(zeros.mT, rows, bits).mT
    elif bits == 3:
        fields = (_fields(zeros.mT, rows, bits).mT + 1) & mask
    else:  # GPTQ v1 took 1 from every field by one subtraction on the whole word, so borrows cross fields
        fields = _fields(zeros.mT, rows, bits, add=0xFFFFFFFF // mask).mT
    return fields.float().sub_(2 ** (bits - 1))


def _awq_fields(words: Tensor, span: slice, out: Tensor) -> Tensor:
    """A span of the nibbles packed along axis 1. A last word may be part padding."""
    words = words[:, span.start // 8 : -(-span.stop // 8)].contiguous()
    for i, shift in enumerate(_AWQ_SHIFTS):
        torch.bitwise_right_shift(words[:, : out[:, i::8].shape[1]], shift, out=out[:, i::8])
    return out.bitwise_and_(15)


def _fields(words: Tensor, span: slice, bits: int, add: int = 0) -> Tensor:
    """A span of the bit fields packed along axis 2, as uint8. Each word gains `add` first."""
    start, word_bits = span.start // 32 * 32, 8 * words.itemsize
    words = words[:, :, start * bits // word_bits : -(-span.stop * bits // word_bits)]
    data = _bytes(words + add if add else words)
    if bits == 3:  # move each run of eight fields from three bytes into four nibble pairs
        runs = torch.nn.functional.pad(data, (0, -data.shape[2] % 3)).unflatten(2, (-1, 3))
        run = runs[..., 0].int() | runs[..., 1].int() << 8 | runs[..., 2].int() << 16
        run = (run & 0xFFF000) << 4 | run & 0xFFF
        run = (run & 0x0FC00FC0) << 2 | run & 0x003F003F
        data, bits = _bytes((run & 0x38383838) << 1 | run & 0x07070707), 4
    for width in (4, 2):
        if width >= bits:  # split every byte's value in two, one half to a byte
            wide = data.short()
            data = _bytes((wide << (8 - width)).bitwise_or_(wide).bitwise_and_((2**width - 1) * 0x0101))
    return data[:, :, span.start - start : span.stop - start]


def _bytes(words: Tensor) -> Tensor:
    # By way of one axis: `contiguous` leaves any stride on an axis of length 1, and `view` then refuses.
    return words.contiguous().as_strided((words.numel(),), (1,)).view(torch.uint8).view(*words.shape[:2], -1)
