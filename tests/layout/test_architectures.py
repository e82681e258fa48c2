"""Each architecture's GGUF against the Hugging Face checkpoint that it was converted from."""

import re

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf
from llama_cpp import CASES, NEEDS_CONFIG, logits, quantized, stack_experts


@pytest.mark.parametrize("case", CASES)
def test_gguf_loads_to_the_saved_checkpoint(case, converted, device, tiny_chunks):
    model = converted(case)
    assert_same(gpuload.load(model.f32, device, experts="separate", names="hf"), model.saved)
    assert_same(gpuload.load(model.f32, device), stack_experts(model.saved))
    assert_same(gpuload.load(model.f32, device, experts="fused"), gpuload.load(model.hf, device, experts="fused"))


@pytest.mark.parametrize("case", CASES)
def test_quantized_equals_its_decoded_file_dense_or_packed(case, converted, device, tmp_path):
    model = converted(case)
    decoded = {name: t if torch.is_tensor(t) else t.values for name, t in quantized(model.tensors).items()}
    expected = gpuload.load(model.write(tmp_path / "decoded.gguf", decoded), "cpu", experts="fused")
    assert_same(gpuload.load(model.q8, device, torch.float32, experts="fused"), expected)
    packed = gpuload.load(model.q8, device, torch.float32, experts="fused", dequantize=False)
    assert_same(packed, expected)
    unpacked = {name for name, t in gpuload.open(model.q8, experts="fused").items() if t.format == "Q8_0"}
    unpacked -= packed.quantized().keys()
    decoded_anyway = {"self_attn.kv_b_proj.weight"} if CASES[case][0] == "deepseek2" else set()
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


@pytest.mark.parametrize("case", ["llama", "qwen2"])
def test_fused_qkv_files(case, converted, tmp_path):
    model = converted(case)
    tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search(r"attn_[qkv]\.", name)}
    for name in (name for name in model.tensors if "attn_q." in name):
        thirds = [model.tensors[name.replace("attn_q", f"attn_{letter}")] for letter in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(thirds)
    assert_same(gpuload.load(model.write(tmp_path / "fused.gguf", tensors)), model.saved)


def test_old_files_with_a_tensor_for_each_expert(converted, tmp_path):
    model = converted("mixtral")
    tensors = {name: tensor for name, tensor in model.tensors.items() if "_exps" not in name}
    for name in model.tensors.keys() - tensors.keys():
        tensors |= {name.replace("_exps", f".{n}"): expert for n, expert in enumerate(model.tensors[name])}
    assert_same(gpuload.load(model.write(tmp_path / "old.gguf", tensors), experts="separate"), model.saved)
    del tensors["blk.1.ffn_up.3.weight"]
    with pytest.raises(gpuload.CheckpointError, match=r"1 of 4 experts are missing.*ffn_up\.3\.weight"):
        gpuload.open(model.write(tmp_path / "gap.gguf", tensors))


def test_files_with_gate_and_up_in_one_tensor(converted, tmp_path):
    model = converted("qwen3moe")
    tensors = dict(model.tensors)
    for layer in range(2):
        pair = [tensors.pop(f"blk.{layer}.ffn_{half}_exps.weight") for half in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = torch.cat(pair, dim=1)
    assert_same(gpuload.load(model.write(tmp_path / "fused.gguf", tensors), experts="separate"), model.saved)


def test_old_deepseek_files_with_one_kv_b(converted, tmp_path):
    model = converted("deepseek2")
    tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search(r"attn_[kv]_b", name)}
    tensors |= {
        f"blk.{n}.attn_kv_b.weight": model.saved[f"model.layers.{n}.self_attn.kv_b_proj.weight"] for n in (0, 1)
    }
    assert_same(gpuload.load(model.write(tmp_path / "old.gguf", tensors), experts="separate"), model.saved)


def test_gemma_subtracts_before_it_rounds(tmp_path, device, backend):
    stored = {"output_norm.weight": 1 + randn(64) / 100, "blk.0.attn_norm.weight": 1 + randn(64) / 50}
    weights = gpuload.load(write_gguf(tmp_path / "g.gguf", stored, "gemma2"), device, torch.bfloat16, backend=backend)
    assert_same(weights["model.norm.weight"], (stored["output_norm.weight"] - 1).bfloat16())


@pytest.mark.parametrize(
    ("architecture", "settings", "extra", "cause"),
    [
        ("rwkv7", {}, {}, "no table for the architecture 'rwkv7'"),
        ("falcon-h1", {}, {}, "'falcon-h1' cannot be undone"),
        ("llama", {"attention.head_count": 2}, {"blk.0.novel.weight": randn(2)}, "'blk.0.novel.weight' has no known"),
        ("llama", {}, {}, "no single positive attention.head_count"),
    ],
)
def test_never_half_converted(architecture, settings, extra, cause, tmp_path):
    stored = {"token_embd.weight": randn(4, 8), "blk.0.attn_q.weight": randn(8, 8)} | extra
    path = write_gguf(tmp_path / "m.gguf", stored, architecture, settings)
    with pytest.warns(UserWarning, match=f"{cause}.*names='stored'") as caught:
        assert_same(gpuload.load(path), stored)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(gpuload.CheckpointError, match=cause):
        gpuload.open(path, names="hf")


def test_stored_names_are_the_files_own_and_quiet(converted, recwarn, tmp_path):
    model = converted("mixtral")
    recwarn.clear()
    assert_same(gpuload.load(model.f32, names="stored", experts="separate"), model.tensors)
    assert_same(gpuload.load(model.hf, names="stored"), model.saved)
    assert list(gpuload.open(write_gguf(tmp_path / "flux.gguf", {"img_in.weight": randn(2)}, "flux"))) == [
        "img_in.weight"
    ]
    assert not recwarn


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
