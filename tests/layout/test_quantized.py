"""Quantized safetensors through the loader. The cases in `data/` were packed by the libraries in their ORIGIN.txt."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import assert_equal_values, assert_same, randn, write_json, write_safetensors, write_shards
from gpuload.cli.main import main
from gpuload.transfer.plan import batches
from llama_cpp import logits

DATA = Path(__file__).parents[1] / "data"
CASES = sorted(path.parent.name for path in DATA.glob("*/ORIGIN.txt"))
AWQ, INT4, FP8, GPTQ, MXFP4, NVFP4 = CASES
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"


def read_case(name):
    config = json.loads((DATA / name / "checkpoint/config.json").read_text())
    return (
        load_file(DATA / name / "checkpoint/model.safetensors"),
        config,
        load_file(DATA / name / "expected.safetensors"),
    )


@pytest.mark.parametrize("case", CASES)
def test_decoded_at_load_or_later(case, device, backend):
    stored, _, expected = read_case(case)
    weights = gpuload.load(DATA / case / "checkpoint", device, backend=backend)
    assert_equal_values(weights, expected)
    assert {key.rpartition(".")[2] for key in weights.keys() - expected.keys()} <= {
        *("weight", "bias", "input_scale", "down_proj_bias", "gate_up_proj_bias")
    }
    packed = gpuload.load(DATA / case / "checkpoint", device, dequantize=False).quantized()
    assert_equal_values({name: gpuload.dequantize(t, backend=backend) for name, t in packed.items()}, expected)
    for name, weight in packed.items():
        assert_same(weight.parts, {part: stored[f"{name.rpartition('.')[0]}.{part}"] for part in weight.parts})


@pytest.mark.parametrize("case", CASES)
def test_parts_in_different_shards_and_small_slabs(case, tmp_path, device, monkeypatch, tiny_chunks):
    stored, config, expected = read_case(case)
    write_shards(tmp_path, [dict(sorted(stored.items())[n::3]) for n in range(3)])
    write_json(tmp_path / "config.json", config)
    monkeypatch.setattr(batches, "SCALE_BYTES", 300)
    assert_equal_values(dict(gpuload.stream(tmp_path, device)), expected)
    wide = gpuload.load(tmp_path, device, torch.float64)
    assert_equal_values({name: wide[name].to(tensor.dtype) for name, tensor in expected.items()}, expected)


@pytest.mark.parametrize("case", CASES)
def test_stored_names_give_the_raw_tensors_uncast(case):
    stored, _, _ = read_case(case)
    ordinary = [name for name in stored if name.endswith("bias") or not name.startswith("model.layers")]
    expected = stored | {name: stored[name].double() for name in ordinary}
    assert_same(gpuload.load(DATA / case / "checkpoint", dtype=torch.float64, names="stored"), expected)


@pytest.mark.parametrize("case", [AWQ, INT4, FP8, GPTQ, NVFP4])
@pytest.mark.parametrize("dequantize", [True, False])
def test_experts_keep_their_own_scales(case, dequantize, tmp_path, device):
    stored, config, _ = read_case(case)
    tensors = {}
    for n, name in enumerate(f"experts.{e}.{half}_proj" for e in range(3) for half in ("gate", "up")):
        for key in (key for key in stored if key.startswith(UP)):
            part = stored[key]
            varied = (
                part * (n + 1) if "scale" in key and part.itemsize > 1 else part.roll(n) if "g_idx" in key else part
            )
            tensors[key.replace(UP, name)] = varied.clone()
    write_safetensors(tmp_path / "model.safetensors", tensors, config)
    separate = gpuload.load(tmp_path, "cpu", experts="separate")
    gate, up = (torch.stack([separate[f"experts.{e}.{half}_proj.weight"] for e in range(3)]) for half in ("gate", "up"))
    assert not torch.equal(gate[0], gate[1])
    for layout, name, expected in (
        ("stacked", "up_proj.weight", up),
        ("fused", "gate_up_proj", torch.cat([gate, up], 1)),
    ):
        weight = gpuload.load(tmp_path, device, experts=layout, dequantize=dequantize)[f"experts.{name}"]
        assert isinstance(weight, gpuload.QuantTensor) != dequantize
        assert_same(weight, expected)
        assert_same(weight[2], expected[2])
        assert_same(weight[torch.tensor([2, 0], device=device)], expected[[2, 0]])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dequantize", [True, False])
def test_shards_are_right_or_refused_by_name(case, dequantize, device):
    checkpoint, expected, outcomes = gpuload.open(DATA / case / "checkpoint"), read_case(case)[2], set()
    for name, whole in expected.items():
        for dim, world in ((dim, world) for dim in range(whole.dim()) for world in (1, 2, 3, 7)):
            for rank, part in enumerate(whole.chunk(world, dim)):
                try:
                    mine = checkpoint.select(name).shard({name: dim}, rank=rank, world_size=world)
                except gpuload.CheckpointError as error:
                    assert name.removesuffix(".weight") in str(error) and "falls inside" in str(error)
                    outcomes.add("refused")
                    continue
                assert_equal_values(gpuload.load(mine, device, dequantize=dequantize), {name: part})
                outcomes.add("cut" if world > 1 else "whole")
    assert outcomes >= ({"whole", "refused"} if case == FP8 else {"whole", "refused", "cut"})


def test_block_fp8_cuts_on_its_blocks_and_stacks_by_a_leading_axis(tmp_path, device):
    codes, scales = randn(2, 8, 10, dtype=torch.float8_e4m3fn), randn(2, 2, 3)
    config = {"dtype": "float32", "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    write_safetensors(
        tmp_path / "m.safetensors", {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}, config
    )
    whole = codes.float() * scales.repeat_interleave(4, 1).repeat_interleave(4, 2)[..., :10]
    for dim, world in (0, 2), (1, 2), (2, 3):
        mine = gpuload.open(tmp_path).shard({"*": dim}, rank=world - 1, world_size=world)
        assert_same(gpuload.load(mine, device)["experts.down_proj"], whole.chunk(world, dim)[-1])


def group(config):
    return config["config_groups"]["group_0"]


REFUSALS = [
    (AWQ, lambda t, c: c.update(version="GEMV"), "version='gemv'"),
    (AWQ, lambda t, c: c.update(group_size=64), r"scales.*should be"),
    (AWQ, lambda t, c: c.update(group_size="128"), "group_size"),
    (AWQ, lambda t, c: c.update(quant_method="bitsandbytes"), "not those of the method bitsandbytes"),
    (AWQ, lambda t, c: c.update(quant_method="hqq"), "method hqq is not supported"),
    (AWQ, lambda t, c: c.clear(), "no quantization_config"),
    (AWQ, lambda t, c: t.pop(f"{Q}.qzeros"), "q_proj.qzeros' is missing"),
    (AWQ, lambda t, c: t.pop(f"{Q}.qweight"), "q_proj.qzeros'.*missing"),
    (AWQ, lambda t, c: t.update({f"{Q}.weight": randn(96, 256)}), "both dense and quantized"),
    (AWQ, lambda t, c: t.update({f"{Q}.qweight": t[f"{Q}.qweight"].float()}), "it is F32"),
    (GPTQ, lambda t, c: c.update(checkpoint_format="marlin"), "marlin"),
    (GPTQ, lambda t, c: c.update(rotation="hadamard"), "rotation"),
    (GPTQ, lambda t, c: c.update(bits=4), "should be"),
    (GPTQ, lambda t, c: c.update(dynamic={"+:(": {}}), "not valid"),
    (GPTQ, lambda t, c: t.pop(f"{Q}.g_idx"), "g_idx' is missing"),
    (GPTQ, lambda t, c: t[f"{Q}.g_idx"][5].fill_(4), "q_proj.*out of range for 4 groups"),
    (GPTQ, lambda t, c: t[f"{Q}.g_idx"][5].fill_(-1), "q_proj.*out of range"),
    (INT4, lambda t, c: c.update(transform_config={"config_groups": {"u": {}}}), "rotations"),
    (INT4, lambda t, c: c.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    (INT4, lambda t, c: group(c).update(format="marlin-24"), "marlin-24"),
    (INT4, lambda t, c: group(c)["weights"].update(num_bits=5), "num_bits=5"),
    (INT4, lambda t, c: group(c)["weights"].update(sub_block_structure=[1, 4]), "sub_block_structure"),
    (INT4, lambda t, c: c.update(moe_sparsity_config={"method": "novice"}), "novice"),
    (GPTQ, lambda t, c: c.update(adapter={"name": "lora", "rank": 8}), "adapter"),
    (AWQ, lambda t, c: c.update(meta={"steps": [{"hadamard_size": 32}]}), "hadamard_size"),
    (FP8, lambda t, c: c.update(input_transform="learned"), "input_transform"),
    (INT4, lambda t, c: group(c).update(targets=["re:.*other"]), "no group"),
    (INT4, lambda t, c: c.update(config_groups=[1]), "malformed"),
    (INT4, lambda t, c: t.pop(f"{Q}.weight_zero_point"), "weight_zero_point' is missing"),
    (FP8, lambda t, c: c.update(weight_block_size=[64, 64]), "should be"),
    (FP8, lambda t, c: c.pop("weight_block_size"), "should be"),
    (FP8, lambda t, c: c.clear(), "no quantization_config"),
    (FP8, lambda t, c: t.pop(f"{Q}.weight_scale_inv"), "q_proj.weight'.*missing"),
    (MXFP4, lambda t, c: t.pop("model.layers.0.mlp.experts.down_proj_scales"), "down_proj_scales' is missing"),
    (NVFP4, lambda t, c: c.update(quant_algo="W4A8_AWQ"), "w4a8_awq"),
    (NVFP4, lambda t, c: t.pop(f"{Q}.weight_scale_2"), "weight_scale_2' is missing"),
]


@pytest.mark.parametrize(("case", "damage", "message"), REFUSALS)
def test_refusals_offer_the_stored_tensors(case, damage, message, tmp_path):
    stored, config, _ = read_case(case)
    damage(stored, config["quantization_config"])
    write_safetensors(tmp_path / "model.safetensors", stored, config)
    for dequantize in True, False:
        with pytest.raises(gpuload.CheckpointError, match=f"{message}.*names='stored'"):
            gpuload.load(tmp_path, dequantize=dequantize)
    assert_same(gpuload.load(tmp_path, names="stored"), stored)


def gptq_layer(zero_word):
    codes = torch.full((4, 8), 0x11111111, dtype=torch.int32)
    return {"l.qweight": codes, "l.qzeros": torch.tensor([[zero_word]]).int(), "l.scales": torch.ones(1, 8).half()}


@pytest.mark.parametrize(
    ("label", "right", "wrong"), [("gptq", 0x77777777, 0x88888888), ("gptq_v2", 0x88888888, 0x77777777)]
)
def test_gptq_labelled_as_the_other_version(label, right, wrong, tmp_path):
    write_json(
        tmp_path / "quantize_config.json", {"bits": 4, "group_size": -1, "sym": True, "checkpoint_format": label}
    )
    write_safetensors(tmp_path / "gptq_model-4bit--1g.safetensors", gptq_layer(right))
    assert_same(gpuload.load(tmp_path), {"l.weight": torch.full((8, 32), -7.0).bfloat16()})
    write_safetensors(tmp_path / "gptq_model-4bit--1g.safetensors", gptq_layer(wrong))
    with pytest.raises(gpuload.CheckpointError, match="zero points are those of"):
        gpuload.load(tmp_path)


def test_the_gptq_libraries_own_file_overrides_the_model_configuration(tmp_path):
    write_json(tmp_path / "quantize_config.json", {"checkpoint_format": "gptq_v2"})
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4, "sym": False}}
    file = write_safetensors(tmp_path / "m.safetensors", gptq_layer(0x33333333), config)
    assert_same(gpuload.load(file), {"l.weight": torch.full((8, 32), -2.0).bfloat16()})


def test_zero_points_that_auto_gptq_lost(tmp_path):
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4, "sym": False}}
    with pytest.raises(gpuload.CheckpointError, match=r"'l.qweight': auto-gptq lost some of its zero points"):
        gpuload.load(write_safetensors(tmp_path / "m.safetensors", gptq_layer(0xFFFFF123), config))


@pytest.mark.parametrize(
    ("case", "file", "content"),
    [
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}),
        (NVFP4, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        (
            GPTQ,
            "quantize_config.json",
            {"bits": 8, "sym": False, "format": "gptq_v2", "dynamic": {".*_proj": {"bits": 3, "group_size": 64}}},
        ),
    ],
)
def test_configuration_in_a_file_of_its_own(case, file, content, tmp_path):
    stored, config, expected = read_case(case)
    del config["quantization_config"]
    write_json(tmp_path / file, content)
    assert_equal_values(gpuload.load(write_safetensors(tmp_path / "m.safetensors", stored, config)), expected)


@pytest.mark.parametrize("config", [None, {"quantization_config": {"quant_method": "fp8"}}])
def test_plain_fp8_loads_as_stored(config, tmp_path):
    stored = {"l.weight": randn(4, 4, dtype=torch.float8_e4m3fn), "norm.scale": randn(4)}
    assert_same(gpuload.load(write_safetensors(tmp_path / "m.safetensors", stored, config)), stored)


@pytest.mark.parametrize("part", ["scale_weight", "weight_scale", "scale", "weight.absmax"])
def test_codes_with_scales_that_nothing_describes(part, tmp_path):
    stored = {"l.weight": randn(4, 4, dtype=torch.float8_e4m3fn), f"l.{part}": torch.ones(1)}
    with pytest.raises(gpuload.CheckpointError, match="names='stored'"):
        gpuload.open(write_safetensors(tmp_path / "m.safetensors", stored))


def test_a_quantized_model_runs_converts_and_inspects(converted, tmp_path, device, capsys):
    model, stored, dense = converted("mixtral"), {}, {}
    for name, tensor in model.saved.items():
        stored[name] = dense[name] = tensor
        if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            stored[name], scale = (tensor * 300).to(torch.float8_e4m3fn), torch.tensor(1 / 300)
            stored |= {f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.ones(())}
            dense[name] = stored[name].float() * scale
    config = model.model.config.to_dict()
    write_safetensors(tmp_path / "dense/model.safetensors", dense, config)
    write_safetensors(
        tmp_path / "fp8/model.safetensors", stored, config | {"quantization_config": {"quant_method": "fp8"}}
    )
    assert main(["convert", str(tmp_path / "fp8"), str(tmp_path / "out")]) == 0
    assert_same(load_file(tmp_path / "out/model.safetensors"), dense)
    expected = logits(type(model.model).from_pretrained(tmp_path / "out").to(device))
    for dequantize in True, False:
        assert_same(logits(gpuload.from_pretrained(tmp_path / "fp8", device=device, dequantize=dequantize)), expected)
    assert main(["inspect", str(tmp_path / "fp8")]) == 0
    assert "FP8 ×14" in capsys.readouterr().out
