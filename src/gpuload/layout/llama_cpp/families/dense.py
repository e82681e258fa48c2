"""Llama, and the other decoders with plain attention and mostly no experts."""

from typing import Any

from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.family import FOUR_NORMS, MIXTRAL, SOFTMAX, TOP, Family, mlp, under
from gpuload.layout.llama_cpp.fields import UNSET, sliding_layers
from gpuload.layout.llama_cpp.model import Block, Model, as_written, floats

# Mistral 7B v0.1 is the one published Mistral with a sliding window, which its GGUF leaves out.
_MISTRAL_V01 = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": 10000.0}


def _llama_window(model: Model) -> int | None:
    is_v01 = _MISTRAL_V01.items() <= model.settings.items() and not model.get("expert_count")
    return model.get("attention.sliding_window") or (4096 if is_v01 else None)


def _llama_type(model: Model) -> str:
    if fields.expert_count(model):
        return "mixtral"
    return "mistral" if _llama_window(model) else "llama"


def _temperature(model: Model) -> Any:
    return model.get("attention.temperature_scale", model.get("rope.scaling_beta"))  # the second is Ollama's


def _mistral3_rope(model: Model) -> rope.Rope:
    parameters = rope.with_mscale(model, rope.rope(model), 1.0)
    if _temperature(model) is None:
        return parameters
    original = model.get("rope.scaling.original_context_length") or model["context_length"]
    return parameters | {"llama_4_scaling_beta": _temperature(model), "original_max_position_embeddings": original}


def _is_olmo3(model: Model) -> bool:
    return bool(model.get("attention.sliding_window"))


def _exaone_window(model: Model) -> int | None:
    """llama.cpp knows the 32B model by its depth."""
    return model.get("attention.sliding_window", 4096 if len(model.layers) == 64 else 0) or None


def _rope_by_layer(model: Model) -> list[float]:
    """Muse Glimmer's full layers do not rotate."""
    theta = rope.rope(model)["rope_theta"]
    return [theta if kind == "sliding_attention" else 0 for kind in sliding_layers(4)(model)]


def _drop_qk_norms(block: Block) -> None:
    """Muse Glimmer's have no weights. The converter makes some up, to carry `qk_scale_factor`."""
    block.pop("attn_q_norm.weight", None)
    block.pop("attn_k_norm.weight", None)


def _muse_qk_scale(model: Model) -> Any:
    return as_written(floats(model.layers[0]["attn_q_norm.weight"])[0])


def _hunyuan(model_type: str, **names: str) -> Family:
    qk_norms = under("self_attn", attn_q_norm="query_layernorm", attn_k_norm="key_layernorm")
    return Family({"model_type": model_type}, qk_norms | names)


XIELU = ("alpha_n", "alpha_p", "beta", "eps")
GRANITE = {"attention_multiplier": lambda model: model.get("attention.scale") or model.head_dim**-0.5}
ROTATING = {"rope.scaling.finetuned": True}  # Granite borrows this key to say whether it rotates at all
_PARTIAL = {"rope_parameters": rope.partial_rope}
_FOUR_H = under("mlp", ffn_up="dense_h_to_4h", ffn_down="dense_4h_to_h")
_FALCON = _FOUR_H | under("self_attention", attn_qkv="query_key_value", attn_output="dense")
_FALCON_TOP = under("transformer", token_embd="word_embeddings", output_norm="ln_f") | {"output": "lm_head"}

