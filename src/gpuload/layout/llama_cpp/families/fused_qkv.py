"""The decoders whose checkpoints hold Q, K and V in one matrix."""

from gpuload import lazy
from gpuload.layout.llama_cpp import getters, rope, undo
from gpuload.layout.llama_cpp.family import Family, under
from gpuload.layout.llama_cpp.getters import UNSET
from gpuload.layout.llama_cpp.model import GgufLayer

_MEGATRON_MLP = under("mlp", ffn_up="dense_h_to_4h", ffn_down="dense_4h_to_h")
_FALCON_NAMES = _MEGATRON_MLP | under("self_attention", attn_qkv="query_key_value", attn_output="dense")
_FALCON_TOP_NAMES = under("transformer", token_embd="word_embeddings", output_norm="ln_f") | {"output": "lm_head"}


def _number_falcon_norms(layer: GgufLayer) -> None:
    """Where attention and the MLP each have a norm, `attn_norm` is the MLP's."""
    if "attn_norm_2.weight" in layer:
        undo.rename(layer, "attn_norm", "attn_norm_1")


def _flatten_experts(layer: GgufLayer) -> None:
    """DBRX keeps all of a layer's experts in one matrix, [experts * width, hidden]."""
    for name, tensor in layer.items():
        if name.endswith("_exps.weight"):
            layer[name] = lazy.flatten(undo.require_rank(tensor, 3), 0)


FAMILIES = {
    "bloom": Family(
        config={"model_type": "bloom"},
        steps=(undo.qkv_by_head,),
        layer_names=_FALCON_NAMES,
        top_names=_FALCON_TOP_NAMES | {"token_embd_norm": "transformer.word_embeddings_layernorm"},
        stacks={"blk": "transformer.h"},
        pre_tokenizer="bloom",
    ),
    "dbrx": Family(
        config=None,
        steps=(undo.transpose("ffn_down_exps.weight"), _flatten_experts),
        layer_names={
            **under("norm_attn_norm", attn_norm="norm_1", attn_output_norm="norm_2"),
            **under("norm_attn_norm.attn", attn_qkv="Wqkv", attn_output="out_proj"),
            "ffn_gate_inp": "ffn.router.layer",
            "ffn_gate_exps.weight": "ffn.experts.mlp.w1",
            "ffn_up_exps.weight": "ffn.experts.mlp.v1",
            "ffn_down_exps.weight": "ffn.experts.mlp.w2",
        },
        top_names=under("transformer", token_embd="wte", output_norm="norm_f") | {"output": "lm_head"},
        stacks={"blk": "transformer.blocks"},
        pre_tokenizer="dbrx",
    ),
    "falcon": Family(
        config=None,
        steps=(undo.qkv_by_head, _number_falcon_norms),
        layer_names=_FALCON_NAMES | {"attn_norm_1": "ln_mlp", "attn_norm_2": "ln_attn"},
        top_names=_FALCON_TOP_NAMES,
        stacks={"blk": "transformer.h"},
        pre_tokenizer="falcon",
    ),
    "gpt2": Family(
        config={"model_type": "gpt2", "n_positions": getters.rows("position_embd.weight"), "head_dim": UNSET},
        steps=(undo.transpose("attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight"),),
        layer_names={
            "attn_norm": "ln_1",
            "ffn_norm": "ln_2",
            **under("attn", attn_qkv="c_attn", attn_output="c_proj"),
            **under("mlp", ffn_up="c_fc", ffn_down="c_proj"),
        },
        top_names={
            **under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f"),
            "output": "lm_head",
        },
        stacks={"blk": "transformer.h"},
        pre_tokenizer="gpt-2",
    ),
    "gptneox": Family(
        config=None,
        steps=(undo.qkv_by_head,),
        layer_names=_MEGATRON_MLP | under("attention", attn_qkv="query_key_value", attn_output="dense"),
        top_names=under("gpt_neox", token_embd="embed_in", output_norm="final_layer_norm") | {"output": "embed_out"},
        stacks={"blk": "gpt_neox.layers"},
        pre_tokenizer="gpt-2",
    ),
    "phi3": Family(
        config={
            "model_type": "phi3",
            "original_max_position_embeddings": getters.original_context,
            "rope_parameters": rope.partial_heads,
        },
        steps=(),
        layer_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    ),
}
