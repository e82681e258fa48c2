"""bitsandbytes' NF4 and FP4. Each weight describes itself, in a tensor of JSON, so the configuration adds nothing."""

import math

from gpuload.formats import Scheme
from gpuload.layout.schemes import constants
from gpuload.layout.schemes.layer import (
    Config,
    Layer,
    Method,
    Recipe,
    UnsupportedError,
    json_held,
    reshaped,
    setting,
    stored_of,
)

STATES = {"NF4": "quant_state.bitsandbytes__nf4", "FP4": "quant_state.bitsandbytes__fp4"}
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def method(config: Config) -> Method:
    return Method(recipe)


def recipe(layer: Layer) -> Recipe | None:
    name = next((name for name, state in STATES.items() if layer.has(f"{layer.last}.{state}")), None)
    if name is None:
        return None
    described = layer.remove(f"{layer.last}.{STATES[name]}")
    state = json_held(described)
    setting(state, "quant_type", name.lower())
    block = setting(state, "blocksize", *_BLOCK_SIZES)
    rows, columns = _shape(state)

    roles = {"scales": "absmax", "codebook": "quant_map"}
    nested_block = 0
    if "nested_offset" in state or layer.has(f"{layer.last}.nested_absmax"):
        roles |= {"scale_codebook": "nested_quant_map", "scale_scales": "nested_absmax"}
        nested_block = setting(state, "nested_blocksize", *_BLOCK_SIZES)
        setting(state, "nested_dtype", "float32")
    parts = layer.take(**{role: f"{layer.last}.{last}" for role, last in roles.items()})
    if nested_block:
        offset = state["nested_offset"]
        if not math.isfinite(offset):
            raise UnsupportedError(f"its nested_offset is {offset}")
        part_name = f"{layer.prefix}{layer.last}.nested_offset"
        parts["scale_offset"] = constants.float32(offset, part_name, stored_of(described).blob)

    # The codes are one column, of bytes or of whatever dtype FSDP wanted to see.
    if layer.codes.nbytes != rows * columns // 2:
        raise UnsupportedError(f"its {layer.codes.nbytes} bytes are not the codes of {rows} x {columns} values")
    parts["codes"] = reshaped(layer.codes, (rows, columns // 2), "U8")
    scheme = Scheme("table", 4, "rows", (1, block), nested_block=nested_block)
    return Recipe(layer.prefix + layer.last, name, scheme, (rows, columns), parts)


def _shape(state: Config) -> tuple[int, int]:
    shape = state["shape"]
    if [type(size) for size in shape] != [int, int] or min(shape) < 0:
        raise UnsupportedError("the shape in its quant_state is not a matrix's")
    if shape[1] % 2:
        raise UnsupportedError(f"its rows of {shape[1]} values end inside a byte, which is not supported")
    return shape[0], shape[1]
