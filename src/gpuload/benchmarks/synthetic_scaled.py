"""Random weights in the scaled formats, each with the values that it must decode to."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuload.formats import Format, Part, Scheme, scaled_format

_GROUP = 128  # the columns that share a scale; in FP8 the rows too
_NIBBLES_A_WORD = 8
_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_LARGEST_E4M3 = 448

# The role of each stored name.
_ROLES = {
    "qweight": "codes",
    "weight": "codes",
    "scales": "scales",
    "weight_scale_inv": "scales",
    "qzeros": "zeros",
    "g_idx": "groups",
}


class ScaledWeight(NamedTuple):
    """One matrix. Every tensor has a leading axis of 1, as the decoders take a stack of matrices."""

    format: Format
    parts: dict[str, Tensor]  # by stored name
    weight: Tensor  # float32, [1, rows, cols]


class _FourBit(NamedTuple):
    """A 4-bit weight before it is packed, with one value to a byte."""

    codes: Tensor  # [cols, rows]
    zeros: Tensor  # [groups, rows]
    scales: Tensor  # [groups, rows]
    weight: Tensor  # float32, [rows, cols]


def _group_of_each(count: int) -> Tensor:
    return torch.arange(count) // _GROUP


def _four_bit(rows: int, cols: int, generator: torch.Generator) -> _FourBit:
    shape = (math.ceil(cols / _GROUP), rows)
    codes = torch.randint(16, (cols, rows), dtype=torch.uint8, generator=generator)
    zeros = torch.randint(1, 16, shape, dtype=torch.uint8, generator=generator)  # never 0, as GPTQ v1 stores one less
    scales = torch.empty(shape, dtype=torch.float16).uniform_(0.001, 0.02, generator=generator)
    group = _group_of_each(cols)
    weight = codes.float().sub_(zeros[group]).mul_(scales[group])
    return _FourBit(codes, zeros, scales, weight.T)


def _pack(nibbles: Tensor, order: Sequence[int] = _IN_ORDER) -> Tensor:
    """Pack each row into int32 words, padding the last. Nibble `i` of a word, from the lowest, is value `order[i]`."""
    padded = F.pad(nibbles, (0, -nibbles.shape[1] % _NIBBLES_A_WORD))
    words: Tensor = padded.unflatten(1, (-1, _NIBBLES_A_WORD))[:, :, order]
    pairs = words[:, :, 0::2] | (words[:, :, 1::2] << 4)
    return pairs.flatten().view(torch.int32).view(len(nibbles), -1)


def _scaled_weight(name: str, scheme: Scheme, parts: dict[str, Tensor], weight: Tensor) -> ScaledWeight:
    format = scaled_format(name, scheme, [Part(_ROLES[key], key) for key in parts])
    stacked = {key: part.contiguous()[None] for key, part in parts.items()}
    return ScaledWeight(format, stacked, weight.contiguous()[None])


def _awq(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    unpacked = _four_bit(rows, cols, generator)
    parts = {
        "qweight": _pack(unpacked.codes, _AWQ_ORDER),  # [cols, rows / 8]
        "qzeros": _pack(unpacked.zeros, _AWQ_ORDER),
        "scales": unpacked.scales,
    }
    return _scaled_weight("AWQ4", Scheme("uint", 4, "awq", (1, _GROUP)), parts, unpacked.weight)


def _gptq(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    unpacked = _four_bit(rows, cols, generator)
    parts = {
        "qweight": _pack(unpacked.codes.T).T,  # [cols / 8, rows]
        "qzeros": _pack(unpacked.zeros - 1),
        "scales": unpacked.scales,
        "g_idx": _group_of_each(cols).int()[None],
    }
    scheme = Scheme("uint", 4, "gptq", (1, _GROUP), zeros_minus_one=True)
    return _scaled_weight("GPTQ4", scheme, parts, unpacked.weight)


def _fp8(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    values = torch.empty(rows, cols).uniform_(-_LARGEST_E4M3, _LARGEST_E4M3, generator=generator)
    codes = values.to(torch.float8_e4m3fn)
    scales = torch.empty(math.ceil(rows / _GROUP), math.ceil(cols / _GROUP)).uniform_(1e-5, 1e-3, generator=generator)
    scale_of_each = scales[_group_of_each(rows)][:, _group_of_each(cols)]
    parts = {"weight": codes, "weight_scale_inv": scales}
    return _scaled_weight("FP8", Scheme("e4m3", 8, "rows", (_GROUP, _GROUP)), parts, codes.float().mul_(scale_of_each))


# Each takes the rows, the columns and a seeded generator.
SCALED_CASES: dict[str, Callable[[int, int, torch.Generator], ScaledWeight]] = {
    "AWQ4": _awq,
    "GPTQ4": _gptq,
    "FP8": _fp8,
}
