"""The form in which `torch.save` stores a QuantTensor.

A file holds the arguments of `gpuload.quant.tensor._restore`: the version, the parts by name, the tuple that `write`
gives, and whether the tensor is a parameter. Every field is spelled out here, so that no change to a type in memory
changes a file. A tensor is saved in the lowest version that holds it, so that older readers open what they can.

Version 1 holds GGUF blocks, and scaled formats with the codes and roles listed below.

Version 2 adds the codes "e5m2", "int4", "e2m1_rows" and "table", the other roles, the fields `columns_divide` and
`nested_block`, and NVFP4 blocks with a scale for each matrix.

A new code, role or field needs a new version, and a new file in tests/data. A new GGUF block type needs neither,
because a reader refuses one that it does not know.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, SCALED_NVFP4, Format, Part, Scheme, scaled_format
from gpuload.quant.geometry import Layout

_VERSIONS = (1, 2)
_VERSION_1_CODES = ("uint", "int8", "e4m3", "e2m1")
_VERSION_1_ROLES = ("codes", "scales", "zeros", "groups", "global_scale")
_SCALED_NVFP4_TEXT = "NVFP4 times a scale"


def version_of(format: Format) -> int:
    """The lowest version that holds a tensor of that format."""
    scheme = format.scheme
    if scheme is None:
        return 2 if format == SCALED_NVFP4 else 1
    has_new_code = scheme.code not in _VERSION_1_CODES
    has_new_role = any(part.role not in _VERSION_1_ROLES for part in format.parts)
    has_new_field = scheme.columns_divide or scheme.nested_block != 0
    return 2 if has_new_code or has_new_role or has_new_field else 1


def write(layout: Layout) -> tuple[Any, ...]:
    """A layout as a plain tuple, which `torch.load` accepts with `weights_only=True`."""
    return layout.format, layout.base, layout.transposed, layout.size, layout.stride, layout.offset, layout.dtype


def read(version: int, fields: Sequence[Any]) -> Layout:
    """The reverse of `write`. It refuses what only a later gpuload understands."""
    if version not in _VERSIONS:
        raise CheckpointError(f"this QuantTensor was saved in format {version!r}, by a later gpuload; upgrade")
    format, base, transposed, size, stride, offset, dtype = fields
    try:
        format_from_text(format)
    except json.JSONDecodeError:
        raise CheckpointError(f"this QuantTensor was saved as {format!r} blocks, by a later gpuload; upgrade") from None
    return Layout(format=format, base=base, transposed=transposed, size=size, stride=stride, offset=offset, dtype=dtype)


@functools.cache
def format_to_text(format: Format) -> str:
    """A format as text, which a custom op and a pickle can both carry: a block type's name, or else JSON."""
    scheme = format.scheme
    if scheme is None:
        return _SCALED_NVFP4_TEXT if format == SCALED_NVFP4 else format.name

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
    if version_of(format) >= 2:
        fields["columns_divide"] = scheme.columns_divide
        fields["nested_block"] = scheme.nested_block
    text = json.dumps([format.name, fields])

    # A QuantTensor decodes from this text even if it is never saved, so a lost field would mean wrong values.
    if format_from_text(text).scheme != scheme:
        raise NotImplementedError(f"{scheme} has a field that {__name__} does not save; add it in a new version")
    return text


@functools.cache
def format_from_text(text: str) -> Format:
    """The reverse of `format_to_text`, except that each part has only its role and its name."""
    if text in BLOCKS:
        return BLOCKS[text]
    if text == _SCALED_NVFP4_TEXT:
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
    parts = [Part(role, part_name) for role, part_name in fields["roles"]]
    return scaled_format(name, scheme, parts)
