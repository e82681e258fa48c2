"""Which of a configuration's groups applies to a layer, and the settings that bear on all of them."""

import pytest
import torch

import gpuload
from files import assert_same, randn, write_safetensors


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


def saved(folder, stored, groups, **settings):
    common = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    return write_safetensors(folder / "m.safetensors", stored, {"quantization_config": common | settings})


def ones(layer):
    return {f"{layer}.weight": torch.ones(1, 5).char(), f"{layer}.weight_scale": torch.tensor([[1.0, 2.0]])}


@pytest.mark.parametrize(
    ("layer", "target"),
    [
        ("language_model.model.layers.0.up_proj", "re:model.language_model.*up_proj$"),
        ("model.layers.0.up_proj", "model.language_model.layers.0.up_proj"),
        ("visual.blocks.0.up_proj", "re:model.visual"),
        ("model.layers.0.block_sparse_moe.up_proj", "re:.*mlp.up_proj"),
    ],
)
def test_a_target_may_name_a_layer_as_transformers_holds_it(layer, target, tmp_path):
    file = saved(tmp_path, ones(layer), {"first": group(target, 4), "second": group("re:.*_proj", 3)})
    assert gpuload.load(file, "cpu")[f"{layer}.weight"].tolist() == [[1, 1, 1, 1, 2]]


@pytest.mark.parametrize("location", ["weight_output", "input", "output", "k_cache", "q_attn"])
def test_only_a_rotation_that_is_folded_into_the_weights_loads(location, tmp_path):
    steps = [{"targets": ["l"], "location": location}, {"targets": ["m"], "location": "weight_input", "inverse": True}]
    transforms = {"config_groups": {"R2": {"type": "hadamard", "apply": steps}}}
    file = saved(tmp_path, ones("l"), {"first": group("Linear", 4)}, transform_config=transforms)
    if location == "weight_output":
        assert gpuload.load(file, "cpu")["l.weight"].tolist() == [[1, 1, 1, 1, 2]]
    else:
        with pytest.raises(gpuload.CheckpointError, match=r"run time \(transform_config's R2\)"):
            gpuload.open(file)


def test_settings_that_only_look_like_rotations(tmp_path):
    harmless = {"transformers_version": "5", "rotation": "none", "hadamard_config": None, "transform_config": {}}
    harmless["by_layer"] = {"cls.predictions.transform.dense": {"bits": 8}}
    assert list(gpuload.open(saved(tmp_path, ones("l"), {"first": group("Linear", 4)}, **harmless))) == ["l.weight"]


def test_floats_that_were_saved_uncompressed_are_not_scaled_again(tmp_path):
    weight = randn(1, 5)
    stored = ones("l") | {"l.weight": weight, "l.weight_zero_point": torch.zeros(1, 2).char()}
    stored |= {"l.input_scale": torch.ones(1), "attention.k_scale": torch.ones(1)}
    groups = {"first": group("Linear", 4)}
    assert_same(gpuload.load(saved(tmp_path, stored, groups, format="dense"), "cpu"), {"l.weight": weight})
    with pytest.raises(
        gpuload.CheckpointError, match="it is F32, where INT8 has I8"
    ):  # they may be codes that were cast
        gpuload.open(saved(tmp_path, stored, groups))
