"""compressed-tensors, as llm-compressor writes it.

Each of its `config_groups` has `targets`, which pick layers, and `weights`, which says how those are quantized.
"""

import struct

from gpuload.formats import Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.layer import Config, Layer, Method, Parts, Recipe, UnsupportedError
from gpuload.layout.schemes.patterns import Patterns
from gpuload.layout.schemes.settings import BY_ROW, BY_TENSOR, block_size, group_size, setting
from gpuload.layout.schemes.stored import stored_of
from gpuload.lazy import Stored

# The values of `format` for which the codes are in `weight`.
_UNPACKED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_IMPLIED_STRATEGIES = {None: "tensor", -1: "channel"}  # by `group_size`; any other implies "group"
_UNSET_INDEX = struct.pack("<i", -1)
_TWO_INTEGERS = {"I64": struct.Struct("<2q"), "I32": struct.Struct("<2i")}


class _ConfigGroups:
    """The configuration's groups, by the layers that they target."""

    def __init__(self, config: Config) -> None:
        self._by_name: dict[str, Config] = {}
        self._for_embeddings: Config | None = None  # the first group that targets such a class
        self._for_other_classes: Config | None = None
        self._by_pattern: dict[str, Config] = {}
        for group in (config.get("config_groups") or {}).values():
            if not group.get("weights"):  # it quantizes activations alone
                continue
            for target in group["targets"]:
                self._add(target, group)
        self._patterns = Patterns(list(self._by_pattern))
        self._by_pattern_number = list(self._by_pattern.values())

    def _add(self, target: str, group: Config) -> None:
        """A target is a layer's name, "re:" and a pattern, or a class's name. The first group to have it wins."""
        self._by_name.setdefault(target, group)
        is_class = target.isidentifier() and target[0].isupper()
        if target.startswith("re:"):
            self._by_pattern.setdefault(target.removeprefix("re:"), group)
        elif is_class and "Embedding" in target:
            self._for_embeddings = self._for_embeddings or group
        elif is_class:
            self._for_other_classes = self._for_other_classes or group

    def find(self, layer_name: str) -> Config | None:
        """An exact name beats a pattern, and a pattern beats a class, which can only be guessed from the name."""
        if layer_name in self._by_name:
            return self._by_name[layer_name]
        number = self._patterns.first_match(layer_name)
        if number is not None:
            return self._by_pattern_number[number]
        if "embed" in layer_name:
            return self._for_embeddings or self._for_other_classes
        return self._for_other_classes or self._for_embeddings


def method(config: Config) -> Method:
    if config.get("transform_config"):
        raise UnsupportedError("rotations (transform_config) are not supported")
    setting(config.get("sparsity_config") or {}, "format", "dense", default="dense")
    groups = _ConfigGroups(config)

    def recipe(layer: Layer) -> Recipe | None:
        if layer.attribute == "weight_packed":
            formats = tuple(_PACKED_RECIPES)
        elif layer.attribute == "weight" and layer.has("weight_scale"):
            formats = _UNPACKED_FORMATS
        else:
            return None
        group = groups.find(layer.name)
        if group is None:
            raise UnsupportedError("no group of config_groups targets its layer")
        format = setting(group, "format", *formats, default=config.get("format"))
        make_recipe = _PACKED_RECIPES.get(format, _unpacked_recipe)
        return make_recipe(group["weights"], layer)

    def variation(stored: Stored) -> object:
        layer_name, _, attribute = stored.name.rpartition(".")
        if attribute == "weight_scale":
            return groups.find(layer_name)
        if attribute == "weight_g_idx":
            return _is_unset(stored)
        if attribute == "weight_shape":
            return _read_shape(stored)
        return None

    return Method(recipe, variation)


def mxfp4_recipe(weights: Config, layer: Layer) -> Recipe:
    return fp4.mxfp4_recipe(layer, setting(weights, "group_size", fp4.MXFP4_GROUP))


def nvfp4_recipe(weights: Config, layer: Layer) -> Recipe:
    group = setting(weights, "group_size", fp4.NVFP4_GROUP)
    return fp4.nvfp4_recipe(layer, group, "weight_global_scale", global_divides=True)


def _packed_integer_recipe(weights: Config, layer: Layer) -> Recipe:
    """Bit fields of int32 words. A row may be padded, so `weight_shape` holds the true size."""
    setting(weights, "type", "int", default="int")
    bits = setting(weights, "num_bits", 4, 8, default=8)
    scheme = Scheme(code="uint", bits=bits, packing="rows", block=_block(weights))
    parts = _take_parts(weights, layer, has_zeros=_has_zeros(weights, layer))
    shape = _read_shape(stored_of(layer.take("weight_shape")))
    return layer.recipe(f"INT{bits}", scheme, shape, parts)


# By `format`, for codes in `weight_packed`.
_PACKED_RECIPES = {
    "pack-quantized": _packed_integer_recipe,
    "mxfp4-pack-quantized": mxfp4_recipe,
    "nvfp4-pack-quantized": nvfp4_recipe,
}


def _unpacked_recipe(weights: Config, layer: Layer) -> Recipe:
    """A byte for each value, even for integers of 4 bits."""
    block = _block(weights)
    if setting(weights, "type", "int", "float", default="int") == "int":
        setting(weights, "num_bits", 4, 8, default=8)
        parts = _take_parts(weights, layer, has_zeros=_has_zeros(weights, layer))
        return layer.recipe("INT8", Scheme("int8", 8, "rows", block), layer.codes_shape(), parts)
    setting(weights, "num_bits", 8, default=8)
    setting(weights, "symmetric", True, default=True)
    parts = _take_parts(weights, layer, has_zeros=False)
    return layer.recipe("FP8", Scheme("e4m3", 8, "rows", block), layer.codes_shape(), parts)


def _has_zeros(weights: Config, layer: Layer) -> bool:
    is_symmetric = setting(weights, "symmetric", True, False, default=True)
    return not is_symmetric or layer.has("weight_zero_point")


def _take_parts(weights: Config, layer: Layer, has_zeros: bool) -> Parts:
    parts = layer.take_parts(scales="weight_scale")
    if has_zeros:
        parts["zeros"] = layer.take("weight_zero_point")
    if layer.has("weight_g_idx") or weights.get("actorder") in ("group", True):
        index = layer.take("weight_g_idx")
        if not _is_unset(stored_of(index)):
            parts["groups"] = index
    return parts


def _block(weights: Config) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    size = weights.get("group_size")
    implied = _IMPLIED_STRATEGIES.get(size, "group")
    strategy = setting(weights, "strategy", "tensor", "channel", "group", "block", default=implied)
    if strategy == "block":
        return block_size(weights, "block_structure")
    if strategy == "group":
        return 1, group_size(size)
    return BY_ROW if strategy == "channel" else BY_TENSOR


def _is_unset(index: Stored) -> bool:
    """A group index that was never filled in holds -1. The groups are then in order."""
    return index.blob.read(index.offset, len(_UNSET_INDEX)) == _UNSET_INDEX


def _read_shape(tensor: Stored) -> tuple[int, int]:
    """The values of a `weight_shape`."""
    layout = _TWO_INTEGERS.get(tensor.format.name)
    if tensor.shape != (2,) or layout is None:
        raise UnsupportedError("its weight_shape is not two integers")
    rows, columns = layout.unpack(tensor.blob.read(tensor.offset, layout.size))
    return rows, columns
