"""The form in which `torch.save` stores a QuantTensor.

A file holds the arguments of `gpuload.quant.tensor._restore`: the version, the parts by name, the tuple that `write`
gives, and whether the tensor is a parameter. Every field is spelled out here, so that no change to a type in memory
changes a file. Only the newest version is written, and every version is read.

Version 1 holds GGUF blocks, and scaled formats with the codes "uint", "int8", "e4m3" and "e2m1" and the roles "codes",
"scales", "zeros", "groups" and "global_scale".

Version 2 adds the codes "e5m2", "int4", "e2m1_rows" and "table", the other roles, the fields `columns_divide` and
`nested_block`, and NVFP4 blocks with a scale for each matrix.

A new code, role or field needs a new version, and a new file in tests/data. A new GGUF block type needs neither,
because a reader refuses one that it does not know.
"""

import json
from collections.abc import Sequence
from typing import Any

from gpuload.errors import CheckpointError
from gpuload.formats import BLOCKS, SCALED_NVFP4, Format, Part, Scheme, scaled_format
from gpuload.quant.geometry import Layout

VERSION = 2
_SCALED_NVFP4_TEXT = "NVFP4 times a scale"
# The fields of a `Scheme` that a file holds. Version 1 lacks the last two, which then take their defaults.
_SCHEME_FIELDS = (
    "code", "bits", "packing", "block", "zeros_minus_one", "global_divides", "zeros_check",
    "columns_divide", "nested_block",
)  # fmt: skip


def write(layout: Layout) -> tuple[Any, ...]:
    """A layout as a plain tuple, which `torch.load` accepts with `weights_only=True`."""
    text = _write_format(layout.format)
    return text, layout.base, layout.transposed, layout.size, layout.stride, layout.offset, layout.dtype


def read(version: int, fields: Sequence[Any]) -> Layout:
    """The reverse of `write`. It refuses what only a later gpuload understands."""
    if version not in range(1, VERSION + 1):
        raise CheckpointError(f"this QuantTensor was saved in format {version!r}, by a later gpuload; upgrade")
    text, base, transposed, size, stride, offset, dtype = fields
    format = _read_format(text)
    return Layout(format=format, base=base, transposed=transposed, size=size, stride=stride, offset=offset, dtype=dtype)


def _write_format(format: Format) -> str:
    """A GGUF type is saved as its name, and a format with a scheme as JSON."""
    if format.scheme is None:
        return _SCALED_NVFP4_TEXT if format == SCALED_NVFP4 else format.name
    fields = {name: getattr(format.scheme, name) for name in _SCHEME_FIELDS}
    fields["roles"] = [(part.role, part.name) for part in format.parts]
    return json.dumps([format.name, fields])


def _read_format(text: str) -> Format:
    if text in BLOCKS:
        return BLOCKS[text]
    if text == _SCALED_NVFP4_TEXT:
        return SCALED_NVFP4
    try:
        name, fields = json.loads(text)
    except json.JSONDecodeError:
        raise CheckpointError(f"this QuantTensor was saved as {text!r} blocks, by a later gpuload; upgrade") from None
    parts = [Part(role, part_name) for role, part_name in fields.pop("roles")]
    fields["block"] = tuple(fields["block"])
    return scaled_format(name, Scheme(**fields), parts)
