"""The older architectures, converted by the tests themselves, against the checkpoints that they came from."""

import re

import pytest
import torch

import gpuload
from files import assert_same
from llama_cpp import CASES, NEEDS_CONFIG, decoded, logits, quantized, stack_experts


@pytest.mark.parametrize("case", CASES)
def test_gguf_loads_to_the_saved_checkpoint(case, converted, device, tiny_chunks):
    model = converted(case)
    assert_same(gpuload.load(model.f32, device, experts="separate", names="hf"), model.saved)
    assert_same(gpuload.load(model.f32, device), stack_experts(model.saved))
    assert_same(gpuload.load(model.f32, device, experts="fused"), gpuload.load(model.hf, device, experts="fused"))


@pytest.mark.parametrize("case", CASES)
def test_quantized_equals_its_decoded_file_dense_or_packed(case, converted, device, tmp_path):
    model = converted(case)
    dense_file = model.write(tmp_path / "decoded.gguf", decoded(quantized(model.tensors)))
    expected = gpuload.load(dense_file, "cpu", experts="fused")
    assert_same(gpuload.load(model.q8, device, torch.float32, experts="fused"), expected)
    packed = gpuload.load(model.q8, device, torch.float32, experts="fused", dequantize=False)
    assert_same(packed, expected)
    unpacked = {name for name, t in gpuload.open(model.q8, experts="fused").items() if t.format == "Q8_0"}
    unpacked -= packed.quantized().keys()
    decoded_anyway = {"self_attn.kv_b_proj.weight"} if CASES[case].architecture == "deepseek2" else set()
    assert {name.split(".", 3)[3] for name in unpacked} == decoded_anyway


@pytest.mark.parametrize("case", CASES)
def test_from_pretrained_gives_transformers_logits(case, converted, device):
    model = converted(case)
    config = model.hf if case in NEEDS_CONFIG else None
    expected = logits(type(model.model).from_pretrained(model.hf).to(device))
    for source in model.hf, model.f32:
        loaded = gpuload.from_pretrained(source, config=config, device=device)
        assert not loaded.training
        assert torch.equal(logits(loaded), expected)
    dense, packed = (
        gpuload.from_pretrained(model.q8, config=config, device=device, dtype=torch.float32, dequantize=dequantize)
        for dequantize in (True, False)
    )
    assert any(isinstance(parameter, gpuload.QuantTensor) for parameter in packed.parameters())
    assert torch.equal(logits(packed), logits(dense))


@pytest.mark.parametrize("case", NEEDS_CONFIG)
def test_asks_for_a_config_that_the_gguf_cannot_give(case, converted):
    with pytest.raises(gpuload.CheckpointError, match="pass config="):
        gpuload.from_pretrained(converted(case).f32)


@pytest.mark.parametrize("case", ["falcon", "falcon7b", "gptneox", "dbrx"])
def test_llama_style_names(case, converted):
    model = converted(case)
    weights = gpuload.load(model.hf, names="llama")
    assert_same(gpuload.load(model.f32, names="llama"), weights)
    layer = r"self_attn\.(query_key_value|o_proj)|mlp\.(up|down)_proj|(input|post_attention)_layernorm"
    layer += r"|block_sparse_moe\.(gate|experts\.(gate|up|down)_proj)"
    pattern = rf"(model\.layers\.\d\.({layer})|model\.embed_tokens|model\.norm|lm_head)\.(weight|bias)"
    assert len(weights) == len(model.saved)
    assert [name for name in weights if not re.fullmatch(pattern, name)] == []
    if case == "falcon":
        assert_same(weights["model.layers.0.input_layernorm.weight"], model.saved["transformer.h.0.ln_attn.weight"])
    for projection in ("gate", "up", "down") if case == "dbrx" else ():
        stacked = model.tensors[f"blk.0.ffn_{projection}_exps.weight"]
        assert_same(weights[f"model.layers.0.block_sparse_moe.experts.{projection}_proj.weight"], stacked)
