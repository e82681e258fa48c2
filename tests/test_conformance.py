"""Files that other tools made, from the folder that GPULOAD_SHARED names."""

import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gpuload
from files import assert_equal_values, assert_same
from llama_cpp import logits, stack_experts

MODELS = ["dbrx", "deepseek_v2", "falcon_gqa", "gemma2", "gemma3_6layer", "gpt2_tiny", "gpt_neox", "gpt_oss_mxfp4"]
MODELS += ["llama", "llama3_rope", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3_moe"]
NEEDS_CONFIG = ("dbrx", "falcon_gqa", "gpt_neox")
# The share of a weight's norm that quantization may cost. A misplaced row costs 1.4.
ERROR = {"BF16": 0, "MXFP4": 0, "Q4": 0.1, "Q2": 0.35, "IQ3": 0.35, "IQ2": 0.35, "IQ1": 0.55, "Q1": 0.65}
# What the error says, and how the names of the damaged files with that cause start.
CAUSES = {
    "overlaps": "alias overlap zero_inside",
    "missing": "cut header_only n_99M terabyte_claim off_wrap strlen missing_field i32arr strarr",
    "big-endian": "be_",
    "zeros|empty": "all_zero empty",
    "JSON": "bad_utf8 deep_json json_list nul_pad",
    "shape": "bool_dim float_dim dims_wrap shape_ f4_odd row_not_block",
    "unknown": "dtype_F6 type unknown_dtype",
    "over the limit": "n_2p63 ndims nest nk_",
    "version": "v0 v1 v4",
    "duplicate": "dup_",
    "data_offsets": "end_lt",
    "gap": "hole",
    "HTML": "html",
    "Git LFS": "lfs",
}


def found(paths):
    paths = sorted(paths)
    assert paths
    return paths


def hf_weights(folder):
    if "quantization_config" in (folder / "config.json").read_text():
        return gpuload.load(folder, "cpu")  # held to transformers by its logits below
    return stack_experts(hf_shards(folder))


@pytest.mark.parametrize("name", MODELS)
def test_ggufs_load_to_their_hf_weights(name, shared, device):
    folder = shared / "data/models" / name
    expected = hf_weights(folder / "hf")
    assert_same(gpuload.load(folder / "hf", device), expected)
    for path in found(folder.rglob("*.gguf")):
        weights = gpuload.load(path, device, torch.float32, names="hf")
        assert {key: t.shape for key, t in weights.items()} == {key: t.shape for key, t in expected.items()}
        limit = next(limit for start, limit in ERROR.items() if path.name.startswith(start))
        for key, tensor in expected.items():
            assert (weights[key].cpu() - tensor.float()).norm() <= limit * tensor.float().norm(), (path, key)
        assert_same(gpuload.load(path, device, torch.float32, dequantize=False), weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models_give_transformers_logits(name, shared, device):
    folder = shared / "data/models" / name
    unpack = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if "mxfp4" in name else {}
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.float32, **unpack)
    expected = logits(reference.to(device, torch.float32))

    def built(source, **options):
        return gpuload.from_pretrained(source, device=device, dtype=torch.float32, **options)

    config = folder / "hf" if name in NEEDS_CONFIG else None
    for source in folder / "hf", *folder.glob("BF16.gguf"), *folder.glob("MXFP4.gguf"):
        assert_same(logits(built(source, config=config)), expected)
    for source in found([*folder.glob("Q4_K_M*.gguf"), *folder.glob("MXFP4.gguf")]):
        packed = built(source, config=config, dequantize=False)
        dense = built(source, config=folder / "hf")
        if (name, device.type) == ("dbrx", "cuda"):
            # An expert that gets only a few tokens takes the fused product, which adds in another order.
            assert_same(packed.state_dict(), dense.state_dict())
            torch.testing.assert_close(logits(packed), logits(dense), rtol=0, atol=2e-5)
        else:
            assert_same(logits(packed), logits(dense))


def test_valid_and_public_files_load(shared, device):
    public = [path for path in (shared / "data/public").rglob("*") if path.suffix in (".gguf", ".safetensors")]
    for path in found((shared / "data/files/valid").iterdir()) + found(public):
        if path.name == "test-be-v3.gguf":
            with pytest.raises(gpuload.CheckpointError, match="big-endian"):
                gpuload.open(path)
            continue
        with warnings.catch_warnings(action="ignore"):
            weights = gpuload.load(path, device, dequantize=False)
        if path.suffix == ".safetensors":
            assert_same(weights, {name: tensor.clone() for name, tensor in load_file(path).items()})
    shards = shared / "data/public/FluxML-SafeTensors.jl/sharded"
    assert_same(gpuload.load(shards, device), hf_shards(shards))


def hf_shards(folder):
    return {name: tensor.clone() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def test_damaged_files_are_refused_for_their_true_cause(shared):
    for path in found((shared / "data/files/refuse").iterdir()):
        (cause,) = (cause for cause, starts in CAUSES.items() if path.name.startswith(tuple(starts.split())))
        with pytest.raises(gpuload.CheckpointError, match=f"{path.name}: .*({cause})"):
            gpuload.load(path)


def test_refusing_takes_little_memory(shared):
    code = """
import contextlib, resource, sys, gpuload
resource.setrlimit(resource.RLIMIT_AS, (96 << 20, 96 << 20))
for path in sys.argv[1:]:
    with contextlib.suppress(gpuload.CheckpointError):
        gpuload.open(path)
"""
    assert (
        subprocess.run([sys.executable, "-c", code, *found((shared / "data/files/refuse").iterdir())]).returncode == 0
    )


def test_quantized_cases(shared, device, backend):
    for case in found((shared / "data/quantized").iterdir()):
        expected = load_file(case / "expected.safetensors")
        assert_equal_values(gpuload.load(case / "checkpoint", device, backend=backend), expected)
        packed = gpuload.load(case / "checkpoint", device, dequantize=False).quantized()
        assert_equal_values({name: gpuload.dequantize(t, backend=backend) for name, t in packed.items()}, expected)
