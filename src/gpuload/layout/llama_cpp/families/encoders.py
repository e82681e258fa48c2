"""The encoders that make embeddings, and T5."""

from typing import Any

from gpuload.layout.llama_cpp import fields, rope, undo
from gpuload.layout.llama_cpp.family import BARE_TOP, Family, under
from gpuload.layout.llama_cpp.fields import UNSET, key, required
from gpuload.layout.llama_cpp.model import Block, Model


def _encoder(model_type: str, model_class: str, **config: Any) -> dict[str, Any]:
    """The class is named, since these types have language models too."""
    return {"model_type": model_type, "architectures": [model_class], "is_causal": UNSET, **config}


def _token_types(model: Model) -> int:
    *rows, _ = model.shape("token_types.weight")
    return rows[0] if rows else 1


def _activation(default: str) -> fields.Source:
    """llama.cpp may name the gated unit, and transformers always the function in it."""
    functions = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu"}

    def activation(model: Model) -> Any:
        name = model.get("hidden_activation", default)
        return functions.get(name, name)

    return activation


def _t5_sublayers(block: Block) -> None:
    """A decoder's MLP is its third sublayer, and one with no gate has one input matrix."""
    if "ffn_gate.weight" not in block:
        undo.renamed("ffn_up", "ffn_in")(block)
    if block.stack == "dec.blk":
        for stem in _T5_MLP:
            undo.renamed(stem, f"dec_{stem}")(block)


def _t5(model_class: str, **config: Any) -> Family:
    def is_umt5(model: Model) -> bool:
        return sum(model.where("attn_rel_b.weight")) > 1

    attention = {"q": "q", "k": "k", "v": "v", "o": "o", "rel_b": "relative_attention_bias"}
    return Family(
        {
            "model_type": lambda model: "umt5" if is_umt5(model) else "t5",
            "architectures": lambda model: [("UMT5" if is_umt5(model) else "T5") + model_class],
            "head_dim": UNSET,
            "feed_forward_proj": lambda model: "gated-gelu" if model.has("ffn_gate.weight") else "relu",
            "relative_attention_num_buckets": required("attention.relative_buckets_count"),
            **config,
        },
        {
            "attn_norm": "layer.0.layer_norm",
            "cross_attn_norm": "layer.1.layer_norm",
            **{f"attn_{stem}": f"layer.0.SelfAttention.{name}" for stem, name in attention.items()},
            **{f"cross_attn_{stem}": f"layer.1.EncDecAttention.{name}" for stem, name in attention.items()},
            **{stem: f"layer.1.{name}" for stem, name in _T5_MLP.items()},
            **{f"dec_{stem}": f"layer.2.{name}" for stem, name in _T5_MLP.items()},
        },
        (_t5_sublayers,),
        {
            "token_embd": "shared",
            "enc.output_norm": "encoder.final_layer_norm",
            "dec.output_norm": "decoder.final_layer_norm",
            "output": "lm_head",
        },
        {"enc.blk": "encoder.block", "dec.blk": "decoder.block"},
    )


def _decoder_layers(model: Model) -> int:
    return len(model.stack("dec.blk", model.get("decoder_block_count", len(model.layers))))


_T5_MLP = under("DenseReluDense", ffn_in="wi", ffn_gate="wi_0", ffn_up="wi_1", ffn_down="wo") | {
    "ffn_norm": "layer_norm"
}
_BIDIRECTIONAL = {"attention.causal": False}
_TOKEN_TYPES = undo.as_rows("token_types.weight")
_EMBEDDINGS = under("embeddings", token_embd="word_embeddings", token_types="token_type_embeddings")

FAMILIES = {
    # RoBERTa too. The converter cuts off the position rows that it skips, and what is left computes as BERT.
    "bert": Family(
        _encoder(
            "bert",
            "BertModel",
            max_position_embeddings=fields.rows("position_embd.weight"),
            type_vocab_size=_token_types,
            hidden_act=_activation("gelu"),
        ),
        under("attention.self", attn_q="query", attn_k="key", attn_v="value")
        | under("attention.output", attn_output="dense", attn_output_norm="LayerNorm")
        | under("output", ffn_down="dense", layer_output_norm="LayerNorm")
        | {"ffn_up": "intermediate.dense"},
        (undo.split_qkv, _TOKEN_TYPES),
        _EMBEDDINGS | under("embeddings", position_embd="position_embeddings", token_embd_norm="LayerNorm"),
        {"blk": "encoder.layer"},
        built_in=_BIDIRECTIONAL,
    ),
    "nomic-bert": Family(
        _encoder("nomic_bert", "NomicBertModel", type_vocab_size=_token_types),
        under("attn", attn_qkv="Wqkv", attn_output="out_proj")
        | under("mlp", ffn_up="fc11", ffn_gate="fc12", ffn_down="fc2")
        | {"attn_output_norm": "norm1", "layer_output_norm": "norm2"},
        (_TOKEN_TYPES,),
        _EMBEDDINGS | {"token_embd_norm": "emb_ln"},
        {"blk": "encoder.layers"},
        built_in=_BIDIRECTIONAL,
    ),
    "modern-bert": Family(
        _encoder(
            "modernbert",
            "ModernBertModel",
            local_attention=required("attention.sliding_window"),
            layer_types=fields.sliding_layers(3, full_first=True),
            rope_parameters=lambda model: rope.by_layer_type(rope.rope(model), rope.local_rope(model)),
            hidden_activation=_activation("gelu"),
            norm_bias=fields.has("output_norm.bias"),
            cls_token_id=fields.SHARED_FIELDS["bos_token_id"],
            sep_token_id=fields.SHARED_FIELDS["eos_token_id"],
        ),
        under("attn", attn_qkv="Wqkv", attn_output="Wo")
        | under("mlp", ffn_up="Wi", ffn_down="Wo")
        | {"attn_norm": "attn_norm", "ffn_norm": "mlp_norm"},
        (),
        under("embeddings", token_embd="tok_embeddings", token_embd_norm="norm") | {"output_norm": "final_norm"},
        {"blk": "layers"},
        built_in=_BIDIRECTIONAL,
    ),
    "eurobert": Family(
        _encoder("eurobert", "EuroBertModel", mask_token_id=fields.token("mask")),
        top=BARE_TOP,
        stacks={"blk": "layers"},
        built_in=_BIDIRECTIONAL,
    ),
    "t5": _t5(
        "ForConditionalGeneration",
        num_decoder_layers=_decoder_layers,
        decoder_start_token_id=key("decoder_start_token_id", 0),
    ),
    "t5encoder": _t5("EncoderModel"),
}
