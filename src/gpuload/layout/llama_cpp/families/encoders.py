"""The encoders that make embeddings, and T5."""

from typing import Any

from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.family import HEADLESS_TOP_NAMES, Family, convert_config, under
from gpuload.layout.llama_cpp.getters import UNSET, required, setting
from gpuload.layout.llama_cpp.model import GgufLayer, GgufModel

# BERT and its kin

_BIDIRECTIONAL = {"attention.causal": False}
_BERT_EMBEDDINGS = under("embeddings", token_embd="word_embeddings", token_types="token_type_embeddings")
_GATED_UNITS = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu"}  # and the function in each
_token_types_as_matrix = undo.as_matrices("token_types.weight")


def _encoder(model_type: str, model_class: str) -> dict[str, Any]:
    """The class is named, or transformers would pick the language model of the same type."""
    return {"model_type": model_type, "architectures": [model_class], "is_causal": UNSET}


def _token_type_count(model: GgufModel) -> int:
    shape = model.shape("token_types.weight")
    return shape[0] if len(shape) > 1 else 1


def _activation(model: GgufModel) -> Any:
    """llama.cpp may name the gated unit, where transformers names the function in it."""
    name = model.get("hidden_activation", "gelu")
    return _GATED_UNITS.get(name, name)


def _roberta_as_bert(config: Any, config_classes: Any) -> Any:
    """The converter cuts off the position rows that RoBERTa skips, and what is left computes as BERT."""
    if config.model_type not in ("roberta", "xlm-roberta", "camembert"):
        return config
    positions = config.max_position_embeddings - (config.pad_token_id + 1)
    changes = {"architectures": ["BertModel"], "max_position_embeddings": positions}
    return convert_config(config_classes["bert"], config, **changes)


def _modern_bert_rope(model: GgufModel) -> rope.Rope:
    return rope.by_layer_type(full=rope.whole_heads(model), sliding=rope.unscaled_local(model))


# T5

_T5_ATTENTION = {"q": "q", "k": "k", "v": "v", "o": "o", "rel_b": "relative_attention_bias"}
_T5_MLP = {
    "ffn_norm": "layer_norm",
    **under("DenseReluDense", ffn_in="wi", ffn_gate="wi_0", ffn_up="wi_1", ffn_down="wo"),
}


def _tell_t5_mlps_apart(layer: GgufLayer) -> None:
    """Give a stem of its own to the input matrix of an MLP with no gate, and to each tensor of a decoder's MLP."""
    if "ffn_gate.weight" not in layer:
        undo.rename(layer, "ffn_up", "ffn_in")
    if layer.stack == "dec.blk":
        for stem in _T5_MLP:
            undo.rename(layer, stem, f"dec_{stem}")


def _t5_layer_names() -> dict[str, str]:
    """An encoder's sublayers are attention and the MLP. A decoder has cross-attention between them."""
    names = {"attn_norm": "layer.0.layer_norm", "cross_attn_norm": "layer.1.layer_norm"}
    for stem, name in _T5_ATTENTION.items():
        names[f"attn_{stem}"] = f"layer.0.SelfAttention.{name}"
        names[f"cross_attn_{stem}"] = f"layer.1.EncDecAttention.{name}"
    for stem, name in _T5_MLP.items():
        names[stem] = f"layer.1.{name}"
        names[f"dec_{stem}"] = f"layer.2.{name}"
    return names


def _t5_type(model: GgufModel) -> str:
    """T5 has a position bias in its first layer, and UMT5 in every one."""
    return "umt5" if len(model.layers_with("attn_rel_b.weight")) > 1 else "t5"


def _t5_decoder_layers(model: GgufModel) -> int:
    claimed = model.get("decoder_block_count", len(model.layers))
    return len(model.stack("dec.blk", claimed))


