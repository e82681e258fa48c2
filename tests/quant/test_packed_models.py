"""Tiny packed models generate on the tensor cores, with their dense twins' logits to within rounding."""

import json

import pytest
import torch

import gpuload
from gpuload.benchmarks.synthetic import ModelSizes, write_gguf
from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from tiny_models import edit_weights, saved_model

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "AWQ4": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
}


def write_scaled(folder, name, experts):
    """A Llama, or a Qwen3 mixture of experts, whose projections are random weights in a scaled format."""
    moe = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 128} if experts else {}
    saved_model(folder, "qwen3_moe" if experts else "llama", **SIZES, **moe, num_key_value_heads=2, vocab_size=64)
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            parts = SCALED_CASES[name](*tensors.pop(key).shape, generator).parts
            tensors |= {key.removesuffix("weight") + part_name: part[0] for part_name, part in parts.items()}
        return tensors

    edit_weights(folder, quantize)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[name]}))
    return folder


@pytest.mark.cuda
@pytest.mark.parametrize("experts", [pytest.param(0, marks=pytest.mark.slow), 4], ids=["dense", "experts"])
@pytest.mark.parametrize("name", ["Q4_K", "AWQ4", pytest.param("FP8", marks=pytest.mark.slow)])
def test_generating(name, experts, tmp_path, decodes):
    if name in SCALED_CASES:
        source = write_scaled(tmp_path, name, experts)
    else:
        source = tmp_path / "model.gguf"
        write_gguf(
            ModelSizes(layers=1, hidden=256, intermediate=256, vocabulary=64, experts=experts), source, {"": name}
        )
    model = gpuload.from_pretrained(source, device="cuda", dtype=torch.bfloat16, dequantize=False)
    projections = [weight for key, weight in model.named_parameters() if "proj" in key]
    assert all(isinstance(weight, gpuload.QuantTensor) for weight in projections)

    prompt = torch.tensor([[5, 9, 3]], device="cuda")
    got = model.generate(prompt, min_new_tokens=2, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    assert all(size <= prompt.numel() * model.config.hidden_size for size in decodes)  # only an embedding's rows

    twin = gpuload.from_pretrained(source, device="cpu", dtype=torch.float32)
    exact = twin(got.sequences[:, :-1].cpu()).logits[0, -2:]
    roundings = 4  # a dense model in bfloat16 is off by up to about two
    assert (torch.cat(got.logits).cpu() - exact).norm() < roundings * torch.finfo(torch.bfloat16).eps * exact.norm()
