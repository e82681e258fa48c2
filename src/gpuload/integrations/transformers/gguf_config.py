"""A transformers configuration, and the stop tokens, from a GGUF alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gpuload.checkpoint import Checkpoint, origin_of, rope_tensors
from gpuload.errors import fault
from gpuload.layout.llama_cpp.names import gguf_settings
from gpuload.weights import load

Fields = dict[str, Any]

_FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Chat models end a turn with one of these, and a GGUF's eos_token_id names a single token.
_STOP_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_CONTROL_TOKEN = 3
# Mistral 7B v0.1 is the one published Mistral with a sliding window, which its GGUF leaves out.
_MISTRAL_V01 = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": 10000.0}


class _Model:
    """A GGUF's settings and tensors, as the families below ask for them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        # 1e-05 was stored as the nearest float32.
        self.settings: Fields = {
            key: float(str(np.float32(value))) if type(value) is float else value
            for key, value in gguf_settings(checkpoint.metadata).items()
        }
        self.heads = self.settings["attention.head_count"]
        self.head_dim = self.settings.get("attention.key_length") or self.settings["embedding_length"] // self.heads

    def has(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.checkpoint)

    def shape(self, glob: str) -> tuple[int, ...]:
        return next(iter(self.checkpoint.select(glob).values())).shape

    def rope_tensor(self, name: str) -> list[float] | None:
        rope = rope_tensors(self.checkpoint)
        if name not in rope:
            return None
        return load(rope.select(name), "cpu", torch.float32, progress=False)[name].tolist()

    def rope(self, theta: float = 10000.0, partial: bool = False) -> Fields:
        settings = self.settings
        rope: Fields = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", theta)}
        rotated = settings.get("rope.dimension_count", self.head_dim)
        if rotated != self.head_dim and not partial:
            raise ValueError(f"it rotates {rotated} of {self.head_dim} dimensions")
        kind = settings.get("rope.scaling.type", "linear")
        factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear")) or 1.0
        if divisors := self.rope_tensor("rope_freqs.weight"):
            rope |= _llama3_rope(divisors, rope["rope_theta"])
        elif long := self.rope_tensor("rope_factors_long.weight"):
            rope |= {
                "rope_type": "longrope",
                "long_factor": long,
                "short_factor": self.rope_tensor("rope_factors_short.weight"),
                "original_max_position_embeddings": settings["rope.scaling.original_context_length"],
            }
        elif kind == "yarn":
            given = {
                new: settings[f"rope.scaling.{old}"] for old, new in _YARN.items() if f"rope.scaling.{old}" in settings
            }
            rope |= {"rope_type": "yarn", "factor": factor, **given}
        elif kind == "linear" and factor != 1:
            rope |= {"rope_type": "linear", "factor": factor}
        elif kind not in ("linear", "none"):
            raise ValueError(f"its RoPE scaling '{kind}' is unknown")
        return rope | ({"partial_rotary_factor": rotated / self.head_dim} if partial else {})

    def decoder(self, model_type: str, **fields: Any) -> Fields:
        return {
            "model_type": model_type,
            **{new: self.settings[old] for old, new in _FIELDS.items()},
            "num_key_value_heads": self.settings.get("attention.head_count_kv", self.heads),
            "head_dim": self.head_dim,
            "vocab_size": self.shape("*.embed_tokens.weight")[0],
            "attention_bias": self.has("q_proj.bias"),
            "rope_parameters": fields.pop("rope_parameters", None) or self.rope(),
            **fields,
        }

    def experts(self, count_field: str) -> Fields:
        return {count_field: self.settings["expert_count"], "num_experts_per_tok": self.settings["expert_used_count"]}


def _llama3_rope(divisors: list[float], theta: float) -> Fields:
    """Recover the parameters from each frequency's divisor, taking the published 1 and 4, and check that they fit."""
    factor = max(divisors)
    if factor == min(divisors) == 1:
        return {}
    wavelengths = [2 * math.pi * theta ** (i / len(divisors)) for i in range(len(divisors))]
    blends = [(1 / divisor - 1 / factor) / (1 - 1 / factor) for divisor in divisors]
    original = next((round(w * (3 * b + 1)) for w, b in zip(wavelengths, blends, strict=True) if 0 < b < 1), 8192)
    if any(abs(min(max((original / w - 1) / 3, 0), 1) - b) > 1e-4 for w, b in zip(wavelengths, blends, strict=True)):
        raise ValueError("its rope_freqs are not those of Llama 3's scaling")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": original,
    }


def _llama(model: _Model) -> Fields:
    window = model.settings.get("attention.sliding_window") or None
    if model.settings.get("expert_count"):
        return model.decoder("mixtral", sliding_window=window, **model.experts("num_local_experts"))
    if window or _MISTRAL_V01.items() <= model.settings.items():
        return model.decoder("mistral", sliding_window=window or 4096)
    return model.decoder("llama", mlp_bias=model.has("up_proj.bias"))


