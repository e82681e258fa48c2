"""A published model, loaded onto a CUDA device through the Triton kernels, against the CPU."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import gpuload
from files import assert_same
from llama_cpp import gguf_settings, gguf_tensors, stored_values

pytestmark = [pytest.mark.hub, pytest.mark.cuda, pytest.mark.slow]


@pytest.fixture(scope="module")
def folder():
    return Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors"])
    )


@pytest.fixture(scope="module")
def dense_gguf(folder, tmp_path_factory):
    """What llama.cpp's converter made, if GPULOAD_SMOLLM2_GGUF names that, and otherwise the tests' own conversion."""
    if path := os.environ.get("GPULOAD_SMOLLM2_GGUF"):
        return path
    config = transformers.AutoConfig.from_pretrained(folder)
    path = tmp_path_factory.mktemp("smollm2") / "F32.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in gguf_settings(config).items():  # llama.cpp insists on each key's type
        add = writer.add_float32 if key.endswith(("epsilon", "freq_base")) else writer.add_uint32
        add(f"llama.{key}", value)
    for name, tensor in gguf_tensors("llama", config, folder).items():
        writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_safetensors(folder):
    weights = gpuload.load(folder, "cuda", backend="triton")
    assert all(tensor.is_cuda for tensor in weights.values())
    assert_same(weights, load_file(folder / "model.safetensors"))
    assert_same(
        gpuload.load(folder, "cuda", torch.float16, backend="triton"), gpuload.load(folder, "cpu", torch.float16)
    )


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's llama-quantize is not on the path")
@pytest.mark.parametrize(("mix", "block_type"), [("Q4_0", "Q4_0"), ("Q4_K_M", "Q4_K")])
def test_quantized_gguf(dense_gguf, mix, block_type, tmp_path):
    path = tmp_path / f"{mix}.gguf"
    subprocess.run(["llama-quantize", dense_gguf, path, mix], check=True)
    assert block_type in {tensor.format for tensor in gpuload.open(path).values()}

    weights = gpuload.load(path, "cuda")
    assert weights.report.backend == "triton"
    assert all(tensor.is_cuda for tensor in weights.values())
    assert_same(weights, gpuload.load(path, "cpu"))
    assert_same(gpuload.load(path, "cpu", torch.float32, names="stored"), stored_values(path))
