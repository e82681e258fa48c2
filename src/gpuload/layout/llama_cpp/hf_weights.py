"""Apply a family's record to a GGUF's tensors: undo the conversions layer by layer, and translate the names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuload import lazy
from gpuload.errors import file_error, listing, warn
from gpuload.formats import DENSE
from gpuload.layout import Tensors
from gpuload.layout.llama_cpp import towers
from gpuload.layout.llama_cpp.families import require_family
from gpuload.layout.llama_cpp.family import LAYER_NAMES, Family, Names
from gpuload.layout.llama_cpp.metadata import gguf_settings, read_floats, settings_under
from gpuload.layout.llama_cpp.model import GgufLayer, UnknownConversionError, add_once, layers_of
from gpuload.lazy import Lazy

SCALE_SUFFIX = ".scale"  # of the tensors whose values are read while a GGUF is opened

# These belong to the configuration, and no Hugging Face checkpoint has them.
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# The prefixes of what transformers does not build: audio towers, heads that follow pooling, and Ollama's layer that
# predicts further tokens.
_LEFT_OUT = ("a.", "mm.a.", "cls.", "dense_2.", "dense_3.", "mtp.")
_ALWAYS_SCALED = ("NVFP4", "F8_E4M3")
_MOST_LISTED = 3  # names in a warning


@dataclass
class _Converted:
    tensors: Tensors = field(default_factory=dict)  # by their Hugging Face names
    left_out: list[str] = field(default_factory=list)  # by their stored names


def lay_out_gguf(tensors: Tensors, metadata: Mapping[str, Any], file: object, required: bool) -> Tensors | None:
    """Recover the Hugging Face checkpoint that a GGUF was converted from, in full or not at all.

    Args:
        tensors: The stored tensors, including an `mmproj` file's.
        metadata: The metadata of the same files.
        file: The file that errors and warnings name.
        required: If the checkpoint cannot be recovered, whether to raise rather than return None.
    """
    try:
        converted = _convert_files(tensors, metadata)
    except UnknownConversionError as error:
        if required:
            cause = f"its Hugging Face form is not known: {error}"
            raise file_error(file, f"{cause}; names='stored' gives the file's own") from None
        _check_stored_form(tensors, file, error)
        return None
    if converted.left_out:
        left_out = listing(converted.left_out, _MOST_LISTED)
        cause = "which are no part of its language model or have no known Hugging Face form"
        warn(f"{file}: leaving out {left_out}, {cause}; names='stored' gives them")
    return converted.tensors


def _check_stored_form(tensors: Tensors, file: object, cause: UnknownConversionError) -> None:
    """Warn that llama.cpp's names are kept, and refuse a scale that would go unapplied.

    A diffusion model's GGUF already has its original names, among which a `.scale` may be a parameter.
    """
    has_llama_cpps_names = any(name == "token_embd.weight" or name.startswith("blk.") for name in tensors)
    for name in _weight_scales(tensors):
        if has_llama_cpps_names or tensors[_weight_of(name)].format in _ALWAYS_SCALED:
            problem = f"it may be its weight's scale, and is not applied, as {cause}"
            raise file_error(file, f"{problem}; names='stored' gives both tensors, for you to multiply", name)
    if has_llama_cpps_names:
        warn(f"{file}: keeping llama.cpp's names and layout, as {cause}; names='stored' pins them")


def _convert_files(tensors: Tensors, metadata: Mapping[str, Any]) -> _Converted:
    """Convert the language model, and the image tower if an `mmproj` file came with it."""
    family = require_family(metadata)
    tower = towers.tower_of(metadata)
    converted = _Converted()

    language_tensors: Tensors = {}
    image_tensors: Tensors = {}
    for name, tensor in tensors.items():
        is_image = name.startswith(towers.IMAGE_PREFIXES)
        if name.startswith(_LEFT_OUT) or (is_image and tower is None):
            converted.left_out.append(name)
        elif is_image:
            image_tensors[name] = tensor
        elif name not in _ROPE_TENSORS:
            language_tensors[name] = tensor

    _convert_layers(family, language_tensors, gguf_settings(metadata), into=converted)
    if tower is not None:
        converted.tensors = {tower.in_whole_model(name): tensor for name, tensor in converted.tensors.items()}
        _convert_layers(tower.family, image_tensors, settings_under("clip.vision.", metadata), into=converted)
    return converted


def _convert_layers(family: Family, tensors: Tensors, settings: Mapping[str, Any], into: _Converted) -> None:
    layer_names = {**LAYER_NAMES, **family.layer_names}
    first_predicting = _first_prediction_layer(settings)
    for layer in layers_of(tensors, settings).values():
        if layer.number is None:
            renamed = _convert_layer(layer, family, family.top_names, prefix="")
        elif layer.stack not in family.stacks:
            raise _unknown_name_error(layer, next(iter(layer)))
        elif first_predicting is None or layer.number < first_predicting:
            prefix = f"{family.stacks[layer.stack]}.{layer.number}."
            renamed = _convert_layer(layer, family, layer_names, prefix)
        else:
            stored_names = [tensor.pieces[0].name for tensor in layer.values()]  # before the steps change the layer
            renamed = _convert_prediction_layer(layer, family, layer_names, first_predicting)
            if not renamed:
                into.left_out += stored_names
        for name, tensor in renamed.items():
            add_once(into.tensors, name, tensor)


def _first_prediction_layer(settings: Mapping[str, Any]) -> int | None:
    """Return the number of the first layer that predicts further tokens. Such layers are the last in `block_count`."""
    total = settings.get("block_count")
    predicting = settings.get("nextn_predict_layers")
    if type(total) is int and type(predicting) is int and predicting > 0:
        return total - predicting
    return None


def _convert_prediction_layer(layer: GgufLayer, family: Family, names: Names, first_predicting: int) -> Tensors:
    """Convert a layer that predicts more tokens. One of unknown form is left out, as transformers builds none."""
    if family.prediction_stack is None or layer.number != first_predicting:
        return {}
    follows_the_others = family.prediction_stack == family.stacks[layer.stack]
    number = first_predicting if follows_the_others else 0
    try:
        return _convert_layer(layer, family, names, f"{family.prediction_stack}.{number}.")
    except UnknownConversionError:
        return {}


def _convert_layer(layer: GgufLayer, family: Family, names: Names, prefix: str) -> Tensors:
    """Run the family's steps on the layer, in place, and return its tensors under their Hugging Face names."""
    _apply_scales(layer, parameters=names)
    for step in family.steps:
        step(layer)

    renamed: Tensors = {}
    for name, tensor in layer.items():
        # Some of a prediction layer's tensors lie outside it in the checkpoint.
        outside = _translate(name, family.top_names) if name.startswith("nextn.") else None
        inside = _translate(name, names)
        if outside is not None:
            add_once(renamed, outside, tensor)
        elif inside is not None:
            add_once(renamed, prefix + inside, tensor)
        else:
            raise _unknown_name_error(layer, name)
    return renamed