def _qwen_moe(model: _Model, model_type: str, **fields: Any) -> Fields:
    layers = range(model.settings["block_count"])
    return model.decoder(
        model_type,
        moe_intermediate_size=model.shape("*.experts.*down_proj*")[-1],
        mlp_only_layers=[n for n in layers if f"model.layers.{n}.mlp.gate.weight" not in model.checkpoint],
        norm_topk_prob=model.settings.get("expert_weights_norm", model_type == "qwen3_moe"),
        **model.experts("num_experts"),
        **fields,
    )


def _gemma(model: _Model, model_type: str, layers_of_27b: int, **fields: Any) -> Fields:
    settings = model.settings
    is_27b = settings["block_count"] == layers_of_27b
    return model.decoder(
        model_type,
        query_pre_attn_scalar=settings["embedding_length"] // model.heads if is_27b else model.head_dim,
        attn_logit_softcapping=settings.get("attn_logit_softcapping") or None,
        final_logit_softcapping=settings.get("final_logit_softcapping") or None,
        sliding_window=settings.get("attention.sliding_window", 4096),
        **fields,
    )


def _gemma3(model: _Model) -> Fields:
    settings = model.settings
    period = settings.get("attention.sliding_window_pattern", 6) if "attention.sliding_window" in settings else 1
    kinds = ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(settings["block_count"])]
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10000.0)}
    rope = {"full_attention": model.rope(theta=1e6), "sliding_attention": local}
    return _gemma(model, "gemma3_text", 62, layer_types=kinds, rope_parameters=rope)


FAMILIES: dict[str, Callable[[_Model], Fields]] = {
    "llama": _llama,
    "qwen2": lambda model: model.decoder("qwen2"),
    "qwen3": lambda model: model.decoder("qwen3"),
    "qwen2moe": lambda model: _qwen_moe(
        model,
        "qwen2_moe",
        shared_expert_intermediate_size=model.shape("*.shared_expert.down_proj.weight")[-1],
        qkv_bias=model.has("q_proj.bias"),
    ),
    "qwen3moe": lambda model: _qwen_moe(model, "qwen3_moe"),
    "olmoe": lambda model: model.decoder(
        "olmoe", clip_qkv=model.settings.get("attention.clamp_kqv"), **model.experts("num_experts")
    ),
    "gemma2": lambda model: _gemma(model, "gemma2", 46),
    "gemma3": _gemma3,
    "phi3": lambda model: model.decoder(
        "phi3",
        rope_parameters=model.rope(partial=True),
        original_max_position_embeddings=model.settings.get(
            "rope.scaling.original_context_length", model.settings["context_length"]
        ),
        sliding_window=model.settings.get("attention.sliding_window") or None,
    ),
    "gpt2": lambda model: {
        "model_type": "gpt2",
        "vocab_size": model.shape("*.wte.weight")[0],
        "n_positions": model.shape("*.wpe.weight")[0],
        "n_embd": model.settings["embedding_length"],
        "n_inner": model.settings["feed_forward_length"],
        "n_layer": model.settings["block_count"],
        "n_head": model.heads,
        "layer_norm_epsilon": model.settings["attention.layer_norm_epsilon"],
    },
}


def config_fields(checkpoint: Checkpoint) -> Fields:
    """`model_type` and the arguments of its configuration class."""
    architecture = str(checkpoint.metadata.get("general.architecture"))
    try:
        if architecture not in FAMILIES:
            raise ValueError(f"a {architecture} GGUF does not record all of it")
        fields = FAMILIES[architecture](_Model(checkpoint))
    except (KeyError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        remedy = "pass config= (the original model's folder or Hub id), or put its config.json beside the file"
        raise fault(origin_of(checkpoint).blob, f"its configuration cannot be built, as {cause}; {remedy}") from None
    for field, key in ("bos_token_id", "bos"), ("eos_token_id", "eos"), ("pad_token_id", "padding"):
        token = checkpoint.metadata.get(f"tokenizer.ggml.{key}_token_id")
        fields[field] = token if type(token) is int and 0 <= token < fields["vocab_size"] else None
    return fields | {"tie_word_embeddings": "lm_head.weight" not in checkpoint}


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    named = [metadata.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")]
    texts, kinds = metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ())
    # In gpt-oss, <|end|> closes a message within a turn.
    stops = {"<|return|>", "<|call|>"} if metadata.get("general.architecture") == "gpt-oss" else _STOP_TEXTS
    spelled = [
        n for n, (text, kind) in enumerate(zip(texts, kinds, strict=False)) if kind == _CONTROL_TOKEN and text in stops
    ]
    return [token for token in named if type(token) is int] + spelled
