"""What `load_into` does for other libraries' modules, such as diffusers', whose single files have other names."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import gpuload
from files import assert_same, randn, write_gguf


def test_a_plain_module_imports_none_of_the_libraries():
    program = """
import sys, torch, gpuload
module = torch.nn.Linear(2, 2)
gpuload.load_into(module, torch.nn.Linear(2, 2).state_dict(), dtype=torch.bfloat16)
gpuload.unpack(module)
assert not {"transformers", "peft", "diffusers", "accelerate"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_error_names_the_cause_and_the_way():
    class Denoiser(nn.Linear):
        from_single_file = None

    with pytest.raises(gpuload.CheckpointError, match=r"original code.*Denoiser\.from_single_file\(gpuload\.load"):
        gpuload.load_into(Denoiser(2, 2), {"double_blocks.0.w": randn(2, 2)})


def test_from_single_file_takes_a_weight_map(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = diffusers.AutoencoderKL(
        **blocks, block_out_channels=[8, 8], norm_num_groups=4, mid_block_add_attention=False
    )
    model.save_config(tmp_path)
    original_names = {
        "down_blocks.0.downsamplers.0": "down.0.downsample",
        "up_blocks.0.upsamplers.0": "up.1.upsample",
        **{f"down_blocks.{n}.resnets": f"down.{n}.block" for n in range(2)},
        **{f"up_blocks.{n}.resnets": f"up.{1 - n}.block" for n in range(2)},
        **{f"mid_block.resnets.{n}": f"mid.block_{n + 1}" for n in range(2)},
        "conv_norm_out": "norm_out",
    }
    stored = {}
    for name, tensor in model.state_dict().items():
        for ours, theirs in original_names.items():
            name = name.replace(ours, theirs)
        stored[name] = tensor
    path = write_gguf(tmp_path / "vae.gguf", stored, "sd1")

    with pytest.raises(gpuload.CheckpointError, match=r"AutoencoderKL\.from_single_file"):
        gpuload.load_into(model, path)
    weights = gpuload.load(path, "cpu", torch.bfloat16)
    loaded = diffusers.AutoencoderKL.from_single_file(weights, config=str(tmp_path), dtype=torch.bfloat16)
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())
