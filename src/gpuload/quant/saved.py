"""A QuantTensor's layout, and the form in which `torch.save` stores it.

Version 1 is the arguments of `gpuload.quant.tensor._restore`: the version, the parts by name, the tuple that `write`
gives, and whether the tensor is a parameter. Every field is spelled out here, so that no change to a type in memory
changes a file.

Version 2 has the same form, with schemes that the readers of version 1 would decode wrongly. A tensor is saved in the
lowest version that holds it.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, SCALED_NVFP4, Format, Part, Scheme, scaled_format

VERSION = 1
_LATEST_VERSION = 2
_SCALED_NVFP4 = "NVFP4 times a scale"
_FIRST_CODES = ("uint", "int8", "e4m3", "e2m1")
_FIRST_ROLES = ("codes", "scales", "zeros", "groups", "global_scale")


class Layout(NamedTuple):
    """The parts decode to shape `base`. The QuantTensor is a strided view of that, or of its transpose, laid flat."""

    format: str  # as `spelled` writes it
    base: tuple[int, ...]
    transposed: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def version_of(layout: Layout) -> int:
    """The version to save it as."""
    return VERSION if _is_of_version_1(format_of(layout.format)) else _LATEST_VERSION


def _is_of_version_1(format: Format) -> bool:
    if format.scheme is None:
        return format != SCALED_NVFP4
    return format.scheme.code in _FIRST_CODES and all(part.role in _FIRST_ROLES for part in format.parts)


def write(layout: Layout) -> tuple[Any, ...]:
    return layout.format, layout.base, layout.transposed, layout.size, layout.stride, layout.offset, layout.dtype


def read(version: int, fields: Sequence[Any]) -> Layout:
    if version not in (VERSION, _LATEST_VERSION):
        raise CheckpointError(f"this QuantTensor was saved in format {version}, by a later gpuload; upgrade")
    format, base, transposed, size, stride, offset, dtype = fields
    return Layout(format=format, base=base, transposed=transposed, size=size, stride=stride, offset=offset, dtype=dtype)


@functools.cache
def spelled(format: Format) -> str:
    """A format as plain text, which a custom op and a pickle can both carry."""
    scheme = format.scheme
    if scheme is None:
        return _SCALED_NVFP4 if format == SCALED_NVFP4 else format.name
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
    if not _is_of_version_1(format):
        fields |= {"columns_divide": scheme.columns_divide, "nested_block": scheme.nested_block}
    return json.dumps([format.name, fields])


@functools.cache
def format_of(text: str) -> Format:
    """The reverse of `spelled`."""
    if text in BLOCKS:
        return BLOCKS[text]
    if text == _SCALED_NVFP4:
        return SCALED_NVFP4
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
        columns_divide=fields.get("columns_divide", False),
        nested_block=fields.get("nested_block", 0),
    )
    return scaled_format(name, scheme, [Part(role, part_name) for role, part_name in fields["roles"]])
