"""Apply a family's record: undo its conversions block by block, and translate the names."""

from collections.abc import Mapping
from typing import Any

from gpuload.errors import fault, listing, warn
from gpuload.layout.llama_cpp import scales, towers
from gpuload.layout.llama_cpp.families import FAMILIES, REFUSED
from gpuload.layout.llama_cpp.family import SHARED_NAMES, Family, Names
from gpuload.layout.llama_cpp.model import Block, Tensors, UnknownConversionError, blocks_of
from gpuload.layout.llama_cpp.model import gguf_settings as gguf_settings

# These belong to the configuration, and no Hugging Face checkpoint has them.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# Heads that llama.cpp applies after pooling. The model's own output does not pass through them.
_POOLED_HEADS = ("cls.", "dense_2.", "dense_3.")
_ROTATED = "prism.hadamard."


def hugging_face_form(tensors: Tensors, metadata: Mapping[str, Any], file: object, required: bool) -> Tensors | None:
    """The checkpoint that a GGUF was converted from. None if that is not known, and the file's own names will do."""
    try:
        converted, left_out = _converted(tensors, metadata)
    except UnknownConversionError as error:
        if required:
            cause = f"its Hugging Face form is not known: {error}"
            raise fault(file, f"{cause}; names='stored' gives the file's own") from None
        if any(name == "token_embd.weight" or name.startswith("blk.") for name in tensors):
            warn(f"{file}: keeping llama.cpp's names and layout, as {error}; names='stored' pins them")
        if unapplied := scales.weight_scales(tensors):
            warn(f"{file}: scales are not applied; multiply each weight by its own: {listing(unapplied, 3)}")
        return None
    if left_out:
        cause = "which are no part of its language model or have no known Hugging Face form"
        warn(f"{file}: leaving out {listing(left_out, 3)}, {cause}; names='stored' gives them")
    return converted


def family_of(metadata: Mapping[str, Any]) -> Family:
    architecture = str(metadata.get("general.architecture"))
    if architecture in REFUSED:
        raise UnknownConversionError(f"'{architecture}' cannot be undone ({REFUSED[architecture]})")
    if architecture not in FAMILIES:
        raise UnknownConversionError(f"gpuload has no table for the architecture '{architecture}'")
    if rotation := [key for key in metadata if key.startswith(_ROTATED)]:
        raise UnknownConversionError(f"its weights were rotated, and need a runtime that knows {rotation[0]}")
    return FAMILIES[architecture]


def _converted(tensors: Tensors, metadata: Mapping[str, Any]) -> tuple[Tensors, list[str]]:
    """Also the stored names of the spare tensors that were left out."""
    family = family_of(metadata)
    tower = towers.tower_of(metadata)
    language: Tensors = {}
    image: Tensors = {}
    left_out = []
    for name, tensor in tensors.items():
        if tower and name.startswith(towers.IMAGE) and not name.startswith(towers.AUDIO):
            image[name] = tensor
        elif name.startswith((*towers.IMAGE, *towers.AUDIO, *_POOLED_HEADS)):
            left_out.append(name)
        elif name not in ROPE_TENSORS:
            language[name] = tensor

    converted = _of_family(family, language, gguf_settings(metadata), left_out)
    if tower:
        converted = {tower.in_whole_model(name): tensor for name, tensor in converted.items()}
        converted |= _of_family(tower.family, image, towers.settings_of(metadata), left_out)
    return converted, left_out


def _of_family(family: Family, tensors: Tensors, settings: Mapping[str, Any], left_out: list[str]) -> Tensors:
    converted = Block(settings)
    in_layers = {**SHARED_NAMES, **family.names}
    first_predicting = _first_prediction_layer(settings)
    for block in blocks_of(tensors, settings).values():
        if block.layer is None:
            named = _undone(block, family, family.top, "")
        elif block.stack not in family.stacks:
            raise _unnamed(next(iter(block)), block)
        elif first_predicting is None or block.layer < first_predicting:
            named = _undone(block, family, in_layers, f"{family.stacks[block.stack]}.{block.layer}.")
        else:
            stored_names = [tensor.pieces[0].name for tensor in block.values()]
            named = _prediction_layer(block, family, in_layers, first_predicting)
            left_out += [] if named else stored_names
        for name, tensor in named.items():
            converted.put(name, tensor)
    return dict(converted)


def _first_prediction_layer(settings: Mapping[str, Any]) -> int | None:
    """`block_count` includes the layers that predict further tokens."""
    blocks = settings.get("block_count")
    predicting = settings.get("nextn_predict_layers")
    return blocks - predicting if type(blocks) is int and type(predicting) is int and predicting > 0 else None


def _prediction_layer(block: Block, family: Family, names: Names, first: int) -> Tensors:
    """Empty if its form is not known. transformers does not build these layers, so that stops nothing."""
    if not family.prediction or block.layer != first:
        return {}
    number = first if family.prediction == family.stacks[block.stack] else 0
    try:
        return _undone(block, family, names, f"{family.prediction}.{number}.")
    except UnknownConversionError:
        return {}


def _undone(block: Block, family: Family, names: Names, prefix: str) -> Tensors:
    scales.apply_scales(block, names)
    for step in family.steps:
        step(block)
    named = Block(block.settings)
    for key, tensor in block.items():
        # Some of a prediction layer's tensors lie outside it in the checkpoint.
        if key.startswith("nextn.") and (name := _translated(key, family.top)):
            named.put(name, tensor)
        elif name := _translated(key, names):
            named.put(prefix + name, tensor)
        else:
            raise _unnamed(key, block)
    return named


def _translated(key: str, names: Names) -> str | None:
    stem, _, suffix = key.rpartition(".")
    if suffix in ("weight", "bias") and key not in names:
        return f"{names[stem]}.{suffix}" if stem in names else None
    return names.get(key)


def _unnamed(key: str, block: Block) -> UnknownConversionError:
    return UnknownConversionError(f"the tensor '{block[key].pieces[0].name}' has no known Hugging Face name")