FAMILIES = {
    "llama": Family(
        {"model_type": _llama_type, "sliding_window": _llama_window}, MIXTRAL, undo.LLAMA, built_in=SOFTMAX
    ),
    "mistral3": Family(
        {
            "model_type": lambda model: "mistral" if _temperature(model) is None else "ministral3",
            "rope_parameters": _mistral3_rope,
        },
        steps=undo.LLAMA,
    ),
    "apertus": Family(
        {"model_type": "apertus"},
        {"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"},
        harmless=tuple(f"xielu.{name}" for name in XIELU),  # these become parameters of the model
    ),
    "arcee": Family({"model_type": "arcee"}, steps=undo.LLAMA),
    "command-r": Family({"model_type": "cohere", "logit_scale": fields.key("logit_scale", 1.0)}),
    "cohere2": Family({"model_type": "cohere2", "layer_types": sliding_layers(4)}),
    "ernie4_5": Family({"model_type": "ernie4_5"}),
    "exaone4": Family(
        {
            "model_type": "exaone4",
            "layer_types": sliding_layers(4, window=_exaone_window),
            "sliding_window": _exaone_window,
            "sliding_window_pattern": lambda model: 4 if _exaone_window(model) else None,
        }
    ),
    "glm4": Family(
        {"model_type": "glm4", **_PARTIAL},
        {
            "ffn_up": "mlp.gate_up_proj",
            "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
        },
        (*undo.REGROUP, undo.zip_rotated_rows),
    ),
    "granite": Family({"model_type": "granite", **GRANITE}, steps=undo.LLAMA, built_in=ROTATING),
    "hunyuan-dense": _hunyuan("hunyuan_v1_dense"),
    "hunyuan-moe": _hunyuan("hunyuan_v1_moe", ffn_gate_inp="mlp.gate.wg", **mlp("mlp.shared_mlp", "_shexp")),
    "muse-glimmer": Family(
        {
            "model_type": "muse_glimmer_text",
            "layer_types": sliding_layers(4),
            "layer_rope_theta": _rope_by_layer,
            "qk_scale_factor": _muse_qk_scale,
        },
        FOUR_NORMS,
        (*undo.LLAMA, _drop_qk_norms, undo.norms_minus_one("output_norm")),
    ),
    "nemotron": Family({"model_type": "nemotron", **_PARTIAL}, steps=(*undo.REGROUP, undo.norms_minus_one())),
    "olmo": Family({"model_type": "olmo"}, steps=undo.LLAMA, built_in={"attention.layer_norm_epsilon": 1e-5}),
    "olmo2": Family(
        {
            "model_type": lambda model: "olmo3" if _is_olmo3(model) else "olmo2",
            "layer_types": sliding_layers(4),
            "rope_parameters": lambda model: rope.global_and_local(model) if _is_olmo3(model) else rope.rope(model),
        }
    ),
    "phi2": Family(
        {"model_type": "phi", **_PARTIAL},
        under("mlp", ffn_up="fc1", ffn_down="fc2") | {"attn_output": "self_attn.dense"},
        top=TOP | {"output_norm": "model.final_layernorm"},
    ),
    "phi3": Family(
        {
            "model_type": "phi3",
            "original_max_position_embeddings": lambda model: (
                model.get("rope.scaling.original_context_length") or model["context_length"]
            ),
            **_PARTIAL,
        },
        {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        steps=(),
    ),
    "seed_oss": Family({"model_type": "seed_oss"}),
    "smollm3": Family({"model_type": "smollm3"}, steps=undo.LLAMA),
    "stablelm": Family(
        {"model_type": "stablelm", "use_parallel_residual": lambda model: not model.has("ffn_norm.weight"), **_PARTIAL},
        harmless=("use_parallel_residual",),  # it is written as true when the configuration lacks it
    ),
    "starcoder2": Family(None, under("mlp", ffn_up="c_fc", ffn_down="c_proj")),  # its window is not recorded
    "bloom": Family(
        {"model_type": "bloom"},
        _FALCON,
        (undo.qkv_by_head,),
        _FALCON_TOP | {"token_embd_norm": "transformer.word_embeddings_layernorm"},
        {"blk": "transformer.h"},
    ),
    "falcon": Family(
        None,
        _FALCON | {"attn_norm_1": "ln_mlp", "attn_norm_2": "ln_attn"},
        (undo.qkv_by_head, undo.renamed("attn_norm", "attn_norm_1", lambda block: "attn_norm_2.weight" in block)),
        _FALCON_TOP,
        {"blk": "transformer.h"},
    ),
    "gptneox": Family(
        None,
        _FOUR_H | under("attention", attn_qkv="query_key_value", attn_output="dense"),
        (undo.qkv_by_head,),
        under("gpt_neox", token_embd="embed_in", output_norm="final_layer_norm") | {"output": "embed_out"},
        {"blk": "gpt_neox.layers"},
    ),
    "gpt2": Family(
        {"model_type": "gpt2", "n_positions": fields.rows("position_embd.weight"), "head_dim": UNSET},
        {"attn_norm": "ln_1", "ffn_norm": "ln_2"}
        | under("attn", attn_qkv="c_attn", attn_output="c_proj")
        | under("mlp", ffn_up="c_fc", ffn_down="c_proj"),
        (undo.transposed("attn_qkv", "attn_output", "ffn_up", "ffn_down"),),
        under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f") | {"output": "lm_head"},
        {"blk": "transformer.h"},
    ),
}
