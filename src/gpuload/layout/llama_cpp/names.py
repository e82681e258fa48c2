"""Apply an architecture's table: undo its conversions block by block, and translate the names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gpuload.errors import fault, warn
from gpuload.layout.llama_cpp.architectures import ARCHITECTURES, Names
from gpuload.layout.llama_cpp.undo import Block, Settings, UnknownConversionError
from gpuload.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

# These belong to the configuration, and no Hugging Face checkpoint has them.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_BLOCK = re.compile(r"blk\.([0-9]+)\.(.+)")


def gguf_settings(metadata: Mapping[str, Any]) -> Settings:
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def has_llama_cpp_names(tensors: Tensors) -> bool:
    return any(name == "token_embd.weight" or _BLOCK.fullmatch(name) for name in tensors)


def hugging_face_form(tensors: Tensors, metadata: Mapping[str, Any], file: object, required: bool) -> Tensors | None:
    """None if the conversion is not known, and the file's own names will do."""
    try:
        return from_llama_cpp(tensors, metadata)
    except UnknownConversionError as error:
        if required:
            cause = f"its Hugging Face form is not known: {error}"
            raise fault(file, f"{cause}; names='stored' gives the file's own") from None
        if has_llama_cpp_names(tensors):
            warn(f"{file}: keeping llama.cpp's names and layout, as {error}; names='stored' pins them")
        return None


def from_llama_cpp(tensors: Tensors, metadata: Mapping[str, Any]) -> Tensors:
    """The Hugging Face checkpoint that a GGUF was converted from: all of it, or UnknownConversionError."""
    name = str(metadata.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise UnknownConversionError(f"gpuload has no table for the architecture '{name}'")
    architecture, settings = ARCHITECTURES[name], gguf_settings(metadata)
    blocks: dict[str | None, Block] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _BLOCK.fullmatch(key)
        layer, rest = match.groups() if match else (None, key)
        if rest not in ROPE_TENSORS:
            blocks[layer][rest] = tensor

    converted: Tensors = {}
    marker, marked_names = architecture.marked
    for layer, block in blocks.items():
        for step in architecture.steps:
            step(block, settings)
        prefix = "" if layer is None else f"{architecture.layers}.{layer}."
        table = architecture.top if layer is None else architecture.block | (marked_names if marker in block else {})
        converted |= {prefix + _translated(key, tensor, table): tensor for key, tensor in block.items()}
    return converted


def _translated(key: str, tensor: LazyTensor, table: Names) -> str:
    stem, _, suffix = key.rpartition(".")
    if "." in key and key in table:
        return table[key]
    if stem in table and suffix in ("weight", "bias"):
        return f"{table[stem]}.{suffix}"
    raise UnknownConversionError(f"the tensor '{tensor.pieces[0].name}' has no known Hugging Face name")
