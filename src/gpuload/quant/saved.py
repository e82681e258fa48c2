"""A QuantTensor's layout, and the form in which `torch.save` stores it.

Version 1 is the arguments of `gpuload.quant.tensor._restore`: the version, the parts by name, the tuple that `write`
gives, and whether the tensor is a parameter. Every field is spelled out here, so that no change to a type in memory
changes a file.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, Format, Part, Scheme, scaled_format

VERSION = 1


class Layout(NamedTuple):
    """The parts decode to shape `base`. The QuantTensor is a strided view of that, or of its transpose, laid flat."""

    format: str  # as `spelled` writes it
    base: tuple[int, ...]
    transposed: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def write(layout: Layout) -> tuple[Any, ...]:
    return layout.format, layout.base, layout.transposed, layout.size, layout.stride, layout.offset, layout.dtype


def read(version: int, fields: Sequence[Any]) -> Layout:
    if version != VERSION:
        raise CheckpointError(f"this QuantTensor was saved in format {version}, by a later gpuload; upgrade")
    format, base, transposed, size, stride, offset, dtype = fields
    return Layout(format=format, base=base, transposed=transposed, size=size, stride=stride, offset=offset, dtype=dtype)


@functools.cache
def spelled(format: Format) -> str:
    """A format as plain text, which a custom op and a pickle can both carry."""
    scheme = format.scheme
    if scheme is None:
        return format.name
    fields = {
        "code": scheme.code,
        "bits": scheme.bits,
        "packing": scheme.packing,
        "block": scheme.block,
        "roles": [(part.role, part.name) for part in format.parts],
        "zeros_minus_one": scheme.zeros_minus_one,
        "global_divides": scheme.global_divides,
        "zeros_check": scheme.zeros_check,
    }
    return json.dumps([format.name, fields])


@functools.cache
def format_of(text: str) -> Format:
    """The reverse of `spelled`."""
    if text in BLOCKS:
        return BLOCKS[text]
    name, fields = json.loads(text)
    block_rows, block_columns = fields["block"]
    scheme = Scheme(
        code=fields["code"],
        bits=fields["bits"],
        packing=fields["packing"],
        block=(block_rows, block_columns),
        zeros_minus_one=fields["zeros_minus_one"],
        global_divides=fields["global_divides"],
        zeros_check=fields["zeros_check"],
    )
    return scaled_format(name, scheme, [Part(role, part_name) for role, part_name in fields["roles"]])
