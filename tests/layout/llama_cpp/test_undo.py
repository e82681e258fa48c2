"""The forms that the converter's options and older versions give a file, and the odder steps."""

import re

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf


@pytest.mark.parametrize("case", ["llama", "qwen2"])
def test_fused_qkv_files(case, converted, tmp_path):
    model = converted(case)
    tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search(r"attn_[qkv]\.", name)}
    for name in (name for name in model.tensors if "attn_q." in name):
        thirds = [model.tensors[name.replace("attn_q", f"attn_{letter}")] for letter in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(thirds)
    assert_same(gpuload.load(model.write(tmp_path / "fused.gguf", tensors)), model.saved)


def test_old_files_with_a_tensor_for_each_expert(converted, tmp_path):
    model = converted("mixtral")
    tensors = {name: tensor for name, tensor in model.tensors.items() if "_exps" not in name}
    for name in model.tensors.keys() - tensors.keys():
        tensors |= {name.replace("_exps", f".{n}"): expert for n, expert in enumerate(model.tensors[name])}
    assert_same(gpuload.load(model.write(tmp_path / "old.gguf", tensors), experts="separate"), model.saved)
    del tensors["blk.1.ffn_up.3.weight"]
    with pytest.raises(gpuload.CheckpointError, match=r"1 of 4 experts are missing.*ffn_up\.3\.weight"):
        gpuload.open(model.write(tmp_path / "gap.gguf", tensors))


def test_files_with_gate_and_up_in_one_tensor(converted, tmp_path):
    model = converted("qwen3moe")
    tensors = dict(model.tensors)
    for layer in range(2):
        pair = [tensors.pop(f"blk.{layer}.ffn_{half}_exps.weight") for half in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = torch.cat(pair, dim=1)
    assert_same(gpuload.load(model.write(tmp_path / "fused.gguf", tensors), experts="separate"), model.saved)


def test_old_deepseek_files_with_one_kv_b(converted, tmp_path):
    model = converted("deepseek2")
    tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search(r"attn_[kv]_b", name)}
    tensors |= {
        f"blk.{n}.attn_kv_b.weight": model.saved[f"model.layers.{n}.self_attn.kv_b_proj.weight"] for n in (0, 1)
    }
    assert_same(gpuload.load(model.write(tmp_path / "old.gguf", tensors), experts="separate"), model.saved)


def test_gemma_subtracts_before_it_rounds(tmp_path, device, backend):
    stored = {"output_norm.weight": 1 + randn(64) / 100, "blk.0.attn_norm.weight": 1 + randn(64) / 50}
    weights = gpuload.load(write_gguf(tmp_path / "g.gguf", stored, "gemma2"), device, torch.bfloat16, backend=backend)
    assert_same(weights["model.norm.weight"], (stored["output_norm.weight"] - 1).bfloat16())


def test_glms_that_take_images_have_their_rotated_rows_reordered(tmp_path):
    rows = randn(16, 4)
    heads = rows.view(2, 8, 4)
    stored = torch.cat([heads[:, :6:2], heads[:, 1:6:2], heads[:, 6:]], 1).flatten(0, 1)
    settings = {"attention.head_count": 2, "rope.dimension_count": 6, "rope.dimension_sections": [1, 1, 1, 0]}
    path = write_gguf(tmp_path / "m.gguf", {"blk.0.attn_q.weight": stored}, "glm4", settings)
    assert_same(gpuload.load(path, "cpu"), {"model.layers.0.self_attn.q_proj.weight": rows})


def test_qwen35_files_that_say_their_value_heads_were_not_moved(tmp_path):
    settings = {"ssm.group_count": 2, "ssm.state_size": 4, "ssm.time_step_rank": 4, "ssm.inner_size": 16}
    stored = {"blk.0.ssm_a": -torch.ones(4), "blk.0.ssm_dt.bias": torch.arange(4.0)}
    for more, expected in ({}, [0, 2, 1, 3]), ({"ssm.v_head_reordered": False}, [0, 1, 2, 3]):
        weights = gpuload.load(write_gguf(tmp_path / "m.gguf", stored, "qwen35", settings | more), "cpu")
        assert weights["model.layers.0.linear_attn.dt_bias"].tolist() == expected
