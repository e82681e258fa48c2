"""Weights that each format's own library packed and decoded. `data/packers/make.py` says how."""

import functools
import hashlib
import io
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gpuload
from files import assert_same, write_safetensors
from gpuload.cli.main import main
from gpuload.transfer.plan import batches

PACKERS = Path(__file__).parents[2] / "data/packers"
CASES = sorted(path.parent.name for path in PACKERS.glob("*/expected.json"))
# One for each way of decoding that only these cases reach.
DISTINCT = ["bnb_nf4_nested_ragged", "bnb_fp4_in_bfloat16", "modelopt_w4a8_awq", "modelopt_experts_nvfp4"]
UNTOUCHED = {"bias", "input_scale", "input_global_scale", "gate_up_proj_input_scale", "down_proj_input_scale"}
DOWN = "model.layers.0.mlp.down_proj"


def expected_of(case):
    """The dtype that the library decoded to, and the digest of each weight."""
    weights = json.loads((PACKERS / case / "expected.json").read_text())["weights"]
    (dtype,) = {getattr(torch, weight["dtype"]) for weight in weights.values()}
    return dtype, {name: weight["sha256"] for name, weight in weights.items()}


def digests(weights, names):
    return {name: hashlib.sha256((weights[name].float().cpu() + 0.0).numpy().tobytes()).hexdigest() for name in names}


@functools.cache
def verified(case):
    dtype, expected = expected_of(case)
    weights = gpuload.load(PACKERS / case, "cpu", dtype)
    assert digests(weights, expected) == expected
    return {name: weights[name] for name in expected}


@pytest.mark.parametrize("case", CASES)
def test_decoded_at_load_or_later(case, device, backend):
    dtype, expected = expected_of(case)
    weights = gpuload.load(PACKERS / case, device, dtype, backend=backend)
    assert digests(weights, expected) == expected
    assert {name.rpartition(".")[2] for name in weights.keys() - expected.keys()} <= UNTOUCHED
    packed = gpuload.load(PACKERS / case, device, dtype, dequantize=False).quantized()
    later = {name: gpuload.dequantize(weight, backend=backend) for name, weight in packed.items()}
    assert digests(later, later) == expected


def config_around(weights):
    """A model of the sizes that `make.py` gave the one from which these weights came."""
    common = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    if any("experts" in name for name in weights):
        sizes = {"hidden_size": 64, "intermediate_size": 48, "head_dim": 32, "num_local_experts": 3}
        return transformers.Llama4TextConfig(**common, **sizes)
    hidden, intermediate = weights[f"{DOWN}.weight"].shape if f"{DOWN}.weight" in weights else (128, 256)
    return transformers.LlamaConfig(**common, hidden_size=hidden, intermediate_size=intermediate)


@pytest.mark.parametrize("case", CASES)
def test_a_model_and_its_conversion_hold_the_weights(case, tmp_path, device):
    dtype, _ = expected_of(case)
    config = config_around(verified(case))
    dense = dict(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).state_dict())
    stored = {name: tensor for name, tensor in dense.items() if name not in verified(case)}
    stored |= load_file(PACKERS / case / "model.safetensors")
    dense |= verified(case)
    settings = json.loads(config.to_json_string()) | json.loads((PACKERS / case / "config.json").read_text())
    source = write_safetensors(tmp_path / "source/model.safetensors", stored, settings).parent

    for dequantize in True, False:
        model = gpuload.from_pretrained(source, device=device, dequantize=dequantize)
        assert_same(model.state_dict(), dense)
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), dense)


