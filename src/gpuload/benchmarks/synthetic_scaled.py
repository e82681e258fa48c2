"""Random weights in the scaled formats, each with the values it must decode to."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuload.formats import Format, Part, Scheme, scaled_format

# The format, its parts by stored name with a leading axis of 1, and the float32 weight [1, rows, cols].
Case = tuple[Format, dict[str, Tensor], Tensor]

_GROUP = 128
_ROLES = {
    "qweight": "codes",
    "weight": "codes",
    "scales": "scales",
    "weight_scale_inv": "scales",
    "qzeros": "zeros",
    "g_idx": "groups",
}


def _pack(nibbles: Tensor, order: tuple[int, ...] = (0, 1, 2, 3, 4, 5, 6, 7)) -> Tensor:
    """Pack a matrix's rows into int32 words, padding the last."""
    runs: Tensor = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[1] % 8)).unflatten(1, (-1, 8))[:, :, order]
    return (runs[:, :, 0::2] | runs[:, :, 1::2] << 4).flatten().view(torch.int32).view(len(nibbles), -1)


def _grouped(rows: int, cols: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes [cols, rows], zeros and scales [groups, rows], and the weight."""
    shape, group = (-(-cols // _GROUP), rows), torch.arange(cols) // _GROUP
    codes = torch.randint(16, (cols, rows), dtype=torch.uint8, generator=generator)
    zeros = torch.randint(1, 16, shape, dtype=torch.uint8, generator=generator)  # GPTQ v1 stores one less
    scales = torch.empty(shape, dtype=torch.float16).uniform_(0.001, 0.02, generator=generator)
    return codes, zeros, scales, codes.float().sub_(zeros[group]).mul_(scales[group]).T


def _case(name: str, scheme: Scheme, weight: Tensor, /, **parts: Tensor) -> Case:
    stored = {key: part.contiguous()[None] for key, part in parts.items()}
    return scaled_format(name, scheme, [Part(_ROLES[key], key) for key in parts]), stored, weight.contiguous()[None]


def _awq(rows: int, cols: int, generator: torch.Generator) -> Case:
    codes, zeros, scales, weight = _grouped(rows, cols, generator)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    scheme = Scheme("uint", 4, "awq", (1, _GROUP))
    return _case("AWQ4", scheme, weight, qweight=_pack(codes, order), qzeros=_pack(zeros, order), scales=scales)


def _gptq(rows: int, cols: int, generator: torch.Generator) -> Case:
    codes, zeros, scales, weight = _grouped(rows, cols, generator)
    groups = torch.arange(cols, dtype=torch.int32)[None] // _GROUP
    scheme = Scheme("uint", 4, "gptq", (1, _GROUP), zeros_minus_one=True)
    return _case(
        "GPTQ4", scheme, weight, qweight=_pack(codes.T).T, qzeros=_pack(zeros - 1), scales=scales, g_idx=groups
    )


def _fp8(rows: int, cols: int, generator: torch.Generator) -> Case:
    codes = torch.empty(rows, cols).uniform_(-448, 448, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.empty(-(-rows // _GROUP), -(-cols // _GROUP)).uniform_(1e-5, 1e-3, generator=generator)
    weight = codes.float().mul_(scales[torch.arange(rows) // _GROUP][:, torch.arange(cols) // _GROUP])
    scheme = Scheme("e4m3", 8, "rows", (_GROUP, _GROUP))
    return _case("FP8", scheme, weight, weight=codes, weight_scale_inv=scales)


SCALED_CASES: dict[str, Callable[[int, int, torch.Generator], Case]] = {"AWQ4": _awq, "GPTQ4": _gptq, "FP8": _fp8}
