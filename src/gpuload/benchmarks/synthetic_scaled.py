"""Random weights in the scaled formats, each with the values that it must decode to."""

import functools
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
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_NF4_BLOCK = 64

# The role of each stored name.
_ROLES = {
    "qweight": "codes",
    "weight": "codes",
    "scales": "scales",
    "weight_scale_inv": "scales",
    "qzeros": "zeros",
    "g_idx": "groups",
    "weight_packed": "codes",
    "weight_scale": "scales",
    "weight_scale_2": "global_scale",
    "absmax": "scales",
    "quant_map": "codebook",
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


def _four_bit(rows: int, group: Tensor, generator: torch.Generator) -> _FourBit:
    """A random weight, in which column `i` takes the scale and the zero point of `group[i]`."""
    cols = len(group)
    shape = (math.ceil(cols / _GROUP), rows)
    codes = torch.randint(16, (cols, rows), dtype=torch.uint8, generator=generator)
    zeros = torch.randint(1, 16, shape, dtype=torch.uint8, generator=generator)  # never 0, as GPTQ v1 stores one less
    scales = torch.empty(shape, dtype=torch.float16).uniform_(0.001, 0.02, generator=generator)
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
    unpacked = _four_bit(rows, _group_of_each(cols), generator)
    parts = {
        "qweight": _pack(unpacked.codes, _AWQ_ORDER),  # [cols, rows / 8]
        "qzeros": _pack(unpacked.zeros, _AWQ_ORDER),
        "scales": unpacked.scales,
    }
    return _scaled_weight("AWQ4", Scheme("uint", 4, "awq", (1, _GROUP)), parts, unpacked.weight)


def _gptq(rows: int, cols: int, generator: torch.Generator, act_order: bool = False) -> ScaledWeight:
    group = _group_of_each(cols)
    if act_order:
        group = group[torch.randperm(cols, generator=generator)]
    unpacked = _four_bit(rows, group, generator)
    parts = {
        "qweight": _pack(unpacked.codes.T).T,  # [cols / 8, rows]
        "qzeros": _pack(unpacked.zeros - 1),
        "scales": unpacked.scales,
        "g_idx": group.int()[None],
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


def _int4(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    codes = torch.randint(16, (rows, cols), dtype=torch.uint8, generator=generator)
    scales = torch.empty(rows, math.ceil(cols / _GROUP)).uniform_(0.001, 0.02, generator=generator).bfloat16()
    weight = codes.float().sub_(8).mul_(scales[:, _group_of_each(cols)])
    parts = {"weight_packed": _pack(codes), "weight_scale": scales}
    return _scaled_weight("INT4", Scheme("uint", 4, "rows", (1, _GROUP)), parts, weight)


def _int8(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    codes = torch.randint(-128, 128, (rows, cols), dtype=torch.int8, generator=generator)
    scales = torch.empty(rows, 1).uniform_(1e-4, 1e-3, generator=generator).bfloat16()
    parts = {"weight": codes, "weight_scale": scales}
    return _scaled_weight("INT8", Scheme("int8", 8, "rows", (1, 0)), parts, codes.float().mul_(scales))


def _look_up(table: Tensor, pairs: Tensor, shifts: tuple[int, int]) -> Tensor:
    """The entries for the two nibbles of each byte, in the order of `shifts`."""
    both = table[(torch.arange(256)[:, None] >> torch.tensor(shifts)) & 0xF]
    return F.embedding(pairs.int(), both).flatten(1)


def _mxfp4(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    pairs = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, generator=generator)
    exponents = torch.randint(116, 123, (rows, cols // 32), dtype=torch.uint8, generator=generator)
    scales = torch.exp2(exponents.float() - 127)
    weight = _look_up(torch.tensor(_E2M1), pairs, (0, 4)).mul_(scales.repeat_interleave(32, dim=1))
    parts = {"weight_packed": pairs, "weight_scale": exponents}
    return _scaled_weight("MXFP4", Scheme("e2m1", 4, "rows", (1, 32)), parts, weight)


def _nvfp4(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    pairs = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, generator=generator)
    scales = torch.empty(rows, cols // 16).uniform_(16, _LARGEST_E4M3, generator=generator).to(torch.float8_e4m3fn)
    global_scale = torch.tensor([[3e-5]])
    scale_of_each = (scales.float() * global_scale).repeat_interleave(16, dim=1)
    weight = _look_up(torch.tensor(_E2M1), pairs, (0, 4)).mul_(scale_of_each)
    parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": global_scale}
    return _scaled_weight("NVFP4", Scheme("e2m1", 4, "rows", (1, 16)), parts, weight)


def _nf4(rows: int, cols: int, generator: torch.Generator) -> ScaledWeight:
    pairs = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, generator=generator)
    codebook = torch.empty(16).uniform_(-1, 1, generator=generator)  # a file brings its own
    scales = torch.empty(1, rows * cols // _NF4_BLOCK).uniform_(0.01, 0.1, generator=generator)
    weight = _look_up(codebook, pairs, (4, 0))
    weight.view(-1, _NF4_BLOCK).mul_(scales.T)
    parts = {"weight": pairs, "absmax": scales, "quant_map": codebook[None]}
    return _scaled_weight("NF4", Scheme("table", 4, "rows", (1, _NF4_BLOCK)), parts, weight)


# GGUF has an MXFP4 and an NVFP4 of its own, so those of safetensors files have a prefix.
# Each takes the rows, the columns and a seeded generator.
SCALED_CASES: dict[str, Callable[[int, int, torch.Generator], ScaledWeight]] = {
    "AWQ4": _awq,
    "GPTQ4": _gptq,
    "GPTQ4_ACT": functools.partial(_gptq, act_order=True),
    "INT4": _int4,
    "INT8": _int8,
    "FP8": _fp8,
    "HF_MXFP4": _mxfp4,
    "HF_NVFP4": _nvfp4,
    "NF4": _nf4,
}
