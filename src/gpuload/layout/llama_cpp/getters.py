"""Getters: the functions that work out one field of a transformers configuration from a `GgufModel`.

The functions in the first half make a getter, as in `{"logit_scale": setting("logit_scale")}`.
"""

from collections.abc import Callable
from typing import Any

from gpuload.layout.llama_cpp.model import GgufModel

Getter = Callable[[GgufModel], Any]

UNSET = object()  # as a field's value, leaves it at its class's default
ROUTER = "ffn_gate_inp.weight"  # [experts, hidden]; the layers that have it are the sparse ones
FULL = "full_attention"
SLIDING = "sliding_attention"

_EXPERTS_DOWN = ("ffn_down_exps.weight", "ffn_down.0.weight")  # the second is in old files

# Functions that make a getter


def setting(key: str, default: Any = UNSET) -> Getter:
    """Make a getter of a setting, which gives `default` if the setting is absent."""
    return lambda model: model.get(key, default)


def required(key: str) -> Getter:
    """Make a getter of a setting that must be there."""
    return lambda model: model[key]


def optional(key: str, default: Any = None) -> Getter:
    """Make a getter of a setting that 0 switches off, where transformers wants None."""
    return lambda model: model.get(key, default) or None


def per_layer(key: str) -> Getter:
    """Make a getter of each layer's value of a setting."""
    return lambda model: model.by_layer(key)


def of_first_layer(key: str) -> Getter:
    """Make a getter of the first layer's value of a setting."""
    return lambda model: model.by_layer(key)[0]


def has(*tensors: str) -> Getter:
    """Make a getter of whether the model has any of these tensors."""
    return lambda model: model.has(*tensors)


def rows(*tensors: str) -> Getter:
    """Make a getter of the first size of whichever of these tensors the model has."""
    return lambda model: model.shape(*tensors)[0] if model.has(*tensors) else UNSET


def columns(*tensors: str) -> Getter:
    """Make a getter of the last size of whichever of these tensors the model has."""
    return lambda model: model.shape(*tensors)[-1] if model.has(*tensors) else UNSET


def layer_kinds(tensor: str, *, having: str, lacking: str) -> Getter:
    """Make a getter of each layer's kind, which depends on whether the layer has `tensor`."""
    return lambda model: [having if tensor in layer else lacking for layer in model.layers]


def token_id(name: str) -> Getter:
    """Make a getter of a special token's id. It gives None unless the embedding has a row for the token."""

    def get(model: GgufModel) -> int | None:
        token = model.metadata.get(f"tokenizer.ggml.{name}_token_id")
        if type(token) is int and 0 <= token < vocab_size(model):
            return token
        return None

    return get


def epsilon(usual_key: str, other_key: str) -> Getter:
    """Make a getter of a norm's epsilon, which the converter may write under either key."""

    def get(model: GgufModel) -> float:
        other = model.get(other_key)
        if other is None:
            return float(model[usual_key])
        return float(model.get(usual_key, other))

    return get


sliding_window = optional("attention.sliding_window")


def sliding_layers(period: int = 0, *, full_first: bool = False, window: Getter = sliding_window) -> Getter:
    """Make a getter of `layer_types`, for a model whose layers have either a sliding window or full attention.

    Args:
        period: One layer in this many is full, unless the file gives a pattern. With 0, none is.
        full_first: Whether that is the first layer of each period, rather than the last.
        window: Gives the size of the window. If there is none, every layer is full.
    """

    def get(model: GgufModel) -> list[str]:
        key = "attention.sliding_window_pattern"
        pattern = model.get_raw(key, period)  # a period, or whether each layer slides
        layer_count = len(model.layers)
        if not window(model):
            return [FULL] * layer_count
        if type(pattern) is list:
            return [SLIDING if slides else FULL for slides in model.by_layer(key)]
        if not pattern:
            return [SLIDING] * layer_count
        full_place = 0 if full_first else pattern - 1
        return [FULL if number % pattern == full_place else SLIDING for number in range(layer_count)]

    return get


# Getters


def vocab_size(model: GgufModel) -> int:
    return model.shape("token_embd.weight")[0]


def is_bidirectional(model: GgufModel) -> bool:
    return not model.get("attention.causal", True)


def original_context(model: GgufModel) -> Any:
    """The context length that the model had before its RoPE was scaled, if it ever was."""
    return model.get("rope.scaling.original_context_length") or model["context_length"]


def rotating_layers(model: GgufModel, default: list[bool] | None = None) -> list[int]:
    """Return transformers' `no_rope_layers`, which despite its name has 1 for each layer that uses RoPE."""
    return [int(rotates) for rotates in model.by_layer("attention.rope_pattern", default)]


def expert_count(model: GgufModel) -> int:
    """The number of routed experts. With no router there are none, though the converter may write a default."""
    claimed = model.get("expert_count")
    if not model.has(ROUTER):
        return 0
    routed = model.shape(ROUTER)[0]
    if claimed != routed:
        raise ValueError(f"its metadata claims {claimed} experts, and its router has {routed}")
    return routed


def experts_per_token(model: GgufModel) -> Any:
    if model.has(ROUTER):
        return model["expert_used_count"]
    return model.get("expert_used_count", UNSET)


expert_width = columns(*_EXPERTS_DOWN)


def shared_expert_count(model: GgufModel) -> int:
    """Shared experts are stored as one MLP, which is that many times as wide as a routed expert."""
    if not model.has("ffn_down_shexp.weight"):
        return 0
    shared_width = model.shape("ffn_down_shexp.weight")[-1]
    routed_width = model.shape(*_EXPERTS_DOWN)[-1]
    return max(shared_width // routed_width, 1)


def dense_layers(model: GgufModel) -> list[int]:
    """The numbers of the layers that have no experts."""
    return [number for number, layer in enumerate(model.layers) if ROUTER not in layer]


def ssm_head_dim(model: GgufModel) -> Any:
    """Where a state-space layer has heads, `ssm.time_step_rank` is their number."""
    return model["ssm.inner_size"] // model["ssm.time_step_rank"]
