"""transformers' `rope_parameters`, from a GGUF's settings and its tensors of frequencies."""

import math
from typing import Any

from gpuload.layout.llama_cpp.getters import FULL, SLIDING
from gpuload.layout.llama_cpp.metadata import read_floats
from gpuload.layout.llama_cpp.model import GgufModel

Rope = dict[str, Any]

DEFAULT_THETA = 10000.0  # llama.cpp's, for a file that gives no base

# From the keys under "rope.scaling." to transformers' parameters.
_YARN_PARAMETERS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    # Ollama's
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "mscale": "mscale",
    "mscale_all_dim": "mscale_all_dim",
}
_FLOAT32_DECIMALS = 7
_STOPPED = 1e20  # llama.cpp stops a frequency by dividing it by 1e30, so a divisor above this means that

# The values in every published model with Llama 3's scaling. A GGUF does not record them.
_LOW_FREQ_FACTOR = 1.0
_HIGH_FREQ_FACTOR = 4.0
_LLAMA3_CONTEXT = 8192
_BLEND_TOLERANCE = 1e-4  # the divisors are float32


def whole_heads(model: GgufModel, theta: float = DEFAULT_THETA, scaling: str = "linear") -> Rope:
    """The RoPE parameters of a model that rotates all of each head. The arguments are as for `frequencies`."""
    rotated = model.get("rope.dimension_count")
    if rotated is not None and rotated != model.head_dim:
        raise ValueError(f"its rope.dimension_count rotates {rotated} of {model.head_dim} dimensions")
    return frequencies(model, theta, scaling)


def partial_heads(model: GgufModel) -> Rope:
    """The RoPE parameters of a model that may rotate only the first dimensions of each head."""
    rotated = model.get("rope.dimension_count", model.head_dim)
    return frequencies(model) | {"partial_rotary_factor": rotary_factor(rotated, model.head_dim)}