@pytest.mark.parametrize("case", DISTINCT)
def test_small_windows_and_slabs(case, device, backend, monkeypatch):
    expected = verified(case)
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "3000")
    monkeypatch.setattr(batches, "SCALE_BYTES", 300)
    weights = gpuload.load(PACKERS / case, device, torch.float32, backend=backend)
    assert_same({name: weights[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("case", "cuts", "refusals"),
    [
        ("bnb_nf4_nested", [(0, 2)], [(0, 4), (1, 2)]),  # 64 rows share a nested scale
        ("bnb_fp4_in_bfloat16", [(0, 2), (0, 7)], [(1, 2)]),
        ("modelopt_w4a8_awq", [(0, 4), (1, 2)], [(0, 3), (1, 4)]),
        ("modelopt_int8_smoothed", [(0, 3), (1, 3)], []),
        ("modelopt_experts_nvfp4", [(0, 2), (1, 3), (2, 4), (2, 5)], [(1, 2)]),  # 16 of its 48 inputs share a scale
    ],
)
def test_shards_are_right_or_refused_by_name(case, cuts, refusals, device):
    (name,) = (name for name in verified(case) if "down_proj" in name)
    checkpoint = gpuload.open(PACKERS / case).select(name)
    for dim, world in cuts:
        for rank, part in enumerate(verified(case)[name].chunk(world, dim)):
            mine = checkpoint.shard({name: dim}, rank=rank, world_size=world)
            for dequantize in True, False:
                assert_same(gpuload.load(mine, device, torch.float32, dequantize=dequantize)[name], part)
    for dim, world in refusals:
        with pytest.raises(gpuload.CheckpointError, match=r"down_proj.*falls inside"):
            checkpoint.shard({name: dim}, rank=1, world_size=world)


def with_offset(state, offset):
    described = json.loads(bytes(state.tolist())) | {"nested_offset": offset}
    return torch.tensor(list(json.dumps(described).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("case", ["bnb_nf4_nested_ragged", "modelopt_w4a8_awq"])
def test_experts_keep_their_own_parts(case, tmp_path, device, backend):
    stored = {name: tensor for name, tensor in load_file(PACKERS / case / "model.safetensors").items() if DOWN in name}
    tensors = {}
    for number in range(3):
        for name, part in stored.items():
            if "quant_state" in name:  # so that the experts' headers are alike, and their offsets are not
                part = with_offset(part, float(number))
            elif part.is_floating_point():
                part = part * (number + 1)
            tensors[name.replace(DOWN, f"experts.{number}.down_proj")] = part.clone()
    write_safetensors(tmp_path / "m.safetensors", tensors, json.loads((PACKERS / case / "config.json").read_text()))
    separate = gpuload.load(tmp_path, "cpu", torch.float32, experts="separate")
    expected = torch.stack([separate[f"experts.{number}.down_proj.weight"] for number in range(3)])
    name = "experts.down_proj.weight"
    assert_same(gpuload.load(tmp_path, device, torch.float32, backend=backend)[name], expected)
    packed = gpuload.load(tmp_path, device, torch.float32, dequantize=False)[name]
    assert_same(gpuload.dequantize(packed, backend=backend), expected)
    assert_same(packed[2], expected[2])


@pytest.mark.parametrize("case", CASES)
def test_stored_names_give_every_raw_tensor_even_through_a_shard(case):
    stored = load_file(PACKERS / case / "model.safetensors")
    raw = gpuload.open(PACKERS / case, names="stored")
    parts = {name: tensor for name, tensor in stored.items() if not name.endswith("bias")}
    assert_same(gpuload.load(raw.select(*parts), "cpu", torch.float64), parts)
    dims = {name: 0 for name, tensor in parts.items() if tensor.dim()}
    half = gpuload.load(raw.select(*dims).shard(dims, rank=0, world_size=2), "cpu", torch.float64)
    assert_same(half, {name: stored[name].chunk(2)[0] for name in dims})


def test_nvfp4_scales_stored_as_plain_bytes_are_refused(tmp_path):
    stored = load_file(PACKERS / "ct_nvfp4/model.safetensors")
    stored[f"{DOWN}.weight_scale"] = stored[f"{DOWN}.weight_scale"].view(torch.uint8)
    config = json.loads((PACKERS / "ct_nvfp4/config.json").read_text())
    with pytest.raises(gpuload.CheckpointError, match="scales are U8, and should be F8_E4M3"):
        gpuload.open(write_safetensors(tmp_path / "m.safetensors", stored, config))


def test_bitsandbytes_needs_no_configuration(tmp_path):
    file = write_safetensors(tmp_path / "m.safetensors", load_file(PACKERS / "bnb_nf4_nested/model.safetensors"))
    assert_same(gpuload.load(file, "cpu", torch.float32), verified("bnb_nf4_nested"))


@pytest.mark.parametrize("case", ["ct_nvfp4", "bnb_nf4_nested", "modelopt_int8_smoothed"])
def test_a_packed_weight_is_saved_and_loaded(case):
    name = f"{DOWN}.weight"
    weight = gpuload.load(PACKERS / case, "cpu", expected_of(case)[0], dequantize=False)[name]
    file = io.BytesIO()
    torch.save(weight, file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), verified(case)[name])
