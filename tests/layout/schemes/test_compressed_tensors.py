"""Which of a configuration's groups applies to a layer."""

import pytest
import torch

import gpuload
from files import assert_same, write_safetensors


def group(target, size):
    return {"targets": [target], "weights": {"type": "int", "num_bits": 8, "strategy": "group", "group_size": size}}


@pytest.mark.parametrize(
    ("layer", "loser", "winner"),
    [
        ("model.up_proj", "re:.*up_proj", "model.up_proj"),
        ("model.up_proj", "Linear", "re:.*up_proj"),
        ("model.up_proj", "Embedding", "Linear"),
        ("model.embed_tokens", "Linear", "Embedding"),
    ],
)
def test_a_name_beats_a_pattern_and_a_pattern_beats_a_class(layer, loser, winner, tmp_path):
    """Five columns make two groups of either size, so only the values show which size was used."""
    groups = {"first": group(loser, 3), "second": group(winner, 4)}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    stored = {f"{layer}.weight": torch.ones(1, 5).char(), f"{layer}.weight_scale": torch.tensor([[1.0, 2.0]])}
    file = write_safetensors(tmp_path / "m.safetensors", stored, {"quantization_config": settings})
    assert_same(gpuload.load(file, "cpu", torch.float32), {f"{layer}.weight": torch.tensor([[1.0, 1, 1, 1, 2]])})