def unscaled_local(model: GgufModel, theta: float = DEFAULT_THETA) -> Rope:
    """The RoPE parameters of the layers with a sliding window, where they have a base of their own."""
    return {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", theta)}


def by_layer_type(*, full: Rope, sliding: Rope) -> Rope:
    return {FULL: full, SLIDING: sliding}


def full_and_sliding(model: GgufModel) -> Rope:
    """The RoPE parameters by layer type, where sliding layers are unscaled and by default share the full ones' base."""
    full = whole_heads(model)
    return by_layer_type(full=full, sliding=unscaled_local(model, full["rope_theta"]))


def rotary_factor(part: int, whole: int) -> float:
    """Return `part / whole`, rounded up if need be so that transformers' `int(whole * factor)` gives `part` back."""
    ratio = part / whole
    if int(whole * ratio) == part:
        return ratio
    return math.nextafter(ratio, math.inf)


def frequencies(model: GgufModel, theta: float = DEFAULT_THETA, scaling: str = "linear") -> Rope:
    """The RoPE parameters for the base and its scaling, however much of a head is rotated.

    Args:
        model: The GGUF.
        theta: The base, if the file gives none.
        scaling: The kind of scaling, if the file gives none.
    """
    theta = model.get("rope.freq_base", theta)
    kind = model.get("rope.scaling.type", scaling)
    old_files_factor = model.get("rope.scale_linear")
    factor = model.get("rope.scaling.factor", old_files_factor) or 1.0
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    if is_scaled and model.has("rope_freqs.weight", "rope_factors_long.weight"):
        raise ValueError(f"it has both {kind} RoPE scaling and a tensor of frequencies")

    unscaled: Rope = {"rope_type": "default", "rope_theta": theta}
    if model.has("rope_freqs.weight"):
        return unscaled | _from_divisors(read_floats(model.top["rope_freqs.weight"]), theta)
    if model.has("rope_factors_long.weight"):
        return unscaled | _longrope(model)
    if kind == "yarn":
        return unscaled | _yarn(model, factor)
    if kind not in ("linear", "none"):
        raise ValueError(f"its RoPE scaling '{kind}' is unknown")
    if factor == 1:
        return unscaled
    if kind == "none":  # the converter overwrites the kind for some architectures
        raise ValueError(f"its rope.scaling.factor is {factor}, and it does not say of what kind")
    return unscaled | {"rope_type": "linear", "factor": factor}


def _yarn(model: GgufModel, factor: float) -> Rope:
    parameters = {"rope_type": "yarn", "factor": factor}
    for key, parameter in _YARN_PARAMETERS.items():
        value = model.get(f"rope.scaling.{key}")
        if value is not None:
            parameters[parameter] = value

    # This key holds transformers' `attention_factor`, or else a multiplier that transformers and llama.cpp both pass
    # over. The published multipliers are those that would cancel YaRN's own factor.
    stored = model.get("rope.scaling.yarn_attn_factor")
    if stored:
        yarns_own_factor = 1 + 0.1 * math.log(factor)
        if not math.isclose(stored * yarns_own_factor, 1, rel_tol=1e-3):
            parameters["attention_factor"] = stored
    return parameters


def add_mscale(model: GgufModel, parameters: Rope, stored_share: float) -> Rope:
    """Add YaRN's `mscale_all_dim`, of which `yarn_log_multiplier` is `stored_share`.

    `mscale` is not stored. In published models it is equal to `mscale_all_dim`.
    """
    multiplier = model.get("rope.scaling.yarn_log_multiplier")
    if not multiplier or parameters["rope_type"] != "yarn":
        return parameters
    mscale = round(multiplier / stored_share, _FLOAT32_DECIMALS)
    return {"mscale": mscale, "mscale_all_dim": mscale} | parameters


def _longrope(model: GgufModel) -> Rope:
    original_context = model["rope.scaling.original_context_length"]
    parameters = {
        "rope_type": "longrope",
        "long_factor": read_floats(model.top["rope_factors_long.weight"]),
        "short_factor": read_floats(model.top["rope_factors_short.weight"]),
        "original_max_position_embeddings": original_context,
    }
    # transformers works out the usual factor itself, and more precisely than it is stored.
    stretch = max(model["context_length"] / original_context, 1)
    usual = math.sqrt(1 + math.log(stretch) / math.log(original_context))
    stored = model.get("rope.scaling.attn_factor", usual)
    if not math.isclose(stored, usual, rel_tol=1e-6):
        parameters["attention_factor"] = stored
    return parameters


def _from_divisors(divisors: list[float], theta: float) -> Rope:
    """Recover the scaling from the tensor `rope_freqs`, which holds a divisor for each frequency."""
    if set(divisors) == {1}:
        return {}
    if max(divisors) < _STOPPED:
        return _llama3(divisors, theta)
    # Proportional RoPE keeps the first frequencies, and stops the rest.
    kept = divisors.count(1)
    if min(divisors[kept:]) < _STOPPED:
        raise ValueError("its rope_freqs are not those of proportional RoPE")
    return {"rope_type": "proportional", "partial_rotary_factor": rotary_factor(kept, len(divisors))}


def _llama3(divisors: list[float], theta: float) -> Rope:
    """Recover the parameters of Llama 3's scaling, and check that they give these divisors.

    That scaling keeps the short wavelengths, stretches the long ones by `factor`, and blends the two in between. A
    frequency's *blend* is 1 where it is kept, and 0 where it is stretched in full.
    """
    factor = max(divisors)
    wavelengths = [2 * math.pi * theta ** (index / len(divisors)) for index in range(len(divisors))]
    blends = [(1 / divisor - 1 / factor) / (1 - 1 / factor) for divisor in divisors]
    for context in _likely_contexts(wavelengths, blends):
        expected = [_blend(wavelength, context) for wavelength in wavelengths]
        if all(abs(ours - stored) <= _BLEND_TOLERANCE for ours, stored in zip(expected, blends, strict=True)):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": _LOW_FREQ_FACTOR,
                "high_freq_factor": _HIGH_FREQ_FACTOR,
                "original_max_position_embeddings": context,
            }
    raise ValueError("its rope_freqs are not those of Llama 3's scaling")


def _blend(wavelength: float, original_context: int) -> float:
    turns = original_context / wavelength
    blend = (turns - _LOW_FREQ_FACTOR) / (_HIGH_FREQ_FACTOR - _LOW_FREQ_FACTOR)
    return min(max(blend, 0), 1)


def _likely_contexts(wavelengths: list[float], blends: list[float]) -> list[int]:
    """The original context lengths that could have given these blends, best first."""
    stretched = []
    for wavelength, blend in zip(wavelengths, blends, strict=True):
        if 0 < blend < 1:  # then `_blend` can be inverted
            turns = _LOW_FREQ_FACTOR + blend * (_HIGH_FREQ_FACTOR - _LOW_FREQ_FACTOR)
            return [round(wavelength * turns)]
        if blend == 0:
            stretched.append(math.floor(wavelength))
    # No frequency is blended, so any context just below the first stretched wavelength will do.
    return [_LLAMA3_CONTEXT, *stretched[:1]]
