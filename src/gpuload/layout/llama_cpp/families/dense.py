"""Llama, and the other decoders with plain attention and no experts. Mixtral is here too, since its GGUF is a llama."""

import struct
from typing import Any

from gpuload import lazy
from gpuload.errors import file_error
from gpuload.formats import DENSE
from gpuload.layout import Tensors
from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.family import (
    FOUR_NORMS,
    MIXTRAL_EXPERTS,
    SOFTMAX_ROUTER,
    TOP_NAMES,
    BuiltModel,
    Family,
    Wrapper,
    under,
)
from gpuload.layout.llama_cpp.getters import SLIDING, setting, sliding_layers
from gpuload.layout.llama_cpp.metadata import as_written, read_floats
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel
from gpuload.lazy import Lazy

# Llama and Mistral

# Mistral 7B v0.1 is the one published Mistral with a sliding window, which its GGUF leaves out.
_MISTRAL_V01 = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": 10000.0}
_MISTRAL_V01_WINDOW = 4096


def _llama_window(model: GgufModel) -> Any:
    stored = getters.sliding_window(model)
    if stored:
        return stored
    has_v01_sizes = all(model.settings.get(key) == value for key, value in _MISTRAL_V01.items())
    if has_v01_sizes and not model.get("expert_count"):
        return _MISTRAL_V01_WINDOW
    return None


def _llama_type(model: GgufModel) -> str:
    if getters.expert_count(model):
        return "mixtral"
    return "mistral" if _llama_window(model) else "llama"


def _attention_temperature(model: GgufModel) -> Any:
    """Ministral scales its queries by their position. None for the other Mistrals."""
    ollamas = model.get("rope.scaling_beta")
    return model.get("attention.temperature_scale", ollamas)


def _mistral3_type(model: GgufModel) -> str:
    return "mistral" if _attention_temperature(model) is None else "ministral3"


def _mistral3_rope(model: GgufModel) -> rope.Rope:
    parameters = rope.add_mscale(model, rope.whole_heads(model), stored_share=1.0)
    temperature = _attention_temperature(model)
    if temperature is not None:
        parameters["llama_4_scaling_beta"] = temperature
        parameters["original_max_position_embeddings"] = getters.original_context(model)
    return parameters


# Apertus's activation has these learned parameters. llama.cpp keeps them as settings, under "xielu.".
_XIELU_PARAMETERS = ("alpha_n", "alpha_p", "beta", "eps")
_ARRAY_OF_F32 = struct.pack("<II", 9, 6)  # GGUF's ids of those two types


def _xielu_parameters(built: BuiltModel) -> Tensors:
    """Return the parameters of each layer's activation, as tensors that lie in the GGUF's header."""
    tensors = {}
    for parameter in _XIELU_PARAMETERS:
        by_layer = _find_in_header(built, f"xielu.{parameter}", built.config.num_hidden_layers)
        shape = [1] if parameter.startswith("alpha") else []
        for layer, value in enumerate(lazy.unbind(by_layer)):
            tensors[f"model.layers.{layer}.mlp.act_fn.{parameter}"] = lazy.reshape(value, shape)
    return tensors


def _find_in_header(built: BuiltModel, key: str, length: int) -> Lazy:
    """Find an array of F32 in the metadata. It lies there just as a tensor would, so it can be loaded as one."""
    file = built.file
    stored = [tensor.pieces[0].stored[0] for tensor in built.stored.values()]
    header = file.read(0, min((tensor.offset for tensor in stored if tensor.blob == file), default=file.size))
    before_values = struct.pack("<Q", len(key)) + key.encode() + _ARRAY_OF_F32 + struct.pack("<Q", length)
    if before_values not in header:
        raise file_error(file, f"its {key} is not an F32 for each of {length} layers; convert the model again")
    offset = header.index(before_values) + len(before_values)
    return lazy.from_stored(lazy.Stored(file, offset, key, DENSE["F32"], (length,)))


# EXAONE

_EXAONE_32B_LAYERS = 64
_EXAONE_32B_WINDOW = 4096
_EXAONE_PERIOD = 4


def _exaone_window(model: GgufModel) -> Any:
    """Only the 32B model has a window, and llama.cpp knows that model by its depth."""
    default = _EXAONE_32B_WINDOW if len(model.layers) == _EXAONE_32B_LAYERS else None
    return model.get("attention.sliding_window", default) or None


# GLM


