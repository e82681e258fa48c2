"""The `.scale` tensors beside a GGUF's NVFP4 and FP8 weights."""

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf

FP8_TYPE = 43
HEADS = {"attention.head_count": 2}


def weight(format, *shape, seed=0):
    """What to store, and its values before any scale."""
    if format == "NVFP4":
        blocks = Blocks.random(format, *shape, seed=seed)
        return blocks, blocks.values
    codes = randn(*shape, seed=seed).mul(100).to(torch.float8_e4m3fn)
    stored = Blocks("I8", codes.view(torch.int8).numpy())
    stored.kind = FP8_TYPE
    return stored, codes.float()


@pytest.mark.parametrize("format", ["NVFP4", "FP8"])
def test_scales_are_applied_through_every_conversion(format, device, tmp_path):
    stored, values = {}, {}
    shapes = {"attn_q": (8, 64), "ffn_gate_exps": (3, 4, 64), "ffn_up_exps": (3, 4, 64), "ffn_down_exps": (3, 4, 64)}
    for seed, (stem, shape) in enumerate(shapes.items()):
        scale = randn(*shape[:-2], 1, 1, seed=seed).abs() / 300
        stored[f"blk.0.{stem}.weight"], codes = weight(format, *shape, seed=seed)
        stored[f"blk.0.{stem}.scale"] = stored[f"blk.0.{stem}.input_scale"] = scale.flatten()
        values[stem] = codes * scale
    expected = {
        "model.layers.0.self_attn.q_proj.weight": values["attn_q"].view(2, 2, 2, 64).transpose(1, 2).flatten(0, 2),
        "model.layers.0.block_sparse_moe.experts.gate_up_proj": torch.cat(
            [values["ffn_gate_exps"], values["ffn_up_exps"]], 1
        ),
        "model.layers.0.block_sparse_moe.experts.down_proj": values["ffn_down_exps"],
    }
    checkpoint = gpuload.open(write_gguf(tmp_path / "m.gguf", stored, "llama", HEADS), experts="fused")
    assert_same(gpuload.load(checkpoint, device), {name: tensor.bfloat16() for name, tensor in expected.items()})
    packed = gpuload.load(checkpoint, device, torch.float32, dequantize=False)
    assert_same(packed, expected)
    assert packed.quantized().keys() == expected.keys()
    share = gpuload.load(
        checkpoint.shard({"*gate_up_proj": 0}, rank=2, world_size=3), device, torch.float32, dequantize=False
    )
    name = "model.layers.0.block_sparse_moe.experts.gate_up_proj"
    assert_same(share[name], expected[name][2:])


def test_scales_that_fit_no_matrix_are_refused(tmp_path):
    stored = {"blk.0.ffn_up.weight": weight("NVFP4", 4, 64)[0], "blk.0.ffn_up.scale": randn(4)}
    with pytest.raises(gpuload.CheckpointError, match=r"ffn_up\.scale.*4 scales"):
        gpuload.open(write_gguf(tmp_path / "m.gguf", stored, "llama"))


def test_scales_that_cannot_be_applied_are_an_error(tmp_path):
    stored = {"net.up.weight": weight("NVFP4", 4, 64)[0], "net.up.scale": randn(1)}
    path = write_gguf(tmp_path / "m.gguf", stored, "novel")
    with pytest.raises(gpuload.CheckpointError, match=r"'net\.up\.scale': .* not applied.*names='stored'"):
        gpuload.open(path)
    assert list(gpuload.open(path, names="stored")) == list(stored)
    parameters = {"norm.weight": randn(4), "norm.scale": randn(4)}
    assert list(gpuload.open(write_gguf(tmp_path / "d.gguf", parameters, "novel"))) == list(parameters)
