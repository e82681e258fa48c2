import pytest
import torch

import gpuload
from files import assert_same, randn, write_json, write_safetensors, write_shards

SHAPES = {"gate_proj": (6, 4), "up_proj": (6, 4), "down_proj": (4, 6)}


def experts(numbers, names=SHAPES):
    return {
        f"m.experts.{n}.{name}.weight": randn(*shape, seed=3 * n + i)
        for n in numbers
        for i, (name, shape) in enumerate(zip(names, SHAPES.values(), strict=True))
    }


@pytest.mark.parametrize("names", [SHAPES, ("w1", "w3", "w2")])
def test_three_layouts_across_shards(names, tmp_path, device, backend):
    stored = experts(range(12), names) | {"m.shared_experts.0.w": randn(2)}
    items = sorted(stored.items())  # as text, so 10 comes before 2
    write_shards(tmp_path, [dict(items[n::3]) for n in range(3)])
    gate, up, down = (torch.stack([stored[f"m.experts.{n}.{name}.weight"] for n in range(12)]) for name in names)
    rest = {"m.shared_experts.0.w": randn(2)}
    stacked = dict(zip((f"m.experts.{name}.weight" for name in names), (gate, up, down), strict=True)) | rest
    fused = {"m.experts.gate_up_proj": torch.cat([gate, up], 1), "m.experts.down_proj": down} | rest
    saved = write_safetensors(tmp_path / "again/m.safetensors", stacked)
    for source in tmp_path, saved:
        for layout, expected in ("stacked", stacked), ("fused", fused), ("separate", stored):
            assert_same(gpuload.load(source, device, experts=layout, backend=backend), expected)


@pytest.mark.parametrize(
    ("stored", "config", "message"),
    [
        (experts([0, 1, 3]), {}, r"1 of 4 experts are missing \(numbers 2\).*experts='separate'"),
        (experts([1, 2]), {}, r"numbers 0\)"),
        (experts([0, 1]), {"num_local_experts": 4}, "numbers 2, 3"),
        (experts([0, 1]), {"text_config": {"n_routed_experts": 3}}, "numbers 2"),
        (dict(list(experts([0, 1]).items())[:-1]), {}, r"m\.experts\.1\.down_proj\.weight"),
        (experts([0, 999_999_999]), {}, "999999998 of 1000000000"),
        (experts([0, 1]) | {"m.experts.1.up_proj.weight": randn(4, 6)}, {}, r"experts\.1\.up_proj.*\[4, 6\].*\[6, 4\]"),
        (experts([0, 1]) | {"m.experts.1.up_proj.weight": torch.ones(6, 4).int()}, {}, "cannot join F32 and I32"),
        (experts([0]) | {"m.experts.up_proj.weight": randn(1)}, {}, "two tensors would be named"),
    ],
)
def test_bad_experts_are_an_error_never_a_renumbering(stored, config, message, tmp_path):
    write_safetensors(tmp_path / "model.safetensors", stored)
    write_json(tmp_path / "config.json", config)
    with pytest.raises(gpuload.CheckpointError, match=message):
        gpuload.open(tmp_path)
    assert_same(gpuload.load(tmp_path, experts="separate"), stored)


def test_fusing_needs_both_halves(tmp_path):
    stored = {name: tensor for name, tensor in experts([0, 1]).items() if "gate" not in name}
    with pytest.raises(gpuload.CheckpointError, match=r"m\.experts\.gate_proj\.weight' is missing"):
        gpuload.open(write_safetensors(tmp_path / "m.safetensors", stored), experts="fused")


def test_experts_of_different_floats_lose_nothing(tmp_path):
    stored = {"experts.0.w": randn(4, dtype=torch.float16), "experts.1.w": randn(4, dtype=torch.bfloat16)}
    weights = gpuload.load(write_safetensors(tmp_path / "m.safetensors", stored))
    assert_same(weights["experts.w"], torch.stack([tensor.float() for tensor in stored.values()]))


def test_unsloths_lists_of_gpt_oss_experts(converted, tmp_path):
    model = converted("gpt-oss")
    stored = {}
    for name, tensor in model.saved.items():
        if ".experts." not in name:
            stored[name.replace(".router.", ".router.linear.")] = tensor
            continue
        for number, expert in enumerate(tensor):
            if name.endswith("_bias"):
                stored[f"{name.removesuffix('_bias')}s.{number}.bias"] = expert.clone()
            else:
                stored[f"{name}s.{number}.weight"] = expert.T.clone()
    write_safetensors(tmp_path / "model.safetensors", stored, {"model_type": "gpt_oss"})
    assert_same(gpuload.load(tmp_path, "cpu"), model.saved)
    assert_same(gpuload.load(tmp_path, "cpu", experts="separate"), stored)
