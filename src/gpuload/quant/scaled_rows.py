"""Some rows of a scaled matrix, as a packed matrix of their own, so that an embedding decodes no others.

Stored rows may share a scale, or a word of codes or zero points. In the copy, each row stands alone.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gpuload.formats import Format, Scheme
from gpuload.quant.decode import parts_by_role
from gpuload.quant.scaled import bit_fields, middle_code, zero_points


def can_pick_rows(format: Format) -> bool:
    """Whether `pick_rows` takes that format."""
    if format.scheme is None:
        return format.kind == "scaled"
    return format.scheme.code != "table" and not format.scheme.pairs_rows


def pick_rows(
    format: Format, parts: Mapping[str, Tensor], shape: Sequence[int], rows: Tensor
) -> tuple[Format, dict[str, Tensor]]:
    """The format and the parts of those rows of a matrix of that shape. `rows` is flat, and in range."""
    scheme = format.scheme
    if scheme is None:  # GGUF blocks, with one scale for all
        return format, {**parts, "blocks": parts["blocks"][rows]}

    outputs, inputs = shape
    stored = {role: part[0] for role, part in parts_by_role(format, parts, torch.Size([1, outputs, inputs])).items()}
    if scheme.packing != "rows":
        stored |= {role: stored[role].T for role in ("codes", "scales", "zeros") if role in stored}
    block_rows, block_columns = scheme.block
    block_rows = block_rows or outputs
    scale_rows = rows // block_rows

    picked = dict(stored)
    picked["scales"] = _take(stored["scales"], scale_rows)
    if "zeros" in stored:
        zeros = zero_points(scheme, stored["zeros"][None], slice(0, math.ceil(outputs / block_rows)))[0, scale_rows]
        signed_zeros = zeros - middle_code(scheme) if scheme.code == "uint" else zeros
        picked["zeros"] = signed_zeros.to(torch.int8)

    if scheme.packing == "rows":
        picked["codes"] = _take(stored["codes"], rows)
        new_scheme = scheme._replace(block=(1, block_columns))
    else:
        picked["codes"] = _signed_codes(scheme, stored["codes"], rows, inputs)
        new_scheme = scheme._replace(code="int8", bits=8, packing="rows", zeros_minus_one=False)
    return format._replace(scheme=new_scheme), {part.name: picked[part.role] for part in format.parts}


def _take(part: Tensor, rows: Tensor) -> Tensor:
    """`part[rows]`, which torch lacks for some floats of one byte."""
    return part.view(torch.uint8)[rows].view(part.dtype) if part.itemsize == 1 else part[rows]


def _signed_codes(scheme: Scheme, words: Tensor, rows: Tensor, inputs: int) -> Tensor:
    """Some rows of AWQ's words [N in words, K] or GPTQ's [N, K in words], as int8 [rows, K]."""
    if scheme.packing == "awq":
        nibble = (rows % 8) // 2 + (rows % 2) * 4  # a word's nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7
        codes = (words[rows // 8] >> (4 * nibble[:, None])) & 0xF
    else:
        codes = bit_fields(words[None, rows], slice(0, inputs), scheme.bits)[0].short()
    return (codes - middle_code(scheme)).to(torch.int8)
