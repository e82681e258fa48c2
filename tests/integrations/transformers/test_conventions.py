"""What a model's class keeps in float32, against transformers' own loader."""

import pytest
import torch
import transformers
from torch import nn

import gpuload
from files import assert_same, randn
from tiny_models import saved_router


@pytest.mark.parametrize("built_in", [torch.float32, torch.bfloat16])
def test_a_routers_bias_stays_in_float32(built_in, tmp_path):
    expected = transformers.AutoModelForCausalLM.from_pretrained(saved_router(tmp_path), dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in expected.state_dict().values()} == {torch.bfloat16, torch.float32}
    module = type(expected)(expected.config).to(built_in)
    gpuload.load_into(module, tmp_path, dtype=torch.bfloat16 if built_in == torch.float32 else None)
    assert_same(module.state_dict(), expected.state_dict())


def test_a_class_within_a_module_names_them_as_diffusers_does():
    class Denoiser(nn.ModuleDict):
        _keep_in_fp32_modules = ("norm",)

    module = nn.Sequential(Denoiser({"norm": nn.RMSNorm(2), "norm_out": nn.RMSNorm(2)}))
    gpuload.load_into(module, {"0.norm.weight": randn(2), "0.norm_out.weight": randn(2)}, dtype=torch.bfloat16)
    assert_same(module.state_dict(), {"0.norm.weight": randn(2), "0.norm_out.weight": randn(2).bfloat16()})
