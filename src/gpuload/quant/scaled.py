"""The torch twin of `gpuload_kernels.scaled`: W[n, k] = (code - zero) * scale, in float32, rounded once.

The output is decoded one region at a time, so that the float32 values in between take little memory.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.formats import Scheme

# The values in a region: few enough for a CPU's cache, or enough to repay a GPU's launches.
CPU_CHUNK = 2**19
DEVICE_CHUNK = 2**21
_WORD_RUN = 32  # after so many fields of any width, the next one starts a word
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight rows lies in it
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class _OutputRegion(NamedTuple):
    """An index into the output [B, N, K], which picks the values that are decoded together."""

    matrices: slice
    rows: slice
    columns: slice


class _BlockRange(NamedTuple):
    """The blocks under some rows or columns. In blocks of 4, columns 6 to 9 touch 1:3, and are in [0, 0, 1, 1]."""

    touched: slice
    of_each: Tensor  # for each row or column, its block, counted from the first of those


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
    """Decode into `out`, [B, N, K]. The other arguments are the parts by role, and `tables` those of table codes.

    Every part is contiguous and three-dimensional, with leading B, in its stored dtype and orientation. The caller
    has checked their shapes, and that `groups` is in range.
    """
    if not out.numel():
        return
    if scheme.code == "table":
        _decode_flat(scheme, out, codes, scales, **tables)
        return

    # From here on, every part has the rows on dimension 1, and the columns on dimension 2.
    if scheme.packing != "rows":
        codes = codes.mT
        scales = scales.mT
        zeros = None if zeros is None else zeros.mT
    elif scheme.pairs_rows:
        codes = codes.view(len(out), -1, out.shape[2])
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    block_rows, block_columns = scheme.block

    regions = _cut_regions(out, indexed_groups=0 if groups is None else scales.shape[2])
    # Reused, because on a CPU the page faults of fresh memory cost more than the arithmetic.
    scratch = out.new_empty((2, out[regions[0]].numel()), dtype=torch.float32)
    for region in regions:
        target = out[region]
        values, work = (buffer[: target.numel()].view(target.shape) for buffer in scratch)
        _decode_codes(scheme, codes[region.matrices], region, values, work.view(torch.int32))

        rows = _blocks_under(region.rows, block_rows, out.device)
        if groups is None:
            columns = _blocks_under(region.columns, block_columns, out.device)
        else:
            columns = _BlockRange(touched=slice(None), of_each=groups[region.matrices.start, 0, region.columns])
        scale = scales[region.matrices, rows.touched, columns.touched].float()
        if global_scale is not None:
            factor = global_scale[region.matrices]
            scale = scale / factor if scheme.global_divides else scale * factor

        # Where the blocks are equally wide, broadcasting does the work of a gather, and faster.
        is_regular = groups is None and (scale.shape[2] == 1 or _is_whole_blocks(region.columns, block_columns))
        block_of_column = None if is_regular else columns.of_each
        by_block = values.view(*values.shape[:2], scale.shape[2], -1) if is_regular else values
        if zeros is not None:
            zero = zero_points(scheme, zeros[region.matrices, :, columns.touched], rows.touched)
            by_block -= _spread(zero, rows.of_each, block_of_column, work)
        elif scheme.code == "uint":
            values -= middle_code(scheme)
        by_block *= _spread(scale, rows.of_each, block_of_column, work)

        if column_scales is not None:
            factors = column_scales[region.matrices, :, region.columns].float()
            if scheme.columns_divide:
                values /= factors
            else:
                values *= factors
        target.copy_(values)


def _chunk(out: Tensor) -> int:
    return CPU_CHUNK if out.is_cpu else DEVICE_CHUNK


def middle_code(scheme: Scheme) -> int:
    """The unsigned code that stands for zero, unless a zero point says otherwise."""
    return 1 << (scheme.bits - 1)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _cut_regions(out: Tensor, indexed_groups: int) -> list[_OutputRegion]:
    """Cut the output, on multiples of _WORD_RUN. The first region is the largest.

    With a group index, a region needs all the groups of its rows, and holds one matrix since each has its own index.
    """
    B, N, K = out.shape
    chunk = _chunk(out)
    width = min(K, chunk // _WORD_RUN)
    values_per_row = max(width, indexed_groups, _WORD_RUN)
    runs_of_rows = max(chunk // (_WORD_RUN * values_per_row), 1)
    height = min(N, runs_of_rows * _WORD_RUN)
    values_per_matrix = max(height, _WORD_RUN) * max(width, _WORD_RUN)
    depth = 1 if indexed_groups else chunk // values_per_matrix
    return [_OutputRegion(*index) for index in product(_slices(B, depth), _slices(N, height), _slices(K, width))]


def _blocks_under(span: slice, block: int, device: torch.device) -> _BlockRange:
    """The blocks that hold a span of rows or columns. A `block` of 0 holds everything."""
    block = block or span.stop
    first = span.start // block
    positions = torch.arange(span.start, span.stop, device=device)
    return _BlockRange(touched=slice(first, math.ceil(span.stop / block)), of_each=positions // block - first)


def _is_whole_blocks(span: slice, block: int) -> bool:
    return bool(span.start % block == 0 and span.stop % block == 0)


def _spread(per_block: Tensor, block_of_row: Tensor, block_of_column: Tensor | None, work: Tensor) -> Tensor:
    """From an entry for each block to one for each value of a region, in `work`.

    Without `block_of_column`, the result is [B, rows, blocks, 1], to be broadcast along each block.
    """
    per_row = per_block.index_select(1, block_of_row)
    if block_of_column is None:
        return per_row[..., None]
    torch.index_select(per_row.flatten(0, 1), 1, block_of_column, out=work.flatten(0, 1))  # fastest on a matrix
    return work


def _decode_codes(scheme: Scheme, codes: Tensor, region: _OutputRegion, values: Tensor, work: Tensor) -> None:
    """Fill `values` with what the codes of a region stand for. `work` is int32 of the same shape."""
    if scheme.code == "int4":
        _paired_fields(codes[:, :, region.columns].view(torch.int8), region.rows, values)
        return
    if scheme.packing == "awq":
        fields = _awq_fields(codes[:, :, region.columns], region.rows, work)
    elif scheme.code == "e2m1_rows":
        fields = _paired_fields(codes[:, :, region.columns], region.rows, work)
    elif scheme.code in ("uint", "e2m1"):
        fields = bit_fields(codes[:, region.rows], region.columns, scheme.bits)
    else:
        fields = codes[:, region.rows, region.columns]

    if scheme.code in _FLOAT8:  # a table is faster than torch's own cast
        every_byte = torch.arange(256, dtype=torch.uint8, device=codes.device)
        table = every_byte.view(_FLOAT8[scheme.code]).float()
        fields = fields.view(torch.uint8)
    elif scheme.code in ("e2m1", "e2m1_rows"):
        table = values.new_tensor(_E2M1)
    else:
        values.copy_(fields)
        return
    indices = work.copy_(fields)
    torch.index_select(table, 0, indices.view(-1), out=values.view(-1))


def zero_points(scheme: Scheme, zeros: Tensor, rows: slice) -> Tensor:
    """The zero points of some rows of blocks, as float32 to subtract from what `_decode_codes` gives."""
    if zeros.dtype == torch.int8:
        signed = zeros[:, rows].float()
        return signed + middle_code(scheme) if scheme.code == "uint" else signed
    unsigned = _zero_fields(scheme, zeros, rows).float()
    return unsigned if scheme.code == "uint" else unsigned - middle_code(scheme)


def _zero_fields(scheme: Scheme, words: Tensor, rows: slice) -> Tensor:
    """The unsigned zero points of some rows of blocks, from words that are packed along the rows."""
    if scheme.packing == "awq":
        matrices, _, groups = words.shape
        return _awq_fields(words, rows, words.new_empty(matrices, rows.stop - rows.start, groups))
    field_mask = (1 << scheme.bits) - 1
    if not scheme.zeros_minus_one:
        fields = bit_fields(words.mT, rows, scheme.bits)
    elif scheme.bits == 3:
        fields = (bit_fields(words.mT, rows, scheme.bits) + 1) & field_mask
    else:  # GPTQ v1 took 1 from every field by one subtraction on the whole word, so borrows cross fields
        one_in_each_field = 0xFFFFFFFF // field_mask
        fields = bit_fields(words.mT, rows, scheme.bits, add=one_in_each_field)
    return fields.mT


# Bit fields.


def _paired_fields(pairs: Tensor, rows: slice, out: Tensor) -> Tensor:
    """Some rows of nibbles, where each byte along dimension 1 holds two rows. They are signed if the bytes are."""
    pairs = pairs[:, rows.start // 2 : rows.stop // 2]
    out[:, 0::2] = (pairs << 4) >> 4
    out[:, 1::2] = pairs >> 4
    return out


def _awq_fields(words: Tensor, rows: slice, out: Tensor) -> Tensor:
    """Some rows of nibbles, where each word along dimension 1 holds eight rows. A last word may be part padding."""
    words = words[:, rows.start // 8 : math.ceil(rows.stop / 8)].contiguous()
    for row, nibble in enumerate(_AWQ_NIBBLES):
        every_eighth = out[:, row::8]
        torch.bitwise_right_shift(words[:, : every_eighth.shape[1]], 4 * nibble, out=every_eighth)
    return out.bitwise_and_(0xF)


def bit_fields(words: Tensor, span: slice, bits: int, add: int = 0) -> Tensor:
    """A span of the bit fields that are packed along dimension 2, as uint8. Each word gains `add` first."""
    word_bits = 8 * words.itemsize
    first_field = span.start - span.start % _WORD_RUN
    words = words[:, :, first_field * bits // word_bits : math.ceil(span.stop * bits / word_bits)]
    data = _as_bytes(words + add if add else words)
    if bits == 3:
        data = _three_bits_to_nibbles(data)
    if bits == 6:
        data = _six_bits_to_bytes(data)
    if bits <= 4:
        data = _split_bytes(data, 4)
    if bits == 2:
        data = _split_bytes(data, 2)
    return data[:, :, span.start - first_field : span.stop - first_field]


def _split_bytes(data: Tensor, width: int) -> Tensor:
    """Each byte holds two fields of `width` bits. They get a byte each, the low one first."""
    field_mask = (1 << width) - 1
    pairs = data.short()
    spread = pairs << (8 - width)  # which takes the high field to the second byte
    spread |= pairs
    spread &= (field_mask << 8) | field_mask
    return _as_bytes(spread)


def _six_bits_to_bytes(data: Tensor) -> Tensor:
    """Each three bytes hold four fields, which get a byte each."""
    padding = -data.shape[2] % 3
    triples = torch.nn.functional.pad(data, (0, padding)).unflatten(2, (-1, 3))
    low, middle, high = triples.unbind(3)
    word = low.int() | (middle.int() << 8) | (high.int() << 16)
    # Each step moves the upper half of every group of fields away from its lower half.
    word = ((word & 0x00FFF000) << 4) | (word & 0x00000FFF)  # two fields in each 16 bits
    word = ((word & 0x0FC00FC0) << 2) | (word & 0x003F003F)  # one in each byte
    return _as_bytes(word)


def _three_bits_to_nibbles(data: Tensor) -> Tensor:
    """Each three bytes hold eight fields. They become four bytes, with a field in each nibble."""
    word = _six_bits_to_bytes(data).view(torch.int32)  # two fields in each byte
    word = ((word & 0x38383838) << 1) | (word & 0x07070707)  # one in each nibble
    return _as_bytes(word)


def _as_bytes(words: Tensor) -> Tensor:
    """`words.view(torch.uint8)`, whatever the strides."""
    # By way of one dimension: `contiguous` leaves any stride on a dimension of size 1, and `view` then refuses.
    flat = words.contiguous().as_strided((words.numel(),), (1,))
    return flat.view(torch.uint8).view(*words.shape[:2], words.shape[2:].numel() * words.itemsize)


# Table codes, whose blocks run on from one row into the next.


def _decode_flat(
    scheme: Scheme, out: Tensor, codes: Tensor, scales: Tensor, codebook: Tensor, **nested: Tensor
) -> None:
    B, N, K = out.shape
    _, block = scheme.block
    in_step = math.lcm(block, K)  # after so many values, a row and a block end together
    region_values = in_step * max(_chunk(out) // in_step, 1)
    height = min(N, region_values // K)
    scratch = out.new_empty((math.ceil(height * K / block), block), dtype=torch.float32)
    for matrix in range(B):
        # One lookup gives both values of a byte, as the halves of an int64.
        entries = codebook[matrix, 0]
        pairs = torch.cartesian_prod(entries, entries).view(torch.int64).view(-1)
        own_nested = {role: part[matrix, 0] for role, part in nested.items()}
        for rows in _slices(N, height):
            blocks = slice(rows.start * K // block, math.ceil(rows.stop * K / block))
            scale = scales[matrix, 0, blocks]
            if scheme.nested_block:
                scale = _nested_scales(scale, blocks, scheme.nested_block, **own_nested)

            target = out[matrix, rows]
            values = scratch.view(-1)[: target.numel()]
            torch.index_select(pairs, 0, codes[matrix, rows].view(-1).int(), out=values.view(torch.int64))
            scratch[: len(scale)].mul_(scale[:, None])  # `values`, by block
            target.copy_(values.view(target.shape))


def _nested_scales(
    codes: Tensor, blocks: slice, nested_block: int, scale_codebook: Tensor, scale_scales: Tensor, scale_offset: Tensor
) -> Tensor:
    """The scales of some blocks of one matrix, from the `codes` of those scales."""
    outer = _blocks_under(blocks, nested_block, codes.device)
    outer_scales = scale_scales[outer.touched][outer.of_each]
    return scale_codebook[codes.int()] * outer_scales + scale_offset
