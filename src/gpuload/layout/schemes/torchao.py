"""torchao's tensors of FP8 or integer codes. The parts of `weight` are `_weight_qdata`, `_weight_scale` and so on.

Each describes itself: its scales cut it into equal blocks. The configuration adds nothing.
"""

import json
import re
from collections.abc import Mapping

from gpuload.formats import WIDE_FLOATS, Scheme
from gpuload.layout.schemes.configuration import by_row_or_tensor
from gpuload.layout.schemes.layer import BYTE_CODES, Recipe, StoredLayer, UnsupportedError

CODES_ENDING = "_qdata"

_CODES = re.compile(rf"_(?P<parameter>\w+){CODES_ENDING}")
_LISTING_KEY = "tensor_names"


def recipe(layer: StoredLayer) -> Recipe | None:
    named = _CODES.fullmatch(layer.attribute)
    if named is None:
        return None
    stem = f"_{named['parameter']}"
    parts = layer.take_parts(scales=f"{stem}_scale")
    if layer.has(f"{stem}_zero_point"):
        parts["zeros"] = layer.take(f"{stem}_zero_point")
    if layer.has(f"{stem}_act_pre_scale"):  # it multiplies the layer's inputs
        parts["column_scales"] = layer.take(f"{stem}_act_pre_scale")

    # Its 4-bit layouts have float zero points, and its MX formats have narrow scales, which may be swizzled.
    has_float_zeros = "zeros" in parts and parts["zeros"].format in WIDE_FLOATS
    is_plain = layer.codes.format in BYTE_CODES and parts["scales"].format in WIDE_FLOATS and not has_float_zeros
    if not is_plain or len(layer.codes.shape) not in (2, 3):
        raise UnsupportedError("of torchao's layouts, only those with a byte for each value and float scales are read")
    *batch, rows, columns = layer.codes.shape
    format_name, code = BYTE_CODES[layer.codes.format]
    scheme = Scheme(code, bits=8, packing="rows", block=_block((rows, columns), parts["scales"].shape[len(batch) :]))
    return Recipe(layer.prefix + named["parameter"], format_name, scheme, (rows, columns), parts, batched=bool(batch))


def _block(shape: tuple[int, int], scales_shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    if len(scales_shape) != 2:
        return by_row_or_tensor(scales_shape)
    rows, columns = (0 if count == 1 else size // count for size, count in zip(shape, scales_shape, strict=True))
    return rows, columns


def metadata_keys(metadata: Mapping[str, str]) -> set[str]:
    """Return the keys of `__metadata__` under which torchao lists a file's tensors and gives the class of each."""
    try:
        return {_LISTING_KEY, *json.loads(metadata[_LISTING_KEY])}
    except (KeyError, ValueError, TypeError):
        return set()
