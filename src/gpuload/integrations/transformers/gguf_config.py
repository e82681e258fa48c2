"""A transformers configuration, and the stop tokens, from a GGUF alone."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpuload.checkpoint import Checkpoint, gguf_tensors, origin_of
from gpuload.errors import CheckpointError, fault, listing, warn
from gpuload.layout.llama_cpp import keys
from gpuload.layout.llama_cpp.fields import Fields, fields_of, value_of
from gpuload.layout.llama_cpp.model import Model, UnknownConversionError
from gpuload.layout.llama_cpp.names import family_of

# Chat models end a turn with one of these, and a GGUF's eos_token_id names a single token.
_STOP_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_STOP_TEXTS |= {"<turn|>", "<|eot|>", "<|eom|>"}
_CONTROL_TOKEN = 3
_GPT_OSS = ("gpt-oss", "gptoss")

_NONSENSE = (LookupError, ValueError, TypeError, ArithmeticError)  # what metadata of the wrong kind leads to
# Settings that no shape would show to be wrong.
_COMPARED = {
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


def declared_fields(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


def config_fields(checkpoint: Checkpoint, config_classes: Any) -> Fields:
    """`model_type` and the arguments of its class, which `config_classes` gives by that type."""
    origin = origin_of(checkpoint)
    architecture = checkpoint.metadata.get("general.architecture")
    try:
        family = family_of(checkpoint.metadata)
        if family.config is None:
            raise ValueError(f"a {architecture} GGUF does not record all of it")
        model = Model(gguf_tensors(checkpoint), checkpoint.metadata)
        model_type = value_of(family.config["model_type"], model)
        if model_type not in config_classes:
            raise fault(origin.blob, f"this transformers has no model of type '{model_type}'; upgrade it")
        fields = fields_of(model, family.config, declared_fields(config_classes[model_type]))
        unknown = keys.unknown_keys(model, family)
    except CheckpointError:
        raise
    except UnknownConversionError as error:
        raise fault(origin.blob, f"its model cannot be built: {error}") from None
    except keys.UnappliedKeyError as error:
        raise fault(origin.blob, f"{error}; gpuload.load gives its weights, for a module that can") from None
    except _NONSENSE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        remedy = "pass config= (the original model's folder or Hub id), or put its config.json beside the file"
        raise fault(origin.blob, f"its configuration cannot be built, as {cause}; {remedy}") from None
    if unknown:
        names = listing(f"{architecture}.{key}" for key in unknown)
        warn(f"{origin.blob}: gpuload does not know its {names}, so the model may differ from the original")
    # A few classes insist on a number for a token that the file does not name.
    for field in dataclasses.fields(config_classes[model_type]):
        if field.type is int and field.name.endswith("_token_id") and fields.get(field.name) is None:
            fields.pop(field.name, None)
    return fields | {"model_type": model_type}


def warn_of_contradictions(checkpoint: Checkpoint, config: Any) -> None:
    """`config` is the text part of a config.json that lies beside the GGUF, and may be another model's."""
    found = []
    with suppress(*_NONSENSE):  # then config.json is the only account there is
        model = Model(gguf_tensors(checkpoint), checkpoint.metadata)
        for key, configured in _configured(config).items():
            stored = model.stored(key)
            if key == "rope.scaling.factor" and not stored:
                stored = model.get("rope.scale_linear") or 1
            if isinstance(stored, int | float) and not math.isclose(stored, configured or 0, rel_tol=1e-5):
                found.append(f"{key} is {stored}, not {configured}")
    if found:
        remedy = "config.json is used; move it away to use the file's own settings"
        warn(f"{origin_of(checkpoint).blob} contradicts the config.json beside it: its {'; '.join(found)}. {remedy}")


def _configured(config: Any) -> dict[str, Any]:
    """What llama.cpp's converter would write for it."""
    saved = config.to_dict()
    values = {key: saved[field] for key, field in _COMPARED.items() if field in saved}
    if saved.get("is_causal") is False or saved.get("use_bidirectional_attention") is True:
        values["attention.causal"] = False
    elif any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        values["attention.causal"] = True
    rope = saved.get("rope_parameters") or {}
    rope = rope.get("full_attention", rope)
    if "rope_theta" in rope and "alpha" not in rope:  # the converter folds that into the base
        values["rope.freq_base"] = rope["rope_theta"]
        values["rope.scaling.factor"] = rope["factor"] if rope.get("rope_type") in ("linear", "yarn") else 1
    return values


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    named = [metadata.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")]
    texts, kinds = metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ())
    # In gpt-oss, <|end|> closes a message within a turn.
    stops = {"<|return|>", "<|call|>"} if metadata.get("general.architecture") in _GPT_OSS else _STOP_TEXTS
    spelled = [
        n for n, (text, kind) in enumerate(zip(texts, kinds, strict=False)) if kind == _CONTROL_TOKEN and text in stops
    ]
    return [token for token in named if type(token) is int] + spelled
