"""transformers' `rope_parameters`, from a GGUF's settings and its tensors of frequencies."""

import math
from typing import Any

from gpuload.layout.llama_cpp.model import Model, floats

Rope = dict[str, Any]

# llama.cpp's keys under "rope.scaling.", and Ollama's.
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "mscale": "mscale",
    "mscale_all_dim": "mscale_all_dim",
}
_UNROTATED = 1e20  # llama.cpp stops a frequency by dividing it by 1e30


def rope(model: Model, theta: float = 10000.0, scaling: str = "linear") -> Rope:
    """For a model that rotates whole heads. `theta` and `scaling` stand in for keys that are absent."""
    rotated = model.get("rope.dimension_count")
    if rotated is not None and rotated != model.head_dim:
        raise ValueError(f"its rope.dimension_count rotates {rotated} of {model.head_dim} dimensions")
    return frequencies(model, theta, scaling)


def partial_rope(model: Model) -> Rope:
    rotated = model.get("rope.dimension_count", model.head_dim)
    return frequencies(model) | {"partial_rotary_factor": share(rotated, model.head_dim)}


def share(part: int, whole: int) -> float:
    """A factor for which `int(whole * factor)` is `part`."""
    factor = part / whole
    return factor if int(whole * factor) == part else math.nextafter(factor, 2)


def local_rope(model: Model, theta: float = 10000.0) -> Rope:
    """That of sliding layers, which is never scaled."""
    return {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", theta)}


def by_layer_type(full: Rope, sliding: Rope) -> Rope:
    return {"full_attention": full, "sliding_attention": sliding}


def global_and_local(model: Model) -> Rope:
    full = rope(model)
    return by_layer_type(full, local_rope(model, full["rope_theta"]))


def frequencies(model: Model, theta: float = 10000.0, scaling: str = "linear") -> Rope:
    """The base and its scaling, whatever share of a head is rotated."""
    plain: Rope = {"rope_type": "default", "rope_theta": model.get("rope.freq_base", theta)}
    kind = model.get("rope.scaling.type", scaling)
    factor = model.get("rope.scaling.factor", model.get("rope.scale_linear")) or 1.0
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    if model.has("rope_freqs.weight", "rope_factors_long.weight") and is_scaled:
        raise ValueError(f"it has both {kind} RoPE scaling and a tensor of frequencies")
    if model.has("rope_freqs.weight"):
        return plain | _from_divisors(floats(model.top["rope_freqs.weight"]), plain["rope_theta"])
    if model.has("rope_factors_long.weight"):
        return plain | _longrope(model)
    if kind == "yarn":
        return plain | {"rope_type": "yarn", "factor": factor} | _yarn(model, factor)
    if kind == "none" and factor != 1:  # the converter overwrites the kind for some architectures
        raise ValueError(f"its rope.scaling.factor is {factor}, and it does not say of what kind")
    if kind not in ("linear", "none"):
        raise ValueError(f"its RoPE scaling '{kind}' is unknown")
    return plain | {"rope_type": "linear", "factor": factor} if is_scaled else plain


def _yarn(model: Model, factor: float) -> Rope:
    yarn = {}
    for key, field in _YARN.items():
        if (value := model.get(f"rope.scaling.{key}")) is not None:
            yarn[field] = value
    # This key holds transformers' `attention_factor`, or else a multiplier that transformers and llama.cpp both pass
    # over. The published multipliers are those that would cancel YaRN's own factor.
    stored = model.get("rope.scaling.yarn_attn_factor")
    if stored and not math.isclose(stored * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-3):
        yarn["attention_factor"] = stored
    return yarn


def with_mscale(model: Model, parameters: Rope, stored_share: float) -> Rope:
    """`yarn_log_multiplier` is this share of `mscale_all_dim`. `mscale` is not stored; published models repeat that."""
    multiplier = model.get("rope.scaling.yarn_log_multiplier")
    if not multiplier or parameters["rope_type"] != "yarn":
        return parameters
    mscale = round(multiplier / stored_share, 7)
    return {"mscale": mscale, "mscale_all_dim": mscale} | parameters


def _longrope(model: Model) -> Rope:
    original = model["rope.scaling.original_context_length"]
    longrope = {
        "rope_type": "longrope",
        "long_factor": floats(model.top["rope_factors_long.weight"]),
        "short_factor": floats(model.top["rope_factors_short.weight"]),
        "original_max_position_embeddings": original,
    }
    # transformers works out the usual factor itself, and more precisely than it is stored.
    stretch = max(model["context_length"] / original, 1)
    usual = math.sqrt(1 + math.log(stretch) / math.log(original))
    stored = model.get("rope.scaling.attn_factor", usual)
    return longrope if math.isclose(stored, usual, rel_tol=1e-6) else longrope | {"attention_factor": stored}


def _from_divisors(divisors: list[float], theta: float) -> Rope:
    """`rope_freqs` holds the divisor of each frequency."""
    factor = max(divisors)
    if factor == min(divisors) == 1:
        return {}
    if factor < _UNROTATED:
        return _llama3(divisors, theta)
    rotated = divisors.count(1)
    if min(divisors[rotated:]) < _UNROTATED:
        raise ValueError("its rope_freqs are not those of proportional RoPE")
    return {"rope_type": "proportional", "partial_rotary_factor": share(rotated, len(divisors))}


def _llama3(divisors: list[float], theta: float) -> Rope:
    """Recover the parameters, taking the published frequency factors 1 and 4, and check that they fit."""
    factor = max(divisors)
    wavelengths = [2 * math.pi * theta ** (i / len(divisors)) for i in range(len(divisors))]
    blends = [(1 / divisor - 1 / factor) / (1 - 1 / factor) for divisor in divisors]
    pairs = list(zip(wavelengths, blends, strict=True))
    # A blended frequency gives the original context. If none is blended, any context between two wavelengths will do.
    contexts = [round(wavelength * (3 * blend + 1)) for wavelength, blend in pairs if 0 < blend < 1]
    contexts = contexts[:1] or [8192, *(math.floor(wavelength) for wavelength, blend in pairs if blend == 0)][:2]
    for context in contexts:
        expected = [min(max((context / wavelength - 1) / 3, 0), 1) for wavelength in wavelengths]
        if all(abs(want - blend) <= 1e-4 for want, blend in zip(expected, blends, strict=True)):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": context,
            }
    raise ValueError("its rope_freqs are not those of Llama 3's scaling")
