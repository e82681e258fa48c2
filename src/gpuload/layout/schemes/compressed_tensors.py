"""compressed-tensors, as llm-compressor writes it."""

import struct

from gpuload.formats import Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.layer import (
    Config,
    Layer,
    Method,
    Recipe,
    UnsupportedError,
    block_size,
    group_size,
    setting,
    stored_of,
)
from gpuload.layout.schemes.patterns import Patterns
from gpuload.lazy import Stored

_PACKED_FORMATS = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
_UNPACKED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_UNFILLED_INDEX = struct.pack("<i", -1)


class _Groups:
    """The configuration's groups, by the layers that they target."""

    def __init__(self, config: Config) -> None:
        self.by_name: dict[str, Config] = {}
        self.by_class: dict[bool, Config] = {}  # the first for embeddings, and the first for anything else
        by_pattern: dict[str, Config] = {}
        for group in (config.get("config_groups") or {}).values():
            for target in group["targets"] if group.get("weights") else ():
                self.by_name.setdefault(target, group)
                if target.startswith("re:"):
                    by_pattern.setdefault(target.removeprefix("re:"), group)
                elif target.isidentifier() and target[0].isupper():
                    self.by_class.setdefault("Embedding" in target, group)
        self.patterns = Patterns(list(by_pattern))
        self.of_patterns = list(by_pattern.values())

    def find(self, layer_name: str) -> Config | None:
        """An exact name beats a pattern, and a pattern a class name, which the tensors cannot confirm."""
        if layer_name in self.by_name:
            return self.by_name[layer_name]
        number = self.patterns.first_match(layer_name)
        if number is not None:
            return self.of_patterns[number]
        is_embedding = "embed" in layer_name
        return self.by_class.get(is_embedding) or self.by_class.get(not is_embedding)


def method(config: Config) -> Method:
    if config.get("transform_config"):
        raise UnsupportedError("rotations (transform_config) are not supported")
    setting(config.get("sparsity_config") or {}, "format", "dense", default="dense")
    groups = _Groups(config)

    def recipe(layer: Layer) -> Recipe | None:
        if layer.last != "weight_packed" and not (layer.last == "weight" and layer.has("weight_scale")):
            return None
        group = groups.find(layer.name)
        if group is None:
            raise UnsupportedError("no group of config_groups targets its layer")
        return _recipe(group, config.get("format"), layer)

    def variation(stored: Stored) -> object:
        layer_name, _, last = stored.name.rpartition(".")
        if last == "weight_scale":
            return groups.find(layer_name)
        if last == "weight_g_idx":
            return _is_unfilled(stored)
        return _shape_held(stored) if last == "weight_shape" else None

    return Method(recipe, variation)


def _recipe(group: Config, default_format: object, layer: Layer) -> Recipe:
    weights = group["weights"]
    formats = _PACKED_FORMATS if layer.last == "weight_packed" else _UNPACKED_FORMATS
    format = setting(group, "format", *formats, default=default_format)
    if format == "mxfp4-pack-quantized":
        return fp4.recipe(layer, "MXFP4", setting(weights, "group_size", 32))
    if format == "nvfp4-pack-quantized":
        return fp4.recipe(layer, "NVFP4", setting(weights, "group_size", 16), "weight_global_scale", divides=True)

    block = _scale_block(weights)
    is_packed = format == "pack-quantized"
    types = ["int"] if is_packed else ["int", "float"]
    if setting(weights, "type", *types, default="int") == "int":
        bits = setting(weights, "num_bits", 4, 8, default=8)
        symmetric = setting(weights, "symmetric", True, False, default=True)
        has_zeros = not symmetric or layer.has("weight_zero_point")
        scheme = Scheme("uint", bits, "rows", block) if is_packed else Scheme("int8", 8, "rows", block)
        name = f"INT{scheme.bits}"
    else:
        setting(weights, "num_bits", 8, default=8)
        setting(weights, "symmetric", True, default=True)
        has_zeros = False
        scheme = Scheme("e4m3", 8, "rows", block)
        name = "FP8"

    indexed = layer.has("weight_g_idx") or weights.get("actorder") in ("group", True)
    parts = layer.take(
        scales="weight_scale",
        zeros="weight_zero_point" if has_zeros else None,
        groups="weight_g_idx" if indexed else None,
        shape="weight_shape" if is_packed else None,
    )
    if indexed and _is_unfilled(stored_of(parts["groups"])):
        del parts["groups"]
    shape = _shape_held(stored_of(parts.pop("shape"))) if is_packed else layer.codes.shape
    return layer.recipe(name, scheme, shape, parts)


def _scale_block(weights: Config) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    size = weights.get("group_size")
    implied = {None: "tensor", -1: "channel"}.get(size, "group")
    strategy = setting(weights, "strategy", "tensor", "channel", "group", "block", default=implied)
    if strategy == "block":
        return block_size(weights, "block_structure")
    if strategy == "group":
        return 1, group_size(size)
    return (1, 0) if strategy == "channel" else (0, 0)


def _is_unfilled(index: Stored) -> bool:
    return index.blob.read(index.offset, len(_UNFILLED_INDEX)) == _UNFILLED_INDEX


def _shape_held(tensor: Stored) -> tuple[int, ...]:
    """The values of a `weight_shape`."""
    layout = {"I64": "<2q", "I32": "<2i"}.get(tensor.format.name)
    if tensor.shape != (2,) or layout is None:
        raise UnsupportedError("its weight_shape is not two integers")
    return struct.unpack(layout, tensor.blob.read(tensor.offset, struct.calcsize(layout)))
