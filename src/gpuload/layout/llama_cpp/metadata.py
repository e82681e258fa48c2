"""A GGUF's settings: the metadata under its architecture's prefix, and the small tensors that stand in for some."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from gpuload import lazy
from gpuload.lazy import Lazy

_FLOAT32_DIGITS = 9  # enough to tell any two apart
_FLOAT32_RANGE = 1e38
_MOST_FLOATS = 1 << 16  # more than any model has experts or RoPE frequencies
# Ollama's converter has its own keys for some of llama.cpp's.
_OLLAMAS_KEYS = {
    "attention.chunk_size": "attention.sliding_window",
    "head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
# It also writes these where the original's configuration has no value.
_OLLAMAS_BLANKS = {"rope.scaling.type": ("", "default"), "rope.scaling.original_context_length": (0,)}


def gguf_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's metadata, without its prefix: "llama.block_count" becomes "block_count"."""
    settings = settings_under(f"{metadata.get('general.architecture')}.", metadata)
    for theirs, ours in _OLLAMAS_KEYS.items():
        if theirs in settings:
            settings.setdefault(ours, settings.pop(theirs))
    return {key: value for key, value in settings.items() if value not in _OLLAMAS_BLANKS.get(key, ())}


def settings_under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that start with `prefix`, without it. No other is read, as a vocabulary is slow to parse."""
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def as_list(value: Any) -> list[Any]:
    """Return the values of a setting, which may be a single one or a list by layer."""
    return value if type(value) is list else [value]


def as_written(value: Any) -> Any:
    """Undo float32's rounding of a setting: 9.999999747378752e-06 gives 1e-05, as config.json had it."""
    if type(value) is list:
        return [as_written(item) for item in value]
    if type(value) is not float or not abs(value) < _FLOAT32_RANGE:
        return value
    stored = struct.pack("f", value)
    for decimals in range(_FLOAT32_DIGITS):
        shorter = float(f"{value:.{decimals}e}")
        if struct.pack("f", shorter) == stored:
            return shorter
    return value


def read_floats(tensor: Lazy) -> list[float]:
    """Read a short F32 tensor that is still as it was stored."""
    count = math.prod(tensor.shape)
    if tensor.format != "F32" or not 0 < count <= _MOST_FLOATS:
        raise lazy.tensor_error(tensor, f"it is {tensor.format} {list(tensor.shape)}, not a short vector of F32")
    (stored,) = tensor.pieces[0].stored
    data = stored.blob.read(stored.offset, tensor.nbytes)
    stored.blob.store.require_unchanged(stored.blob, stored.name)
    return list(struct.unpack(f"<{count}f", data))
