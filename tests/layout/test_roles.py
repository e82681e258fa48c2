import pytest

import gpuload


@pytest.mark.parametrize(
    ("name", "parsed"),
    [
        ("model.embed_tokens.weight", (None, None, "embedding")),
        ("tok_embeddings.weight", (None, None, "embedding")),
        ("bert.embeddings.LayerNorm.weight", (None, None, "norm")),
        ("output.weight", (None, None, "output")),
        ("lm_head.weight", (None, None, "output")),
        ("output_norm.weight", (None, None, "norm")),
        ("model.layers.12.post_attention_layernorm.weight", (12, None, "norm")),
        ("model.layers.1.self_attn.q_norm.weight", (1, None, "norm")),
        ("model.layers.1.self_attn.k_proj.qweight", (1, None, "attention.k")),
        ("model.layers.1.self_attn.sinks", (1, None, "attention")),
        ("model.layers.1.mlp.gate.weight", (1, None, "ffn.router")),
        ("model.layers.1.mlp.experts.gate_up_proj", (1, None, "ffn.gate_up")),
        ("model.layers.1.block_sparse_moe.experts.10.w3.weight", (1, 10, "ffn.up")),
        ("model.layers.1.mlp.other.weight", (1, None, "ffn")),
        ("blk.3.ffn_gate_inp.weight", (3, None, "ffn.router")),
        ("blk.3.ffn_gate.7.weight", (3, 7, "ffn.gate")),
        ("blk.3.ffn_down_exps.weight", (3, None, "ffn.down")),
        ("blk.3.attn_output.weight", (3, None, "attention.o")),
        ("blk.3.attn_output_norm.weight", (3, None, "norm")),
        ("layers.0.attention.wq.weight", (0, None, "attention.q")),
        ("layers.0.attention.wv.weight", (0, None, "attention.v")),
        ("layers.0.attention.wo.weight", (0, None, "attention.o")),
        ("layers.0.feed_forward.w2.weight", (0, None, "ffn.down")),
        ("transformer.h.2.attn.c_attn.bias", (2, None, "attention.qkv")),
        ("transformer.h.2.mlp.c_proj.bias", (2, None, "ffn.down")),
        ("transformer.h.2.ln_1.bias", (2, None, "norm")),
        ("transformer.blocks.0.norm_attn_norm.attn.out_proj.weight", (0, None, "attention.o")),
        ("abnormal.gateway.outputs.3", (None, None, "other")),
    ],
)
def test_parse_name(name, parsed):
    result = gpuload.parse_name(name)
    assert (result.layer, result.expert, result.role) == parsed
