"""compressed-tensors, as llm-compressor writes it.

Each of its `config_groups` has `targets`, which pick layers, and `weights`, which says how those are quantized.
"""

import re
import struct

from gpuload.formats import WIDE_FLOATS, Scheme
from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.configuration import BY_ROW, BY_TENSOR, block_size, group_size, setting
from gpuload.layout.schemes.layer import Config, Method, Parts, Recipe, StoredLayer, UnsupportedError, stored_of
from gpuload.layout.schemes.patterns import PatternTable
from gpuload.lazy import Lazy, Stored

READ_AT_OPEN = (".weight_shape", ".weight_g_idx")  # the tensors whose values its recipes depend on

# The values of `format` for which the codes are in `weight`.
_UNPACKED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_IMPLIED_STRATEGIES = {None: "tensor", -1: "channel"}  # by `group_size`; any other implies "group"
_FOLDED_LOCATIONS = ("weight_input", "weight_output")  # of a transform; the others need a hook at run time
# What the format "dense" keeps beside a weight of floats, so that it can be compressed later.
_UNUSED_PARTS = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale")
# Targets name layers as transformers holds them, and it saves many under their older names.
_RESPELLINGS = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.lm_head$", "lm_head"),
    (r"^model\.(?=layers\.|embed_tokens$)", "model.language_model."),
    (r"^(?=(vision_tower|vision_model|visual|multi_modal_projector)\.)", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
)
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
        self._patterns = PatternTable(self._by_pattern.items())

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
        """Find a layer's group. A name beats a pattern, and a pattern beats a class, which is only guessed at."""
        spellings = dict.fromkeys([layer_name, *(re.sub(old, new, layer_name) for old, new in _RESPELLINGS)])
        for spelling in spellings:
            if spelling in self._by_name:
                return self._by_name[spelling]
        group: Config | None = self._patterns.find(*spellings)
        if group:
            return group
        if "embed" in layer_name:
            return self._for_embeddings or self._for_other_classes
        return self._for_other_classes or self._for_embeddings


def method(config: Config) -> Method:
    _require_folded(config.get("transform_config") or {})
    setting(config.get("moe_sparsity_config") or {}, "method", "prune", default="prune")
    setting(config.get("sparsity_config") or {}, "format", "dense", default="dense")
    groups = _ConfigGroups(config)

    def recipe(layer: StoredLayer) -> Recipe | Lazy | None:
        if layer.attribute == "weight_packed":
            formats = tuple(_PACKED_RECIPES)
        elif layer.attribute == "weight" and layer.has("weight_scale"):
            formats = _UNPACKED_FORMATS
        else:
            return None
        group = groups.find(layer.name)
        if layer.codes.format in WIDE_FLOATS and "dense" in (config.get("format"), group and group.get("format")):
            return _uncompressed_weight(layer)
        if group is None:
            raise UnsupportedError("no group of config_groups targets its layer")
        format = setting(group, "format", *formats, default=config.get("format"))
        for key in "sub_block_structure", "scale_block_structure":
            setting(group["weights"], key, None)
        make_recipe = _PACKED_RECIPES.get(format, _unpacked_recipe)
        return make_recipe(group["weights"], layer)

    def fingerprint(stored: Stored) -> object:
        layer_name, _, attribute = stored.name.rpartition(".")
        if attribute == "weight_scale":
            return groups.find(layer_name)
        if attribute == "weight_g_idx":
            return _is_unset(stored)
        if attribute == "weight_shape":
            return _read_shape(stored)
        return None

    return Method(recipe, fingerprint)


def _require_folded(transforms: Config) -> None:
    """A rotation of weights alone was applied before they were quantized, and needs nothing now."""
    for name, scheme in (transforms["config_groups"] if transforms else {}).items():
        locations = [str(step.get("location")).lower() for step in scheme.get("apply") or ()]
        if not locations or scheme.get("requires_grad") or not set(locations) <= set(_FOLDED_LOCATIONS):
            raise UnsupportedError(
                f"rotations that are applied at run time (transform_config's {name}) are not supported"
            )


def _uncompressed_weight(layer: StoredLayer) -> Lazy:
    for attribute in filter(layer.has, _UNUSED_PARTS):
        layer.take(attribute)
    return layer.take("weight")


def mxfp4_recipe(weights: Config, layer: StoredLayer) -> Recipe:
    return fp4.mxfp4_recipe(layer, setting(weights, "group_size", fp4.MXFP4_GROUP))


def nvfp4_recipe(weights: Config, layer: StoredLayer) -> Recipe:
    group = setting(weights, "group_size", fp4.NVFP4_GROUP)
    return fp4.nvfp4_recipe(layer, group, "weight_global_scale", global_divides=True)


def _packed_integer_recipe(weights: Config, layer: StoredLayer) -> Recipe:
    """The recipe for bit fields in int32 words. A row may be padded, so `weight_shape` holds the true size."""
    setting(weights, "type", "int", default="int")
    bits = setting(weights, "num_bits", 2, 3, 4, 6, 8, default=8)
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


def _unpacked_recipe(weights: Config, layer: StoredLayer) -> Recipe:
    """The recipe for codes of one byte each, which is how narrower integers are stored too."""
    block = _block(weights)
    if setting(weights, "type", "int", "float", default="int") == "int":
        setting(weights, "num_bits", *range(2, 9), default=8)
        parts = _take_parts(weights, layer, has_zeros=_has_zeros(weights, layer))
        return layer.byte_recipe("I8", block, parts)
    setting(weights, "num_bits", 8, default=8)
    setting(weights, "symmetric", True, default=True)
    parts = _take_parts(weights, layer, has_zeros=False)
    return layer.byte_recipe("F8_E4M3", block, parts)


def _has_zeros(weights: Config, layer: StoredLayer) -> bool:
    is_symmetric = setting(weights, "symmetric", True, False, default=True)
    return not is_symmetric or layer.has("weight_zero_point")


def _take_parts(weights: Config, layer: StoredLayer, has_zeros: bool) -> Parts:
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
    """Whether a group index was never filled in, and so holds -1. The groups are then in order."""
    return index.blob.read(index.offset, len(_UNSET_INDEX)) == _UNSET_INDEX


def _read_shape(tensor: Stored) -> tuple[int, int]:
    """Read the rows and columns that a `weight_shape` tensor holds."""
    layout = _TWO_INTEGERS.get(tensor.format.name)
    if tensor.shape != (2,) or layout is None:
        raise UnsupportedError("its weight_shape is not two integers")
    rows, columns = layout.unpack(tensor.blob.read(tensor.offset, layout.size))
    return rows, columns
