"""What the cases that Quark and torchao packed do not reach. test_packers.py has those."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import gpuload
from files import assert_same, randn, write_json, write_safetensors

PACKERS = Path(__file__).parents[2] / "data/packers"
DOWN = "model.layers.0.mlp.down_proj"


def quark_with(case, folder, change):
    shutil.copy(PACKERS / case / "model.safetensors", folder)
    config = json.loads((PACKERS / case / "config.json").read_text())
    change(config["quantization_config"])
    write_json(folder / "config.json", config)
    return folder


def weight_of(settings):
    return settings["global_quant_config"]["weight"]


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("quark_uint4", lambda c: weight_of(c).update(dtype="int4"), "dtype='int4'"),
        ("quark_uint4", lambda c: c["export"].update(pack_method="order"), "pack_method"),
        ("quark_fp8_rows", lambda c: weight_of(c).update(ch_axis=1), "ch_axis"),
        ("quark_fp8", lambda c: c["export"].update(weight_format="fake_quantized"), "weight_format"),
        ("quark_fp8", lambda c: c["global_quant_config"].update(weight=[weight_of(c)] * 2), "two stages"),
        ("quark_fp8", lambda c: c.update(algo_config=[{"name": "rotation", "r1": True, "r4": True}]), "at run time"),
    ],
)
def test_quarks_other_layouts_are_refused(case, change, cause, tmp_path):
    with pytest.raises(gpuload.CheckpointError, match=cause):
        gpuload.open(quark_with(case, tmp_path, change))


def test_quarks_settings_for_one_layer_and_a_folded_rotation(tmp_path):
    def change(settings):
        settings["layer_quant_config"] = {"*.up_proj": {"weight": None}, "*mlp*": settings["global_quant_config"]}
        settings["global_quant_config"] = {"weight": {"dtype": "int8", "qscheme": "per_tensor"}}
        settings["algo_config"] = [{"name": "rotation", "r1": True, "r2": True, "r4": False, "rotation_size": 32}]

    expected = gpuload.load(PACKERS / "quark_fp8_rows", "cpu")
    assert_same(gpuload.load(quark_with("quark_fp8_rows", tmp_path, change), "cpu"), expected)


def test_torchaos_weights_need_no_configuration_and_are_saved_without_their_classes(tmp_path):
    parts = load_file(PACKERS / "torchao_int8_rows/model.safetensors")
    classes = {"tensor_names": json.dumps([f"{DOWN}.weight"]), f"{DOWN}.weight": '{"_type": "Int8Tensor"}'}
    save_file(parts, tmp_path / "m.safetensors", classes)
    weights = gpuload.load(tmp_path, "cpu")
    assert_same(weights, gpuload.load(PACKERS / "torchao_int8_rows", "cpu"))
    weights.save(tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_torchaos_blocks_experts_and_smoothing(tmp_path, device):
    codes, scales = randn(2, 4, 6, dtype=torch.float8_e4m3fn), randn(2, 2, 2)
    integers, smoothing = torch.arange(12).char().reshape(2, 6), randn(6)
    stored = {"experts._down_proj_qdata": codes, "experts._down_proj_scale": scales}
    stored |= {"l._weight_qdata": integers, "l._weight_scale": randn(1, 1), "l._weight_act_pre_scale": smoothing}
    expected = {
        "experts.down_proj": codes.float() * scales.repeat_interleave(2, 1).repeat_interleave(3, 2),
        "l.weight": integers * randn(1, 1) * smoothing,
    }
    assert_same(gpuload.load(write_safetensors(tmp_path / "m.safetensors", stored), device, torch.float32), expected)


def test_torchaos_packed_nibbles_are_refused(tmp_path):
    stored = {
        "l._weight_qdata": torch.ones(2, 4).char(),
        "l._weight_scale": randn(2, 2),
        "l._weight_zero_point": randn(2, 2),
    }
    with pytest.raises(gpuload.CheckpointError, match="a byte for each value"):
        gpuload.open(write_safetensors(tmp_path / "m.safetensors", stored))
