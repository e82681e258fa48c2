"""bitsandbytes' NF4 and FP4. Each weight describes itself, in a tensor of JSON, so the configuration adds nothing.

The parts hang below the weight's own name: `weight.absmax` has the scales, and `weight.quant_map` the codebook.
"""

import math
import struct

from gpuload import lazy
from gpuload.formats import DENSE, Scheme
from gpuload.layout.schemes.configuration import setting
from gpuload.layout.schemes.layer import (
    Config,
    Parts,
    Recipe,
    StoredLayer,
    UnsupportedError,
    read_json,
    reinterpret,
    stored_of,
)
from gpuload.lazy import Lazy, Stored
from gpuload.storage.memory import MemoryStore
from gpuload.storage.store import Blob

# For each format, the name of that tensor of JSON.
STATES = {"NF4": "quant_state.bitsandbytes__nf4", "FP4": "quant_state.bitsandbytes__fp4"}
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def recipe(layer: StoredLayer) -> Recipe | None:
    for format_name, state_name in STATES.items():
        state_attribute = f"{layer.attribute}.{state_name}"
        if layer.has(state_attribute):
            return _described_recipe(layer, format_name, read_json(layer.take(state_attribute)))
    return None


def _described_recipe(layer: StoredLayer, format_name: str, state: Config) -> Recipe:
    setting(state, "quant_type", format_name.lower())
    block = setting(state, "blocksize", *_BLOCK_SIZES)
    rows, columns = _shape(state)

    weight = layer.attribute
    parts = layer.take_parts(scales=f"{weight}.absmax", codebook=f"{weight}.quant_map")
    nested_block = 0
    if "nested_offset" in state or layer.has(f"{weight}.nested_absmax"):
        nested_block = setting(state, "nested_blocksize", *_BLOCK_SIZES)
        parts |= _nested_parts(layer, state)

    # The codes are stored as one column, of bytes or of whatever dtype FSDP wanted to see.
    if layer.codes.nbytes != rows * columns // 2:
        raise UnsupportedError(f"its {layer.codes.nbytes} bytes are not the codes of {rows} x {columns} values")
    parts["codes"] = reinterpret(layer.codes, (rows, columns // 2), "U8")
    scheme = Scheme(code="table", bits=4, packing="rows", block=(1, block), nested_block=nested_block)
    return Recipe(layer.codes_name, format_name, scheme, (rows, columns), parts)


def _nested_parts(layer: StoredLayer, state: Config) -> Parts:
    """Take the parts that decode the scales, for a weight whose scales are quantized too."""
    setting(state, "nested_dtype", "float32")
    codebook = layer.take(f"{layer.attribute}.nested_quant_map")
    scales = layer.take(f"{layer.attribute}.nested_absmax")
    value = state["nested_offset"]
    if not math.isfinite(value):
        raise UnsupportedError(f"its nested_offset is {value}")
    offset = _make_float32(value, f"{layer.codes_name}.nested_offset", stored_of(layer.codes).blob)
    return {"scale_codebook": codebook, "scale_scales": scales, "scale_offset": offset}


def _make_float32(value: float, name: str, source: Blob) -> Lazy:
    """Make a tensor of a number that `source` holds as JSON, so that it loads like any other part."""
    blob = MemoryStore(struct.pack("<f", value), source.store.tuning).blob(f"{source} ({name})")
    return lazy.from_stored(Stored(blob, offset=0, name=name, format=DENSE["F32"], shape=(1,)))


def _shape(state: Config) -> tuple[int, int]:
    shape = state["shape"]
    if len(shape) != 2 or not all(type(size) is int and size >= 0 for size in shape):
        raise UnsupportedError("the shape in its quant_state is not a matrix's")
    rows, columns = shape
    if columns % 2:
        raise UnsupportedError(f"its rows of {columns} values end inside a byte, which is not supported")
    return rows, columns
