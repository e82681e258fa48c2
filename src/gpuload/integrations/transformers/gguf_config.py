"""A transformers configuration from a GGUF alone."""

import dataclasses
import math
from typing import Any

from gpuload.checkpoint import Checkpoint, gguf_tensors, origin_of
from gpuload.errors import CheckpointError, file_error, listing
from gpuload.layout.llama_cpp.families import require_family
from gpuload.layout.llama_cpp.family import declared_fields
from gpuload.layout.llama_cpp.hf_config import Fields, UnappliedKeyError, fields_of, unknown_keys, value_of
from gpuload.layout.llama_cpp.metadata import as_written, gguf_settings
from gpuload.layout.llama_cpp.model import GgufModel, UnknownConversionError

# What a getter raises if a setting is missing, or of the wrong kind.
_BAD_METADATA = (LookupError, ValueError, TypeError, ArithmeticError)

# The settings that no shape would show to be wrong, and their fields in config.json.
_COMPARED_FIELDS = {
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}
_FLOAT32_TOLERANCE = 1e-5


def config_fields(checkpoint: Checkpoint, config_classes: Any) -> Fields:
    """Work out what the model's config.json would hold, from a GGUF's metadata and shapes.

    Args:
        checkpoint: An open GGUF.
        config_classes: transformers' configuration classes, by model type.
    """
    file = origin_of(checkpoint).blob
    try:
        return _config_fields(checkpoint, config_classes)
    except CheckpointError:  # it is a ValueError too, and already says all
        raise
    except UnknownConversionError as error:
        raise file_error(file, f"its model cannot be built: {error}") from None
    except UnappliedKeyError as error:
        raise file_error(file, f"{error}; gpuload.load gives its weights, for a module that can") from None
    except _BAD_METADATA as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        remedy = "pass config= (the original model's folder or Hub id), or put its config.json beside the file"
        raise file_error(file, f"its configuration cannot be built, as {cause}; {remedy}") from None


def _config_fields(checkpoint: Checkpoint, config_classes: Any) -> Fields:
    file = origin_of(checkpoint).blob
    architecture = checkpoint.metadata.get("general.architecture")
    family = require_family(checkpoint.metadata)
    if family.config is None:
        raise ValueError(f"a {architecture} GGUF does not record all of it")

    model = GgufModel(gguf_tensors(checkpoint), checkpoint.metadata)
    model_type = value_of(family.config["model_type"], model)
    if model_type not in config_classes:
        raise file_error(file, f"this transformers has no model of type '{model_type}'; upgrade it")
    config_class = config_classes[model_type]
    fields = fields_of(model, family.config, declared_fields(config_class))

    unknown = unknown_keys(model, family)
    if unknown:
        names = listing(f"{architecture}.{key}" for key in unknown)
        raise ValueError(f"gpuload does not know what its {names} would change")

    # A few classes insist on a number for a token that the file does not name. They keep their default.
    for field in dataclasses.fields(config_class):
        if field.type is int and field.name.endswith("_token_id") and fields.get(field.name) is None:
            fields.pop(field.name, None)
    return fields | {"model_type": model_type}


def require_agreement(checkpoint: Checkpoint, config: Any) -> None:
    """Compare a GGUF's settings with the config.json beside it, which may be another model's.

    Args:
        checkpoint: An open GGUF.
        config: The text model's part of that configuration.
    """
    settings = gguf_settings(checkpoint.metadata)
    if not settings.get("rope.scaling.factor"):
        settings["rope.scaling.factor"] = settings.get("rope.scale_linear") or 1

    contradictions = []
    for key, configured in _as_settings(config).items():
        stored = as_written(settings.get(key))
        if _contradicts(stored, configured):
            contradictions.append(f"{key} is {stored}, not {configured}")
    if contradictions:
        cause = f"it contradicts the config.json beside it, as its {' and its '.join(contradictions)}"
        remedy = "move config.json away to use the file's own settings, or pass it as config= to use it all the same"
        raise file_error(origin_of(checkpoint).blob, f"{cause}; {remedy}")


def _contradicts(stored: Any, configured: Any) -> bool:
    """Whether two single numbers differ. A field that is None is switched off, as a setting of 0 is."""
    if configured is None:
        configured = 0
    if not isinstance(stored, int | float) or not isinstance(configured, int | float):
        return False
    return not math.isclose(stored, configured, rel_tol=_FLOAT32_TOLERANCE)


def _as_settings(config: Any) -> dict[str, Any]:
    """What llama.cpp's converter would write for a configuration, as far as it is to be compared."""
    fields = config.to_dict()
    settings = {key: fields[field] for key, field in _COMPARED_FIELDS.items() if field in fields}

    if fields.get("is_causal") is False or fields.get("use_bidirectional_attention") is True:
        settings["attention.causal"] = False
    elif any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        settings["attention.causal"] = True

    rope = fields.get("rope_parameters") or {}
    rope = rope.get("full_attention", rope) or {}
    if "rope_theta" in rope and "alpha" not in rope:  # the converter folds Hunyuan's alpha into the base
        has_stored_factor = rope.get("rope_type") in ("linear", "yarn")
        settings["rope.freq_base"] = rope["rope_theta"]
        settings["rope.scaling.factor"] = rope.get("factor") if has_stored_factor else 1
    return settings