def _t5(class_suffix: str, **fields: Any) -> Family:
    """The model's class is "T5" or "UMT5", followed by `class_suffix`."""
    return Family(
        config={
            "model_type": _t5_type,
            "architectures": lambda model: [_t5_type(model).upper() + class_suffix],
            "head_dim": UNSET,
            "feed_forward_proj": lambda model: "gated-gelu" if model.has("ffn_gate.weight") else "relu",
            "relative_attention_num_buckets": required("attention.relative_buckets_count"),
            **fields,
        },
        steps=(_tell_t5_mlps_apart,),
        layer_names=_t5_layer_names(),
        top_names={
            "token_embd": "shared",
            "enc.output_norm": "encoder.final_layer_norm",
            "dec.output_norm": "decoder.final_layer_norm",
            "output": "lm_head",
        },
        stacks={"enc.blk": "encoder.block", "dec.blk": "decoder.block"},
    )


FAMILIES = {
    "bert": Family(
        config={
            **_encoder("bert", "BertModel"),
            "max_position_embeddings": getters.rows("position_embd.weight"),
            "type_vocab_size": _token_type_count,
            "hidden_act": _activation,
        },
        steps=(undo.split_qkv, _token_types_as_matrix),
        layer_names={
            **under("attention.self", attn_q="query", attn_k="key", attn_v="value"),
            **under("attention.output", attn_output="dense", attn_output_norm="LayerNorm"),
            "ffn_up": "intermediate.dense",
            **under("output", ffn_down="dense", layer_output_norm="LayerNorm"),
        },
        top_names={
            **_BERT_EMBEDDINGS,
            **under("embeddings", position_embd="position_embeddings", token_embd_norm="LayerNorm"),
        },
        stacks={"blk": "encoder.layer"},
        fixed_settings=_BIDIRECTIONAL,
        text_only_config=_roberta_as_bert,
    ),
    "nomic-bert": Family(
        config={**_encoder("nomic_bert", "NomicBertModel"), "type_vocab_size": _token_type_count},
        steps=(_token_types_as_matrix,),
        layer_names={
            **under("attn", attn_qkv="Wqkv", attn_output="out_proj"),
            **under("mlp", ffn_up="fc11", ffn_gate="fc12", ffn_down="fc2"),
            "attn_output_norm": "norm1",
            "layer_output_norm": "norm2",
        },
        top_names=_BERT_EMBEDDINGS | {"token_embd_norm": "emb_ln"},
        stacks={"blk": "encoder.layers"},
        fixed_settings=_BIDIRECTIONAL,
    ),
    "modern-bert": Family(
        config={
            **_encoder("modernbert", "ModernBertModel"),
            "local_attention": required("attention.sliding_window"),
            "layer_types": getters.sliding_layers(3, full_first=True),
            "rope_parameters": _modern_bert_rope,
            "hidden_activation": _activation,
            "norm_bias": getters.has("output_norm.bias"),
            "cls_token_id": getters.token_id("bos"),
            "sep_token_id": getters.token_id("eos"),
        },
        steps=(),
        layer_names={
            "attn_norm": "attn_norm",
            "ffn_norm": "mlp_norm",
            **under("attn", attn_qkv="Wqkv", attn_output="Wo"),
            **under("mlp", ffn_up="Wi", ffn_down="Wo"),
        },
        top_names={
            **under("embeddings", token_embd="tok_embeddings", token_embd_norm="norm"),
            "output_norm": "final_norm",
        },
        stacks={"blk": "layers"},
        fixed_settings=_BIDIRECTIONAL,
    ),
    "eurobert": Family(
        config={**_encoder("eurobert", "EuroBertModel"), "mask_token_id": getters.token_id("mask")},
        top_names=HEADLESS_TOP_NAMES,
        stacks={"blk": "layers"},
        fixed_settings=_BIDIRECTIONAL,
    ),
    "t5": _t5(
        "ForConditionalGeneration",
        num_decoder_layers=_t5_decoder_layers,
        decoder_start_token_id=setting("decoder_start_token_id", 0),
    ),
    "t5encoder": _t5("EncoderModel"),
}
