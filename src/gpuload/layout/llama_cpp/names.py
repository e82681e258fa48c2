"""Apply a family's record to a GGUF's tensors: undo the conversions layer by layer, and translate the names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuload.errors import file_error, listing, warn
from gpuload.layout.llama_cpp import scales, towers
from gpuload.layout.llama_cpp.families import FAMILIES, REFUSED
from gpuload.layout.llama_cpp.family import LAYER_NAMES, Family, Names
from gpuload.layout.llama_cpp.layers import Layer, Tensors, UnknownConversionError, add_once, layers_of
from gpuload.layout.llama_cpp.settings import gguf_settings

# These belong to the configuration, and no Hugging Face checkpoint has them.
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# Heads that llama.cpp applies after pooling. The model's own output does not pass through them.
_POOLED_HEADS = ("cls.", "dense_2.", "dense_3.")
_OLLAMAS_PREDICTION_LAYER = "mtp."  # transformers builds no such layer
# Keys with this prefix mark weights that are right only if the activations are rotated as they were.
_ROTATION_KEYS = "prism.hadamard."
_ALWAYS_SCALED = ("NVFP4", "F8_E4M3")
_MOST_LISTED = 3  # names in a warning


@dataclass
class _Converted:
    tensors: Tensors = field(default_factory=dict)  # by their Hugging Face names
    left_out: list[str] = field(default_factory=list)  # by their stored names


def hugging_face_form(tensors: Tensors, metadata: Mapping[str, Any], file: object, required: bool) -> Tensors | None:
    """The checkpoint that a GGUF was converted from. It is never half converted.

    Args:
        tensors: The stored tensors, with those of an `mmproj` file if there is one.
        metadata: That of the same files.
        file: What errors and warnings name.
        required: If the checkpoint cannot be worked out, whether to raise rather than return None.
    """
    try:
        converted = _convert_files(tensors, metadata)
    except UnknownConversionError as error:
        if required:
            cause = f"its Hugging Face form is not known: {error}"
            raise file_error(file, f"{cause}; names='stored' gives the file's own") from None
        _account_for_stored_form(tensors, file, error)
        return None
    if converted.left_out:
        left_out = listing(converted.left_out, _MOST_LISTED)
        cause = "which are no part of its language model or have no known Hugging Face form"
        warn(f"{file}: leaving out {left_out}, {cause}; names='stored' gives them")
    return converted.tensors


def family_of(metadata: Mapping[str, Any]) -> Family:
    """The record of a GGUF's architecture. Raises UnknownConversionError if none fits the file."""
    architecture = str(metadata.get("general.architecture"))
    if architecture in REFUSED:
        raise UnknownConversionError(f"'{architecture}' cannot be undone ({REFUSED[architecture]})")
    if architecture not in FAMILIES:
        raise UnknownConversionError(f"gpuload has no table for the architecture '{architecture}'")
    for key in metadata:
        if key.startswith(_ROTATION_KEYS):
            raise UnknownConversionError(f"its weights were rotated, and need a runtime that knows {key}")
    return FAMILIES[architecture]


def _account_for_stored_form(tensors: Tensors, file: object, cause: UnknownConversionError) -> None:
    """A diffusion model's GGUF already has its original names, among which a `.scale` may be a parameter."""
    has_llama_cpps_names = any(name == "token_embd.weight" or name.startswith("blk.") for name in tensors)
    for name in scales.weight_scales(tensors):
        if has_llama_cpps_names or tensors[scales.weight_of(name)].format in _ALWAYS_SCALED:
            problem = f"it may be its weight's scale, and is not applied, as {cause}"
            raise file_error(file, f"{problem}; names='stored' gives both tensors, for you to multiply", name)
    if has_llama_cpps_names:
        warn(f"{file}: keeping llama.cpp's names and layout, as {cause}; names='stored' pins them")


def _convert_files(tensors: Tensors, metadata: Mapping[str, Any]) -> _Converted:
    """The language model, and the image tower if an `mmproj` file came with it."""
    family = family_of(metadata)
    tower = towers.tower_of(metadata)
    converted = _Converted()

    language_tensors: Tensors = {}
    image_tensors: Tensors = {}
    for name, tensor in tensors.items():
        is_image = name.startswith(towers.IMAGE_PREFIXES)
        if name.startswith((*towers.AUDIO_PREFIXES, *_POOLED_HEADS, _OLLAMAS_PREDICTION_LAYER)) or (
            is_image and tower is None
        ):
            converted.left_out.append(name)
        elif is_image:
            image_tensors[name] = tensor
        elif name not in _ROPE_TENSORS:
            language_tensors[name] = tensor

    _convert_layers(family, language_tensors, gguf_settings(metadata), into=converted)
    if tower is not None:
        converted.tensors = {tower.in_whole_model(name): tensor for name, tensor in converted.tensors.items()}
        _convert_layers(tower.family, image_tensors, towers.tower_settings(metadata), into=converted)
    return converted


def _convert_layers(family: Family, tensors: Tensors, settings: Mapping[str, Any], into: _Converted) -> None:
    layer_names = {**LAYER_NAMES, **family.layer_names}
    first_predicting = _first_prediction_layer(settings)
    for layer in layers_of(tensors, settings).values():
        if layer.number is None:
            renamed = _convert_layer(layer, family, family.top_names, prefix="")
        elif layer.stack not in family.stacks:
            raise _no_name_for(layer, next(iter(layer)))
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
    """The layers that predict further tokens come last, and `block_count` includes them."""
    total = settings.get("block_count")
    predicting = settings.get("nextn_predict_layers")
    if type(total) is int and type(predicting) is int and predicting > 0:
        return total - predicting
    return None


def _convert_prediction_layer(layer: Layer, family: Family, names: Names, first_predicting: int) -> Tensors:
    """Empty if its form is not known. That stops nothing, since transformers does not build these layers."""
    if family.prediction_stack is None or layer.number != first_predicting:
        return {}
    follows_the_others = family.prediction_stack == family.stacks[layer.stack]
    number = first_predicting if follows_the_others else 0
    try:
        return _convert_layer(layer, family, names, f"{family.prediction_stack}.{number}.")
    except UnknownConversionError:
        return {}


def _convert_layer(layer: Layer, family: Family, names: Names, prefix: str) -> Tensors:
    """Run the family's steps on the layer, in place, and return its tensors under their Hugging Face names."""
    scales.apply_scales(layer, parameters=names)
    for step in family.steps:
        step(layer)

    renamed: Tensors = {}
    for name, tensor in layer.items():
        # Some of a prediction layer's tensors lie outside it in the checkpoint.
        outside = _translated(name, family.top_names) if name.startswith("nextn.") else None
        inside = _translated(name, names)
        if outside is not None:
            add_once(renamed, outside, tensor)
        elif inside is not None:
            add_once(renamed, prefix + inside, tensor)
        else:
            raise _no_name_for(layer, name)
    return renamed


def _translated(name: str, names: Names) -> str | None:
    """Look up the whole name, and failing that its stem."""
    if name in names:
        return names[name]
    stem, _, suffix = name.rpartition(".")
    if suffix in ("weight", "bias") and stem in names:
        return f"{names[stem]}.{suffix}"
    return None


def _no_name_for(layer: Layer, name: str) -> UnknownConversionError:
    stored_name = layer[name].pieces[0].name
    return UnknownConversionError(f"the tensor '{stored_name}' has no known Hugging Face name")
