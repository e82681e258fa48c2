import json
import subprocess
import sys

import pytest
import torch

import gpuload
from files import Blocks, randn, raw_gguf, write_gguf, write_json, write_safetensors
from gpuload.cli.main import main


@pytest.fixture
def inspect(capsys):
    def run(*args):
        status = main(["inspect", *map(str, args)])
        text = capsys.readouterr().out
        return status, json.loads(text)["components"] if "--json" in args else text

    return run


def test_inspect_folds_totals_and_compares(model, inspect):
    status, text = inspect(model)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0
    assert lines[1:] == [
        "model architecture qwen2, layers 5, hidden size 32",
        "totals 5 tensors, 576 elements, 608 B, 4 layers, 8.44 bits per weight",
        "formats Q4_0 ×3, Q8_0 ×1, F32 ×1",
        "roles ffn 57.9%, embedding 42.1%",
        "memory 608 B packed, 1.15 kB in bfloat16",
        "mismatch layers: the configuration says 5, the tensors 4",
        "",
        "model.embed_tokens.weight F32 [2, 32] 256 B",
        "model.layers.{i}.mlp.up_proj.weight ×3 Q4_0 [4, 32] 216 B",
        "model.layers.2.mlp.up_proj.weight Q8_0 [4, 32] 136 B",
    ]
    (report,) = inspect(model, "--json", "--all")[1]
    assert len(report["manifest"]) == report["stats"]["tensors"] == gpuload.open(model).stats.tensors == 5
    assert "model.layers.{i}.mlp.up_proj.weight ×3" in gpuload.open(model)._repr_html_()


def test_inspect_reports_experts_and_width_that_disagree(tmp_path, inspect):
    tensors = {"embed_tokens.weight": randn(3, 8), **{f"layers.0.experts.{n}.w": randn(2, 2) for n in range(2)}}
    write_safetensors(tmp_path / "model.safetensors", tensors, {"num_experts": 3, "hidden_size": 16})
    status, (report,) = inspect(tmp_path, "--json")
    assert status == 1 and "experts are missing" in report["errors"][0]
    assert report["disagreements"] == [
        "experts: the configuration says 3, the tensors 2",
        "hidden size: the configuration says 16, the tensors 8",
    ]


def test_inspect_lists_unknown_types_and_keeps_text_as_text(tmp_path, inspect):
    (tmp_path / "m.gguf").write_bytes(raw_gguf([("[red]\x1b]0;x\x07\u202e", [4], 77, 0)], data=bytes(10)))
    status, text = inspect(tmp_path)
    assert status == 0 and r"[red]\x1b]0;x\x07\u202e  GGUF type 77  [4]  10 B" in text


def test_inspect_reports_each_component_in_place(tmp_path, inspect):
    parts = {name: ["diffusers", "Model"] for name in ("absent", "bare", "broken", "cut", "good")}
    write_json(
        tmp_path / "model_index.json", parts | {"scheduler": ["diffusers", "PNDMScheduler"], "off": [None, None]}
    )
    for name in "bare", "broken", "cut", "good":
        write_safetensors(tmp_path / name / "model.safetensors", {"w": randn(2)}, None if name == "bare" else {})
    (tmp_path / "broken/config.json").write_text("{")
    (tmp_path / "cut/model.safetensors").write_bytes(b"<html>")
    status, reports = inspect(tmp_path, "--json")
    assert status == 1
    assert [(r["name"], len(r["errors"]), "stats" in r) for r in reports] == [
        ("absent", 1, False),
        ("bare", 1, True),
        ("broken", 1, True),
        ("cut", 1, False),
        ("good", 0, True),
    ]


def test_a_damaged_pipeline_index_is_an_error(tmp_path, capsys):
    (tmp_path / "model_index.json").write_text("{")
    assert main(["inspect", str(tmp_path)]) == 1
    assert "model_index.json: this is not valid JSON" in capsys.readouterr().err


def test_inspect_finds_a_codec_in_a_subfolder(tmp_path, inspect):
    for folder in tmp_path, tmp_path / "codec", tmp_path / "original":
        write_safetensors(folder / "model.safetensors", {"w": randn(2)}, {"model_type": folder.name})
    status, reports = inspect(tmp_path, "--json")
    assert (status, [report["name"] for report in reports]) == (0, ["", "codec"])


def test_inspect_imports_no_torch(model):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpuload", "inspect", model], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Q4_0" in done.stdout
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_memory_is_what_a_load_takes(tmp_path, inspect):
    stored = {"blocks": Blocks.random("Q4_0", 4, 32), "floats": randn(3, 5), "counts": torch.arange(7)}
    path = write_gguf(tmp_path / "m.gguf", stored)
    (report,) = inspect(path, "--json", "--names", "stored")[1]
    assert report["memory"] == {
        "packed": gpuload.load(path, "cpu", names="stored", dequantize=False).nbytes,
        "bfloat16": gpuload.load(path, "cpu", torch.bfloat16, names="stored").nbytes,
    }


@pytest.mark.parametrize("dtype", ["float4_e2m1fn_x2", "float8_e4m3fn", "float64", "complex64", "bool"])
def test_memory_in_bfloat16_counts_only_what_a_load_casts(dtype, tmp_path, inspect):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": torch.zeros(2, 8).byte().view(getattr(torch, dtype))})
    (report,) = inspect(path, "--json")[1]
    assert report["memory"]["bfloat16"] == gpuload.load(path, "cpu", torch.bfloat16).nbytes


def test_each_tower_has_its_own_layers_and_a_stack_counts_its_experts(tmp_path, inspect):
    tensors = {f"text.layers.{n}.mlp.experts.up_proj.weight": randn(3, 2, 2) for n in range(2)}
    tensors |= {f"vision.layers.{n}.w": randn(2) for n in range(5)}
    write_safetensors(tmp_path / "model.safetensors", tensors, {"num_hidden_layers": 2, "num_experts": 4})
    (report,) = inspect(tmp_path, "--json", "--names", "stored")[1]
    assert report["disagreements"] == ["experts: the configuration says 4, the tensors 3"]