def _translate(name: str, names: Names) -> str | None:
    """Look up a tensor's whole name in the table, and failing that its stem."""
    if name in names:
        return names[name]
    stem, _, suffix = name.rpartition(".")
    if suffix in ("weight", "bias") and stem in names:
        return f"{names[stem]}.{suffix}"
    return None


def _unknown_name_error(layer: GgufLayer, name: str) -> UnknownConversionError:
    stored_name = layer[name].pieces[0].name
    return UnknownConversionError(f"the tensor '{stored_name}' has no known Hugging Face name")


# The `.scale` tensors that llama.cpp's converter writes beside NVFP4 and FP8 weights


# FP8 codes times their scale. Under a name of its own, it is decoded like any quantized weight, and not left as FP8.
_SCALED_FP8 = DENSE["F8_E4M3"]._replace(name="FP8")
# These serve only a runtime that quantizes activations or the cache too.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


def _weight_scales(names: Collection[str]) -> list[str]:
    """Return each "X.scale" among the names that has an "X.weight" beside it."""
    return [name for name in names if name.endswith(SCALE_SUFFIX) and _weight_of(name) in names]


def _apply_scales(layer: GgufLayer, parameters: Collection[str]) -> None:
    """Fold each scale into its weight, unless it is one of the model's own `parameters`, as in Gemma 4's router."""
    for name in list(layer):
        if name.endswith(_ACTIVATION_SCALES):
            del layer[name]
    for name in _weight_scales(layer):
        if name not in parameters:
            weight_name = _weight_of(name)
            layer[weight_name] = _apply_scale(layer[weight_name], layer.pop(name))


def _weight_of(scale_name: str) -> str:
    return scale_name.removesuffix(SCALE_SUFFIX) + ".weight"


def _apply_scale(weight: Lazy, scale: Lazy) -> Lazy:
    """Multiply a weight by one scale, or each matrix of [experts, out, in] by a scale of its own."""
    if weight.format == "F8_E4M3":
        (stored,) = weight.pieces[0].stored
        weight = lazy.from_stored(stored._replace(format=_SCALED_FP8))

    factors = read_floats(scale)
    is_per_expert = len(weight.shape) == 3 and len(factors) == weight.shape[0] and 0 not in weight.shape
    if len(factors) > 1 and not is_per_expert:
        cause = f"its {len(factors)} scales are not one for each matrix of {list(weight.shape)}"
        raise lazy.tensor_error(scale, f"{cause}; names='stored' gives both tensors as they are")

    stored_factors = lazy.unbind(lazy.reshape(scale, [len(factors), 1]))
    fixups = [lazy.Fixup("scale", factor, source) for factor, source in zip(factors, stored_factors, strict=True)]
    if not is_per_expert:
        return lazy.apply_fixup(weight, fixups[0])
    experts = lazy.unbind(weight)
    return lazy.stack([lazy.apply_fixup(expert, fixup) for expert, fixup in zip(experts, fixups, strict=True)])