def _zip_rotated_rows(layer: GgufLayer) -> None:
    """GLM rotates neighbouring rows together. If it takes images, llama.cpp puts a head's even ones before its odd."""
    if "rope.dimension_sections" not in layer.settings:
        return
    for name, heads in undo.queries_and_keys(layer):
        head_dim = undo.require_rank(layer[name], 1, 2).shape[0] // heads
        rotated_dim = layer.count("rope.dimension_count")
        by_head = lazy.unflatten(layer[name], 0, [heads, head_dim])
        rotated, unrotated = lazy.split(by_head, 1, [rotated_dim, head_dim - rotated_dim])
        zipped = lazy.transpose_runs(rotated, 1, (1, 2, rotated_dim // 2, 1))
        layer[name] = lazy.flatten(lazy.cat([zipped, unrotated], 1), 0)


# Granite and Hunyuan, which have mixtures of experts too


def _granite_attention_scale(model: GgufModel) -> Any:
    return model.get("attention.scale") or model.head_dim**-0.5


GRANITE_FIELDS = {"attention_multiplier": _granite_attention_scale}
GRANITE_WITH_ROPE = {"rope.scaling.finetuned": True}  # Granite borrows this key to say whether it rotates at all
HUNYUAN_NAMES = under("self_attn", attn_q_norm="query_layernorm", attn_k_norm="key_layernorm")

# Muse Glimmer

_muse_layer_types = sliding_layers(4)


def _muse_theta_by_layer(model: GgufModel) -> list[float]:
    """Muse Glimmer's full layers do not rotate, which a base of 0 says."""
    theta = rope.whole_heads(model)["rope_theta"]
    return [theta if layer_type == SLIDING else 0 for layer_type in _muse_layer_types(model)]


def _muse_qk_scale(model: GgufModel) -> Any:
    """Muse Glimmer's Q and K norms have no weights. The converter makes some up, to carry this factor."""
    return as_written(read_floats(model.layers[0]["attn_q_norm.weight"])[0])


def _drop_qk_norms(layer: GgufLayer) -> None:
    layer.pop("attn_q_norm.weight", None)
    layer.pop("attn_k_norm.weight", None)


# OLMo 3 is OLMo 2 with a sliding window, and its GGUF is an olmo2.


def _olmo2_type(model: GgufModel) -> str:
    return "olmo3" if getters.sliding_window(model) else "olmo2"


def _olmo2_rope(model: GgufModel) -> rope.Rope:
    return rope.full_and_sliding(model) if getters.sliding_window(model) else rope.whole_heads(model)


FAMILIES = {
    "llama": Family(
        config={"model_type": _llama_type, "sliding_window": _llama_window},
        steps=undo.LLAMA,
        layer_names=MIXTRAL_EXPERTS,
        fixed_settings=SOFTMAX_ROUTER,
    ),
    "mistral3": Family(
        config={"model_type": _mistral3_type, "rope_parameters": _mistral3_rope},
        steps=undo.LLAMA,
        pre_tokenizer="tekken",
    ),
    "apertus": Family(
        config={"model_type": "apertus"},
        layer_names={"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"},
        harmless_settings=tuple(f"xielu.{name}" for name in _XIELU_PARAMETERS),  # they are loaded as weights
        model_tensors=_xielu_parameters,
    ),
    "arcee": Family(config={"model_type": "arcee"}, steps=undo.LLAMA),
    "command-r": Family(
        config={"model_type": "cohere", "logit_scale": setting("logit_scale", 1.0)}, pre_tokenizer="command-r"
    ),
    "cohere2": Family(config={"model_type": "cohere2", "layer_types": sliding_layers(4)}),
    "ernie4_5": Family(config={"model_type": "ernie4_5"}),
    "exaone4": Family(
        config={
            "model_type": "exaone4",
            "layer_types": sliding_layers(_EXAONE_PERIOD, window=_exaone_window),
            "sliding_window": _exaone_window,
            "sliding_window_pattern": lambda model: _EXAONE_PERIOD if _exaone_window(model) else None,
        }
    ),
    "glm4": Family(
        config={"model_type": "glm4", "rope_parameters": rope.partial_heads},
        steps=(*undo.SEPARATE_MATRICES, _zip_rotated_rows),
        layer_names={
            "ffn_up": "mlp.gate_up_proj",
            "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
        },
    ),
    "granite": Family(
        config={"model_type": "granite", **GRANITE_FIELDS},
        steps=undo.LLAMA,
        fixed_settings=GRANITE_WITH_ROPE,
    ),
    "hunyuan-dense": Family(config={"model_type": "hunyuan_v1_dense"}, layer_names=HUNYUAN_NAMES),
    "muse-glimmer": Family(
        config={
            "model_type": "muse_glimmer_text",
            "layer_types": _muse_layer_types,
            "layer_rope_theta": _muse_theta_by_layer,
            "qk_scale_factor": _muse_qk_scale,
        },
        steps=(*undo.LLAMA, _drop_qk_norms, undo.norms_minus_one(but="output_norm.weight")),
        layer_names=FOUR_NORMS,
        wrapper=Wrapper("muse_glimmer", "MuseGlimmerForConditionalGeneration"),
    ),
    "nemotron": Family(
        config={"model_type": "nemotron", "rope_parameters": rope.partial_heads},
        steps=(*undo.SEPARATE_MATRICES, undo.norms_minus_one()),
    ),
    "olmo": Family(
        config={"model_type": "olmo"},
        steps=undo.LLAMA,
        fixed_settings={"attention.layer_norm_epsilon": 1e-5},
        pre_tokenizer="gpt-2",
    ),
    "olmo2": Family(
        config={"model_type": _olmo2_type, "layer_types": sliding_layers(4), "rope_parameters": _olmo2_rope},
    ),
    "phi2": Family(
        config={"model_type": "phi", "rope_parameters": rope.partial_heads},
        layer_names={"attn_output": "self_attn.dense", **under("mlp", ffn_up="fc1", ffn_down="fc2")},
        top_names=TOP_NAMES | {"output_norm": "model.final_layernorm"},
        pre_tokenizer="gpt-2",
    ),
    "seed_oss": Family(config={"model_type": "seed_oss"}),
    "smollm3": Family(config={"model_type": "smollm3"}, steps=undo.LLAMA),
    "stablelm": Family(
        config={
            "model_type": "stablelm",
            "use_parallel_residual": lambda model: not model.has("ffn_norm.weight"),
            "rope_parameters": rope.partial_heads,
        },
        harmless_settings=("use_parallel_residual",),  # it is written as true when the configuration lacks it
    ),
    "starcoder2": Family(
        config=None,  # its sliding window is not recorded
        layer_names=under("mlp", ffn_up="c_fc", ffn_down="c_proj"),
        pre_tokenizer="starcoder",
    ),
}
