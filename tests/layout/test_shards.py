"""A shard of stored names holds its share of gate, and then its share of up."""

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf, write_safetensors

# For each tensor its shape, the dimension to cut, and whether that holds gate and up.
CASES = {
    "dense": {"gate_up_proj.weight": ((8, 6), 0, True), "gate_up_proj.bias": ((8,), 0, True)},
    "inputs": {"gate_up_proj.weight": ((8, 12), 1, False), "gate_up_proj.g_idx": ((12,), 0, False)},
    "fp8": {"gate_up_proj.weight_scale_inv": ((4, 2), 0, True), "gate_up_proj.weight_scale": ((8,), 0, True)},
    "gptq": {f"gate_up_proj.{part}": ((2, 8), 1, True) for part in ("qweight", "qzeros", "scales")},
    "compressed-tensors": {f"gate_up_proj.weight_{part}": ((8, 2), 0, True) for part in ("packed", "zero_point")},
    "experts": {
        "experts.gate_up_proj": ((2, 8, 6), 1, True),
        "experts.gate_up_proj_scale_inv": ((2, 4, 3), 1, True),
        "experts.down_proj": ((2, 6, 4), 2, False),
    },
    "transposed experts": {"experts.gate_up_proj": ((2, 6, 8), 2, True), "experts.down_proj": ((2, 4, 6), 1, False)},
    "fp4 experts": {
        "experts.gate_up_proj": ((2, 8, 6), 1, True),
        "experts.gate_up_proj_weight_scale": ((2, 8, 1), 1, True),
        "experts.down_proj": ((2, 12, 2), 2, False),
    },
    "modelopt experts": {
        "experts.gate_up_proj": ((2, 6, 8), 2, True),
        "experts.gate_up_proj_weight_scale": ((2, 8), 1, True),
        "experts.down_proj": ((2, 4, 6), 1, False),
    },
    "modelopt blocks": {"gate_up_proj.weight_scale": ((4, 1, 2, 1), 0, True)},
    "bitsandbytes": {"gate_up_proj.weight": ((256, 1), 0, True), "gate_up_proj.weight.absmax": ((8,), 0, True)},
    "gpt-oss": {
        "experts.gate_up_proj": ((2, 6, 8), 2, False),
        "experts.gate_up_proj_bias": ((2, 8), 1, False),
        "experts.down_proj": ((2, 4, 6), 1, False),
    },
    "gguf phi3": {"ffn_up.weight": ((8, 6), 0, True), "ffn_down.weight": ((6, 4), 1, False)},
    "gguf llama": {"ffn_up.weight": ((8, 6), 0, False), "ffn_down.weight": ((6, 8), 1, False)},
    "gguf experts": {"ffn_gate_up_exps.weight": ((2, 8, 6), 1, True)},
}


@pytest.mark.parametrize("case", CASES)
def test_gate_and_up_are_cut_alike(case, tmp_path):
    tensors, dims, expected = {}, {}, {}
    for name, (shape, dim, is_fused) in CASES[case].items():
        tensor = tensors[f"0.{name}"] = randn(*shape)
        dims[f"0.{name}"] = dim
        halves = tensor.chunk(2, dim) if is_fused else [tensor]
        expected[f"0.{name}"] = torch.cat([half.chunk(2, dim)[1] for half in halves], dim)
    write = write_gguf if case.startswith("gguf") else write_safetensors
    checkpoint = gpuload.open(write(tmp_path / "m", tensors), names="stored")
    assert_same(gpuload.load(checkpoint.select("*").shard(dims, rank=1, world_size=2), "cpu"), expected)
