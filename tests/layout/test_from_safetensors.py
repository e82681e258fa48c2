"""A layer's first expert stands in for the others only if nothing at all tells them apart."""

import pytest
import torch

import gpuload
from files import assert_same, write_safetensors
from gpuload.checkpoint import tensors_of

STACKED = "experts.up_proj.weight"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": -1, "sym": False}


def write_experts(folder, experts, settings):
    stored = {}
    for number, parts in enumerate(experts):
        stored |= {f"experts.{number}.up_proj.{name}": part.clone() for name, part in parts.items()}
    return write_safetensors(folder / "m.safetensors", stored, {"quantization_config": settings})


def gptq_parts():
    """Every code is 5 and every stored zero point 2, which is 3 in v1."""
    codes = torch.full((1, 8), 0x55555555, dtype=torch.int32)
    return {"qweight": codes, "qzeros": torch.tensor([[0x22222222]]).int(), "scales": torch.ones(1, 8).half()}


def test_experts_that_are_alike_are_one_piece(tmp_path):
    checkpoint = gpuload.open(write_experts(tmp_path, [gptq_parts()] * 3, GPTQ))
    assert len(tensors_of(checkpoint)[STACKED].pieces) == 1


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ | {"dynamic": {r"+:experts\.1\.": {"checkpoint_format": "gptq_v2"}}},
        AUTO_ROUND | {"extra_config": {"experts.1.up_proj": {"packing_format": "auto_round:gptqmodel"}}},
    ],
    ids=["dynamic", "extra_config"],
)
def test_an_expert_with_settings_of_its_own(settings, tmp_path):
    weights = gpuload.load(write_experts(tmp_path, [gptq_parts()] * 3, settings), "cpu", torch.float32)
    assert_same(weights[STACKED], torch.tensor([2.0, 3.0, 2.0]).view(3, 1, 1).expand(3, 8, 8))


def test_an_expert_whose_group_index_is_unset(tmp_path):
    weights = {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 2}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    parts = {"weight": torch.ones(1, 4, dtype=torch.int8), "weight_scale": torch.tensor([[1.0, 2.0]])}
    experts = [parts | {"weight_g_idx": torch.tensor(index).int()} for index in ([-1] * 4, [1, 0, 1, 0])]
    loaded = gpuload.load(write_experts(tmp_path, experts, settings), "cpu", torch.float32)
    assert_same(loaded[STACKED], torch.tensor([[[1.0, 1.0, 2.0, 2.0]], [[2.0, 1.0, 2.0, 1.0]]]))
